//! A tensor as a file holds it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;

use rorqual_ops::{Bytes, Format, Stored};

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Real(Format),
    I32,
    I64,
    /// A type that is refused if a model asks for the tensor.
    Other(String),
}

impl Kind {
    pub fn name(&self) -> &str {
        match self {
            Self::Real(format) => format.name(),
            Self::I32 => "I32",
            Self::I64 => "I64",
            Self::Other(name) => name,
        }
    }
}

pub struct Tensor {
    pub kind: Kind,
    /// In values, slowest axis first. It agrees with the lengths of `stored`.
    pub shape: Vec<usize>,
    pub stored: Stored,
}

impl Tensor {
    pub fn new(kind: Kind, shape: Vec<usize>, values: Bytes) -> Self {
        static NO_SCALES: std::sync::LazyLock<Bytes> = std::sync::LazyLock::new(Bytes::default);
        let scales = NO_SCALES.clone();
        Self {
            kind,
            shape,
            stored: Stored { values, scales },
        }
    }

    pub fn has_scales(&self) -> bool {
        !self.stored.scales.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.stored.values.len() + self.stored.scales.len()
    }
}

/// By the names in the files.
pub type Tensors = HashMap<String, Tensor>;

pub fn insert(tensors: &mut Tensors, file: &Path, name: String, tensor: Tensor) -> Result<()> {
    match tensors.entry(name) {
        Entry::Vacant(place) => {
            place.insert(tensor);
            Ok(())
        }
        Entry::Occupied(taken) => {
            let name = taken.key();
            let problem = format!("tensor {name} is there twice. Keep one model's files together");
            Err(Error::refused(file, problem))
        }
    }
}
