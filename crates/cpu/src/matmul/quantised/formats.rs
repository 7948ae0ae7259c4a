//! The bit layout of each quantised format.

use fearless_simd::{u16x8, u32x8, u64x2, u64x8};
use rorqual_ops::Format;
use rorqual_ops::decode::IQ2_XXS_GRID;
use rorqual_ops::rounding::E2M1;

use super::{Quantised, Scheme, Unpacked};
use crate::simd::*;

/// From signed codes that have [`Isa::CODE_BIAS`] already.
#[inline(always)]
fn signed<I: Isa>(s: I, codes: [u8x64<I>; 4], scales: f32x16<I>) -> Unpacked<I> {
    let minimums = f32x16::splat(s, 0.0);
    Unpacked {
        codes,
        scales,
        minimums,
    }
}

/// From 32 fours of bytes: the first and the second, and then the third and the last, of every 16
/// bytes. Each takes up half a vector.
#[inline(always)]
fn deal_two<I: Isa>(low: u8x64<I>, high: u8x64<I>) -> (u32x16<I>, u32x16<I>) {
    let (even, odd) = low
        .bitcast::<u32x16<I>>()
        .deinterleave(high.bitcast::<u32x16<I>>());
    even.deinterleave(odd)
}

/// Takes a run's bytes from the order of their columns to that of [`Unpacked::codes`].
#[inline(always)]
fn deal<I: Isa>([a, b, c, d]: [u8x64<I>; 4]) -> [u8x64<I>; 4] {
    let early = a
        .bitcast::<u32x16<I>>()
        .deinterleave(b.bitcast::<u32x16<I>>());
    let late = c
        .bitcast::<u32x16<I>>()
        .deinterleave(d.bitcast::<u32x16<I>>());
    let (first, third) = early.0.deinterleave(late.0);
    let (second, last) = early.1.deinterleave(late.1);
    [
        first.bitcast(),
        second.bitcast(),
        third.bitcast(),
        last.bitcast(),
    ]
}

/// Lane `g` gets byte `choice[g]` of `bytes`, in each of its four bytes.
#[inline(always)]
fn spread<I: Isa>(s: I, bytes: u8x16<I>, choice: [u32; LANES]) -> u32x16<I> {
    let indices = (u32x16::load_array(s, choice) * 0x0101_0101).to_bytes();
    u8x64::block_splat(bytes)
        .swizzle_dyn_within_blocks(indices)
        .bitcast()
}

/// Orders for [`shuffle`] that fill each pair of lanes with its first, or with its second.
const EVEN_LANES: [u8; 16] = lanes!(|byte| (byte / 8 * 8 + byte % 4) as u8);
const ODD_LANES: [u8; 16] = lanes!(|byte| EVEN_LANES[byte] + 4);

/// Rearranges every 16 bytes in the same way.
#[inline(always)]
fn shuffle<I: Isa>(s: I, bytes: u8x64<I>, order: [u8; 16]) -> u8x64<I> {
    bytes.swizzle_dyn_within_blocks(u8x64::block_splat(order.simd_into(s)))
}

/// Looks up `indices`, which are below 16, and adds `bias`.
#[inline(always)]
fn translate<I: Isa>(s: I, table: [u8; 16], bias: u8, indices: u8x64<I>) -> u8x64<I> {
    u8x64::block_splat(u8x16::load_array(s, table) + bias).swizzle_dyn_within_blocks(indices)
}

#[inline(always)]
fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

#[inline(always)]
fn u32_at(bytes: &[u8], at: usize) -> u32 {
    bytemuck::pod_read_unaligned(&bytes[at..at + 4])
}

#[inline(always)]
fn f16_at<I: Isa>(s: I, bytes: &[u8], at: usize) -> f32x16<I> {
    s.widen_f16(u16x16::splat(s, u16_at(bytes, at)))
}

#[inline(always)]
fn floats<I: Isa>(small: u32x16<I>) -> f32x16<I> {
    small.cast_signed().to_float()
}

