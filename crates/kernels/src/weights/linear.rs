//! Decoders of the formats whose codes are evenly spaced values.

use rorqual_ops::Format;

use super::groups::{Floats, Integers, SUBNORMAL_FACTOR};
use super::piece::{CODES, HEADER, Piece};
use crate::numbers::{bits_to_bytes, byte, from_f16, push_f16_octet, spread};
use crate::prelude::*;
use crate::ptx;

/// From each byte, `bits` bits starting at `shift`.
#[cube]
fn plane(words: Words, shift: usize, #[comptime] bits: u32) -> Words {
    let mask = comptime!(((1u32 << bits) - 1) * 0x0101_0101);
    (words >> Words::new(shift as u32)) & Words::new(mask)
}

/// The header has a scale, a bias in the formats that end in 1, and then Q5's top bits.
#[cube]
pub fn q4_q5(piece: &Piece, part: usize) -> Integers {
    let format = comptime!(piece.format);
    let mut bytes = plane(piece.words(CODES), 4 * part, 4u32);
    if comptime!(matches!(format, Format::Q5_0 | Format::Q5_1)) {
        let (first, second) = (piece.word(HEADER, 0usize), piece.word(HEADER, 1usize));
        let tops = if comptime!(format == Format::Q5_0) {
            select(part == 0, first >> 16, second)
        } else {
            second >> (16 * part) as u32
        };
        #[unroll]
        for i in 0..4usize {
            let top = bits_to_bytes(tops >> comptime!(4 * i as u32), 4u32);
            bytes.insert(i, bytes.extract(i) | top);
        }
    }
    match format {
        Format::Q4_0 => Integers::around(bytes, 8i32, piece.unit(0usize)),
        Format::Q5_0 => Integers::around(bytes, 16i32, piece.unit(0usize)),
        _ => Integers::with_offset(bytes, 0u32, piece.unit(0usize), piece.unit(1usize)),
    }
}

#[cube]
pub fn q8_0(piece: &Piece) -> Integers {
    Integers::signed(piece.words(CODES), piece.unit(0usize))
}

/// The third field has a scale and a minimum for each group in the piece's half of the block.
#[cube]
pub fn q2_k(piece: &Piece, part: usize) -> Integers {
    let both = byte(
        piece.one_of_two(2usize, part / 2),
        part * 2 + piece.index % 2,
    );
    Integers::with_offset(
        plane(piece.words(CODES), 2 * part, 2u32),
        (2 * part) as u32,
        piece.unit(0usize) * f32::cast_from(both & 0xf),
        -piece.unit(1usize) * f32::cast_from(both >> 4),
    )
}

/// The header has the low nibbles of the scales, their top two bits, and then their unit. The
/// third field has the codes' top bits.
#[cube]
pub fn q3_k(piece: &Piece, part: usize) -> Integers {
    let half = piece.index % 4 / 2 * 4;
    let tops = plane(piece.words(2usize) >> Words::new(half as u32), part, 1u32);
    let bytes = plane(piece.words(CODES), 2 * part, 2u32) | (tops << Words::new(2u32));
    let lows = (piece.one_of_two(HEADER, part / 2) >> half as u32) & 0x0f0f_0f0fu32;
    let highs = (piece.word(HEADER, 2usize) >> (half + part / 2 * 2) as u32) & 0x0303_0303u32;
    let factor = byte(lows | (highs << 4), part * 2 + piece.index % 2);
    let unit = from_f16(piece.word(HEADER, 3usize), 0usize);
    Integers::around(bytes, 4i32, unit * (f32::cast_from(factor) - 32.0f32))
}

