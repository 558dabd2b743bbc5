//! The `tenon` command.

mod answering;
mod bench;
mod chat;
mod eval;
mod hub;
mod inspect;
mod loading;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs language models straight from Hugging Face folders.
#[derive(Parser)]
#[command(name = "tenon", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt
    Run(run::Arguments),
    /// Hold a conversation, a message to a line of standard input
    Chat(chat::Arguments),
    /// Time prefill and decode
    Bench(bench::Arguments),
    /// Measure what a weight format costs on your text: perplexity, and KL divergence from exact mode
    Eval(eval::Arguments),
    /// Show a model folder's family, formats and the memory that it would need, without loading it
    Inspect(inspect::Arguments),
    /// Download a model from the Hugging Face hub, and print its folder
    Download {
        /// A hub name such as HuggingFaceTB/SmolLM2-135M-Instruct
        model: String,
    },
}

/// UTF-8 text, the same whichever system saved it.
fn read_text(source: impl std::io::Read) -> std::io::Result<String> {
    Ok(std::io::read_to_string(source)?.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(arguments) => run::run(&arguments),
        Command::Chat(arguments) => chat::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Eval(arguments) => eval::run(&arguments),
        Command::Inspect(arguments) => inspect::run(&arguments),
        Command::Download { model } => hub::resolve(model.as_ref()).map(|folder| println!("{}", folder.display())),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has seen enough, as `head` has.
        Err(error)
            if error.downcast_ref().is_some_and(|e: &std::io::Error| e.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
