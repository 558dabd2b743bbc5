//! What a flow puts out, and how it is gathered.

use std::ops::Index;

use super::Model;
use crate::flow::Tap;
use crate::memory::reserve;
use crate::plan::Rotary;
use crate::{FlowOutput, Result};

/// Rows of equal width, one after the other. Indexing gives a row.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Rows {
    /// All of them.
    pub values: Vec<f32>,
    /// The length of one.
    pub width: usize,
}

impl Rows {
    fn with_room(count: usize, width: usize) -> Result<Self> {
        let mut values = Vec::new();
        reserve(&mut values, count.saturating_mul(width))?;
        Ok(Self { values, width })
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.values.len() / self.width.max(1)
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// Each in turn.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        self.values.chunks_exact(self.width.max(1))
    }
}

impl Index<usize> for Rows {
    type Output = [f32];

    fn index(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }
}

/// One layer's keys, after their rotation, and its values. Both are `[tokens, kv_heads, head_dim]`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct LayerKv {
    /// The keys.
    pub keys: Vec<f32>,
    /// The values.
    pub values: Vec<f32>,
}

/// The result of [`Sequence::forward`](super::Sequence::forward), for the tokens of that call. Its numbers are as they
/// were computed, NaN included.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Outputs {
    /// The flow's [`FlowOutput`]: a row for each token, or one for all.
    pub rows: Rows,
    /// What each [capturing stage](crate::FlowStage::capture) saw, with its name.
    pub captures: Vec<(String, Rows)>,
    /// For each attention layer, if the flow has [`export_kv`](crate::Flow::export_kv).
    pub kv: Vec<LayerKv>,
}

impl Outputs {
    /// What the stage of this name saw.
    pub fn capture(&self, name: &str) -> Option<&Rows> {
        self.captures.iter().find(|(own, _)| own == name).map(|(_, rows)| rows)
    }
}

pub(super) fn log_sum_exp(logits: &[f32]) -> f32 {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    peak + logits.iter().map(|logit| f64::from((logit - peak).exp())).sum::<f64>().ln() as f32
}

/// Turns one sequence's output rows into its [`Outputs`]. All large memory is reserved before the call runs.
pub(super) struct Collector<'a> {
    model: &'a Model,
    tokens: usize,
    padding: std::slice::Iter<'a, bool>,
    rows: Rows,
    /// Of the rows that are not padding.
    sums: Vec<f64>,
    counted: usize,
    keys: Vec<Vec<f32>>,
}

impl<'a> Collector<'a> {
    pub fn new(model: &'a Model, tokens: usize, padding: &'a [bool]) -> Result<Self> {
        let (width, output) = (model.output_width(), model.flow().output);
        let is_one = matches!(output, FlowOutput::LastLogits | FlowOutput::MeanHidden | FlowOutput::LastHidden);
        let rows = Rows::with_room(if is_one { 1 } else { tokens }, width)?;
        let sums = vec![0.0; if is_one { width } else { 0 }];
        Ok(Self { model, tokens, padding: padding.iter(), rows, sums, counted: 0, keys: Vec::new() })
    }

    /// Empty taps with room for all tokens.
    pub fn taps(&mut self) -> Result<Vec<Vec<f32>>> {
        let (kv, tokens) = (self.model.plan().kv, self.tokens);
        let room = |width| Rows::with_room(tokens, width).map(|rows| rows.values);
        let tap = |tap: &Tap| match *tap {
            Tap::Capture { width, .. } => room(width),
            Tap::KeysAndValues => {
                self.keys.push(room(kv.kv_heads * kv.head_dim)?);
                room(2 * kv.kv_heads * kv.head_dim)
            }
        };
        self.model.0.lowered.taps.iter().map(tap).collect()
    }

    pub fn wants_all_rows(&self) -> bool {
        self.model.flow().output != FlowOutput::LastLogits || self.padding.as_slice().last() == Some(&true)
    }

    /// For a call that gave only its last row, which is no padding.
    pub fn skip_to_last(&mut self) {
        self.padding = [].iter();
    }

    pub fn take(&mut self, rows: &[f32]) {
        for row in rows.chunks_exact(self.rows.width) {
            match self.model.flow().output {
                FlowOutput::Logits | FlowOutput::Hidden => self.rows.values.extend(row),
                FlowOutput::LogProbabilities => {
                    let total = log_sum_exp(row);
                    self.rows.values.extend(row.iter().map(|logit| logit - total));
                }
                _ if self.padding.next() == Some(&true) => {}
                FlowOutput::MeanHidden => {
                    self.sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
                    self.counted += 1;
                }
                FlowOutput::LastLogits | FlowOutput::LastHidden => {
                    self.sums.iter_mut().zip(row).for_each(|(last, &value)| *last = value.into())
                }
            }
        }
    }

    /// `position` gives the one that turned the token at an index.
    pub fn finish(mut self, taps: Vec<Vec<f32>>, position: impl Fn(usize) -> usize) -> Outputs {
        self.rows.values.extend(self.sums.iter().map(|sum| (sum / self.counted.max(1) as f64) as f32));
        let (mut captures, mut kv, plan) = (Vec::new(), Vec::new(), self.model.plan());
        let width = plan.kv.kv_heads * plan.kv.head_dim;
        for (tap, mut values) in self.model.0.lowered.taps.iter().zip(taps) {
            if let Tap::Capture { name, width } = tap {
                captures.push((name.clone(), Rows { values, width: *width }));
                continue;
            }
            let mut keys = self.keys.pop().unwrap_or_default();
            for token in 0..self.tokens {
                keys.extend(&values[2 * token * width..][..width]);
                values.copy_within((2 * token + 1) * width..(2 * token + 2) * width, token * width);
            }
            values.truncate(self.tokens * width);
            values.shrink_to_fit();
            kv.push(LayerKv { keys, values });
        }
        let mut turns = vec![0.0; 2 * plan.rotary.frequencies.len()];
        for token in (0..self.tokens).filter(|_| self.model.flow().export_kv) {
            plan.rotary.turns(position(token), &mut turns);
            let heads =
                kv.iter_mut().flat_map(|layer| layer.keys[token * width..][..width].chunks_mut(plan.kv.head_dim));
            heads.for_each(|head| Rotary::apply(&turns, head));
        }
        Outputs { rows: self.rows, captures, kv }
    }
}
