//! Blocks that families share. Each reads the hidden state, and adds to it or ends the flow.

use crate::Result;
use crate::flow::{PlanBuilder, Projection};
use crate::plan::{Attention, BufferId, Epilogue, MatrixId, Norm, Op, Rotary};

const HIDDEN: BufferId = PlanBuilder::HIDDEN;

/// The embedding table and the head.
#[derive(Debug, Clone)]
pub(super) struct Vocabulary {
    pub embedding: &'static str,
    pub head: &'static str,
    pub size: usize,
    pub tied: bool,
}

impl Vocabulary {
    fn table(&self, b: &mut PlanBuilder, name: &str) -> Result<MatrixId> {
        let tensor = b.tensor(name, &[self.size, b.width(HIDDEN)])?;
        Ok(b.matrix(vec![tensor]))
    }

    pub fn embed(&self, b: &mut PlanBuilder) -> Result<()> {
        let saved_as_head = self.tied && !b.has_tensor(self.embedding) && b.has_tensor(self.head);
        let table = self.table(b, if saved_as_head { self.head } else { self.embedding })?;
        b.push(Op::Embed { table, output: HIDDEN });
        Ok(())
    }

    pub fn logits(&self, b: &mut PlanBuilder, input: BufferId, norm: Norm) -> Result<()> {
        let name = if self.head_is_embedding(b)? { self.embedding } else { self.head };
        let weight = b.weight(name.trim_end_matches(".weight"), "", [self.size, b.width(HIDDEN)])?;
        let head = Projection { matrix: b.matrix(vec![weight]), bias: None };
        let logits = b.buffer("logits", self.size);
        b.linear(input, Some(norm), head, Epilogue::Store, logits);
        b.set_output(logits);
        Ok(())
    }

    /// As in transformers, a saved head that differs from the embedding is used even where the config ties them.
    fn head_is_embedding(&self, b: &mut PlanBuilder) -> Result<bool> {
        if !self.tied || !b.has_tensor(self.embedding) {
            return Ok(false);
        }
        let shape = [self.size, b.width(HIDDEN)];
        Ok(!b.has_tensor(self.head) || b.tensor(self.head, &shape)?.same_as(&b.tensor(self.embedding, &shape)?)?)
    }
}

/// Rotary attention with grouped queries.
#[derive(Debug, Clone)]
pub(super) struct GroupedAttention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub biased: bool,
    pub rotary: Rotary,
}

impl GroupedAttention {
    /// `hidden += o_proj · attention(q_proj · x, k_proj · x, v_proj · x)`, with `x = norm(hidden)`.
    pub fn add(&self, b: &mut PlanBuilder, prefix: &str, norm: Norm) -> Result<()> {
        let (d, q, kv) = (b.width(HIDDEN), self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let qkv_proj = b.projection(prefix, &[("q_proj", q), ("k_proj", kv), ("v_proj", kv)], d, self.biased)?;
        let o_proj = b.projection(prefix, &[("o_proj", d)], q, self.biased)?;
        let (qkv, attended) = (b.buffer("qkv", q + 2 * kv), b.buffer("attended", q));
        let cache_layer = b.cache_layer(self.kv_heads, self.head_dim, &self.rotary)?;
        let scale = 1.0 / (self.head_dim as f32).sqrt();

        b.linear(HIDDEN, Some(norm), qkv_proj, Epilogue::Store, qkv);
        b.push(Op::Attention(Attention { qkv, heads: self.heads, cache_layer, scale, output: attended }));
        b.linear(attended, None, o_proj, Epilogue::Add, HIDDEN);
        Ok(())
    }
}

/// A gated feed-forward block.
#[derive(Debug, Clone)]
pub(super) struct Mlp {
    pub width: usize,
    pub biased: bool,
}

impl Mlp {
    /// `hidden += down_proj · (silu(gate_proj · x) ⊙ up_proj · x)`, with `x = norm(hidden)`.
    pub fn add(&self, b: &mut PlanBuilder, prefix: &str, norm: Norm) -> Result<()> {
        let d = b.width(HIDDEN);
        let gate_up = b.projection(prefix, &[("gate_proj", self.width), ("up_proj", self.width)], d, self.biased)?;
        let down = b.projection(prefix, &[("down_proj", d)], self.width, self.biased)?;
        let gated = b.buffer("gated", self.width);

        b.linear(HIDDEN, Some(norm), gate_up, Epilogue::SwiGlu, gated);
        b.linear(gated, None, down, Epilogue::Add, HIDDEN);
        Ok(())
    }
}
