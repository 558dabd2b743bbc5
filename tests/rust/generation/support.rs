//! Models, requests and answers for these tests.

use std::fs;
use std::sync::LazyLock;

use safetensors::tensor::TensorView;
use serde_json::Value;
use tempfile::TempDir;
use tenon::{
    Constraint, Finish, Generator, GeneratorOptions, Model, Piece, Prompt, Request, RequestOptions, Sampler, Sampling,
    TextOptions,
};

use crate::common::{EXACT, Shape, engine, fixture, smollm};

/// One with keys and values, one with latents, and two with recurrent state.
pub const FAMILIES: [&str; 4] = ["llama32", "deepseek-v3", "kimi-linear", "glm5-next-ct"];

pub static SMOLLM: LazyLock<Model> = LazyLock::new(|| engine().load(smollm(), EXACT).unwrap());
/// Random weights with SmolLM2's tokenizer: quick, and it cuts a given text into tokens in all sorts of ways.
pub static BABBLER: LazyLock<Model> = LazyLock::new(|| babbler_with(&[]));

/// `files` are added to its folder.
pub fn babbler_with(files: &[(&str, &str)]) -> Model {
    let shape = Shape { vocab: 49_200, hidden: 32, intermediate: 32, group: 1, ..Shape::SMALL };
    let (folder, source) = (TempDir::new().unwrap(), smollm());
    let encoded: Vec<_> =
        shape.values(1).into_iter().map(|(name, size, all)| (name, size, shape.encode(&all))).collect();
    let views = encoded
        .iter()
        .map(|(name, size, bytes)| (name, TensorView::new(safetensors::Dtype::BF16, size.clone(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    fs::write(folder.path().join("config.json"), shape.config().to_string()).unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(source.join(name), folder.path().join(name)).unwrap();
    }
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    engine().load(folder.path(), Default::default()).unwrap()
}

pub fn load(name: &str) -> Model {
    engine().load(fixture(name), Default::default()).unwrap()
}

pub fn generator(model: &Model) -> Generator {
    generator_with(model, GeneratorOptions::default())
}

pub fn generator_with(model: &Model, options: GeneratorOptions) -> Generator {
    Generator::new(model, options).unwrap()
}

pub fn tokens_of(model: &Model, text: &str) -> Vec<u32> {
    model.tokenizer().unwrap().encode(text, TextOptions::default()).unwrap()
}

pub fn user(text: &str) -> Value {
    serde_json::json!([{"role": "user", "content": text}])
}

/// Exactly `max_tokens`, the likeliest each time.
pub fn greedy(max_tokens: usize) -> RequestOptions {
    RequestOptions { max_tokens, temperature: Some(0.0), ignore_end_tokens: true, ..Default::default() }
}

/// Exactly `max_tokens`, drawn hot enough that even the fixtures' sharp distributions vary.
pub fn seeded(max_tokens: usize, seed: u64) -> RequestOptions {
    RequestOptions { temperature: Some(4.0), top_k: Some(0), seed: Some(seed), ..greedy(max_tokens) }
}

/// Makes the model write `text`, in tokens that depend on the seed.
pub fn dictated(text: &str, seed: u64) -> RequestOptions {
    let pattern = text.chars().map(|character| format!("\\x{{{:x}}}", u32::from(character))).collect();
    RequestOptions { constraint: Some(Constraint::Regex(pattern)), ..seeded(0, seed) }
}

#[derive(Debug)]
pub struct Answer {
    pub pieces: Vec<Piece>,
    pub tokens: Vec<u32>,
    pub text: String,
    pub finish: Finish,
}

/// Pulls all pieces, and checks what holds for any answer.
pub fn read(request: &Request) -> Answer {
    let pieces: Vec<_> = std::iter::from_fn(|| request.pull().unwrap()).collect();
    let (last, earlier) = pieces.split_last().unwrap();
    assert!(earlier.iter().all(|piece| piece.finish.is_none()));
    let (finish, tokens) = (last.finish.unwrap(), pieces.iter().map(|piece| piece.token).collect::<Vec<_>>());
    assert_eq!(finish.usage.generated_tokens, tokens.len());
    Answer { text: pieces.iter().map(|piece| piece.text.as_str()).collect(), pieces, tokens, finish }
}

pub fn answer(generator: &Generator, prompt: Prompt<'_>, options: &RequestOptions) -> Answer {
    read(&generator.start(prompt, options).unwrap())
}

pub fn continuation(generator: &Generator, prompt: &[u32], options: &RequestOptions) -> Answer {
    answer(generator, Prompt::Tokens(prompt), options)
}

/// What a fresh sequence gives, a token at a time, with no generator.
pub fn by_plain_loop(model: &Model, prompt: &[u32], options: &RequestOptions) -> Vec<u32> {
    let mut sampler = Sampler::new(options.sampling(Sampling::default())).unwrap();
    let mut sequence = model.sequence(Default::default()).unwrap();
    sequence.prefill(prompt).unwrap();
    let next = |_| {
        let token = sampler.sample(&sequence).unwrap();
        sequence.decode(token).unwrap();
        token
    };
    (0..options.max_tokens).map(next).collect()
}
