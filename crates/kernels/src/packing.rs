//! How weights lie in device memory: each block's quants in one array, aligned for 16-byte
//! loads, and its scales in another. No value is changed or reordered within a field.

use std::ops::Range;

use rorqual_ops::{FP8_TILE, Format, Matrix};

/// Weights in a group, the unit that decoders produce.
pub const GROUP: usize = 16;

#[derive(Clone, Debug)]
pub struct Packing {
    /// Weights that one header serves.
    pub header_weights: usize,
    pub header_bytes: usize,
    /// The part of a stored block that goes with the quants. What is left is the header.
    quants: Range<usize>,
    /// Groups that one 16-byte load of quants yields, together with their header: a piece.
    pub parts: usize,
    /// How many groups apart the parts of a piece are.
    pub interleave: usize,
    /// Loads that a piece's values take: more than one only for floats.
    pub loads: usize,
    /// Whether a group is an integer vector times a scale, plus an offset.
    pub integer: bool,
}

impl Packing {
    pub fn of(format: Format) -> Self {
        let whole = 0..format.block_bytes();
        let (header_weights, header_bytes, quants, parts, interleave) = match format {
            Format::F32 | Format::F16 | Format::Bf16 => (1, 0, whole, 1, 1),
            Format::Fp8 => (FP8_TILE, 1, whole, 1, 1),
            Format::Fp8F32Scales => (FP8_TILE, 4, whole, 1, 1),
            Format::Fp4 => (32, 1, whole, 2, 1),
            Format::Q8_0 => (32, 2, 2..34, 1, 1),
            Format::Mxfp4 => (32, 1, 1..17, 2, 1),
            Format::Iq2Xxs => (256, 2, 2..66, 4, 1),
            Format::Q2K => (256, 20, 16..80, 4, 2),
            Format::Q4K => (256, 0, whole, 2, 2),
            Format::Q6K => (256, 20, 0..192, 2, 4),
        };
        let integer = format.block_weights() > 1;
        Self {
            header_weights,
            header_bytes,
            quants,
            parts,
            interleave,
            loads: if integer { 1 } else { format.block_bytes() },
            integer,
        }
    }
}

/// Bytes of quants and of headers in one packed row.
pub fn row_bytes(format: Format, columns: usize) -> (usize, usize) {
    let packing = Packing::of(format);
    (
        columns / format.block_weights() * packing.quants.len(),
        columns.div_ceil(packing.header_weights) * packing.header_bytes,
    )
}

/// Packs some rows of one entry of a stack. The targets have [`row_bytes`] for each row.
pub fn pack(
    matrix: &Matrix,
    entry: usize,
    rows: Range<usize>,
    quants: &mut [u8],
    headers: &mut [u8],
) {
    let (format, stored) = (matrix.format, &matrix.stack[entry]);
    let stored_row = format.row_bytes(matrix.columns);
    let values = &stored.values[rows.start * stored_row..rows.end * stored_row];
    match format {
        Format::Q8_0 => split::<34, 32, 2>(format, values, quants, headers),
        Format::Mxfp4 => split::<17, 16, 1>(format, values, quants, headers),
        Format::Iq2Xxs => split::<66, 64, 2>(format, values, quants, headers),
        Format::Q2K => split::<84, 64, 20>(format, values, quants, headers),
        Format::Q6K => split::<210, 192, 20>(format, values, quants, headers),
        _ => quants.copy_from_slice(values),
    }
    if !stored.scales.is_empty() {
        let width = row_bytes(format, matrix.columns).1;
        let rows_sharing = if format == Format::Fp4 { 1 } else { FP8_TILE };
        for (row, header) in rows.zip(headers.chunks_exact_mut(width)) {
            header.copy_from_slice(&stored.scales[row / rows_sharing * width..][..width]);
        }
    }
}

/// The sizes are constants so that each copy is a few moves: a model has billions of blocks.
#[inline(always)]
fn split<const BLOCK: usize, const QUANTS: usize, const HEADER: usize>(
    format: Format,
    values: &[u8],
    quants: &mut [u8],
    headers: &mut [u8],
) {
    let start = Packing::of(format).quants.start;
    let targets =
        (quants.as_chunks_mut::<QUANTS>().0.iter_mut()).zip(headers.as_chunks_mut::<HEADER>().0);
    for (block, (quants, header)) in values.as_chunks::<BLOCK>().0.iter().zip(targets) {
        let (before, rest) = block.split_at(start);
        let (middle, after) = rest.split_at(QUANTS);
        quants.copy_from_slice(middle);
        header[..start].copy_from_slice(before);
        header[start..BLOCK - QUANTS].copy_from_slice(after);
    }
}
