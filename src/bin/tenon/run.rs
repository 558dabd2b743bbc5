//! `tenon run`

use std::io;

use anyhow::{Context, Result};
use clap::Args;
use tenon::{Conversation, Generator, GeneratorOptions, Prompt, TextOptions};

use crate::answering::{RequestArguments, show};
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
    #[command(flatten)]
    request: RequestArguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let options = arguments.request.options()?;
    let model = arguments.model.prepare()?.load(arguments.model.options())?;
    let text = match arguments.prompt.as_str() {
        "-" => crate::read_text(io::stdin()).context("reading the prompt")?,
        text => text.into(),
    };
    let mut conversation = Conversation::default();
    arguments.system.iter().for_each(|system| conversation.append("system", system));
    conversation.append("user", &text);
    let (tokenizer, chat) = (model.tokenizer()?, conversation.to_json());
    let (prompt, tokens) = if arguments.raw {
        (Prompt::Text(&text), tokenizer.encode(&text, TextOptions::default())?)
    } else {
        (Prompt::Chat(&chat), tokenizer.encode_chat(&chat).context("cannot chat (--raw needs no template)")?)
    };

    // The context is as long as this one request needs, be that more or less than the default.
    let answer_tokens = if options.max_tokens == 0 { usize::MAX } else { options.max_tokens };
    let context_tokens = tokens.len().saturating_add(answer_tokens).min(model.context_length());
    let limits = GeneratorOptions { context_tokens, no_prefix_reuse: true, ..GeneratorOptions::default() };
    let (_, usage) = show(&Generator::new(&model, limits)?.start(prompt, &options)?)?;

    let answer_seconds = (usage.total_time - usage.time_to_first_token).as_secs_f64();
    eprintln!(
        "prompt: {} tokens, {:.0} tokens/s; answer: {} tokens, {:.1} tokens/s ({})",
        usage.prompt_tokens,
        usage.prompt_tokens as f64 / usage.time_to_first_token.as_secs_f64(),
        usage.generated_tokens,
        (usage.generated_tokens - 1) as f64 / answer_seconds.max(f64::MIN_POSITIVE),
        model.engine().description()
    );
    Ok(())
}
