//! Weights, as views of the bytes that a file holds.

use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use crate::Format;

/// A shared range of bytes, usually of a mapped file. It may start at any address.
#[derive(Clone)]
pub struct Bytes {
    owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
    range: Range<usize>,
    /// The file that `owner` maps.
    path: Option<Arc<Path>>,
}

impl Bytes {
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let range = 0..owner.as_ref().len();
        let owner = Arc::new(owner);
        Self {
            owner,
            range,
            path: None,
        }
    }

    /// `mapping` shows the whole of the file at `path`.
    pub fn mapped(mapping: impl AsRef<[u8]> + Send + Sync + 'static, path: &Path) -> Self {
        Self {
            path: Some(path.into()),
            ..Self::new(mapping)
        }
    }

    /// The file that these bytes are mapped from, and where they start in it.
    pub fn file(&self) -> Option<(&Path, u64)> {
        Some((self.path.as_deref()?, self.range.start as u64))
    }

    /// All that these bytes are a part of, such as the mapped file.
    pub fn whole(&self) -> &[u8] {
        (*self.owner).as_ref()
    }

    /// A part of these bytes, or `None` if `range` reaches past them.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        self.get(range.clone())?;
        Some(Self {
            range: self.range.start + range.start..self.range.start + range.end,
            ..self.clone()
        })
    }
}

/// Reads every page of some mapped bytes, so that no step has to wait for the system to.
pub fn preload(bytes: &[u8]) {
    /// The least of any supported system.
    const PAGE_BYTES: usize = 4096;
    std::hint::black_box(
        bytes
            .iter()
            .step_by(PAGE_BYTES)
            .fold(0, |all, byte| all | byte),
    );
}

impl Default for Bytes {
    fn default() -> Self {
        // A checkpoint has a hundred thousand tensors, most with parts that are empty.
        static EMPTY: LazyLock<Bytes> = LazyLock::new(|| Bytes::new([]));
        EMPTY.clone()
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &(*self.owner).as_ref()[self.range.clone()]
    }
}

impl std::fmt::Debug for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.range.len())
    }
}

/// The bytes of one row-major matrix.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    pub values: Bytes,
    /// Empty unless the format keeps its scales apart.
    pub scales: Bytes,
    /// Empty unless the format is [`Format::Affine`].
    pub biases: Bytes,
}

impl Stored {
    pub fn arrays(&self) -> [&Bytes; 3] {
        [&self.values, &self.scales, &self.biases]
    }
}

/// A `[rows, columns]` matrix, or one such matrix for each expert.
///
/// Back ends know a weight by the address of its `Arc`, so plans must share one `Arc`.
#[derive(Debug)]
pub struct Matrix {
    pub name: String,
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    /// One entry, or one for each expert.
    pub stack: Vec<Stored>,
}

impl Matrix {
    /// Bytes of one entry of the stack.
    pub fn bytes_each(&self) -> usize {
        self.rows * self.format.row_bytes(self.columns)
            + self.format.scale_bytes(self.rows, self.columns)
            + self.format.bias_bytes(self.rows, self.columns)
    }

    pub fn bytes(&self) -> usize {
        self.stack.len() * self.bytes_each()
    }
}

/// A small parameter, such as a norm's weights, widened to f32 at load.
pub type Vector = Arc<[f32]>;
