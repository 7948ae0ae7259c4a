//! Tensors as files hold them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::path::Path;

use rorqual_ops::{Bytes, Format, Stored};

use crate::{Error, Result, spelling};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Real(Format),
    I32,
    I64,
    /// A type that is refused if a model asks for the tensor.
    Other(String),
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Real(format) => format.fmt(f),
            Self::I32 => f.write_str("I32"),
            Self::I64 => f.write_str("I64"),
            Self::Other(name) => f.write_str(name),
        }
    }
}

pub struct Tensor {
    /// As the file spells it.
    pub name: String,
    pub kind: Kind,
    /// In values, slowest axis first. It agrees with the lengths of `stored`, taken as one matrix
    /// whose columns are the last axis.
    pub shape: Vec<usize>,
    pub stored: Stored,
}

impl Tensor {
    pub fn new(name: String, kind: Kind, shape: Vec<usize>, values: Bytes) -> Self {
        Self {
            name,
            kind,
            shape,
            stored: Stored {
                values,
                ..Stored::default()
            },
        }
    }

    pub fn bytes(&self) -> usize {
        self.stored.values.len() + self.stored.scales.len() + self.stored.biases.len()
    }

    /// Its type and shape, for a message.
    pub fn describe(&self) -> String {
        format!("{} {:?}", self.kind, self.shape)
    }
}

/// The tensors of some files, found by any spelling of their names.
#[derive(Default)]
pub struct Tensors {
    by_key: HashMap<String, Tensor>,
    /// As the files list them, where scales are tensors of their own.
    pub count: usize,
    pub bytes: u64,
}

impl Tensors {
    /// Adds `tensors`, which are views of the file at `path`.
    pub fn add(&mut self, path: &Path, tensors: Vec<Tensor>) -> Result<()> {
        for tensor in tensors {
            self.count += 1;
            self.bytes += tensor.bytes() as u64;
            match self.by_key.entry(spelling::key(&tensor.name)) {
                Entry::Vacant(place) => place.insert(tensor),
                Entry::Occupied(_) => {
                    let name = tensor.name;
                    let problem =
                        format!("tensor {name} is there twice. Keep one model's files together");
                    return Err(Error::refused(path, problem));
                }
            };
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.by_key.get(&spelling::key(name))
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// Each tensor with its [`spelling::key`].
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.by_key.iter().map(|(key, tensor)| (&**key, tensor))
    }

    /// Takes each tensor `NAME.suffix` out of the list, and hands it to `join` with its matrix
    /// `NAME.weight`. The two may lie in different shards.
    pub fn attach(&mut self, suffix: &str, mut join: impl FnMut(&mut Tensor, Tensor)) {
        let has_suffix = |key: &String, _: &mut Tensor| key.ends_with(suffix);
        let parts: Vec<_> = self.by_key.extract_if(has_suffix).collect();
        for (key, part) in parts {
            match self.by_key.get_mut(&key[..key.len() - suffix.len()]) {
                Some(matrix) => join(matrix, part),
                None => drop(self.by_key.insert(key, part)),
            }
        }
    }
}
