//! GGUF files, whole or split.

mod dialects;
mod header;
mod types;

use std::path::{Path, PathBuf};

use rorqual_ops::Bytes;

use self::header::{Entry, Header};
use crate::files::{self, ShardName};
use crate::settings::keys::Keys;
use crate::tensor::{Tensor, Tensors};
use crate::{Error, Result, sidecar};

const DEFAULT_ALIGNMENT: usize = 32;

/// The architectures of llama.cpp's DSpark files and of ds4's MTP file.
pub const DFLASH: &str = "dflash";
const DS4_MTP: &str = "deepseek4_mtp_support";

pub fn open(path: &Path) -> Result<(Keys, Tensors)> {
    let mut shards = shards(path)?;
    let mut keys = take_keys(&mut shards);
    if !has_drafter_architecture(&keys) {
        keys.family()?;
    }
    let mut tensors = Tensors::default();
    for shard in shards {
        let all = shard.tensors()?;
        tensors.add(&shard.path, all)?;
    }
    dialects::attach_scales(&mut tensors);
    if !is_drafter(&keys, &tensors) {
        dialects::settle(&mut keys, &tensors)?;
    }
    Ok((keys, tensors))
}

pub fn has_drafter_architecture(keys: &Keys) -> bool {
    [DFLASH, DS4_MTP].contains(&keys.architecture())
}

/// Whether these files hold a drafter and no model. llama.cpp's MTP files have the model's
/// architecture, and only the block after its last.
pub fn is_drafter(keys: &Keys, tensors: &Tensors) -> bool {
    let names = || tensors.iter().map(|(key, _)| key);
    let has_first = || names().any(|key| key.starts_with("layers.0."));
    has_drafter_architecture(keys) || !has_first() && names().any(|key| key.ends_with(".eh_proj"))
}

/// The settings alone.
pub fn metadata(path: &Path) -> Result<Keys> {
    Ok(take_keys(&mut shards(path)?))
}

/// Only the first shard has the settings. It may have no tensors.
fn take_keys(shards: &mut [Shard]) -> Keys {
    let first = &mut shards[0];
    Keys::of_gguf(&first.path, std::mem::take(&mut first.header.metadata))
}

/// Refuses a file whose first bytes already show that it cannot be run.
pub fn check_start(name: &Path, start: &[u8]) -> Result<()> {
    let header = match Header::parse(name, start) {
        // The header may well be longer than `start`.
        Err(Error::Damaged { .. }) => return Ok(()),
        header => header?,
    };
    if header.integer("split.no").unwrap_or(0) == 0 {
        let keys = Keys::of_gguf(name, header.metadata);
        if !(has_drafter_architecture(&keys) && sidecar::is_marked(&name.to_string_lossy())) {
            keys.family()?;
        }
    }
    let check = |entry| types::kind(name, entry).map(drop);
    header.entries.iter().try_for_each(check)
}

struct Shard {
    path: PathBuf,
    file: Bytes,
    header: Header,
    alignment: usize,
}

/// The whole set that `path` belongs to, in order. It is never empty.
fn shards(path: &Path) -> Result<Vec<Shard>> {
    if !path.exists() {
        let problem = format!("no such file or folder; {}", files::MODEL_KINDS);
        return Err(Error::refused(path, problem));
    }
    let named = Shard::open(path)?;
    let count = named.header.integer("split.count").unwrap_or(1);
    if count <= 1 {
        return Ok(vec![named]);
    }
    let set = path.to_str().and_then(ShardName::parse);
    let Some(set) = set.filter(|set| set.count == count) else {
        let problem = format!(
            "this is one of {count} shards, and the others cannot be found from its name. \
             Name them like model-00001-of-{count:05}.gguf"
        );
        return Err(Error::refused(path, problem));
    };
    let paths: Vec<_> = set.all().into_iter().map(PathBuf::from).collect();
    files::require_shards(&paths)?;
    let open = |(index, path): (usize, &PathBuf)| {
        let shard = Shard::open(path)?;
        let place = ["split.no", "split.count"].map(|key| shard.header.integer(key));
        if place != [Some(index), Some(count)] {
            let problem = format!("it does not hold shard {} of {count}", index + 1);
            return Err(Error::damaged(path, problem));
        }
        Ok(shard)
    };
    paths.iter().enumerate().map(open).collect()
}

impl Shard {
    fn open(path: &Path) -> Result<Self> {
        let file = files::map(path)?;
        let header = Header::parse(path, &file)?;
        let alignment = header.integer("general.alignment");
        Ok(Self {
            path: path.to_owned(),
            alignment: alignment.unwrap_or(DEFAULT_ALIGNMENT),
            header,
            file,
        })
    }

    fn tensors(&self) -> Result<Vec<Tensor>> {
        let (path, file, header, alignment) =
            (&self.path, &self.file, &self.header, self.alignment);
        let damaged = |problem| Error::damaged(path, problem);
        if !alignment.is_power_of_two() {
            return Err(damaged(format!("its alignment is {alignment}")));
        }
        let data = header.length.next_multiple_of(alignment);
        let mut entries: Vec<&Entry> = header.entries.iter().collect();
        entries.sort_by_key(|entry| entry.offset);
        let (mut end, mut tensors) = (data, Vec::new());
        for (index, entry) in entries.iter().enumerate() {
            let name = &entry.name;
            let start = data.saturating_add(entry.offset);
            let room = match entries.get(index + 1) {
                Some(next) => next.offset - entry.offset,
                None => file.len().saturating_sub(start),
            };
            let (kind, length) = types::kind_and_length(path, entry, room, alignment)?;
            if start < end || start % alignment != 0 {
                return Err(damaged(format!("tensor {name} is out of place")));
            }
            end = start.saturating_add(length);
            let values = file.slice(start..end).ok_or_else(|| {
                let length = file.len();
                damaged(format!(
                    "it is cut short at {length} bytes, and tensor {name} ends at {end}"
                ))
            })?;
            tensors.push(Tensor::new(name.clone(), kind, entry.shape.clone(), values));
        }
        Ok(tensors)
    }
}
