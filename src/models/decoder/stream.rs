//! How blocks read the residual stream and write to it.

use crate::Result;
use crate::flow::{PlanBuilder, Projection};
use crate::models::limits::{MAX_LAYERS, check_positive, check_sizes};
use crate::plan::{BufferId, Epilogue, HyperConnection, MAX_STREAMS, Norm, Op, Residual, Rounding};
use crate::weights::Tensor;

const HIDDEN: BufferId = PlanBuilder::HIDDEN;

#[derive(Debug, Clone, Copy)]
pub(in crate::models) enum Stream {
    /// One running sum.
    Plain,
    /// Attention residuals: a sum for every `block_layers` layers, and each block reads a blend of them all.
    Blended { block_layers: usize },
    /// Hyper-connections: several streams, mixed anew around each block.
    Hyper { streams: usize, sinkhorn_rounds: usize, epsilon: f64 },
}

/// Which of a layer's two blocks is meant.
#[derive(Debug, Clone, Copy)]
pub(super) enum Place {
    Mixer { index: usize },
    FeedForward,
}

/// A block computes `epilogue(f(norm(input)))` into `output`, which may be `input`.
pub(super) struct Site {
    pub input: BufferId,
    pub norm: Norm,
    pub epilogue: Epilogue,
    pub output: BufferId,
}

impl Site {
    /// Projects the normed input into the buffer called `name`.
    pub fn project(&self, b: &mut PlanBuilder, name: &'static str, parts: Vec<Tensor>, rounding: Rounding) -> BufferId {
        b.project(self.input, Some(&self.norm), parts, rounding, name)
    }

    /// Projects `input` into the block's output.
    pub fn finish(&self, b: &mut PlanBuilder, input: BufferId, norm: Option<Norm>, weight: Tensor) {
        let matrix = b.new_matrix(vec![weight], Rounding::Any);
        b.linear(input, norm, Projection { matrix, bias: None }, self.epilogue, self.output);
    }
}

impl Stream {
    pub(super) fn check(self) -> Result<()> {
        match self {
            Self::Plain => Ok(()),
            Self::Blended { block_layers } => check_sizes(&[("attn_res_block_size", block_layers, MAX_LAYERS)]),
            Self::Hyper { streams, sinkhorn_rounds, epsilon } => {
                check_sizes(&[("hc_mult", streams, MAX_STREAMS), ("hc_sinkhorn_iters", sinkhorn_rounds, 1000)])?;
                check_positive(&[("hc_eps", epsilon)])
            }
        }
    }

    /// Follows the embedding. Gives the buffer that carries a token from layer to layer.
    pub(super) fn start(self, b: &mut PlanBuilder) -> BufferId {
        let Self::Hyper { streams, .. } = self else { return PlanBuilder::SUM };
        let streams = streams_buffer(b, streams);
        b.push(Op::Residual(Residual::Spread { input: HIDDEN, streams }));
        streams
    }

    /// Adds `block`, with what leads into it and out of it.
    pub(super) fn around(
        self,
        b: &mut PlanBuilder,
        layer: &str,
        place: Place,
        norm_epsilon: f32,
        block: impl FnOnce(&mut PlanBuilder, &Site) -> Result<()>,
    ) -> Result<()> {
        let d = b.width(HIDDEN);
        let (norm, blend_name, hyper_name) = match place {
            Place::Mixer { .. } => ("input_layernorm", "self_attention_res", "hc_attn"),
            Place::FeedForward => ("post_attention_layernorm", "mlp_res", "hc_ffn"),
        };
        let norm = b.norm(&format!("{layer}.{norm}"), d, norm_epsilon)?;
        match self {
            Self::Plain => block(b, &Site { input: HIDDEN, norm, epilogue: Epilogue::Add, output: HIDDEN }),
            Self::Blended { block_layers } => {
                let input = blend(b, &format!("{layer}.{blend_name}"), norm_epsilon)?;
                let starts_sum = matches!(place, Place::Mixer { index } if index % block_layers == 0);
                let epilogue = if starts_sum { Epilogue::Store } else { Epilogue::Add };
                block(b, &Site { input, norm, epilogue, output: PlanBuilder::SUM })
            }
            Self::Hyper { streams: n, sinkhorn_rounds, epsilon } => {
                let (name, coefficients) = (format!("{layer}.{hyper_name}"), n * (n + 2));
                let projection = b.tensor(&format!("{name}_fn"), &[coefficients, n * d])?;
                let scales = b.vector(&format!("{name}_scale"), &[3])?;
                let base = b.vector(&format!("{name}_base"), &[coefficients])?;
                let site = HyperConnection { streams: n, scales, base, sinkhorn_rounds, epsilon: epsilon as f32 };
                let (streams, input, output) = (streams_buffer(b, n), b.buffer("read", d), b.buffer("update", d));
                let no_gain = Norm { gain: vec![1.0; n * d].into(), epsilon: norm_epsilon };

                let mix = b.project(streams, Some(&no_gain), vec![projection], Rounding::None, "mix");
                b.push(Op::Residual(Residual::Read { streams, mix, site, output: input }));
                block(b, &Site { input, norm, epilogue: Epilogue::Store, output })?;
                b.push(Op::Residual(Residual::Write { input: output, mix, streams }));
                Ok(())
            }
        }
    }

    /// The buffer that the head reads.
    pub(super) fn finish(self, b: &mut PlanBuilder, root: &str, epsilon: f32) -> Result<BufferId> {
        match self {
            Self::Plain => Ok(HIDDEN),
            Self::Blended { .. } => blend(b, &format!("{root}.output_attn_res"), epsilon),
            Self::Hyper { streams, .. } => {
                let streams = streams_buffer(b, streams);
                b.push(Op::Residual(Residual::Mean { streams, output: HIDDEN }));
                Ok(HIDDEN)
            }
        }
    }
}

fn streams_buffer(b: &mut PlanBuilder, streams: usize) -> BufferId {
    b.buffer("streams", streams * b.width(HIDDEN))
}

/// Over all sums that the finished flow has at this point.
fn blend(b: &mut PlanBuilder, name: &str, epsilon: f32) -> Result<BufferId> {
    let d = b.width(HIDDEN);
    let gain = b.vector(&format!("{name}_norm.weight"), &[d])?;
    let projection = b.weight(name, "_proj", [1, d])?.to_f32()?;
    let (query, output) = (gain.iter().zip(projection).map(|(g, p)| g * p).collect(), b.buffer("blended", d));
    b.push(Op::Residual(Residual::Blend { sources: Vec::new(), query, epsilon, output }));
    Ok(output)
}
