//! Text from files and pipes, and the `tokenize` command.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use rorqual::Tokenizer;
use rorqual_checkpoint::TokenizerSource;
use rorqual_checkpoint::hub::Part;
use rorqual_engine::Size;

use crate::progress;

/// Many times any context.
const LONGEST_INPUT: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct TokenizeArgs {
    /// A .gguf file, a folder with a tokenizer.json, or a Hugging Face name
    model: PathBuf,
}

pub fn tokenize(args: &TokenizeArgs) -> Result<()> {
    let path = progress::fetch(&args.model, Part::Tokenizer)?;
    let tokenizer = Tokenizer::load(&TokenizerSource::open(&path)?)?;
    let ids = tokenizer.encode(&read_stdin()?)?;
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&ids)?)?)
}

pub fn read_stdin() -> Result<String> {
    read(io::stdin(), "standard input")
}

pub fn read_file(path: &Path) -> Result<String> {
    let name = path.display().to_string();
    let file = File::open(path).map_err(|cause| unreadable(&name, &cause))?;
    read(file, &name)
}

/// For prose, whose meaning does not depend on the system that saved it.
pub fn with_unix_lines(text: &str) -> String {
    text.replace("\r\n", "\n")
}

fn read(source: impl Read, name: &str) -> Result<String> {
    let mut bytes = Vec::new();
    let read = source.take(LONGEST_INPUT + 1).read_to_end(&mut bytes);
    ensure!(
        read.map_err(|cause| unreadable(name, &cause))? as u64 <= LONGEST_INPUT,
        "{name} is longer than {}; use a shorter input",
        Size(LONGEST_INPUT)
    );
    let text = str::from_utf8(&bytes)
        .map_err(|cause| anyhow!("{name} is not UTF-8 text ({cause}); save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn unreadable(name: &str, cause: &io::Error) -> anyhow::Error {
    anyhow!("cannot read {name}: {cause}; check the path")
}
