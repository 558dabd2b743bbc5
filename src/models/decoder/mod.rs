//! The stack that the families with experts share. Each family is a choice of its blocks.

mod delta;
mod feed_forward;
mod latent;
mod stream;

pub(super) use delta::Delta;
pub use feed_forward::ExpertWeights;
pub(super) use feed_forward::{Dense, LatentSpace, Mixture};
pub(super) use latent::{Latent, PooledIndex};
pub use latent::{MlaConfig, MlaWeights};
pub(super) use stream::Stream;
use stream::{Place, Site};

use super::blocks::Vocabulary;
use super::limits::{MAX_CONTEXT, MAX_LAYERS, MAX_VOCAB, MAX_WIDTH, check_positive, check_sizes};
use crate::Result;
use crate::flow::{FlowStage, ModelFlow, PlanBuilder};

/// Where tokens meet.
#[derive(Debug, Clone)]
pub(super) enum Mixer {
    Latent(Latent),
    Delta(Delta),
}

#[derive(Debug, Clone, Copy)]
pub(super) enum FeedForward {
    Dense(Dense),
    Mixture(Mixture),
}

/// How a checkpoint names its tensors.
#[derive(Debug, Clone, Copy)]
pub(super) struct Naming {
    /// What stands before `.layers` and `.norm`.
    pub root: &'static str,
    pub embedding: &'static str,
    pub head: &'static str,
}

impl Naming {
    pub const PLAIN: Self = Self { root: "model", embedding: "model.embed_tokens.weight", head: "lm_head.weight" };

    /// A text model that was saved on its own has the plain names.
    fn as_saved(self, b: &PlanBuilder) -> Self {
        if !b.has_tensor(self.embedding) && b.has_tensor(Self::PLAIN.embedding) { Self::PLAIN } else { self }
    }
}

/// The config keys that all these families spell alike.
#[derive(Debug, Clone, Copy, serde::Deserialize)]
pub(super) struct Sizes {
    vocab_size: usize,
    hidden_size: usize,
    pub num_hidden_layers: usize,
    num_nextn_predict_layers: Option<usize>,
    tie_word_embeddings: Option<bool>,
}

#[derive(Debug, Clone)]
pub(super) struct Decoder {
    pub naming: Naming,
    /// Prefixes of tensors that are no part of the text model.
    pub foreign: &'static [&'static str],
    pub sizes: Sizes,
    pub context_length: usize,
    pub epsilon: f64,
    pub stream: Stream,
}

impl Decoder {
    /// The flow whose layer at each index has the blocks that `layer` gives.
    pub fn assemble(self, layer: impl Fn(usize) -> Result<(Mixer, FeedForward)>) -> Result<ModelFlow> {
        let Self { naming, sizes, stream, context_length, .. } = self;
        let (layers, epsilon) = (sizes.num_hidden_layers, self.epsilon as f32);
        check_sizes(&[
            ("vocab_size", sizes.vocab_size, MAX_VOCAB),
            ("hidden_size", sizes.hidden_size, MAX_WIDTH),
            ("num_hidden_layers", layers, MAX_LAYERS),
            ("max_position_embeddings", context_length, MAX_CONTEXT),
        ])?;
        check_positive(&[("rms_norm_eps", self.epsilon)])?;
        stream.check()?;
        let vocabulary = move |b: &PlanBuilder| {
            let Naming { embedding, head, .. } = naming.as_saved(b);
            Vocabulary { embedding, head, size: sizes.vocab_size, tied: sizes.tie_word_embeddings == Some(true) }
        };

        let mut stages = vec![FlowStage::new("embedding", move |b| {
            vocabulary(b).embed(b)?;
            stream.start(b);
            Ok(())
        })];
        for index in 0..layers {
            let (mixer, feed_forward) = layer(index)?;
            match &mixer {
                Mixer::Latent(block) => block.check()?,
                Mixer::Delta(block) => block.check()?,
            }
            match &feed_forward {
                FeedForward::Dense(block) => block.check()?,
                FeedForward::Mixture(block) => block.check()?,
            }
            stages.push(FlowStage::new(format!("layer {index}"), move |b| {
                let layer = format!("{}.layers.{index}", naming.as_saved(b).root);
                let attention = format!("{layer}.self_attn");
                stream.around(b, &layer, Place::Mixer { index }, epsilon, |b, site| match &mixer {
                    Mixer::Latent(block) => block.add(b, &attention, site),
                    Mixer::Delta(block) => block.add(b, &attention, site),
                })?;
                stream.around(b, &layer, Place::FeedForward, epsilon, |b, site| match &feed_forward {
                    FeedForward::Dense(block) => block.add(b, &format!("{layer}.mlp"), site),
                    FeedForward::Mixture(block) => block.add(b, &layer, site),
                })
            }));
        }
        stages.push(FlowStage::new("head", move |b| {
            let root = naming.as_saved(b).root;
            let input = stream.finish(b, root, epsilon)?;
            let norm = b.norm(&format!("{root}.norm"), sizes.hidden_size, epsilon)?;
            vocabulary(b).logits(b, input, norm)
        }));

        // Layers that only draft tokens follow the model's own.
        let drafting = layers..layers + sizes.num_nextn_predict_layers.unwrap_or(0).min(MAX_LAYERS);
        let drafting =
            drafting.flat_map(|i| [naming, Naming::PLAIN].map(|naming| format!("{}.layers.{i}.", naming.root)));
        let unused = self.foreign.iter().map(|&prefix| prefix.into()).chain(drafting).collect();
        Ok(ModelFlow { stages, hidden_size: sizes.hidden_size, context_length, unused })
    }
}
