//! What `run` and `chat` share: the arguments of a request, and showing its answer.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use tenon::{Constraint, FinishReason, Request, RequestOptions, Sampler, Sampling, Usage};

#[derive(Args)]
pub struct RequestArguments {
    /// The most tokens in an answer; 0 fills the context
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
    /// Above 1, makes the tokens of the prompt and the answer less likely to come again
    #[arg(long)]
    repetition_penalty: Option<f32>,
    /// Is taken from the logits of tokens in the answer
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    presence_penalty: f32,
    /// The same, for each time that they occur
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    frequency_penalty: f32,
    /// End the answer before this text; may be given several times
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
    /// Answer in JSON that fits the schema in this file
    #[arg(long, value_name = "FILE", group = "constraint")]
    json_schema: Option<PathBuf>,
    /// Answer with text that this regular expression matches
    #[arg(long, group = "constraint")]
    regex: Option<String>,
    /// Answer in the Lark grammar in this file
    #[arg(long, value_name = "FILE", group = "constraint")]
    grammar: Option<PathBuf>,
    /// Never guess tokens ahead; the answer is the same
    #[arg(long)]
    no_drafting: bool,
}

impl RequestArguments {
    /// Checks what it can without a model, so that a bad setting does not cost a download first.
    pub fn options(&self) -> Result<RequestOptions> {
        let read = |path: &Option<PathBuf>| {
            let text = |path: &PathBuf| {
                std::fs::File::open(path).and_then(crate::read_text).with_context(|| path.display().to_string())
            };
            path.as_ref().map(text).transpose()
        };
        let constraint = (read(&self.json_schema)?.map(Constraint::JsonSchema))
            .or(read(&self.grammar)?.map(Constraint::Grammar))
            .or(self.regex.clone().map(Constraint::Regex));
        let options = RequestOptions {
            max_tokens: self.max_tokens,
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            seed: self.seed,
            repetition_penalty: self.repetition_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            stop_strings: self.stop.clone(),
            constraint,
            no_drafting: self.no_drafting,
            ..RequestOptions::default()
        };
        Sampler::new(options.sampling(Sampling::default()))?;
        Ok(options)
    }
}

/// Streams the answer to standard output and any reasoning to standard error. Returns the answer and its usage.
pub fn show(request: &Request) -> Result<(String, Usage)> {
    let (mut out, mut answer, mut is_reasoning) = (io::stdout().lock(), String::new(), false);
    loop {
        let piece = request.pull()?.context("the answer has no end")?;
        eprint!("{}", piece.reasoning);
        is_reasoning |= !piece.reasoning.is_empty();
        if (!piece.text.is_empty() || piece.finish.is_some()) && std::mem::take(&mut is_reasoning) {
            eprintln!("\n");
        }
        out.write_all(piece.text.as_bytes())?;
        out.flush()?;
        answer += &piece.text;
        if let Some(finish) = piece.finish {
            writeln!(out)?;
            match finish.reason {
                FinishReason::Length => eprintln!("stopped at --max-tokens"),
                FinishReason::Context => eprintln!("stopped at the end of the context"),
                _ => {}
            }
            return Ok((answer, finish.usage));
        }
    }
}
