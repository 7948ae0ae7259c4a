//! ggml's tensor types.

use std::path::Path;

use rorqual_ops::Format;

use super::header::Entry;
use crate::tensor::Kind;
use crate::{Error, Result};

const READ: [(u32, Format); 9] = [
    (0, Format::F32),
    (1, Format::F16),
    (30, Format::Bf16),
    (8, Format::Q8_0),
    (39, Format::Mxfp4),
    (16, Format::Iq2Xxs),
    (10, Format::Q2K),
    (12, Format::Q4K),
    (14, Format::Q6K),
];

/// Known only so that a refusal can name them.
#[rustfmt::skip]
const NAMED: [(u32, &str); 25] = [
    (2, "Q4_0"), (3, "Q4_1"), (6, "Q5_0"), (7, "Q5_1"), (9, "Q8_1"), (11, "Q3_K"), (13, "Q5_K"),
    (15, "Q8_K"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (20, "IQ4_NL"), (21, "IQ3_S"),
    (22, "IQ2_S"), (23, "IQ4_XS"), (24, "I8"), (25, "I16"), (28, "F64"), (29, "IQ1_M"),
    (34, "TQ1_0"), (35, "TQ2_0"), (40, "NVFP4"), (41, "Q1_0"), (42, "Q2_0"), (43, "FP8"),
];

/// A tensor's kind and its length in bytes.
pub fn kind_and_length(path: &Path, entry: &Entry) -> Result<(Kind, usize)> {
    let Entry { name, shape, .. } = entry;
    let code = entry.type_code;
    let (kind, block_values, block_bytes) = match READ.iter().find(|known| known.0 == code) {
        Some(&(_, f)) => (Kind::Real(f), f.block_weights(), f.block_bytes()),
        None if code == 26 => (Kind::I32, 1, 4),
        None if code == 27 => (Kind::I64, 1, 8),
        None => {
            let known = NAMED.iter().find(|known| known.0 == code);
            let label = known.map_or(String::new(), |known| format!(" ({})", known.1));
            let problem = format!(
                "tensor {name} has type {code}{label}, which is not supported. Use a file of {}",
                READ.map(|known| known.1.name()).join(", ")
            );
            return Err(Error::refused(path, problem));
        }
    };
    let length = shape
        .iter()
        .try_fold(1_usize, |values, &size| values.checked_mul(size))
        .filter(|_| shape.last().unwrap_or(&1) % block_values == 0)
        .and_then(|values| (values / block_values).checked_mul(block_bytes));
    let impossible = || {
        let problem = format!("tensor {name} cannot be {} of shape {shape:?}", kind.name());
        Error::damaged(path, problem)
    };
    let length = length.ok_or_else(impossible)?;
    Ok((kind, length))
}
