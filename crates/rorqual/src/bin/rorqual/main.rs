//! The command line.

mod bench;
mod inspect;
mod logits;
mod model_args;
mod progress;
mod run;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing::Level;

/// Runs DeepSeek's sparse-attention models on your own machine.
#[derive(Parser)]
#[command(name = "rorqual", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Say more about devices and plans
    #[arg(long, short, global = true, display_order = 100)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Stream one reply, or open a chat
    Run(run::Args),
    /// Time prompts and decoding
    Bench(bench::Args),
    /// Write the logits at every position of some token ids
    Logits(logits::LogitsArgs),
    /// Turn standard input into a JSON array of token ids
    Tokenize(text::TokenizeArgs),
    /// Check a model's files, and say whether it fits this machine
    Inspect(inspect::Args),
    /// Measure the perplexity of a text
    Perplexity(logits::PerplexityArgs),
}

fn main() -> ExitCode {
    let Cli { command, verbose } = Cli::parse();
    tracing_subscriber::fmt()
        .with_max_level(if verbose { Level::DEBUG } else { Level::INFO })
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .with_target(false)
        .with_level(false)
        .without_time()
        .init();
    let result = match command {
        Command::Run(args) => run::run(&args),
        Command::Bench(args) => bench::bench(&args),
        Command::Logits(args) => logits::logits(&args),
        Command::Tokenize(args) => text::tokenize(&args),
        Command::Inspect(args) => inspect::inspect(&args),
        Command::Perplexity(args) => logits::perplexity(&args),
    };
    match result {
        Err(error) if !reader_left(&error) => {
            writeln!(io::stderr(), "error: {error}").ok();
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Whether standard output was closed, as by `| head`. That is the reader's choice, not a failure.
fn reader_left(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<io::Error>();
    error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
