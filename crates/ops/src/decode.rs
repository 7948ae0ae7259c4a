//! Turns stored weights into f32. These decoders define the formats: tuned ones must agree.

mod codebooks;
mod indexed;
mod linear;

pub use codebooks::{Codebook, IQ4_LEVELS};
use half::f16;
pub use indexed::with_parity;
pub use linear::q4_k_scale_and_minimum;

use crate::rounding::{E4M3, bf16_to_f32, e2m1_to_f32, e8m0_to_f32};
use crate::{Format, Matrix, Number};

/// The bytes of one row. Each part starts where the row's does, and may go on past it.
#[derive(Clone, Copy, Default)]
pub struct Row<'a> {
    pub values: &'a [u8],
    pub scales: &'a [u8],
    pub biases: &'a [u8],
}

impl Matrix {
    /// Fills `out`, which is `columns` long, with one row of one entry of the stack.
    pub fn decode_row(&self, entry: usize, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.columns, "a row of {}", self.name);
        let (format, stored) = (self.format, &self.stack[entry]);
        let row_bytes = format.row_bytes(self.columns);
        let apart = format.scales().map_or(0, |s| s.start(row, self.columns));
        let row = Row {
            values: &stored.values[row * row_bytes..][..row_bytes],
            scales: &stored.scales[apart..],
            biases: stored.biases.get(apart..).unwrap_or_default(),
        };
        format.decode(row, out);
    }
}

impl Format {
    /// Fills `out`, which is a whole number of blocks long, from the start of `row`.
    pub fn decode(self, row: Row, out: &mut [f32]) {
        let bytes = &row.values[..self.row_bytes(out.len())];
        match self {
            Self::F32 => values(bytes, out, f32::from_le_bytes),
            Self::F16 => values(bytes, out, |b| f16::from_le_bytes(b).to_f32_const()),
            Self::Bf16 => values(bytes, out, |b| bf16_to_f32(u16::from_le_bytes(b))),
            Self::E4m3 => e4m3(bytes, 1.0, out),
            Self::Fp8(tile) => {
                for (index, weights) in out.chunks_mut(tile.columns).enumerate() {
                    let scale = tile.number.read(row.scales, index);
                    e4m3(&bytes[index * tile.columns..], scale, weights);
                }
            }
            Self::Fp4 => fp4(row, out),
            Self::Affine {
                bits,
                group,
                number,
            } => affine(row, bits.into(), group.into(), number, out),
            Self::Mxfp4 => blocks(bytes, out, mxfp4),
            Self::Mxfp8 => blocks(bytes, out, mxfp8),
            Self::Q4_0 => blocks(bytes, out, linear::q4_0),
            Self::Q4_1 => blocks(bytes, out, linear::q4_1),
            Self::Q5_0 => blocks(bytes, out, linear::q5_0),
            Self::Q5_1 => blocks(bytes, out, linear::q5_1),
            Self::Q8_0 => blocks(bytes, out, linear::q8_0),
            Self::Q2K => blocks(bytes, out, linear::q2_k),
            Self::Q3K => blocks(bytes, out, linear::q3_k),
            Self::Q4K => blocks(bytes, out, linear::q4_k),
            Self::Q5K => blocks(bytes, out, linear::q5_k),
            Self::Q6K => blocks(bytes, out, linear::q6_k),
            Self::Iq1S => blocks(bytes, out, indexed::iq1_s),
            Self::Iq1M => blocks(bytes, out, indexed::iq1_m),
            Self::Iq2Xxs => blocks(bytes, out, indexed::iq2_xxs),
            Self::Iq2Xs => blocks(bytes, out, indexed::iq2_xs),
            Self::Iq2S => blocks(bytes, out, indexed::iq2_s),
            Self::Iq3Xxs => blocks(bytes, out, indexed::iq3_xxs),
            Self::Iq3S => blocks(bytes, out, indexed::iq3_s),
            Self::Iq4Nl => blocks(bytes, out, indexed::iq4_nl),
            Self::Iq4Xs => blocks(bytes, out, indexed::iq4_xs),
        }
    }
}

