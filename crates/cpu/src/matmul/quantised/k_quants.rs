//! Q2_K to Q6_K.

use fearless_simd::{u32x4, u32x8, u64x2};
use rorqual_ops::Format;

use super::lanes::*;
use super::{Place, Quantised, Unpacked};
use crate::matmul::scheme::*;
use crate::simd::*;

/// From 64 bytes, of which each 32 hold 128 columns, the first 32 in their lowest two bits.
#[inline(always)]
fn two_bit_planes<I: Isa>(s: I, bytes: &[u8]) -> Codes<I> {
    const SOURCES: [u32; LANES] =
        lanes!(|g| 0x0302_0100 + 0x1010_1010 * (g / 8 * 2 + g % 2) as u32);
    let from = lanes!(|g| g as u32 % 8 / 2 * 2);
    fours!(|four| {
        let sources = u32x16::load_array(s, SOURCES) + 0x0404_0404 * four as u32;
        let fields = s.permute(load(s, bytes), sources.to_bytes());
        s.extract(
            fields,
            Field {
                from,
                bits: 2,
                to: 0,
            },
        )
    })
}

/// From 32 bytes that hold the first 32 columns in their lowest bit. The bits are moved up by `to`.
#[inline(always)]
fn one_bit_planes<I: Isa>(s: I, bytes: &[u8], to: u32) -> Codes<I> {
    let even: u32x4<I> = load::<I, u8x16<I>>(s, bytes).bitcast();
    let odd: u32x4<I> = load::<I, u8x16<I>>(s, &bytes[16..]).bitcast();
    let (early, late) = even.interleave(odd);
    let from = lanes!(|g| g as u32 / 2);
    fours!(|four| {
        let pairs: u64x2<I> = [early, late][four / 2].bitcast();
        let fields = u64x8::splat(s, pairs[four % 2]).to_bytes();
        s.extract(fields, Field { from, bits: 1, to })
    })
}

/// Of each 32 bytes, the low nibbles are two groups and the high nibbles the next two.
#[inline(always)]
fn nibble_planes<I: Isa>(s: I, bytes: &[u8]) -> Codes<I> {
    let nibbles = s.deal_nibbles([load(s, bytes), load(s, &bytes[64..])], true);
    fours!(|four| nibbles[four] & 15)
}

/// From the 16 bytes at the start of Q4_K and Q5_K.
#[inline(always)]
fn scales_and_minimums<I: Isa>(s: I, bytes: &[u8]) -> f32x16<I> {
    // Each pair of lanes works out its scale and its minimum side by side. The first four of
    // each are six bits of a byte; the last four are a nibble under those bytes' spare bits.
    const WHOLE: [u32; LANES] = lanes!(|lane| (4 + lane % 2 * 4 + lane / 2 % 4) as u32);
    const LOW: [u32; LANES] = lanes!(|lane| [WHOLE[lane], 8 + lane as u32 / 2][lane / 8]);
    let header = load(s, bytes);
    let shifts = u32x16::load_array(s, lanes!(|lane| (lane / 8 * (lane % 2) * 4) as u32));
    let low =
        spread(s, header, LOW) >> shifts & u32x16::load_array(s, lanes!(|lane| [63, 15][lane / 8]));
    let high =
        spread(s, header, WHOLE) >> 2 & u32x16::load_array(s, lanes!(|lane| [0, 48][lane / 8]));
    floats(low | high) * s.widen_f16(u32x8::splat(s, u32_at(bytes, 0)).bitcast())
}

pub struct Q2K;

impl Quantised for Q2K {
    type Scheme = AffineGroups<6>;
    const FORMAT: Format = Format::Q2K;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let factors = spread(s, load(s, bytes), lanes!(|lane| lane as u32));
        // A code times its group's factor still fits a byte, which leaves one scale for all.
        let codes = two_bit_planes(s, &bytes[16..]);
        let small = factors.bitcast::<u16x32<I>>() & 15;
        Unpacked {
            codes: fours!(|four| (codes[four].bitcast::<u16x32<I>>() * small).to_bytes()),
            scales: f16_at(s, bytes, 80),
            minimums: floats(factors >> 28) * f16_at(s, bytes, 82),
        }
    }
}

pub struct Q3K;

impl Quantised for Q3K {
    type Scheme = Signed<3>;
    const FORMAT: Format = Format::Q3K;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let (tops, lows) = (one_bit_planes(s, bytes, 2), two_bit_planes(s, &bytes[32..]));
        let last = &bytes[94..];
        let low = pick_bits(s, last, lanes!(|g| (16 + g % 8 * 8 + g / 8 * 4) as u32), 4);
        let high = pick_bits(s, last, lanes!(|g| (80 + g % 4 * 8 + g / 4 * 2) as u32), 2);
        let scales = (floats(high << 4 | low) - 32.0) * f16_at(s, bytes, 108);
        centred::<I, Self>(s, fours!(|four| tops[four] | lows[four]), 4, scales)
    }
}

pub struct Q4K;

impl Quantised for Q4K {
    type Scheme = AffinePairs<4>;
    const FORMAT: Format = Format::Q4K;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let codes = nibble_planes(s, &bytes[16..]);
        affine(s, codes, scales_and_minimums(s, bytes))
    }
}

pub struct Q5K;

impl Quantised for Q5K {
    type Scheme = AffinePairs<5>;
    const FORMAT: Format = Format::Q5K;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let tops = one_bit_planes(s, &bytes[16..], 4);
        let lows = nibble_planes(s, &bytes[48..]);
        let codes = fours!(|four| tops[four] | lows[four]);
        affine(s, codes, scales_and_minimums(s, bytes))
    }
}

pub struct Q6K;

impl Quantised for Q6K {
    type Scheme = Signed<6>;
    const FORMAT: Format = Format::Q6K;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let codes = fours!(|quarter| {
            let lows = as_lanes(load(s, &bytes[quarter / 2 * 64..])) >> (quarter as u32 % 2 * 4);
            let tops: u8x32<I> = load(s, &bytes[128 + quarter / 2 * 32..]);
            let from = [
                lanes!(|lane| lane as u32 / 8 * 2),
                lanes!(|lane| lane as u32 / 8 * 2 + 4),
            ][quarter % 2];
            lows.to_bytes() & 15
                | s.extract(
                    tops.combine(tops),
                    Field {
                        from,
                        bits: 2,
                        to: 4,
                    },
                )
        });
        let factors = spread(s, load(s, &bytes[192..]), lanes!(|lane| lane as u32));
        let factors: f32x16<I> = (factors.cast_signed() >> 24).to_float();
        centred::<I, Self>(s, s.deal(codes), 32, factors * f16_at(s, bytes, 208))
    }
}
