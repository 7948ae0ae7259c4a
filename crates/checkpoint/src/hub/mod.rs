//! Models by their Hugging Face names, through the cache that other hub clients share.

mod client;
mod download;
mod name;

use std::path::{Path, PathBuf};

use hf_hub::{Cache, Repo};

use self::client::{Client, RemoteFile};
use self::download::Download;
use self::name::Name;
use crate::safetensors::{self, CONFIG, INDEX, SINGLE};
use crate::{Error, Result, text};

/// The path to give [`crate::Checkpoint::open`]: `model` itself, unless it is no local path and
/// reads as `owner/name` or `owner/name:TAG`. That is downloaded if the cache lacks it.
pub fn resolve(model: &str) -> Result<PathBuf> {
    if Path::new(model).exists() || Name::parse(model).is_none() {
        return Ok(model.into());
    }
    Hub::from_env()?.fetch(model)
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
        let standard = home.map(|home| Cache::new(home.join("hub")));
        let cache = path("HF_HUB_CACHE").or_else(|| Some(standard.as_ref()?.path().clone()));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let yes = |value: String| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase());
        let token = variable("HF_TOKEN").map(|token| token.trim().to_owned());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: cache.ok_or_else(|| Error::refused("~".as_ref(), "not found. Set HF_HOME"))?,
            token: token.or_else(|| standard?.token()),
            offline: variable("HF_HUB_OFFLINE").is_some_and(yes),
        })
    }

    /// The folder or first GGUF file of a model. If the cache has all of it, no request is made.
    pub fn fetch(&self, model: &str) -> Result<PathBuf> {
        let failed = |problem: String| Error::Download {
            model: model.to_owned(),
            problem,
        };
        let name = Name::parse(model).ok_or_else(|| failed("write it as owner/name".into()))?;
        let repository = Repo::model(name.repository.to_owned());
        let folder = self.cache.join(repository.folder_name());
        if let Some(path) = cached(&folder, name) {
            return Ok(path);
        }
        if self.offline {
            return Err(failed(
                "it is not in the cache, and HF_HUB_OFFLINE is set".into(),
            ));
        }

        let client = Client::connect(self, name.repository).map_err(failed)?;
        let files = client.files().map_err(failed)?;
        let download = Download {
            model,
            client,
            folder,
            locks: self.cache.join(".locks").join(repository.folder_name()),
        };
        let find = |path: &str| files.iter().find(|file| file.path == path);
        let fetch = |paths: &[String]| {
            let absent = |path| failed(format!("the repository has no {path}"));
            let listed = paths
                .iter()
                .map(|path| find(path).ok_or_else(|| absent(path)));
            download.fetch(&listed.collect::<Result<Vec<&RemoteFile>>>()?)
        };
        let weights = [SINGLE, INDEX]
            .into_iter()
            .find(|path| find(path).is_some());
        let path = if let (None, Some(weights)) = (name.tag, weights) {
            let snapshot = download.snapshot();
            fetch(&[CONFIG.into()])?;
            safetensors::config(&snapshot.join(CONFIG))?;
            // The weights come last, so that a folder which has them all is whole.
            let small = text::FILES.into_iter().filter(|path| find(path).is_some());
            let index = (weights == INDEX).then_some(INDEX);
            fetch(&small.chain(index).map(String::from).collect::<Vec<_>>())?;
            fetch(&needed_shards(&snapshot)?)?;
            snapshot
        } else {
            let shards = name.pick_gguf(files.iter().map(|file| &*file.path));
            let shards = shards.map_err(failed)?;
            fetch(&shards)?;
            download.snapshot().join(&shards[0])
        };
        let cache = Cache::new(self.cache.clone()).repo(repository);
        let marked = cache.create_ref(&download.client.commit);
        marked.map_err(Error::io(&download.folder))?;
        Ok(path)
    }
}

fn needed_shards(snapshot: &Path) -> Result<Vec<String>> {
    if snapshot.join(SINGLE).exists() || !snapshot.join(INDEX).exists() {
        return Ok(vec![SINGLE.into()]);
    }
    let shards = safetensors::indexed_shards(&snapshot.join(INDEX))?.into_iter();
    Ok(shards
        .filter(|shard| shard.1)
        .map(|shard| shard.0)
        .collect())
}

/// The model, if the repository's folder in the cache has every file of it.
fn cached(folder: &Path, name: Name) -> Option<PathBuf> {
    let commit = std::fs::read_to_string(folder.join("refs/main")).ok()?;
    let snapshot = folder.join("snapshots").join(commit.trim());
    let has = |path: &str| snapshot.join(path).exists();
    if name.tag.is_none() && has(CONFIG) {
        let shards = needed_shards(&snapshot).ok()?;
        let whole = has(text::TOKENIZER) && shards.iter().all(|shard| has(shard));
        return whole.then_some(snapshot);
    }
    let files = files_under(&snapshot);
    let relative = files
        .iter()
        .filter_map(|file| file.strip_prefix(&snapshot).ok()?.to_str());
    let shards = name.pick_gguf(relative).ok()?;
    let whole = shards.iter().all(|shard| has(shard));
    whole.then(|| snapshot.join(&shards[0]))
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let files = entries.flat_map(|entry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => files_under(&entry.path()),
        _ => vec![entry.path()],
    });
    files.collect()
}
