//! `tenon run`

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::json;
use tenon::{Model, Sampler, Sampling, SequenceOptions, TextOptions};

use crate::loading::ModelArguments;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// What to ask; `-` reads it from standard input
    prompt: String,
    /// A system message to put before it
    #[arg(long, conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens to generate
    #[arg(long, default_value_t = 2048)]
    max_tokens: usize,
    /// 0 always takes the most likely token [default: as the model's generation_config.json says, or 0]
    #[arg(long, allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Sample from this many of the most likely tokens
    #[arg(long)]
    top_k: Option<usize>,
    /// Sample from the most likely tokens that make up this probability
    #[arg(long)]
    top_p: Option<f32>,
    /// Sample from tokens at least this share as likely as the best
    #[arg(long)]
    min_p: Option<f32>,
    /// Makes sampling repeatable
    #[arg(long)]
    seed: Option<u64>,
}

impl Arguments {
    fn sampler(&self, defaults: Sampling) -> tenon::Result<Sampler> {
        Sampler::new(Sampling {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            seed: self.seed,
        })
    }

    fn prompt_tokens(&self, model: &Model) -> Result<Vec<u32>> {
        let prompt = match self.prompt.as_str() {
            "-" => crate::read_text(io::stdin()).context("reading the prompt")?,
            text => text.into(),
        };
        if self.raw {
            return Ok(model.tokenizer()?.encode(&prompt, TextOptions::default())?);
        }
        let system = self.system.iter().map(|text| json!({"role": "system", "content": text}));
        let messages: Vec<_> = system.chain([json!({"role": "user", "content": prompt})]).collect();
        model.tokenizer()?.encode_chat(&json!(messages).to_string()).context("cannot chat (--raw needs no template)")
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    // Bad settings should not cost a download first.
    arguments.sampler(Sampling::default())?;
    let model = arguments.model.prepare()?.load(arguments.model.options())?;
    let mut sampler = arguments.sampler(model.default_sampling())?;
    let (prompt, context) = (arguments.prompt_tokens(&model)?, model.context_length());
    ensure!(!prompt.is_empty(), "the prompt is empty");
    ensure!(prompt.len() <= context, "the prompt has {} tokens; the model's context is {context}", prompt.len());
    let max_tokens = prompt.len().saturating_add(arguments.max_tokens).min(context);
    let mut sequence = model.sequence(SequenceOptions { max_tokens })?;

    let start = Instant::now();
    sequence.prefill(&prompt)?;
    let prefill_seconds = start.elapsed().as_secs_f64();

    let (mut out, mut text) = (io::stdout().lock(), model.tokenizer()?.detokenizer());
    let start = Instant::now();
    while sequence.len() < max_tokens {
        let token = sampler.sample(&sequence)?;
        if model.is_end_token(token) {
            break;
        }
        out.write_all(text.push(token)?.as_bytes())?;
        out.flush()?;
        sequence.decode(token)?;
    }
    let (generated, decode_seconds) = (sequence.len() - prompt.len(), start.elapsed().as_secs_f64());
    writeln!(out, "{}", text.finish()?)?;

    if sequence.len() == max_tokens {
        eprintln!(
            "stopped at {}",
            if max_tokens == context { "the end of the model's context" } else { "--max-tokens" }
        );
    }
    eprintln!(
        "prompt: {} tokens, {:.0} tokens/s; answer: {generated} tokens, {:.1} tokens/s ({})",
        prompt.len(),
        prompt.len() as f64 / prefill_seconds,
        generated as f64 / decode_seconds,
        model.engine().description()
    );
    Ok(())
}