/// Scales and minima have six bits. The last four of each borrow their top two from the first.
/// Q5_K's third field has the codes' top bits.
#[cube]
pub fn q4_k_q5_k(piece: &Piece, part: usize) -> Integers {
    let quarter = piece.index % 8 / 2;
    // Both parts' factors are worked out at once, a byte for each.
    let header = piece.words(HEADER) >> Words::new((quarter % 2 * 16) as u32);
    let (early, late) = (quarter < 2, header.extract(3usize));
    let scales = six_bit_factors(early, header.extract(1usize), late);
    let minima = six_bit_factors(early, header.extract(2usize), late >> 4);
    let scale = piece.unit(0usize) * f32::cast_from(byte(scales, part));
    let offset = -piece.unit(1usize) * f32::cast_from(byte(minima, part));
    let nibbles = plane(piece.words(CODES), 4 * part, 4u32);
    if comptime!(piece.format == Format::Q4K) {
        Integers::with_offset(nibbles, (4 * part) as u32, scale, offset)
    } else {
        let tops = plane(piece.words(2usize), 2 * quarter + part, 1u32);
        Integers::with_offset(nibbles | (tops << Words::new(4u32)), 0u32, scale, offset)
    }
}

#[cube]
fn six_bit_factors(early: bool, first: u32, late: u32) -> u32 {
    select(
        early,
        first & 0x3f3f,
        (late & 0x0f0f) | ((first >> 2) & 0x3030),
    )
}

/// The third field has the codes' top two bits, and the fourth a signed scale for each group in
/// the piece's half of the block.
#[cube]
pub fn q6_k(piece: &Piece, part: usize) -> Integers {
    let tops = plane(
        piece.words(2usize),
        4 * part + piece.index % 4 / 2 * 2,
        2u32,
    );
    let bytes = plane(piece.words(CODES), 4 * part, 4u32) | (tops << Words::new(4u32));
    let factor = byte(piece.one_of_two(3usize, part), piece.index);
    let factor = i32::reinterpret(factor << 24) >> 24;
    Integers::around(bytes, 32i32, piece.unit(0usize) * f32::cast_from(factor))
}

/// The field of an affine group's bias.
const BIAS: usize = 2;

/// The codes are one stream of bits.
#[cube]
pub fn affine(piece: &Piece, part: usize) -> Integers {
    let bits = comptime!(8 * piece.format.block_bytes() / piece.format.block_weights());
    let (scale, offset) = (piece.number(HEADER), piece.number(BIAS));
    if bits == 8 {
        Integers {
            bytes: piece.words(CODES) ^ Words::new(0x8080_8080u32),
            scale,
            offset,
            shift: 0u32,
            zero: comptime!(-128i32),
            has_offset: true,
            signed: true,
        }
    } else {
        let mut bytes = Words::new(0u32);
        #[unroll]
        for i in 0..4usize {
            let word = if comptime!(bits == 4 && piece.profile.ptx) {
                let nibbles = piece.one_of_four(CODES, 2 * part + i / 2);
                let (even, odd) = (nibbles & 0x0f0f_0f0fu32, (nibbles >> 4) & 0x0f0f_0f0fu32);
                ptx::permute(even, odd, comptime!([0x5140u32, 0x7362][i % 2]))
            } else {
                let first = four_codes(piece, i, bits);
                spread(
                    select(part == 0, first, four_codes(piece, 4 + i, bits)),
                    bits,
                )
            };
            bytes.insert(i, word);
        }
        Integers::with_offset(bytes, 0u32, scale, offset)
    }
}

/// The stream from code `4 * index` on.
#[cube]
fn four_codes(piece: &Piece, #[comptime] index: usize, #[comptime] bits: usize) -> u32 {
    let word = comptime!(4 * index * bits / 32);
    let shift = comptime!((4 * index * bits % 32) as u32);
    let low = piece.word(CODES, word) >> shift;
    if comptime!(shift as usize + 4 * bits > 32) {
        low | (piece.word(CODES, word + 1) << comptime!(32 - shift))
    } else {
        low
    }
}

/// Four-bit [`affine`] codes, each word of which is four pairs of f16 once it is masked.
#[cube]
pub fn affine_nibbles(piece: &Piece, part: usize) -> Floats {
    let mut quads = Sequence::<Quad>::new();
    #[unroll]
    for i in 0..2usize {
        let word = Words::new(piece.one_of_four(CODES, 2 * part + i));
        let shifted = word >> four::<u32>(0u32, 4u32, 8u32, 12u32);
        push_f16_octet(&mut quads, shifted & Words::new(0x000f_000fu32));
    }
    Floats {
        quads,
        scale: piece.number(HEADER) * SUBNORMAL_FACTOR,
        offset: piece.number(BIAS),
        zero: 0i32,
        has_offset: true,
    }
}
