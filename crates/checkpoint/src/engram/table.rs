//! One table on disk, read a row at a time.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rorqual_ops::Format;
use rorqual_ops::decode::Row;

use crate::tensor::{Kind, Tensor};
use crate::{Error, Result, Weights};

pub struct Table {
    /// Its rows among those of all tables.
    pub rows: Range<u64>,
    format: Format,
    /// Where the bytes of a row lie: its values, and then any scales and biases.
    parts: Vec<Part>,
    /// How many of those bytes are values, and how many are scales.
    value_bytes: usize,
    scale_bytes: usize,
}

/// An array on disk with `length` bytes for each row.
struct Part {
    path: PathBuf,
    file: File,
    offset: u64,
    length: usize,
}

impl Table {
    pub fn open(weights: Weights, tensor: &Tensor, rows: Range<u64>, width: usize) -> Result<Self> {
        let count = (rows.end - rows.start) as usize;
        // ds4 puts a row's scales after its values, and calls them all bytes.
        let format = if tensor.kind == Kind::Other("I8".into()) && weights.source.keys.is_gguf() {
            let bytes = width + Format::FP8_ROWS.scale_bytes(1, width);
            weights.check_shape(tensor, &[count, bytes])?;
            Format::FP8_ROWS
        } else {
            weights.format(tensor, &[count, width])?
        };
        let by_rows = || weights.wrong_kind(tensor, "stored with scales of its own for each row");
        if format.scales().is_some_and(|tile| tile.rows > 1) {
            return Err(by_rows());
        }
        let arrays = tensor.stored.arrays();
        let open = |bytes: &&rorqual_ops::Bytes| {
            let (path, offset) = bytes.file().ok_or_else(by_rows)?;
            let file = File::open(path).map_err(Error::io(path))?;
            // Reading ahead would fill the page cache with rows that nobody asked for.
            #[cfg(target_os = "linux")]
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random).ok();
            Ok(Part {
                path: path.to_owned(),
                file,
                offset,
                length: bytes.len() / count,
            })
        };
        let parts = arrays.iter().filter(|bytes| !bytes.is_empty()).map(open);
        Ok(Self {
            rows,
            format,
            parts: parts.collect::<Result<_>>()?,
            value_bytes: format.row_bytes(width),
            scale_bytes: format.scale_bytes(1, width),
        })
    }

    /// `bytes` is scratch.
    pub fn read(&self, row: u64, bytes: &mut Vec<u8>, out: &mut [f32]) -> Result<()> {
        bytes.clear();
        for part in &self.parts {
            let start = bytes.len();
            bytes.resize(start + part.length, 0);
            let offset = part.offset + (row - self.rows.start) * part.length as u64;
            let read = part.file.read_exact_at(&mut bytes[start..], offset);
            read.map_err(|cause| match cause.kind() {
                std::io::ErrorKind::UnexpectedEof => {
                    Error::damaged(&part.path, "it was cut short while in use")
                }
                _ => Error::io(&part.path)(cause),
            })?;
        }
        let (values, apart) = bytes.split_at(self.value_bytes);
        let (scales, biases) = apart.split_at(self.scale_bytes);
        let row = Row {
            values,
            scales,
            biases,
        };
        self.format.decode(row, out);
        Ok(())
    }
}
