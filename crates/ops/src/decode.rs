//! Turns stored weights into f32. These decoders define the formats: tuned ones must agree.

mod grid;

pub use grid::IQ2_XXS_GRID;
use half::f16;

use crate::rounding::{E4M3, bf16_to_f32, e2m1_to_f32, e8m0_to_f32};
use crate::{FP8_TILE, Format, Matrix};

impl Matrix {
    /// Fills `out`, which is `columns` long, with one row of one entry of the stack.
    pub fn decode_row(&self, entry: usize, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.columns, "a row of {}", self.name);
        let stored = &self.stack[entry];
        let row_bytes = self.format.row_bytes(self.columns);
        let bytes = &stored.values[row * row_bytes..][..row_bytes];
        let scales = &*stored.scales;
        let first_tile = row / FP8_TILE * self.columns.div_ceil(FP8_TILE);
        match self.format {
            Format::F32 => values(bytes, out, f32::from_le_bytes),
            Format::F16 => values(bytes, out, |b| f16::from_le_bytes(b).to_f32_const()),
            Format::Bf16 => values(bytes, out, |b| bf16_to_f32(u16::from_le_bytes(b))),
            Format::Fp8 => fp8(bytes, out, |tile| e8m0_to_f32(scales[first_tile + tile])),
            Format::Fp8F32Scales => fp8(bytes, out, |tile| {
                f32::from_le_bytes(scales.as_chunks().0[first_tile + tile])
            }),
            Format::Fp4 => fp4(bytes, &scales[row * (self.columns / 32)..], out),
            Format::Q8_0 => blocks(bytes, out, q8_0),
            Format::Mxfp4 => blocks(bytes, out, mxfp4),
            Format::Iq2Xxs => blocks(bytes, out, iq2_xxs),
            Format::Q2K => blocks(bytes, out, q2_k),
            Format::Q4K => blocks(bytes, out, q4_k),
            Format::Q6K => blocks(bytes, out, q6_k),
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

fn f16_at(block: &[u8], offset: usize) -> f32 {
    f16::from_le_bytes([block[offset], block[offset + 1]]).to_f32()
}

fn fp8(bytes: &[u8], out: &mut [f32], scale_of: impl Fn(usize) -> f32) {
    let tiles = out.chunks_mut(FP8_TILE).zip(bytes.chunks(FP8_TILE));
    for (tile, (weights, codes)) in tiles.enumerate() {
        let scale = scale_of(tile);
        values(codes, weights, |[code]| E4M3[usize::from(code)] * scale);
    }
}

fn fp4(bytes: &[u8], scales: &[u8], out: &mut [f32]) {
    for ((weights, codes), &scale) in out.chunks_mut(32).zip(bytes.chunks(16)).zip(scales) {
        let scale = e8m0_to_f32(scale);
        for (pair, &code) in weights.as_chunks_mut().0.iter_mut().zip(codes) {
            *pair = [e2m1_to_f32(code) * scale, e2m1_to_f32(code >> 4) * scale];
        }
    }
}

/// An f16 scale and 32 signed bytes.
fn q8_0(block: &[u8; 34], out: &mut [f32; 32]) {
    let scale = f16_at(block, 0);
    values(&block[2..], out, |[code]| scale * f32::from(code as i8));
}

/// An E8M0 scale and 16 bytes, of which byte `j` holds weights `j` and `j + 16`.
fn mxfp4(block: &[u8; 17], out: &mut [f32; 32]) {
    let scale = e8m0_to_f32(block[0]);
    for (j, &code) in block[1..].iter().enumerate() {
        out[j] = e2m1_to_f32(code) * scale;
        out[j + 16] = e2m1_to_f32(code >> 4) * scale;
    }
}

/// The signs of eight IQ2_XXS weights: seven are stored, and the eighth makes the parity even.
pub const fn iq2_xxs_signs(stored: u32) -> u8 {
    let seven = (stored & 127) as u8;
    seven | ((seven.count_ones() & 1) as u8) << 7
}

/// An f16 scale, then for each 32 weights four grid indices and a word of four 7-bit sign
/// fields under a 4-bit scale.
fn iq2_xxs(block: &[u8; 66], out: &mut [f32; 256]) {
    let unit = f16_at(block, 0);
    for (weights, group) in out.chunks_mut(32).zip(block[2..].chunks(8)) {
        let word = u32::from_le_bytes([group[4], group[5], group[6], group[7]]);
        let scale = unit * (0.5 + (word >> 28) as f32) * 0.25;
        for (part, eight) in weights.chunks_mut(8).enumerate() {
            let magnitudes = IQ2_XXS_GRID[usize::from(group[part])].to_le_bytes();
            let signs = iq2_xxs_signs(word >> (7 * part));
            for (i, (weight, magnitude)) in eight.iter_mut().zip(magnitudes).enumerate() {
                let sign = 1.0 - 2.0 * f32::from(signs >> i & 1);
                *weight = scale * f32::from(magnitude) * sign;
            }
        }
    }
}

/// A 4-bit scale and minimum for each 16 weights, 64 bytes of codes, then the f16 units of the
/// scales and of the minima. Each run of 32 bytes holds 128 weights, in four planes of two bits.
fn q2_k(block: &[u8; 84], out: &mut [f32; 256]) {
    let (scale_unit, minimum_unit) = (f16_at(block, 80), f16_at(block, 82));
    for (group, weights) in out.chunks_mut(16).enumerate() {
        let scale = scale_unit * f32::from(block[group] & 15);
        let minimum = minimum_unit * f32::from(block[group] >> 4);
        let codes = &block[16 + group / 8 * 32 + group % 2 * 16..];
        let shift = group / 2 % 4 * 2;
        values(codes, weights, |[code]| {
            scale * f32::from(code >> shift & 3) - minimum
        });
    }
}

/// The 6-bit scale and minimum of one of a Q4_K block's eight groups, from their 12 bytes.
pub const fn q4_k_scale_and_minimum(packed: &[u8], group: usize) -> (u8, u8) {
    if group < 4 {
        (packed[group] & 63, packed[group + 4] & 63)
    } else {
        (
            packed[group + 4] & 15 | packed[group - 4] >> 6 << 4,
            packed[group + 4] >> 4 | packed[group] >> 6 << 4,
        )
    }
}

/// The f16 units of the scales and of the minima, 12 bytes of those, then 128 bytes of codes.
/// Each run of 32 bytes holds 64 weights, low nibbles first.
fn q4_k(block: &[u8; 144], out: &mut [f32; 256]) {
    let (scale_unit, minimum_unit) = (f16_at(block, 0), f16_at(block, 2));
    for (group, weights) in out.chunks_mut(32).enumerate() {
        let (scale, minimum) = q4_k_scale_and_minimum(&block[4..16], group);
        let scale = scale_unit * f32::from(scale);
        let minimum = minimum_unit * f32::from(minimum);
        let shift = group % 2 * 4;
        values(&block[16 + group / 2 * 32..], weights, |[code]| {
            scale * f32::from(code >> shift & 15) - minimum
        });
    }
}

/// 128 bytes of low nibbles, 64 of high pairs of bits, a signed scale for each 16 weights, then
/// their f16 unit. Each 128 weights take 64 bytes of the first and 32 of the second.
fn q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    let unit = f16_at(block, 208);
    for (group, weights) in out.chunks_mut(16).enumerate() {
        let scale = unit * f32::from(block[192 + group] as i8);
        let (half, first) = (group / 8, group % 8 * 16);
        let lows = &block[half * 64 + first % 64..];
        let highs = &block[128 + half * 32 + first % 32..];
        for ((weight, low), high) in weights.iter_mut().zip(lows).zip(highs) {
            let code = low >> (first / 64 * 4) & 15 | (high >> (first / 32 * 2) & 3) << 4;
            *weight = scale * (f32::from(code) - 32.0);
        }
    }
}
