//! A folder of safetensors with its `config.json`.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use rorqual_ops::{FP8_TILE, Format};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::Deserialize;

use crate::files::{self, MODEL_KINDS, ShardName};
use crate::settings::keys::Keys;
use crate::tensor::{self, Kind, Tensor, Tensors};
use crate::{Error, Result, Settings};

pub const CONFIG: &str = "config.json";
pub const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

pub fn open(folder: &Path) -> Result<(Keys, Tensors)> {
    if !folder.join(CONFIG).exists() {
        let remedy = match files::with_extension(folder, "gguf")?.first() {
            Some(file) => format!("name a file in it, such as {}", file.display()),
            None => MODEL_KINDS.to_owned(),
        };
        let problem = format!("this folder has no {CONFIG}; {remedy}");
        return Err(Error::refused(folder, problem));
    }
    let keys = config(&folder.join(CONFIG))?;
    let mut tensors = Tensors::new();
    for shard in shards(folder)? {
        read_shard(&shard, &mut tensors)?;
    }
    attach_scales(&mut tensors);
    Ok((keys, tensors))
}

/// Reads a `config.json`, and refuses it unless its model can be run.
pub fn config(path: &Path) -> Result<Keys> {
    let keys = Keys::of_json(path)?;
    Settings::read(&keys)?;
    Ok(keys)
}

/// The shards that an index names, each with whether the language model needs it.
pub fn indexed_shards(index: &Path) -> Result<BTreeMap<String, bool>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let mut shards = BTreeMap::new();
    for (tensor, shard) in files::read_json::<Index>(index)?.weight_map {
        let optional = tensor.starts_with("mtp.") || tensor.starts_with("vision");
        *shards.entry(shard).or_default() |= !optional;
    }
    Ok(shards)
}

fn shards(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join(SINGLE).exists() {
        return Ok(vec![folder.join(SINGLE)]);
    }
    let paths = if folder.join(INDEX).exists() {
        indexed_shards(&folder.join(INDEX))?
            .into_iter()
            .map(|(name, needed)| (folder.join(name), needed))
            .filter_map(|(path, needed)| (needed || path.exists()).then_some(path))
            .collect()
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

fn read_shard(path: &Path, tensors: &mut Tensors) -> Result<()> {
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
    for (name, info) in metadata.tensors() {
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
        let tensor = Tensor::new(kind, info.shape.clone(), values);
        tensor::insert(tensors, path, name, tensor)?;
    }
    Ok(())
}

/// Joins each `NAME.weight` to its scales. The two may lie in different shards.
fn attach_scales(tensors: &mut Tensors) {
    let matrix_of = |scales: &str| {
        let stem = scales.strip_suffix(".scale");
        let stem = stem.or_else(|| scales.strip_suffix(".weight_scale_inv"))?;
        Some(format!("{stem}.weight"))
    };
    let all_scales: Vec<_> = tensors
        .extract_if(|name, _| matrix_of(name).is_some())
        .collect();
    for (name, scales) in all_scales {
        let matrix = matrix_of(&name).and_then(|name| tensors.get_mut(&name));
        let Some(matrix) = matrix.filter(|matrix| !matrix.has_scales()) else {
            tensors.insert(name, scales);
            continue;
        };
        matrix.kind = match scaled_format(matrix, &scales) {
            Some((format, shape)) => {
                matrix.shape = shape.into();
                Kind::Real(format)
            }
            None => Kind::Other(format!(
                "{} {:?} with scales {} {:?}",
                matrix.kind.name(),
                matrix.shape,
                scales.kind.name(),
                scales.shape
            )),
        };
        matrix.stored.scales = scales.stored.values;
    }
}

/// The format and true shape of a scaled matrix. Configs do not tell these reliably.
fn scaled_format(matrix: &Tensor, scales: &Tensor) -> Option<(Format, [usize; 2])> {
    let [rows, bytes] = matrix.shape[..] else {
        return None;
    };
    let tiles = [rows.div_ceil(FP8_TILE), bytes.div_ceil(FP8_TILE)];
    let block = Format::Fp4.block_bytes();
    let (format, columns, scale_shape) = match (matrix.kind.name(), scales.kind.name()) {
        ("F8_E4M3", "F8_E8M0") => (Format::Fp8, bytes, tiles),
        ("F8_E4M3", "F32") => (Format::Fp8F32Scales, bytes, tiles),
        ("I8" | "U8", "F8_E8M0") if bytes % block == 0 => {
            (Format::Fp4, bytes.checked_mul(2)?, [rows, bytes / block])
        }
        _ => return None,
    };
    (scales.shape == scale_shape).then_some((format, [rows, columns]))
}
