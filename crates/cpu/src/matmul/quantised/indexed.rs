//! IQ1 to IQ3, whose codes are indices into codebooks.

use fearless_simd::u32x8;
use rorqual_ops::Format;
use rorqual_ops::decode::Codebook;

use super::codebooks::{Book, FLAGS, Indexed, WideBook, minuses};
use super::lanes::*;
use super::{Place, Quantised, Unpacked, bias};
use crate::matmul::scheme::*;
use crate::simd::*;

/// In eighths, so that the shift is a whole number too.
static IQ1: Book<2048> = Book::new(Codebook::IQ1, 8);
static IQ2_XXS: Book<256> = Book::new(Codebook::IQ2_XXS, 1);
static IQ2_XS: Book<512> = Book::new(Codebook::IQ2_XS, 1);
static IQ2_S: Book<1024> = Book::new(Codebook::IQ2_S, 1);
static IQ3_XXS: Book<256> = Book::new(Codebook::IQ3_XXS, 1);
static IQ3_S: Book<512> = Book::new(Codebook::IQ3_S, 1);

/// A flag shifts down.
static WIDE_IQ1: WideBook<2048> = WideBook::new(Codebook::IQ1, [8, 8], [1, -1]);
static WIDE_IQ2_XXS: WideBook<256> = WideBook::signed(Codebook::IQ2_XXS);
static WIDE_IQ2_XS: WideBook<512> = WideBook::signed(Codebook::IQ2_XS);
static WIDE_IQ2_S: WideBook<1024> = WideBook::signed(Codebook::IQ2_S);
static WIDE_IQ3_XXS: WideBook<256> = WideBook::signed(Codebook::IQ3_XXS);
static WIDE_IQ3_S: WideBook<512> = WideBook::signed(Codebook::IQ3_S);

#[inline(always)]
fn negated<I: Isa, F: Quantised>(s: I, codes: Codes<I>, minuses: Flags<I>) -> Codes<I> {
    let mirror = u8x64::splat(s, bias::<I, F>().wrapping_mul(2));
    fours!(|four| by_flag(s, (minuses, four), mirror - codes[four], codes[four]))
}

/// Sets the top bit of each byte so that an even number are set.
#[inline(always)]
fn with_parity<I: Isa>(signs: u8x64<I>) -> u8x64<I> {
    signs ^ (as_lanes(signs.count_ones()) << 7).to_bytes() & 0x80
}

/// `(2 * factor + 1) * fraction`.
#[inline(always)]
fn odd<I: Isa>(factors: u32x16<I>, fraction: f32) -> f32x16<I> {
    floats(factors).mul_add(2.0 * fraction, fraction)
}

/// A word for each pair of groups, in its odd lane: four sets of seven signs under a factor.
#[derive(Clone, Copy)]
struct Words<I: Isa>(u8x64<I>);

impl<I: Isa> Words<I> {
    #[inline(always)]
    fn own(self, s: I) -> u32x16<I> {
        as_lanes(shuffle(s, self.0, ODD_LANES))
    }

    #[inline(always)]
    fn factors(self, s: I) -> f32x16<I> {
        odd(self.own(s) >> 28, 0.125)
    }

    #[inline(always)]
    fn flags(self, s: I) -> Flags<I> {
        const FIRST: [u8; 16] = lanes!(|byte| (byte / 8 * 8 + 4 + byte / 4 % 2 * 2) as u8);
        let signs = with_parity(s.fields(as_lanes(self.0), 0, 7));
        let second = lanes!(|byte| FIRST[byte] + 1);
        [shuffle(s, signs, FIRST), shuffle(s, signs, second)]
    }

    #[inline(always)]
    fn minuses(self, s: I) -> [u32x16<I>; 2] {
        let signs = self.own(s) >> u32x16::load_array(s, lanes!(|g| g as u32 % 2 * 14));
        [minuses(signs, true), minuses(signs >> 7, true)]
    }
}

/// The high bytes of a lane's two indices: the `bits` at the bottom of `tops`, and those at `next`.
#[inline(always)]
fn high_bytes<I: Isa>(tops: u32x16<I>, next: u32, bits: u32) -> u32x16<I> {
    (tops << 8 | tops << (24 - next)) & (0x0100_0100 * ((1 << bits) - 1))
}

/// A nibble for each group, from the last eight of 16 `bytes`.
#[inline(always)]
fn last_nibbles<I: Isa>(s: I, bytes: &[u8]) -> u32x16<I> {
    pick_bits(s, bytes, lanes!(|g| 64 + 4 * g as u32), 4)
}

