//! How weights lie in device memory: as the file has them, or packed.
//!
//! Packing puts each block's quants in one array, aligned for wide loads, and the rest of it, the
//! header, in another. No value is changed, and only signs are reordered within a field.

mod fields;
mod signs;

use std::ops::Range;

pub use fields::Layout;
pub(crate) use fields::{Field, Shape};
use rorqual_ops::{Format, Matrix};
pub(crate) use signs::SignOrder;

use crate::Profile;

/// Weights in a group, the unit that decoders produce.
pub const GROUP: usize = 16;

#[derive(Clone, Debug)]
pub struct Packing {
    block_bytes: usize,
    /// The part of a stored block that goes with the quants.
    quants: Range<usize>,
    /// Groups that a thread fetches at once, most often in 16 bytes of quants: a piece.
    pub parts: usize,
    /// How many groups apart the parts of a piece are.
    pub interleave: usize,
    /// Loads of 16 bytes that a piece's values take: more than one only for floats.
    pub loads: usize,
}

impl Packing {
    pub const fn of(format: Format) -> Self {
        use Format::*;
        let block_bytes = format.block_bytes();
        let (quants, parts, interleave) = match format {
            F32 | F16 | Bf16 | E4m3 | Fp8(_) | Affine { bits: 8, .. } => (0..block_bytes, 1, 1),
            Fp4 | Affine { .. } => (0..block_bytes, 2, 1),
            Q4_0 | Q4_1 | Q5_0 | Q5_1 | Mxfp4 | Iq4Nl => (block_bytes - 16..block_bytes, 2, 1),
            Q8_0 | Mxfp8 => (block_bytes - 32..block_bytes, 1, 1),
            Q2K => (16..80, 4, 2),
            Q3K => (0..96, 4, 2),
            Q4K | Q5K => (0..block_bytes, 2, 2),
            Q6K => (0..192, 2, 4),
            Iq1S => (2..34, 4, 1),
            Iq1M => (0..32, 4, 1),
            Iq2Xxs | Iq2Xs | Iq2S | Iq3S => (2..66, 4, 1),
            Iq3Xxs => (2..98, 4, 1),
            Iq4Xs => (8..136, 2, 1),
        };
        Self {
            block_bytes,
            quants,
            parts,
            interleave,
            loads: match format.block_weights() {
                1 => block_bytes,
                _ => 1,
            },
        }
    }

    /// How many parts, one or two, are neighbours under one scale and offset.
    pub(crate) fn parts_scaled_alike(format: Format) -> usize {
        let packing = Self::of(format);
        let scale_each = matches!(format, Format::Iq1M | Format::Iq2Xs | Format::Iq2S);
        1 + usize::from(packing.parts > 1 && packing.interleave == 1 && !scale_each)
    }

    /// A header is what follows the quants, then what precedes them, which keeps its longer
    /// fields aligned. One of several numbers is padded to whole words.
    #[inline(always)]
    fn header_bytes(&self) -> usize {
        match self.block_bytes - self.quants.len() {
            bytes @ ..=2 => bytes,
            bytes => bytes.next_multiple_of(4),
        }
    }
}

/// Bytes of quants and of headers in one packed row.
pub fn row_bytes(format: Format, columns: usize) -> (usize, usize) {
    let bytes = |array| Layout::Packed.shape(format, columns, array).row_bytes;
    (bytes(0), bytes(1))
}

/// Packs some rows of one entry of a stack. The targets have [`row_bytes`] for each row.
// This crate is built unoptimised, so its caller has to compile this and each loop below it.
#[inline]
pub fn pack(
    matrix: &Matrix,
    entry: usize,
    rows: Range<usize>,
    profile: Profile,
    [quants, headers]: [&mut [u8]; 2],
) {
    let (format, stored) = (matrix.format, &matrix.stack[entry]);
    let stored_row = format.row_bytes(matrix.columns);
    let values = &stored.values[rows.start * stored_row..rows.end * stored_row];
    let reordered = SignOrder::of(profile).and_then(|order| order.apply(format, values));
    let values = reordered.as_deref().unwrap_or(values);
    // With constant sizes each copy is a few moves, and a model has billions of these blocks.
    macro_rules! split_as {
        ($($common:ident),*) => {
            match format {
                $(Format::$common => {
                    split(const { Packing::of(Format::$common) }, values, quants, headers);
                })*
                _ => split(Packing::of(format), values, quants, headers),
            }
        };
    }
    split_as!(Q4_0, Q8_0, Mxfp4, Mxfp8, Iq2Xxs, Q2K, Q6K);

    let Some(scales) = format.scales() else {
        return;
    };
    let width = row_bytes(format, matrix.columns).1;
    for (row, header) in rows.zip(headers.chunks_exact_mut(width)) {
        let start = scales.start(row, matrix.columns);
        if stored.biases.is_empty() {
            header.copy_from_slice(&stored.scales[start..][..width]);
        } else if scales.number.bytes() == 2 {
            pair_up::<2>(&stored.scales[start..], &stored.biases[start..], header);
        } else {
            pair_up::<4>(&stored.scales[start..], &stored.biases[start..], header);
        }
    }
}

#[inline(always)]
fn split(packing: Packing, values: &[u8], quants: &mut [u8], headers: &mut [u8]) {
    if packing.header_bytes() == 0 {
        return quants.copy_from_slice(values);
    }
    let targets = (quants.chunks_exact_mut(packing.quants.len()))
        .zip(headers.chunks_exact_mut(packing.header_bytes()));
    for (block, (quants, header)) in values.chunks_exact(packing.block_bytes).zip(targets) {
        let (before, rest) = block.split_at(packing.quants.start);
        let (middle, after) = rest.split_at(packing.quants.len());
        quants.copy_from_slice(middle);
        header[..after.len()].copy_from_slice(after);
        header[after.len()..][..before.len()].copy_from_slice(before);
    }
}

/// Fills `headers` with each scale followed by its bias.
#[inline]
fn pair_up<const BYTES: usize>(scales: &[u8], biases: &[u8], headers: &mut [u8]) {
    let pairs = (scales.as_chunks::<BYTES>().0.iter()).zip(biases.as_chunks::<BYTES>().0);
    for (header, (scale, bias)) in headers.chunks_exact_mut(2 * BYTES).zip(pairs) {
        header[..BYTES].copy_from_slice(scale);
        header[BYTES..].copy_from_slice(bias);
    }
}