/// The high nibbles, moved down. Their own high nibbles are left dirty.
#[inline(always)]
fn lowered<I: Isa>(bytes: u8x64<I>) -> u8x64<I> {
    (bytes.bitcast::<u32x16<I>>() >> 4).bitcast()
}

pub struct Q8_0;

impl Quantised for Q8_0 {
    const FORMAT: Format = Format::Q8_0;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: [u8; 8]) -> Unpacked<I> {
        let mut codes = [u8x64::splat(s, 0); 4];
        let mut scales = u16x8::splat(s, 0);
        for (pair, codes) in codes.iter_mut().enumerate() {
            let blocks = &bytes[68 * pair..];
            let first: u8x32<I> = load(s, &blocks[2..]);
            *codes = first.combine(load::<I, u8x32<I>>(s, &blocks[36..])) ^ I::CODE_BIAS;
            scales[2 * pair] = u16_at(blocks, 0);
            scales[2 * pair + 1] = u16_at(blocks, 34);
        }
        let (early, late) = scales.interleave(scales);
        signed(s, deal(codes), s.widen_f16(early.combine(late)))
    }
}

/// Twice the value of each E2M1 code, which makes it an integer.
const DOUBLED_E2M1: [u8; 16] = lanes!(|code| (2.0 * E2M1[code]) as i8 as u8);

/// From nibbles in the order of [`Unpacked::codes`], and an E8M0 scale for each pair of groups.
#[inline(always)]
fn e2m1<I: Isa>(s: I, mut codes: [u8x64<I>; 4], exponents: u64) -> Unpacked<I> {
    for codes in &mut codes {
        *codes = translate(s, DOUBLED_E2M1, I::CODE_BIAS, *codes & 15);
    }
    // The least scale, 2^-127, becomes zero. The code for NaN becomes infinity.
    let exponents = u64x2::splat(s, exponents).to_bytes();
    let scales = spread(s, exponents, lanes!(|lane| lane as u32 / 2)) >> 24 << 23;
    signed(s, codes, f32x16::from_bits(scales) * 0.5)
}

/// Widens 16 bytes of E2M1 codes to 32 values: the low nibbles, and then the high.
#[inline(always)]
pub fn widen_e2m1<I: Isa>(s: I, bytes: &[u8], scale: f32, out: &mut [f32]) {
    let bytes = spread(s, load(s, bytes), lanes!(|lane| lane as u32)).to_bytes();
    for (nibbles, at) in [(bytes, 0), (lowered(bytes), LANES)] {
        let doubled: i32x16<I> = translate(s, DOUBLED_E2M1, 0, nibbles & 15).bitcast();
        store(
            (doubled >> 24).to_float::<f32x16<I>>() * 0.5 * scale,
            &mut out[at..],
        );
    }
}

pub struct Mxfp4;

impl Quantised for Mxfp4 {
    const FORMAT: Format = Format::Mxfp4;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: [u8; 8]) -> Unpacked<I> {
        let mut blocks = [u8x16::splat(s, 0); 8];
        let mut exponents = 0;
        for (index, block) in blocks.iter_mut().enumerate() {
            *block = load(s, &bytes[17 * index + 1..]);
            exponents |= u64::from(bytes[17 * index]) << (8 * index);
        }
        let [a, b, c, d, e, f, g, h] = blocks;
        let (early, late) = deal_two(
            a.combine(b).combine(c.combine(d)),
            e.combine(f).combine(g.combine(h)),
        );
        // A block's low nibbles are one group, and its high nibbles the next.
        let ((a, b), (c, d)) = (early.interleave(early >> 4), late.interleave(late >> 4));
        e2m1(
            s,
            [a.bitcast(), b.bitcast(), c.bitcast(), d.bitcast()],
            exponents,
        )
    }
}

pub struct Fp4;

impl Quantised for Fp4 {
    const FORMAT: Format = Format::Fp4;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], apart: [u8; 8]) -> Unpacked<I> {
        let (early, late): (u8x64<I>, u8x64<I>) = (load(s, bytes), load(s, &bytes[64..]));
        let ((a, b), (c, d)) = (
            early.interleave(lowered(early)),
            late.interleave(lowered(late)),
        );
        e2m1(s, deal([a, b, c, d]), u64::from_le_bytes(apart))
    }
}