/// From eight signs in each half of a lane.
#[inline(always)]
fn both_minuses<I: Isa>(signs: u32x16<I>) -> [u32x16<I>; 2] {
    [minuses(signs, false), minuses(signs >> 16, false)]
}

/// An index from its `low` byte and the `bits` above it, which start at bit `start` of `tops`.
#[inline(always)]
fn joined(low: u8, tops: &[u8], start: usize, bits: u32) -> usize {
    let top = u32_at(tops, start / 32 * 4) >> (start % 32) & ((1 << bits) - 1);
    usize::from(low) | (top as usize) << 8
}

/// `down` has for each eight, in bit 1 of every byte of the lane, the direction of its shift.
#[inline(always)]
fn shifted<I: Isa, F: Indexed>(
    s: I,
    bytes: &[u8],
    indices: u32x16<I>,
    down: [u32x16<I>; 2],
) -> Codes<I> {
    if I::FETCHES_SINGLY {
        let flags = [(down[0] >> 1 & 1) * FLAGS, (down[1] >> 1 & 1) * FLAGS];
        return WIDE_IQ1.read::<I, F>(s, bytes, flags);
    }
    let (codes, up) = (IQ1.eights::<I, F>(s, indices), u8x64::splat(s, 1));
    fours!(|four| codes[four] + (up - (down[four / 2].to_bytes() & 2)))
}

pub struct Iq1S;

impl Indexed for Iq1S {
    #[inline(always)]
    fn index(bytes: &[u8], n: usize) -> usize {
        joined(bytes[2 + n], &bytes[34..], n / 4 * 16 + n % 4 * 3, 3)
    }
}

impl Quantised for Iq1S {
    type Scheme = SignedPairs<5>;
    const FORMAT: Format = Format::Iq1S;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let extras = &bytes[34..];
        let tops = pick_bits(s, extras, lanes!(|g| (g / 2 * 16 + g % 2 * 6) as u32), 6);
        let indices = halves(load(s, &bytes[2..])) | high_bytes(tops, 3, 3);
        let last = spread(s, load(s, extras), lanes!(|g| g as u32 | 1));
        let scales = odd(last >> 4 & 7, 0.125) * f16_at(s, bytes, 0);
        signed(
            s,
            shifted::<I, Self>(s, bytes, indices, [last >> 6; 2]),
            scales,
        )
    }
}

pub struct Iq1M;

impl Indexed for Iq1M {
    #[inline(always)]
    fn index(bytes: &[u8], n: usize) -> usize {
        joined(bytes[n], &bytes[32..], 4 * n, 3)
    }
}

impl Quantised for Iq1M {
    type Scheme = Signed<5>;
    const FORMAT: Format = Format::Iq1M;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let extras = spread(s, load(s, &bytes[32..]), lanes!(|g| g as u32));
        let indices = halves(load(s, bytes)) | high_bytes(extras & 255, 4, 3);
        let starts = lanes!(|g| (64 + g / 4 * 16 + g % 4 * 3) as u32);
        let factors = pick_bits(s, &bytes[40..], starts, 3);
        let [a, b, c, d] = fours!(|word| u16_at(bytes, 48 + 2 * word) >> 12 << (4 * word));
        let scales = odd(factors, 0.125) * s.widen_f16(u16x16::splat(s, a | b | c | d));
        let codes = shifted::<I, Self>(s, bytes, indices, [extras >> 2, extras >> 6]);
        signed(s, codes, scales)
    }
}

pub struct Iq2Xxs;

impl Indexed for Iq2Xxs {
    #[inline(always)]
    fn index(bytes: &[u8], n: usize) -> usize {
        bytes[2 + n / 4 * 8 + n % 4].into()
    }
}

impl Quantised for Iq2Xxs {
    type Scheme = SignedPairs<7>;
    const FORMAT: Format = Format::Iq2Xxs;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let words = Words(load(s, &bytes[2..]));
        let codes = if I::FETCHES_SINGLY {
            WIDE_IQ2_XXS.read::<I, Self>(s, bytes, words.minuses(s))
        } else {
            let order = lanes!(|byte| (byte / 8 * 8 + byte % 8 / 2) as u8);
            let codes = IQ2_XXS.eights::<I, Self>(s, as_lanes(shuffle(s, words.0, order)));
            negated::<I, Self>(s, codes, words.flags(s))
        };
        signed(s, codes, words.factors(s) * f16_at(s, bytes, 0))
    }
}

