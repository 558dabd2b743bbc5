//! The embedding table and the head.

use crate::Result;
use crate::flow::{PlanBuilder, Projection};
use crate::plan::{BufferId, MatrixId, Op};

const HIDDEN: BufferId = PlanBuilder::HIDDEN;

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

    pub fn head(&self, b: &mut PlanBuilder) -> Result<Projection> {
        let name = if self.head_is_embedding(b)? { self.embedding } else { self.head };
        let weight = b.weight(name.trim_end_matches(".weight"), "", [self.size, b.width(HIDDEN)])?;
        Ok(Projection { matrix: b.matrix(vec![weight]), bias: None })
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
