//! A folder of safetensors with its `config.json`.

mod config;
mod scales;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use rorqual_ops::Format;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::Deserialize;

pub use self::config::{read as config, table_files};
use crate::files::{self, MODEL_KINDS, ShardName};
use crate::settings::keys::Keys;
use crate::tensor::{Kind, Tensor, Tensors};
use crate::{Error, Result, spelling};

pub const CONFIG: &str = "config.json";
pub const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

/// A key that is set if the folder lacks a shard of its drafter.
pub const PARTIAL_DRAFTER: (&str, &str) = ("rorqual_partial_drafter", "");

/// What a shard is needed for, least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Images,
    Drafting,
    Text,
}

pub fn open(folder: &Path) -> Result<(Keys, Tensors)> {
    if !folder.join(CONFIG).exists() {
        let ggufs = files::with_extension(folder, "gguf")?;
        let is_model = |file: &&PathBuf| {
            let name = file.file_name().unwrap_or_default();
            !crate::sidecar::is_marked(&name.to_string_lossy())
        };
        let remedy = match ggufs.iter().find(is_model) {
            Some(file) => format!("name a file in it, such as {}", file.display()),
            None => MODEL_KINDS.to_owned(),
        };
        let problem = format!("this folder has no {CONFIG}; {remedy}");
        return Err(Error::refused(folder, problem));
    }
    let mut keys = config(&folder.join(CONFIG))?;
    let shards = shards(folder, &mut keys)?;
    let mut tensors = Tensors::default();
    for path in &shards {
        tensors.add(path, read_shard(path)?)?;
    }
    // These are shards of the original release, of which only the tables count.
    let tables = table_files(&keys)?.into_iter().map(|it| folder.join(it));
    for path in tables.filter(|path| !shards.contains(path)) {
        files::require_shards(std::slice::from_ref(&path))?;
        let mut all = read_shard(&path)?;
        all.retain(|tensor| tensor.name.contains(".engram.embed."));
        tensors.add(&path, all)?;
    }
    scales::attach(&mut tensors, &config::Groups::read(&keys)?);
    Ok((keys, tensors))
}

/// The shards that an index names.
pub fn indexed_shards(index: &Path, config: &Keys) -> Result<BTreeMap<String, Need>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let layers = config.size("num_hidden_layers")?;
    let mut shards = BTreeMap::new();
    for (tensor, shard) in files::read_json::<Index>(index)?.weight_map {
        let most = shards.entry(shard).or_insert(Need::Images);
        if *most == Need::Text {
            continue;
        }
        let key = spelling::key(&tensor);
        let need = if key.starts_with("mtp.") || spelling::layer(&key, "layers") >= Some(layers) {
            Need::Drafting
        } else if ["vision", "aligner.", "image_"]
            .iter()
            .any(|it| key.starts_with(it))
        {
            Need::Images
        } else {
            Need::Text
        };
        *most = need.max(*most);
    }
    Ok(shards)
}

fn shards(folder: &Path, config: &mut Keys) -> Result<Vec<PathBuf>> {
    if folder.join(SINGLE).exists() {
        return Ok(vec![folder.join(SINGLE)]);
    }
    let paths = if folder.join(INDEX).exists() {
        let mut paths = Vec::new();
        for (name, need) in indexed_shards(&folder.join(INDEX), config)? {
            let path = folder.join(name);
            if need == Need::Text || path.exists() {
                paths.push(path);
            } else if need == Need::Drafting {
                config.set(PARTIAL_DRAFTER, true);
            }
        }
        paths
    } else {
        let found = files::with_extension(folder, "safetensors")?;
        let set = found
            .iter()
            .find_map(|path| ShardName::parse(path.to_str()?));
        set.map(|set| set.all().into_iter().map(PathBuf::from).collect())
            .unwrap_or(found)
    };
    if paths.is_empty() {
        let problem = "this folder has no .safetensors files. Download the weights into it";
        return Err(Error::refused(folder, problem));
    }
    files::require_shards(&paths)?;
    Ok(paths)
}

fn read_shard(path: &Path) -> Result<Vec<Tensor>> {
    let file = files::map(path)?;
    let wrong_length = || {
        let length = file.len();
        let problem = format!("its {length} bytes are not the length that its header describes");
        Error::damaged(path, problem)
    };
    let (header, metadata) = SafeTensors::read_metadata(&file).map_err(|cause| match cause {
        _ if file.get(8) != Some(&b'{') => Error::damaged(path, "it has no safetensors header"),
        SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => {
            wrong_length()
        }
        cause => Error::damaged(path, cause.to_string()),
    })?;
    let data = file
        .slice(size_of::<u64>() + header..file.len())
        .ok_or_else(wrong_length)?;
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        let values = data.slice(start..end).ok_or_else(wrong_length)?;
        let kind = match info.dtype {
            Dtype::F32 => Kind::Real(Format::F32),
            Dtype::F16 => Kind::Real(Format::F16),
            Dtype::BF16 => Kind::Real(Format::Bf16),
            Dtype::I32 => Kind::I32,
            Dtype::I64 => Kind::I64,
            other => Kind::Other(other.to_string()),
        };
        Ok(Tensor::new(name, kind, info.shape.clone(), values))
    });
    tensors.collect()
}
