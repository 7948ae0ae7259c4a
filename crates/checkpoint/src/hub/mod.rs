//! Models by their Hugging Face names, through the cache that other hub clients share.

mod checksum;
mod client;
mod download;
mod name;
mod snapshot;

use std::path::{Path, PathBuf};

use self::client::{Client, RemoteFile};
use self::download::Download;
use self::name::Name;
use self::snapshot::Snapshot;
use crate::safetensors::{self, CONFIG, INDEX, Need, SINGLE};
use crate::{Error, Result, text};

/// How much of a model is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Whole,
    /// Its `tokenizer.json`, or else the GGUF that holds the vocabulary.
    Tokenizer,
}

/// Is told how many bytes of a batch of files have arrived, and how many there are.
pub type Progress<'a> = &'a dyn Fn(u64, u64);

/// The path to give [`crate::Checkpoint::open`]: `model` itself, unless it is no local path and
/// reads as `owner/name` or `owner/name:TAG`. That is downloaded if the cache lacks it.
pub fn resolve(model: impl AsRef<Path>) -> Result<PathBuf> {
    resolve_part(model.as_ref(), Part::Whole, &|_, _| {})
}

/// As [`resolve`], for all or part of a model.
pub fn resolve_part(model: &Path, part: Part, progress: Progress) -> Result<PathBuf> {
    match model.to_str().filter(|name| Name::parse(name).is_some()) {
        Some(name) if !model.exists() => Hub::from_env()?.fetch(name, part, progress),
        _ => Ok(model.into()),
    }
}

/// Where models come from, and where they are kept.
pub struct Hub {
    /// Such as `https://huggingface.co`, with no slash at the end.
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
}

impl Hub {
    /// Follows the environment variables of Hugging Face's own client.
    pub fn from_env() -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| variable(name).map(PathBuf::from);
        let caches =
            || path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let cache = path("HF_HUB_CACHE").or_else(|| Some(home.as_ref()?.join("hub")));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let yes = |value: String| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase());
        let saved = || std::fs::read_to_string(home?.join("token")).ok();
        let token = variable("HF_TOKEN").or_else(saved);
        let token = token.map(|token| token.trim().to_owned());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: cache.ok_or_else(|| Error::refused("~".as_ref(), "not found. Set HF_HOME"))?,
            token: token.filter(|token| !token.is_empty()),
            offline: variable("HF_HUB_OFFLINE").is_some_and(yes),
        })
    }

    /// The folder or first GGUF file of a model. If the cache has all of it, no request is made.
    pub fn fetch(&self, model: &str, part: Part, progress: Progress) -> Result<PathBuf> {
        let failed = |problem: &str| Error::download(model, problem);
        let name = Name::parse(model).ok_or_else(|| failed("write it as owner/name"))?;
        let folder = self.cache.join(name.folder());
        let newest = Snapshot::newest(&folder);
        let cached = newest.as_ref().and_then(|held| held.find(name, part));
        // Another client may have brought the weights without the chat template or the like.
        let in_use = newest.filter(|_| cached.is_some());
        let is_settled = |path: &PathBuf| {
            let has_text = in_use.as_ref().is_some_and(Snapshot::has_text_files);
            has_text || path.is_file() || part == Part::Tokenizer
        };
        if let Some(path) = cached.clone().filter(is_settled) {
            return Ok(path);
        }

        let revision = in_use.as_ref().map_or("main", |held| &held.commit);
        let fetched = match self.offline {
            true => Err(failed("it is not in the cache, and HF_HUB_OFFLINE is set")),
            false => self.download(model, name, revision, part, progress),
        };
        match (fetched, cached) {
            (Err(error), Some(path)) => {
                tracing::debug!("using what the cache has, since: {error}");
                Ok(path)
            }
            (fetched, _) => fetched,
        }
    }

    fn download(
        &self,
        model: &str,
        name: Name,
        revision: &str,
        part: Part,
        progress: Progress,
    ) -> Result<PathBuf> {
        let failed = |problem| Error::download(model, problem);
        let folder = self.cache.join(name.folder());
        let client = Client::connect(self, name.repository, revision).map_err(failed)?;
        let files = client.files().map_err(failed)?;
        let download = Download {
            model,
            snapshot: Snapshot::at(&folder, &client.commit),
            client,
            folder,
            locks: self.cache.join(".locks").join(name.folder()),
            progress,
        };
        let path = fetch_files(&download, &files, name, part)?;
        // A tokenizer alone must not turn the cache from a commit whose weights it has.
        if part == Part::Whole || Snapshot::newest(&download.folder).is_none() {
            download.snapshot.mark_newest(&download.folder)?;
        }
        Ok(path)
    }
}

/// Fetches those of a repository's `files` that are wanted.
fn fetch_files(
    download: &Download,
    files: &[RemoteFile],
    name: Name,
    part: Part,
) -> Result<PathBuf> {
    let snapshot = &download.snapshot;
    let find = |path: &str| files.iter().find(|file| file.path == path);
    let fetch = |paths: &[String]| {
        let absent = |path| download.failed(format!("the repository has no {path}"));
        let listed = (paths.iter()).map(|path| find(path).ok_or_else(|| absent(path)));
        download.fetch(&listed.collect::<Result<Vec<_>>>()?)
    };
    let has_weights = find(SINGLE).or(find(INDEX)).is_some();
    let is_folder = has_weights || find(text::TOKENIZER).is_some();
    match (name.tag, has_weights) {
        (None, _) if is_folder && part == Part::Tokenizer => fetch(&[text::TOKENIZER.into()])?,
        (None, true) => {
            fetch(&[CONFIG.into()])?;
            safetensors::config(&snapshot.path.join(CONFIG))?;
            let (small, absent): (Vec<_>, _) =
                (text::FILES.into_iter()).partition(|path| find(path).is_some());
            snapshot.mark_absent(&absent)?;
            let others = [INDEX, text::ENGRAM_TOKEN_MAP].into_iter();
            let small = small
                .into_iter()
                .chain(others.filter(|it| find(it).is_some()));
            fetch(&small.map(String::from).collect::<Vec<_>>())?;
            fetch(&snapshot.shards(Need::Drafting)?)?;
        }
        _ => {
            let paths = files.iter().map(|file| &*file.path);
            let shards = name.pick_gguf(paths.clone());
            let shards = shards.map_err(|problem| download.failed(problem))?;
            fetch(&shards)?;
            // The model runs without a drafter, so one that cannot be had is passed over.
            let passed_over = |error: &Error| tracing::warn!("going on without a drafter: {error}");
            if part == Part::Whole {
                let mut drafters = name::drafters(&shards[0], paths).into_iter();
                drafters.any(|shards| fetch(&shards).inspect_err(passed_over).is_ok());
            }
            return Ok(snapshot.path.join(&shards[0]));
        }
    }
    Ok(snapshot.path.clone())
}