impl Number {
    /// Number `index` of those in `bytes`.
    #[inline]
    pub fn read(self, bytes: &[u8], index: usize) -> f32 {
        let at = index * self.bytes();
        match self {
            Self::E8m0 => e8m0_to_f32(bytes[at]),
            Self::F16 => f16_at(bytes, at),
            Self::Bf16 => bf16_to_f32(u16_at(bytes, at)),
            Self::F32 => f32::from_bits(u32_at(bytes, at)),
        }
    }
}

fn values<const BYTES: usize>(bytes: &[u8], out: &mut [f32], decode: impl Fn([u8; BYTES]) -> f32) {
    for (weight, stored) in out.iter_mut().zip(bytes.as_chunks().0) {
        *weight = decode(*stored);
    }
}

fn blocks<const BYTES: usize, const WEIGHTS: usize>(
    bytes: &[u8],
    out: &mut [f32],
    decode: impl Fn(&[u8; BYTES], &mut [f32; WEIGHTS]),
) {
    for (weights, block) in out.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks().0) {
        decode(block, weights);
    }
}

/// Fills `out` with a function of the place.
fn fill(out: &mut [f32], weight: impl Fn(usize) -> f32) {
    for (place, out) in out.iter_mut().enumerate() {
        *out = weight(place);
    }
}

#[inline]
fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

#[inline]
fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from(u16_at(bytes, at)) | u32::from(u16_at(bytes, at + 2)) << 16
}

#[inline]
fn f16_at(bytes: &[u8], at: usize) -> f32 {
    f16::from_bits(u16_at(bytes, at)).to_f32()
}

/// Field `index` of a little-endian stream of fields of up to eight `bits`.
fn field(bytes: &[u8], bits: usize, index: usize) -> u8 {
    let (first, last) = (index * bits, index * bits + bits - 1);
    let both = u16::from_le_bytes([bytes[first / 8], bytes[last / 8]]);
    (both >> (first % 8) & ((1 << bits) - 1)) as u8
}

/// Field `index`, where each run of `span` bytes holds `span` fields in its lowest `bits`, the next
/// `span` above those, and so on.
fn plane(bytes: &[u8], bits: usize, span: usize, index: usize) -> u8 {
    let (layer, layers) = (index / span, 8 / bits);
    bytes[layer / layers * span + index % span] >> (layer % layers * bits) & ((1 << bits) - 1)
}

fn e4m3(codes: &[u8], scale: f32, out: &mut [f32]) {
    values(codes, out, |[code]| E4M3[usize::from(code)] * scale);
}

fn fp4(row: Row, out: &mut [f32]) {
    fill(out, |i| {
        e2m1_to_f32(field(row.values, 4, i)) * e8m0_to_f32(row.scales[i / 32])
    });
}

fn affine(row: Row, bits: usize, group: usize, number: Number, out: &mut [f32]) {
    for (index, weights) in out.chunks_mut(group).enumerate() {
        let [scale, bias] = [row.scales, row.biases].map(|bytes| number.read(bytes, index));
        let codes = &row.values[index * group * bits / 8..];
        fill(weights, |i| f32::from(field(codes, bits, i)) * scale + bias);
    }
}

/// An E8M0 scale and 16 bytes, of which byte `j` holds weights `j` and `j + 16`.
fn mxfp4(block: &[u8; 17], out: &mut [f32; 32]) {
    let scale = e8m0_to_f32(block[0]);
    fill(out, |i| e2m1_to_f32(plane(&block[1..], 4, 16, i)) * scale);
}

/// An E8M0 scale and 32 E4M3 values.
fn mxfp8(block: &[u8; 33], out: &mut [f32; 32]) {
    e4m3(&block[1..], e8m0_to_f32(block[0]), out);
}
