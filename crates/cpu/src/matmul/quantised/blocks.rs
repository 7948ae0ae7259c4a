//! GGUF's formats that are made of blocks of 32 weights.

use fearless_simd::{u16x8, u32x8, u64x2};
use rorqual_ops::Format;
use rorqual_ops::decode::IQ4_LEVELS;

use super::lanes::*;
use super::{Place, Quantised, Unpacked, bias};
use crate::matmul::apart::e8m0;
use crate::matmul::scheme::*;
use crate::simd::*;

/// From 16 bytes of each of eight blocks, which lie `stride` apart. The high nibbles are dirty.
#[inline(always)]
fn nibbles<I: Isa>(s: I, bytes: &[u8], stride: usize) -> Codes<I> {
    let [a, b, c, d]: [u8x32<I>; 4] = fours!(|pair| {
        let first: u8x16<I> = load(s, &bytes[2 * pair * stride..]);
        first.combine(load::<I, u8x16<I>>(s, &bytes[(2 * pair + 1) * stride..]))
    });
    // A block's low nibbles are one group, and its high nibbles the next.
    s.deal_nibbles([a.combine(b), c.combine(d)], false)
}

/// The f16 at the start of each block.
#[inline(always)]
fn scales<I: Isa>(s: I, bytes: &[u8], stride: usize) -> f32x16<I> {
    let mut scales = u16x8::splat(s, 0);
    for block in 0..8 {
        scales[block] = u16_at(bytes, block * stride);
    }
    let (early, late) = scales.interleave(scales);
    s.widen_f16(early.combine(late))
}

#[inline(always)]
fn first_words<I: Isa>(s: I, bytes: &[u8], stride: usize) -> u32x8<I> {
    let mut words = u32x8::splat(s, 0);
    for block in 0..8 {
        words[block] = u32_at(bytes, block * stride);
    }
    words
}

/// From blocks that start with an f16 scale and an f16 bias.
#[inline(always)]
fn biased<I: Isa>(s: I, codes: Codes<I>, bytes: &[u8], stride: usize) -> Unpacked<I> {
    let negated = first_words(s, bytes, stride) ^ (1 << 31);
    affine(s, codes, s.widen_f16(negated.bitcast()))
}

/// From a word of top bits and then 16 bytes of nibbles in each block.
#[inline(always)]
fn five_bits<I: Isa>(s: I, bytes: &[u8], stride: usize) -> Codes<I> {
    let tops = halves(first_words(s, bytes, stride).to_bytes());
    let (tops, lows) = (
        flags(s, tops.to_bytes(), 0),
        nibbles(s, &bytes[4..], stride),
    );
    fours!(|four| by_flag(s, (tops, four), lows[four] & 15 | 16, lows[four] & 15))
}

pub struct Q4_0;

impl Quantised for Q4_0 {
    type Scheme = SignedPairs<4>;
    const FORMAT: Format = Format::Q4_0;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let levels = lanes!(|code| code as i8 - 8);
        levelled::<I, Self>(s, nibbles(s, &bytes[2..], 18), levels, scales(s, bytes, 18))
    }
}

pub struct Q4_1;

impl Quantised for Q4_1 {
    type Scheme = AffinePairs<4>;
    const FORMAT: Format = Format::Q4_1;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let codes = nibbles(s, &bytes[4..], 20);
        biased(s, fours!(|four| codes[four] & 15), bytes, 20)
    }
}

pub struct Q5_0;

impl Quantised for Q5_0 {
    type Scheme = SignedPairs<5>;
    const FORMAT: Format = Format::Q5_0;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        centred::<I, Self>(s, five_bits(s, &bytes[2..], 22), 16, scales(s, bytes, 22))
    }
}

pub struct Q5_1;

impl Quantised for Q5_1 {
    type Scheme = AffinePairs<5>;
    const FORMAT: Format = Format::Q5_1;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        biased(s, five_bits(s, &bytes[4..], 24), bytes, 24)
    }
}

pub struct Q8_0;

impl Quantised for Q8_0 {
    type Scheme = SignedPairs<8>;
    const FORMAT: Format = Format::Q8_0;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let codes = fours!(|pair| {
            let first: u8x32<I> = load(s, &bytes[68 * pair + 2..]);
            first.combine(load::<I, u8x32<I>>(s, &bytes[68 * pair + 36..])) ^ bias::<I, Self>()
        });
        signed(s, s.deal(codes), scales(s, bytes, 34))
    }
}

pub struct Mxfp4;

impl Quantised for Mxfp4 {
    type Scheme = SignedPairs<5>;
    const FORMAT: Format = Format::Mxfp4;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let mut exponents = 0;
        for block in 0..8 {
            exponents |= u64::from(bytes[17 * block]) << (8 * block);
        }
        let exponents = u64x2::splat(s, exponents).to_bytes();
        let scales = e8m0(spread(s, exponents, lanes!(|lane| lane as u32 / 2)));
        levelled::<I, Self>(s, nibbles(s, &bytes[1..], 17), DOUBLED_E2M1, scales * 0.5)
    }
}

pub struct Iq4Nl;

impl Quantised for Iq4Nl {
    type Scheme = SignedPairs<8>;
    const FORMAT: Format = Format::Iq4Nl;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let codes = nibbles(s, &bytes[2..], 18);
        levelled::<I, Self>(s, codes, IQ4_LEVELS, scales(s, bytes, 18))
    }
}

pub struct Iq4Xs;

impl Quantised for Iq4Xs {
    type Scheme = SignedPairs<8>;
    const FORMAT: Format = Format::Iq4Xs;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let high = pick_bits(s, bytes, lanes!(|g| 16 + g as u32 / 2 * 2), 2);
        let low = pick_bits(s, bytes, lanes!(|g| 32 + g as u32 / 2 * 4), 4);
        let scales = (floats(high << 4 | low) - 32.0) * f16_at(s, bytes, 0);
        levelled::<I, Self>(s, nibbles(s, &bytes[8..], 16), IQ4_LEVELS, scales)
    }
}
