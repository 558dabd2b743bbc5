//! Prints a plan.

use std::fmt::{self, Display};

use super::{BufferId, Epilogue, Op, Plan};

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
                }
            }
            Op::Attention(attention) => format!(
                "{} = attention({}, {} heads over {} of {}, cache layer {})",
                name(attention.output),
                name(attention.qkv),
                attention.heads,
                self.kv.kv_heads,
                self.kv.head_dim,
                attention.cache_layer
            ),
            Op::KeepOutputRows => "keep the output rows".into(),
        }
    }
}

impl Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ops.iter().enumerate().try_for_each(|(index, op)| writeln!(f, "{index:4}  {}", self.describe(op)))
    }
}
