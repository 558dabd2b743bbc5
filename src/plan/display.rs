//! Prints a plan.

use std::fmt::{self, Display};

use super::{BufferId, Epilogue, Op, Plan, Residual};

impl Plan {
    fn describe(&self, op: &Op) -> String {
        let name = |buffer: BufferId| self.buffers[buffer.0].name;
        match op {
            Op::Embed { table, output } => format!("{} = {}[token]", name(*output), self.matrices[table.0]),
            Op::Linear(linear) => {
                let input = name(linear.input);
                let input = if linear.norm.is_some() { format!("norm({input})") } else { input.into() };
                let bias = if linear.bias.is_some() { " + bias" } else { "" };
                let product = format!("{} * {input}{bias}", self.matrices[linear.matrix.0]);
                match linear.epilogue {
                    Epilogue::Store => format!("{} = {product}", name(linear.output)),
                    Epilogue::Add => format!("{} += {product}", name(linear.output)),
                    Epilogue::SwiGlu => format!("{} = swiglu({product})", name(linear.output)),
                    Epilogue::ClampedSwiGlu { .. } => format!("{} = clamped swiglu({product})", name(linear.output)),
                    Epilogue::Situ { .. } => format!("{} = situ({product})", name(linear.output)),
                }
            }
            Op::Normalize(op) if op.group < self.width(op.input) => {
                format!("{} = norm({}, in groups of {})", name(op.output), name(op.input), op.group)
            }
            Op::Normalize(op) => format!("{} = norm({})", name(op.output), name(op.input)),
            Op::Add { input, output } => format!("{} += {}", name(*output), name(*input)),
            Op::AddVector { output, .. } => format!("{} += vector", name(*output)),
            Op::Visit(op) => format!("{:?} {:?}({})", op.action, op.name, name(op.buffer)),
            Op::Attention(attention) => format!(
                "{} = attention({}, {} heads over {} of {}, cache layer {})",
                name(attention.output),
                name(attention.qkv),
                attention.heads,
                self.kv.kv_heads,
                self.kv.head_dim,
                attention.cache_layer
            ),
            Op::LatentAttention(op) => {
                let (output, queries, latent) = (name(op.output), name(op.queries), name(op.latent));
                format!("{output} = latent attention({queries}, {latent}, {} heads)", op.keys.len())
            }
            Op::Indexer(op) => {
                let (pools, most) = (name(op.selection.pools), op.selection.most_pools);
                format!("{pools} = best {most}({}, {}, {})", name(op.queries), name(op.key_gate), name(op.weights))
            }
            Op::DeltaAttention(op) => {
                format!("{} = delta attention({}, {} heads)", name(op.output), name(op.qkv), op.rates.len())
            }
            Op::Experts(op) => {
                let (sign, chosen) = (if op.epilogue == Epilogue::Add { "+=" } else { "=" }, op.router.chosen);
                let mut choice = format!("{chosen} of {}", op.experts.len());
                if !self.placement.ranks.is_alone() {
                    choice += &format!(", {:?} on this rank", self.placement.owned(op));
                }
                if self.placement.cache.is_some() {
                    choice += ", from the disk";
                }
                format!("{} {sign} experts({}, {choice})", name(op.output), name(op.input))
            }
            Op::Residual(op) => match *op {
                Residual::Blend { ref sources, output, .. } => {
                    format!("{} = blend({} sums)", name(output), sources.len())
                }
                Residual::Spread { input, streams } => format!("{} = copies({})", name(streams), name(input)),
                Residual::Read { streams, output, .. } => format!("{} = read({})", name(output), name(streams)),
                Residual::Write { input, streams, .. } => format!("{0} = write({0}, {1})", name(streams), name(input)),
                Residual::Mean { streams, output } => format!("{} = mean({})", name(output), name(streams)),
            },
            Op::KeepOutputRows => "keep the output rows".into(),
        }
    }
}

impl Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ops.iter().enumerate().try_for_each(|(index, op)| writeln!(f, "{index:4}  {}", self.describe(op)))
    }
}
