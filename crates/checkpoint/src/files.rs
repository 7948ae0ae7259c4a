//! Opening files, and the names of shards.

use std::fs::File;
use std::path::{Path, PathBuf};

use rorqual_ops::Bytes;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// What may be named as a model.
pub const MODEL_KINDS: &str = "a model is a .gguf file, a folder of safetensors with its \
    config.json, or a Hugging Face name such as owner/name";

/// Several times the largest tokenizer or index.
const MAX_TEXT_BYTES: usize = 128 << 20;

/// Maps a file that must have contents of its own.
pub fn map(path: &Path) -> Result<Bytes> {
    // Opening a pipe would wait for a writer.
    let metadata = path.metadata().map_err(Error::io(path))?;
    if !metadata.is_file() {
        return Err(Error::refused(path, "this is not a regular file"));
    }
    if metadata.len() == 0 {
        return Err(Error::damaged(path, "it is empty"));
    }
    let file = File::open(path).map_err(Error::io(path))?;
    // SAFETY: the mapping is read-only. As with every program that maps its weights, nobody
    // may change the file while it is in use.
    let bytes = unsafe { memmap2::Mmap::map(&file) }.map_err(Error::io(path))?;
    if bytes.starts_with(b"version https://git-lfs") {
        let problem = "this is a Git LFS pointer, not the file itself. Run `git lfs pull`";
        return Err(Error::refused(path, problem));
    }
    let start = bytes[..bytes.len().min(256)].to_ascii_lowercase();
    let start = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start);
    let is_start = |tag: &&str| start.trim_ascii_start().starts_with(tag.as_bytes());
    if ["<!doctype html", "<html"].iter().any(is_start) {
        let problem =
            "this is a web page, not the file itself. Download it again, by its direct link";
        return Err(Error::refused(path, problem));
    }
    Ok(Bytes::mapped(bytes, path))
}

/// A UTF-8 file, without the byte order mark and carriage returns that an editor may have added.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = map(path)?;
    if bytes.len() > MAX_TEXT_BYTES {
        let megabytes = bytes.len() / 1_000_000;
        let problem =
            format!("at {megabytes} MB this is too large to be the text that it should be");
        return Err(Error::refused(path, problem));
    }
    let text = str::from_utf8(&bytes)
        .map_err(|_| Error::refused(path, "this is not UTF-8 text. Save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|cause| {
        let remedy = crate::error::download_again(path);
        Error::refused(path, format!("{cause}. {remedy}, or correct it"))
    })
}

/// The files in `folder` with this extension, in order. Hidden ones, such as the `._` twins that
/// macOS leaves on other file systems, are left out.
pub fn with_extension(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in folder.read_dir().map_err(Error::io(folder))? {
        let entry = entry.map_err(Error::io(folder))?;
        let hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        if !hidden && entry.path().extension() == Some(extension.as_ref()) {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

/// A name of the form `STEM-00002-of-00003.EXTENSION`.
pub struct ShardName<'a> {
    pub stem: &'a str,
    pub count: usize,
    extension: &'a str,
    digits: usize,
}

impl<'a> ShardName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (name, extension) = name.rsplit_once('.')?;
        let (name, count) = name.rsplit_once("-of-")?;
        let (stem, number) = name.rsplit_once('-')?;
        let (digits, count) = (count.len(), count.parse::<u16>().ok()?);
        (1..=count).contains(&number.parse().ok()?).then_some(Self {
            stem,
            count: count.into(),
            extension,
            digits,
        })
    }

    /// The name of every shard of the set, in order.
    pub fn all(&self) -> Vec<String> {
        let Self {
            stem,
            count,
            extension,
            digits,
        } = *self;
        let name = |number| format!("{stem}-{number:05}-of-{count:0digits$}.{extension}");
        (1..=count).map(name).collect()
    }
}

/// Refuses a set with a shard missing, before any is read.
pub fn require_shards(paths: &[PathBuf]) -> Result<()> {
    let missing: Vec<_> = paths.iter().filter(|path| !path.exists()).collect();
    let Some(first) = missing.first() else {
        return Ok(());
    };
    let problem = format!(
        "this shard is missing ({} of {} are there). Download the rest into the same folder",
        paths.len() - missing.len(),
        paths.len()
    );
    Err(Error::refused(first, problem))
}
