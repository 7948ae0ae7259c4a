//! The header of one GGUF file, version 2 or 3.

use std::path::Path;

use serde_json::{Map, Value};

use crate::files::MODEL_KINDS;
use crate::{Error, Result};

/// Far above any vocabulary's needs. These bounds keep a damaged count from
/// reading the weights behind it into memory.
const MAX_BYTES: usize = 128 << 20;
const MAX_VALUES: usize = 1 << 22;
const MAX_TENSORS: usize = 1 << 18;
const MAX_RANK: usize = 4;

const ARRAY: u32 = 9;

pub struct Header {
    /// JSON has one kind of integer, so the width that a writer chose no longer matters.
    pub metadata: Map<String, Value>,
    pub entries: Vec<Entry>,
    /// Bytes up to the padding before the first tensor.
    pub length: usize,
}

pub struct Entry {
    pub name: String,
    /// Slowest axis first, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    pub type_code: u32,
    pub offset: usize,
}

impl Header {
    pub fn parse(path: &Path, file: &[u8]) -> Result<Self> {
        let Some(rest) = file[..file.len().min(MAX_BYTES)].strip_prefix(b"GGUF") else {
            let problem = format!("this is not a GGUF file; {MODEL_KINDS}");
            return Err(Error::refused(path, problem));
        };
        let mut reader = Reader {
            path,
            rest,
            values_left: MAX_VALUES,
        };
        let version = reader.u32()?;
        if !(2..=3).contains(&version) {
            let problem = format!(
                "GGUF version {version} is not supported. Use a little-endian file of version 2 or 3"
            );
            return Err(Error::refused(path, problem));
        }
        let (tensors, keys) = (reader.size()?, reader.size()?);
        if tensors > MAX_TENSORS || keys > MAX_TENSORS {
            return Err(reader.damaged(format!("claims {tensors} tensors and {keys} keys")));
        }
        let metadata = (0..keys).map(|_| reader.pair()).collect::<Result<_>>()?;
        let entries = (0..tensors)
            .map(|_| reader.entry())
            .collect::<Result<_>>()?;
        Ok(Self {
            metadata,
            entries,
            length: file.len().min(MAX_BYTES) - reader.rest.len(),
        })
    }

    pub fn integer(&self, key: &str) -> Option<usize> {
        self.metadata.get(key)?.as_u64()?.try_into().ok()
    }
}

struct Reader<'a> {
    path: &'a Path,
    rest: &'a [u8],
    values_left: usize,
}

impl<'a> Reader<'a> {
    fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        Error::damaged(self.path, format!("its header {problem}"))
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        let taken = self.rest.split_off(..count);
        taken.ok_or_else(|| self.damaged("is cut short"))
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(|bytes| std::array::from_fn(|i| bytes[i]))
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        let size = u64::from_le_bytes(self.bytes()?);
        Ok(size.try_into().unwrap_or(usize::MAX))
    }

    fn string(&mut self) -> Result<String> {
        let length = self.size()?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    fn pair(&mut self) -> Result<(String, Value)> {
        let key = self.string()?;
        let value = match self.u32()? {
            ARRAY => self.array()?,
            code => self.scalar(code)?,
        };
        Ok((key, value))
    }

    fn array(&mut self) -> Result<Value> {
        let (code, count) = (self.u32()?, self.size()?);
        let left = self.values_left.checked_sub(count);
        self.values_left = left.ok_or_else(|| self.damaged(format!("claims {count} values")))?;
        (0..count).map(|_| self.scalar(code)).collect()
    }

    fn scalar(&mut self, code: u32) -> Result<Value> {
        // JSON would make null of these, and null reads as a key that is absent.
        let real = |value: f64| match value.is_finite() {
            true => Value::from(value),
            false => Value::from(value.to_string()),
        };
        Ok(match code {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => real(f32::from_le_bytes(self.bytes()?).into()),
            7 => (self.bytes()? != [0]).into(),
            8 => self.string()?.into(),
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => real(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(self.damaged(format!("has a value of type {code}"))),
        })
    }

    fn entry(&mut self) -> Result<Entry> {
        let (name, rank) = (self.string()?, self.u32()? as usize);
        if rank > MAX_RANK || name.len() > u8::MAX.into() {
            return Err(self.damaged("has a broken list of tensors"));
        }
        let mut shape = (0..rank).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok(Entry {
            name,
            shape,
            type_code: self.u32()?,
            offset: self.size()?,
        })
    }
}
