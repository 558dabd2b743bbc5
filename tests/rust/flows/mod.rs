//! Flows that users reshape, and sequences that they fork, rewind and save.

mod builder;
mod caches;
mod masks;
mod saving;
mod stages;

use std::collections::HashMap;

use crate::common::*;
use safetensors::SafeTensors;
use tenon::{Engine, Flow, Input, Model, ModelConfig, Outputs, Rows, Sequence, SequenceOptions};

/// A checkpoint in exact mode, with what transformers made of it in `generate_flows.py`.
struct Case {
    model: Model,
    tokens: Vec<u32>,
    found: HashMap<String, Rows>,
    name: String,
}

impl Case {
    fn new(engine: &Engine, name: &str) -> Self {
        let bytes = std::fs::read(fixture("flows").join(format!("{name}.safetensors"))).unwrap();
        let rows = |(name, tensor): (String, safetensors::tensor::TensorView)| {
            (name, Rows { values: bytemuck::pod_collect_to_vec(tensor.data()), width: *tensor.shape().last().unwrap() })
        };
        let found: HashMap<_, _> = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(rows).collect();
        let (model, tokens) = (engine.load(fixture(name), EXACT).unwrap(), bits(&found["tokens"].values).to_vec());
        Self { model, tokens, found, name: format!("{name} on {}", engine.description()) }
    }

    fn all() -> Vec<Self> {
        let engines = cpu_engines(0).into_iter().chain([reference()]);
        engines.flat_map(|engine| ["llama32", "qwen3"].map(|name| Self::new(&engine, name))).collect()
    }

    fn flow(&self) -> Flow<ModelConfig> {
        Flow::new(self.model.config())
    }

    fn run(&self, flow: Flow<ModelConfig>) -> Outputs {
        forward(&over(&self.model, flow), Input::tokens(&self.tokens))
    }

    /// The last rows of `actual` are those that transformers found under `key`.
    #[track_caller]
    fn check(&self, key: &str, actual: &[f32]) {
        let expected = &self.found[key];
        let rows = |values: &[f32]| values.chunks(expected.width).map(<[f32]>::to_vec).collect::<Vec<_>>();
        let error = worst_error(&rows(&actual[actual.len() - expected.values.len()..]), &rows(&expected.values));
        assert!(error < 1e-4, "{key} of {}: {error}", self.name);
    }
}

fn over(model: &Model, flow: Flow<ModelConfig>) -> Model {
    model.with_flow(&flow.assemble().unwrap()).unwrap()
}

fn empty(model: &Model) -> Sequence {
    model.sequence(SequenceOptions::default()).unwrap()
}

fn holding(model: &Model, tokens: &[u32]) -> Sequence {
    let mut sequence = empty(model);
    sequence.prefill(tokens).unwrap();
    sequence
}

fn forward(model: &Model, input: Input) -> Outputs {
    empty(model).forward(input).unwrap()
}

fn logit_bits(sequence: &Sequence) -> Vec<u32> {
    bits(&sequence.logits().unwrap()).to_vec()
}

fn listed(rows: &Rows) -> Vec<Vec<f32>> {
    rows.iter().map(<[f32]>::to_vec).collect()
}

fn fast(name: &str) -> Model {
    engine().load(fixture(name), Default::default()).unwrap()
}

fn saved(sequence: &mut Sequence) -> Vec<u8> {
    let mut state = Vec::new();
    sequence.save(&mut state).unwrap();
    assert_eq!(state.len(), sequence.saved_bytes());
    state
}
