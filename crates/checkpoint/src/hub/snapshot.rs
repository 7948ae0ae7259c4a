//! What the cache holds of one commit of a repository.

use std::fs;
use std::path::{Path, PathBuf};

use super::Part;
use super::name::Name;
use crate::safetensors::{self, CONFIG, INDEX, Need, SINGLE};
use crate::{Error, Result, text};

pub struct Snapshot {
    pub commit: String,
    pub path: PathBuf,
    /// Hub clients leave an empty file here for each that they found the commit to lack.
    absent: PathBuf,
}

impl Snapshot {
    /// `folder` is the repository's.
    pub fn at(folder: &Path, commit: &str) -> Self {
        Self {
            commit: commit.to_owned(),
            path: folder.join("snapshots").join(commit),
            absent: folder.join(".no_exist").join(commit),
        }
    }

    /// The one that was fetched last.
    pub fn newest(folder: &Path) -> Option<Self> {
        let commit = fs::read_to_string(folder.join("refs/main")).ok()?;
        Some(Self::at(folder, commit.trim()))
    }

    pub fn mark_newest(&self, folder: &Path) -> Result<()> {
        let refs = folder.join("refs");
        let marked =
            fs::create_dir_all(&refs).and_then(|()| fs::write(refs.join("main"), &self.commit));
        marked.map_err(Error::io(&refs))
    }

    fn has(&self, file: &str) -> bool {
        self.path.join(file).exists()
    }

    /// The folder or first GGUF file, if the files that `part` cannot do without are here.
    pub fn find(&self, name: Name, part: Part) -> Option<PathBuf> {
        let has_all = |files: &[String]| files.iter().all(|file| self.has(file));
        if name.tag.is_none() && part == Part::Tokenizer && self.has(text::TOKENIZER) {
            return Some(self.path.clone());
        }
        if name.tag.is_none() && self.has(CONFIG) {
            let whole = part == Part::Whole && has_all(&self.shards(Need::Text).ok()?);
            return whole.then(|| self.path.clone());
        }
        let files = files_under(&self.path);
        let relative =
            (files.iter()).filter_map(|file| file.strip_prefix(&self.path).ok()?.to_str());
        let shards = name.pick_gguf(relative).ok()?;
        has_all(&shards).then(|| self.path.join(&shards[0]))
    }

    /// Whether each file that shapes prompts and replies is here, or is known not to exist.
    pub fn has_text_files(&self) -> bool {
        let is_known = |file| self.has(file) || self.absent.join(file).exists();
        text::FILES.into_iter().all(is_known)
    }

    pub fn mark_absent(&self, files: &[&str]) -> Result<()> {
        let mark = |file| fs::write(self.absent.join(file), "");
        let marked =
            fs::create_dir_all(&self.absent).and_then(|()| files.iter().try_for_each(mark));
        marked.map_err(Error::io(&self.absent))
    }

    /// The files of weights that are needed for `least` or more.
    pub fn shards(&self, least: Need) -> Result<Vec<String>> {
        let config = safetensors::config(&self.path.join(CONFIG))?;
        let mut files = safetensors::table_files(&config)?;
        if self.has(SINGLE) || !self.has(INDEX) {
            files.insert(SINGLE.into());
        } else {
            let shards = safetensors::indexed_shards(&self.path.join(INDEX), &config)?.into_iter();
            files.extend(shards.filter_map(|(shard, need)| (need >= least).then_some(shard)));
        }
        Ok(files.into_iter().collect())
    }
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let files = entries.flat_map(|entry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => files_under(&entry.path()),
        _ => vec![entry.path()],
    });
    files.collect()
}