/// The layout of Q2_K's codes and of Q6_K's high bits: each 32 bytes hold 128 columns, the first
/// 32 in their lowest two bits. The bits are moved up by `to`.
#[inline(always)]
fn two_bit_fields<I: Isa>(s: I, bytes: &[u8], to: u32) -> [u8x64<I>; 4] {
    const SOURCES: [u32; LANES] =
        lanes!(|g| 0x0302_0100 + 0x1010_1010 * (g / 8 * 2 + g % 2) as u32);
    let from = lanes!(|g| g as u32 % 8 / 2 * 2);
    let mut fields: [u8x64<I>; 4] = [load(s, bytes); 4];
    for (four, field) in fields.iter_mut().enumerate() {
        let sources = u32x16::load_array(s, SOURCES) + 0x0404_0404 * four as u32;
        *field = s.extract(
            field.swizzle_dyn(sources.to_bytes()),
            Field { from, bits: 2, to },
        );
    }
    fields
}

pub struct Q2K;

impl Quantised for Q2K {
    const FORMAT: Format = Format::Q2K;
    const SCHEME: Scheme = Scheme::Affine;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: [u8; 8]) -> Unpacked<I> {
        let factors = spread(s, load(s, bytes), lanes!(|lane| lane as u32));
        // A code times its group's factor still fits a byte, which leaves one scale for all.
        let mut codes = two_bit_fields(s, &bytes[16..], 0);
        for codes in &mut codes {
            *codes =
                (codes.bitcast::<u16x32<I>>() * (factors.bitcast::<u16x32<I>>() & 15)).to_bytes();
        }
        Unpacked {
            codes,
            scales: f16_at(s, bytes, 80),
            minimums: floats(factors >> 28) * f16_at(s, bytes, 82),
        }
    }
}

pub struct Q4K;

impl Quantised for Q4K {
    const FORMAT: Format = Format::Q4K;
    const SCHEME: Scheme = Scheme::AffinePairs;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: [u8; 8]) -> Unpacked<I> {
        // Of each 32 bytes, the low nibbles are two groups and the high nibbles the next two.
        let (early, late) = deal_two(load(s, &bytes[16..]), load(s, &bytes[80..]));
        let (early, late): (u64x8<I>, u64x8<I>) = (early.bitcast(), late.bitcast());
        let ((a, b), (c, d)) = (early.interleave(early), late.interleave(late));
        let mut codes = [a.to_bytes(), b.to_bytes(), c.to_bytes(), d.to_bytes()];
        let from = lanes!(|group| group as u32 % 4 / 2 * 4);
        for codes in &mut codes {
            *codes = s.extract(
                *codes,
                Field {
                    from,
                    bits: 4,
                    to: 0,
                },
            );
        }

        // Each pair of lanes works out its scale and its minimum side by side. The first four of
        // each are six bits of a byte; the last four are a nibble under those bytes' spare bits.
        const WHOLE: [u32; LANES] = lanes!(|lane| (4 + lane % 2 * 4 + lane / 2 % 4) as u32);
        const LOW: [u32; LANES] = lanes!(|lane| [WHOLE[lane], 8 + lane as u32 / 2][lane / 8]);
        let header = load(s, bytes);
        let shifts = u32x16::load_array(s, lanes!(|lane| (lane / 8 * (lane % 2) * 4) as u32));
        let low = spread(s, header, LOW) >> shifts
            & u32x16::load_array(s, lanes!(|lane| [63, 15][lane / 8]));
        let high =
            spread(s, header, WHOLE) >> 2 & u32x16::load_array(s, lanes!(|lane| [0, 48][lane / 8]));
        let units = s.widen_f16(u32x8::splat(s, u32_at(bytes, 0)).bitcast());
        let both = (floats(low | high) * units).to_bytes();
        Unpacked {
            codes,
            scales: shuffle(s, both, EVEN_LANES).bitcast(),
            minimums: shuffle(s, both, ODD_LANES).bitcast(),
        }
    }
}

