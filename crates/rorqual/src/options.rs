//! How to open a model.

use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rorqual_chat::Release;
use rorqual_engine::{CacheDir, Demand, Draft, Fit, Settings};
use rorqual_ops::{MAX_DECODE_ROWS, Precision};

use crate::Device;

/// How to open a model.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Where it runs.
    pub device: Device,
    /// Threads of the CPU back end.
    pub threads: Option<usize>,
    /// The longest sequence. By default the model's own, or what fits.
    pub context: Option<usize>,
    /// The tuned path, or f32 throughout.
    pub precision: Precision,
    /// Bytes for weights, caches and scratch. By default what the device can safely give.
    /// A model that needs more keeps only some of its experts there.
    pub memory: Option<u64>,
    /// Where a GPU keeps only some experts, the percentage that the CPU computes in decode. By
    /// default the fastest is found at load.
    pub cpu_experts: Option<u8>,
    /// Which of DeepSeek's releases this is, where its files mislead.
    pub release: Option<Release>,
    /// When to draft. It never changes a reply.
    pub draft: Draft,
    /// A drafter's GGUF file. By default, one in the model's own files or beside them.
    pub drafter: Option<PathBuf>,
    /// Makes room for many requests at once, for [`crate::Model::into_scheduler`].
    pub serving: Option<Serving>,
}

/// How many requests to take, and where to keep their prefixes.
#[derive(Clone, Debug)]
pub struct Serving {
    /// Requests that run at once. There are fewer if memory is short.
    pub sequences: usize,
    /// Requests that may wait beyond those.
    pub queue: usize,
    /// Where the prefix cache is kept for later starts.
    pub cache_dir: Option<PathBuf>,
    /// The most that it may take there.
    pub cache_dir_bytes: u64,
}

impl Default for Serving {
    fn default() -> Self {
        Self {
            sequences: 32,
            queue: Settings::default().queue,
            cache_dir: None,
            cache_dir_bytes: 32 << 30,
        }
    }
}

impl Options {
    /// What an engine must have room for.
    pub fn demand(&self) -> Demand {
        let sequences = self.serving.as_ref().map_or(1, |it| it.sequences);
        Demand {
            context: self.context,
            memory: self.memory,
            host_memory: None,
            cpu_percent: self.cpu_experts,
            sequences,
            tokens: None,
            decode_rows: sequences.saturating_mul(2).max(MAX_DECODE_ROWS),
            elastic: self.serving.is_some(),
        }
    }

    /// `sources` are the paths of the model and of any drafter.
    pub(crate) fn settings(&self, fit: &Fit, sources: &[&Path]) -> Settings {
        let mut settings = Settings {
            draft: self.draft,
            expect_edits: self.serving.is_some(),
            snapshot_bytes: fit.snapshots,
            ..Settings::default()
        };
        if let Some(serving) = &self.serving {
            settings.queue = serving.queue;
            settings.cache_dir = serving.cache_dir.clone().map(|path| CacheDir {
                path,
                bytes: serving.cache_dir_bytes,
                identity: identity(sources),
            });
        }
        settings
    }
}

/// Changes whenever a file of the model does, or this program, whose kernels decide the rounding.
/// Hashing the weights would take minutes, and no write leaves a file's change time as it was.
fn identity(sources: &[&Path]) -> String {
    let files = sources.iter().flat_map(|source| files_of(source));
    let mut identity = env!("CARGO_PKG_VERSION").to_owned();
    for file in files.chain(std::env::current_exe()) {
        if let Ok(found) = file.metadata() {
            let changed = (found.ctime(), found.ctime_nsec());
            write!(identity, " {:?}", (found.ino(), found.len(), changed)).ok();
        }
    }
    identity
}

/// A folder's weights and settings, or a GGUF file and the other shards of its set.
fn files_of(source: &Path) -> Vec<PathBuf> {
    let source = std::path::absolute(source).unwrap_or_default();
    let set = |path: &Path| {
        let (numbered, _) = path.to_str()?.rsplit_once("-of-")?;
        Some(numbered.rsplit_once('-')?.0.to_owned())
    };
    let is_folder = source.is_dir();
    let is_part = |path: &PathBuf| match path.extension().and_then(|it| it.to_str()) {
        Some("safetensors" | "json") if is_folder => true,
        Some("gguf") if set(path).is_some() && set(path) == set(&source) => true,
        _ => *path == source,
    };
    let folder = source.ancestors().nth(usize::from(!is_folder));
    let entries = folder.into_iter().flat_map(Path::read_dir).flatten();
    let paths = entries.flatten().map(|entry| entry.path());
    let mut files: Vec<PathBuf> = paths.filter(is_part).collect();
    files.sort();
    files
}

#[cfg(test)]
mod tests {
    use super::identity;

    #[test]
    fn the_identity_follows_the_files_of_the_model_alone() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text| std::fs::write(folder.path().join(name), text).unwrap();
        let names = [
            "a-00001-of-00002.gguf",
            "a-00002-of-00002.gguf",
            "b.gguf",
            "config.json",
        ];
        names.iter().for_each(|name| write(name, "old"));
        let sources = [names[0], names[2], ""].map(|name| folder.path().join(name));
        let identities = || sources.each_ref().map(|source| identity(&[source]));
        for (name, affected) in [(names[1], 0), (names[2], 1), (names[3], 2), ("log", 3)] {
            let before = identities();
            write(name, "newer");
            for (index, (old, new)) in before.iter().zip(identities()).enumerate() {
                assert_eq!(*old != new, index == affected, "{name}");
            }
        }
    }
}