pub struct Iq2Xs;

impl Indexed for Iq2Xs {
    #[inline(always)]
    fn index(bytes: &[u8], n: usize) -> usize {
        u16_at(bytes, 2 + 2 * n).into()
    }
}

impl Quantised for Iq2Xs {
    type Scheme = Signed<7>;
    const FORMAT: Format = Format::Iq2Xs;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let words = as_lanes(load(s, &bytes[2..]));
        let codes = if I::FETCHES_SINGLY {
            let minuses = [minuses(words >> 9, true), minuses(words >> 25, true)];
            WIDE_IQ2_XS.read::<I, Self>(s, bytes, minuses)
        } else {
            let minuses = flags(s, with_parity((words >> 1).to_bytes()), 1);
            negated::<I, Self>(s, IQ2_XS.eights::<I, Self>(s, words), minuses)
        };
        let scales = odd(last_nibbles(s, &bytes[58..]), 0.125) * f16_at(s, bytes, 0);
        signed(s, codes, scales)
    }
}

pub struct Iq2S;

impl Indexed for Iq2S {
    #[inline(always)]
    fn index(bytes: &[u8], n: usize) -> usize {
        joined(bytes[2 + n], &bytes[66..], 2 * n, 2)
    }
}

impl Quantised for Iq2S {
    type Scheme = Signed<7>;
    const FORMAT: Format = Format::Iq2S;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let signs = halves(load(s, &bytes[34..]));
        let codes = if I::FETCHES_SINGLY {
            WIDE_IQ2_S.read::<I, Self>(s, bytes, both_minuses(signs))
        } else {
            let tops = last_nibbles(s, &bytes[58..]);
            let indices = halves(load(s, &bytes[2..])) | high_bytes(tops, 2, 2);
            let codes = IQ2_S.eights::<I, Self>(s, indices);
            negated::<I, Self>(s, codes, flags(s, signs.to_bytes(), 0))
        };
        let scales = odd(last_nibbles(s, &bytes[66..]), 0.125) * f16_at(s, bytes, 0);
        signed(s, codes, scales)
    }
}

pub struct Iq3Xxs;

impl Indexed for Iq3Xxs {
    #[inline(always)]
    fn index(bytes: &[u8], n: usize) -> usize {
        bytes[2 + n].into()
    }
}

impl Quantised for Iq3Xxs {
    type Scheme = SignedPairs<7>;
    const FORMAT: Format = Format::Iq3Xxs;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let words: u32x8<I> = load::<I, u8x32<I>>(s, &bytes[66..]).bitcast();
        let (early, late) = words.interleave(words);
        let words = Words(early.combine(late).to_bytes());
        let codes = if I::FETCHES_SINGLY {
            WIDE_IQ3_XXS.read::<I, Self>(s, bytes, words.minuses(s))
        } else {
            let indices = as_lanes(load(s, &bytes[2..]));
            let codes = IQ3_XXS.fours::<I, Self>(s, indices, indices >> 8);
            negated::<I, Self>(s, codes, words.flags(s))
        };
        signed(s, codes, words.factors(s) * (f16_at(s, bytes, 0) * 2.0))
    }
}

pub struct Iq3S;

impl Indexed for Iq3S {
    #[inline(always)]
    fn index(bytes: &[u8], n: usize) -> usize {
        joined(bytes[2 + n], &bytes[66..], n, 1)
    }
}

impl Quantised for Iq3S {
    type Scheme = SignedPairs<5>;
    const FORMAT: Format = Format::Iq3S;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: Place) -> Unpacked<I> {
        let signs = halves(load(s, &bytes[74..]));
        let codes = if I::FETCHES_SINGLY {
            WIDE_IQ3_S.read::<I, Self>(s, bytes, both_minuses(signs))
        } else {
            let (lows, tops) = (
                as_lanes(load(s, &bytes[2..])),
                last_nibbles(s, &bytes[58..]),
            );
            let codes = IQ3_S.fours::<I, Self>(
                s,
                lows & 0x00ff_00ff | high_bytes(tops, 2, 1),
                lows >> 8 & 0x00ff_00ff | high_bytes(tops >> 1, 2, 1),
            );
            negated::<I, Self>(s, codes, flags(s, signs.to_bytes(), 0))
        };
        let factors = pick_bits(s, &bytes[94..], lanes!(|g| 96 + g as u32 / 2 * 4), 4);
        signed(s, codes, odd(factors, 1.0) * f16_at(s, bytes, 0))
    }
}
