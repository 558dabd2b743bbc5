//! `tenon chat`

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use clap::Args;
use tenon::{Conversation, ErrorKind, Generator, GeneratorOptions, Prompt};

use crate::answering::{RequestArguments, show};
use crate::loading::ModelArguments;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// A system message to start with
    #[arg(long)]
    system: Option<String>,
    /// The most tokens in the whole chat [default: the model's context, up to 8192]
    #[arg(long)]
    context: Option<usize>,
    #[command(flatten)]
    request: RequestArguments,
}

/// The next line that is not blank, joined with those that a backslash continues it on. `None` at the end of input.
fn read_message(is_interactive: bool) -> Result<Option<String>> {
    let mut message = String::new();
    loop {
        if is_interactive {
            eprint!("{} ", if message.is_empty() { '>' } else { '.' });
        }
        let Some(line) = io::stdin().lines().next().transpose().context("reading a message")? else {
            return Ok(Some(message).filter(|message| !message.is_empty()));
        };
        match line.strip_suffix('\\') {
            Some(line) => message.extend([line, "\n"]),
            None if message.is_empty() && line.trim().is_empty() => {}
            None => return Ok(Some(message + &line)),
        }
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let options = arguments.request.options()?;
    let model = arguments.model.prepare()?.load(arguments.model.options())?;
    let limits = GeneratorOptions { context_tokens: arguments.context.unwrap_or(0), ..GeneratorOptions::default() };
    let generator = Generator::new(&model, limits)?;
    let mut opening = Conversation::default();
    arguments.system.iter().for_each(|system| opening.append("system", system));

    let is_interactive = io::stdin().is_terminal();
    if is_interactive {
        eprintln!("/new starts over, Ctrl-D leaves, and a backslash at the end continues a line.");
    }
    let mut conversation = opening.clone();
    while let Some(message) = read_message(is_interactive)? {
        if message.trim() == "/new" {
            conversation = opening.clone();
            continue;
        }
        let mut longer = conversation.clone();
        longer.append("user", &message);
        match generator.start(Prompt::Chat(&longer.to_json()), &options) {
            Err(error) if error.kind() == ErrorKind::ContextFull && is_interactive => {
                eprintln!("{error}. Write less, start over with /new, or give a larger --context.");
            }
            request => {
                longer.append("assistant", &show(&request?)?.0);
                conversation = longer;
            }
        }
    }
    Ok(())
}
