//! Seeded random weights that are the same on every platform.

use std::sync::Arc;

use fastrand::Rng;
use half::f16;

use crate::rounding::{E4M3_NAN, bf16_from_f32, e8m0_ceiling};
use crate::{Bytes, Format, Matrix, Stored, Vector};

/// Close to a standard normal value: the sum of four uniform ones.
pub fn normal(rng: &mut Rng) -> f32 {
    let bits = rng.u64(..);
    let sum: u64 = (0..4).map(|part| bits >> (16 * part) & 0xffff).sum();
    (sum as f32 / 65535.0 - 2.0) * 3f32.sqrt()
}

pub fn vector(rng: &mut Rng, length: usize, mean: f32, deviation: f32) -> Vector {
    let value = |_| mean + deviation * normal(rng);
    (0..length).map(value).collect()
}

/// `entries` matrices of `[rows, columns]` whose products keep their inputs' magnitude. All codes
/// occur, scales differ between blocks, and the bytes start at an odd address.
pub fn matrix(rng: &mut Rng, format: Format, [entries, rows, columns]: [usize; 3]) -> Arc<Matrix> {
    let magnitude = (columns as f32).sqrt().recip();
    let entry = |_| {
        let mut values = vec![0; rows * format.row_bytes(columns)];
        for block in values.chunks_mut(format.block_bytes()) {
            fill_block(rng, format, magnitude, block);
        }
        let mut scales = vec![0; format.scale_bytes(rows, columns)];
        fill_scales(rng, format, magnitude, &mut scales);
        Stored {
            values: misaligned(&values),
            scales: misaligned(&scales),
        }
    };
    Arc::new(Matrix {
        name: format!("random {format} [{rows}, {columns}]"),
        format,
        rows,
        columns,
        stack: (0..entries).map(entry).collect(),
    })
}

fn misaligned(bytes: &[u8]) -> Bytes {
    let padded = Bytes::new([&[0], bytes].concat());
    padded.slice(1..padded.len()).expect("one byte was added")
}

/// The root mean square of a format's random weights when its outermost scale is 1.
const fn natural_magnitude(format: Format) -> f32 {
    match format {
        Format::F32 | Format::F16 | Format::Bf16 => 1.0,
        Format::Fp8 | Format::Fp8F32Scales => 100.0,
        Format::Fp4 | Format::Mxfp4 => 2.9,
        Format::Q8_0 => 74.0,
        Format::Iq2Xxs => 54.0,
        Format::Q2K => 14.0,
        Format::Q4K => 260.0,
        Format::Q6K => 1370.0,
    }
}

fn scale(rng: &mut Rng, format: Format, magnitude: f32) -> f32 {
    (0.5 + rng.f32()) * magnitude / natural_magnitude(format)
}

fn e8m0_scale(rng: &mut Rng, format: Format, magnitude: f32) -> u8 {
    e8m0_ceiling(scale(rng, format, magnitude)) - rng.u8(0..2)
}

fn fill_block(rng: &mut Rng, format: Format, magnitude: f32, block: &mut [u8]) {
    rng.fill(block);
    let (weight, unit) = (normal(rng) * magnitude, scale(rng, format, magnitude));
    let mut put_f16 = |values: &[(usize, f32)]| {
        for &(offset, value) in values {
            block[offset..][..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
        }
    };
    // The minima are sized so that the weights centre on zero, as trained ones do.
    match format {
        Format::F32 => block.copy_from_slice(&weight.to_le_bytes()),
        Format::F16 => put_f16(&[(0, weight)]),
        Format::Bf16 => block.copy_from_slice(&bf16_from_f32(weight).to_le_bytes()),
        Format::Fp8 | Format::Fp8F32Scales => block[0] = rng.u8(..E4M3_NAN) | block[0] & 0x80,
        Format::Fp4 => {}
        Format::Mxfp4 => block[0] = e8m0_scale(rng, format, magnitude),
        Format::Q8_0 | Format::Iq2Xxs => put_f16(&[(0, unit)]),
        Format::Q2K => put_f16(&[(80, unit), (82, 1.5 * unit)]),
        Format::Q4K => put_f16(&[(0, unit), (2, 7.5 * unit)]),
        Format::Q6K => put_f16(&[(208, unit.copysign(weight))]),
    }
}

fn fill_scales(rng: &mut Rng, format: Format, magnitude: f32, scales: &mut [u8]) {
    if format == Format::Fp8F32Scales {
        let scales = scales.as_chunks_mut().0;
        scales.fill_with(|| scale(rng, format, magnitude).to_le_bytes());
    } else {
        scales.fill_with(|| e8m0_scale(rng, format, magnitude));
    }
}