pub struct Q6K;

impl Quantised for Q6K {
    const FORMAT: Format = Format::Q6K;
    const SCHEME: Scheme = Scheme::Signed;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: [u8; 8]) -> Unpacked<I> {
        let (early, late): (u8x64<I>, u8x64<I>) = (load(s, bytes), load(s, &bytes[64..]));
        let mut codes = deal([early, lowered(early), late, lowered(late)]);
        for (codes, high) in codes.iter_mut().zip(two_bit_fields(s, &bytes[128..], 4)) {
            *codes = (*codes & 15 | high) + I::CODE_BIAS.wrapping_sub(32);
        }
        let factors = spread(s, load(s, &bytes[192..]), lanes!(|lane| lane as u32));
        let factors: f32x16<I> = (factors.cast_signed() >> 24).to_float();
        signed(s, codes, factors * f16_at(s, bytes, 208))
    }
}

/// The three magnitudes in IQ2_XXS's grid.
const LEVELS: [u8; 16] = [8, 25, 43, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// The grid at two bits a value, small enough for registers. Nibbles 0, 2, 1 and 3 hold values
/// 0, 1, 2 and 3 in their low bits, and the other four in their high bits.
static COMPACT_GRID: [u16; 256] = {
    let mut entries = [0; 256];
    let mut index = 0;
    while index < 8 * entries.len() {
        let (entry, value) = (index / 8, index % 8);
        let magnitude = IQ2_XXS_GRID[entry].to_le_bytes()[value];
        let level = (magnitude > LEVELS[0]) as u16 + (magnitude > LEVELS[1]) as u16;
        entries[entry] |= level << ([0, 8, 4, 12][value % 4] + value / 4 * 2);
        index += 1;
    }
    entries
};

pub struct Iq2Xxs;

impl Quantised for Iq2Xxs {
    const FORMAT: Format = Format::Iq2Xxs;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], _: [u8; 8]) -> Unpacked<I> {
        // Each pair of groups has four indices, then four sets of seven signs and a scale.
        let blocks: u8x64<I> = load(s, &bytes[2..]);
        let indices = shuffle(
            s,
            blocks,
            lanes!(|byte| (byte / 8 * 8 + byte % 8 / 2) as u8),
        );
        let extras = shuffle(s, blocks, ODD_LANES);
        let extras: u32x16<I> = extras.bitcast();
        let entries: u32x16<I> = s.look_up(&COMPACT_GRID, indices.bitcast()).bitcast();

        let signs = extras >> u32x16::load_array(s, lanes!(|lane| lane as u32 % 2 * 14));
        let signs = (signs & 0x7f | signs << 9 & 0x7f_0000).to_bytes();
        // The eighth sign makes the number of minuses even.
        let signs = signs | (signs.count_ones().bitcast::<u16x32<I>>() << 7).to_bytes();
        let signs = [
            shuffle(s, signs, lanes!(|byte| byte as u8 / 4 * 4)),
            shuffle(s, signs, lanes!(|byte| byte as u8 / 4 * 4 + 2)),
        ];

        let mut codes = [blocks; 4];
        for (eight, entry) in [entries & 0xffff, entries >> 16].into_iter().enumerate() {
            let nibbles = entry | entry << 12;
            for four in 0..2 {
                let levels = (nibbles >> (2 * four as u32)).to_bytes() & 3;
                // The bias is half of 256 or nothing, so negating keeps it.
                let magnitudes = translate(s, LEVELS, I::CODE_BIAS, levels);
                let bits = u32x16::splat(s, 0x0804_0201 << (4 * four)).to_bytes();
                let positive = (signs[eight] & bits).simd_eq(0);
                codes[2 * eight + four] =
                    positive.select(magnitudes, u8x64::splat(s, 0) - magnitudes);
            }
        }
        let factors = floats(extras >> 28).mul_add(0.25, 0.125);
        signed(s, codes, factors * f16_at(s, bytes, 0))
    }
}
