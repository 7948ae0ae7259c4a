//! Model files to named tensors and settings. Every dialect and quirk ends here.
//!
//! A [`Checkpoint`] is a folder of safetensors or a GGUF file, mapped and never converted.
//! Whichever it is, a model sees one [`Settings`] struct for its family and asks [`Weights`]
//! for tensors by one set of names, which are llama.cpp's.

mod error;
mod files;
mod gguf;
pub mod hub;
mod names;
mod safetensors;
mod settings;
mod tensor;
mod text;
mod weights;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use error::{Error, Result};
pub use files::read_text;
pub use settings::*;
pub use text::{GgufVocabulary, Sampling, TextAssets, TokenizerSource};
pub use weights::{Reading, Weights};

use settings::keys::{Dialect, Keys};
use tensor::Tensors;

/// The mapped files of one model.
pub struct Checkpoint {
    path: PathBuf,
    keys: Keys,
    family: Family,
    settings: Settings,
    tensors: Tensors,
}

/// What the files hold, drafter and vision tensors included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    /// As the files spell it, such as `deepseek_v4` or `deepseek4`.
    pub architecture: String,
    pub tensors: usize,
    pub bytes: u64,
    /// Scales count towards the format of their matrix.
    pub bytes_by_format: BTreeMap<String, u64>,
}

impl Checkpoint {
    /// Opens a folder of safetensors, or a GGUF file that may be any shard of a split set.
    /// Only headers are read.
    pub fn open(path: &Path) -> Result<Self> {
        let (keys, tensors) = if path.is_dir() {
            safetensors::open(path)?
        } else {
            gguf::open(path)?
        };
        Ok(Self {
            path: path.to_owned(),
            family: keys.family()?,
            settings: Settings::read(&keys)?,
            keys,
            tensors,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn family(&self) -> Family {
        self.family
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn summary(&self) -> Summary {
        let mut bytes_by_format = BTreeMap::new();
        for tensor in self.tensors.values() {
            *bytes_by_format.entry(tensor.kind.name()).or_default() += tensor.bytes() as u64;
        }
        let scales = self.tensors.values().filter(|tensor| tensor.has_scales());
        Summary {
            architecture: self.keys.architecture().to_owned(),
            tensors: self.tensors.len() + scales.count(),
            bytes: bytes_by_format.values().sum(),
            bytes_by_format: bytes_by_format
                .into_iter()
                .map(|(name, bytes)| (name.to_owned(), bytes))
                .collect(),
        }
    }

    /// What is needed to turn text into this model's tokens.
    pub fn text(&self) -> Result<TextAssets> {
        match self.keys.dialect() {
            Dialect::Config => TextAssets::of_folder(&self.path, &self.keys),
            Dialect::Gguf => TextAssets::of_gguf(&self.keys),
        }
    }
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Checkpoint({})", self.path.display())
    }
}
