//! Steps that the unpacking of several formats has in common.

use rorqual_ops::rounding::E2M1;

use super::{Quantised, Unpacked, bias};
use crate::simd::*;

/// A run's bytes in the order of [`Unpacked::codes`].
pub type Codes<I> = [u8x64<I>; 4];

/// From signed codes that have their bias already.
#[inline(always)]
pub fn signed<I: Isa>(s: I, codes: Codes<I>, scales: f32x16<I>) -> Unpacked<I> {
    let minimums = f32x16::splat(s, 0.0);
    Unpacked {
        codes,
        scales,
        minimums,
    }
}

/// From codes that are stored plus `offset`.
#[inline(always)]
pub fn centred<I: Isa, F: Quantised>(
    s: I,
    codes: Codes<I>,
    offset: u8,
    scales: f32x16<I>,
) -> Unpacked<I> {
    let change = bias::<I, F>().wrapping_sub(offset);
    signed(s, fours!(|four| codes[four] + change), scales)
}

/// From small codes, and for each pair of lanes its scale and then its minimum.
#[inline(always)]
pub fn affine<I: Isa>(s: I, codes: Codes<I>, both: f32x16<I>) -> Unpacked<I> {
    Unpacked {
        codes,
        scales: shuffle(s, both.to_bytes(), EVEN_LANES).bitcast(),
        minimums: shuffle(s, both.to_bytes(), ODD_LANES).bitcast(),
    }
}

/// From nibbles that choose among signed `levels`.
#[inline(always)]
pub fn levelled<I: Isa, F: Quantised>(
    s: I,
    nibbles: Codes<I>,
    levels: [i8; 16],
    scales: f32x16<I>,
) -> Unpacked<I> {
    let codes = fours!(|four| translate(s, levels, bias::<I, F>(), nibbles[four]));
    signed(s, codes, scales)
}

/// Looks up the low nibble of each byte, and adds `bias`.
#[inline(always)]
pub fn translate<I: Isa>(s: I, levels: [i8; 16], bias: u8, nibbles: u8x64<I>) -> u8x64<I> {
    let levels = u8x16::load_array(s, bytemuck::cast(levels));
    s.translate(levels + bias, nibbles)
}

/// Twice the value of each E2M1 code, which makes it an integer.
pub const DOUBLED_E2M1: [i8; 16] = lanes!(|code| (2.0 * E2M1[code]) as i8);

/// Orders for [`shuffle`] that fill each pair of lanes with its first, or with its second.
const EVEN_LANES: [u8; 16] = lanes!(|byte| (byte / 8 * 8 + byte % 4) as u8);
pub const ODD_LANES: [u8; 16] = lanes!(|byte| EVEN_LANES[byte] + 4);

/// Lane `g` gets the `bits`, at most nine, from bit `starts[g]` of the 16 at the start of `bytes`.
#[inline(always)]
pub fn pick_bits<I: Isa>(s: I, bytes: &[u8], starts: [u32; LANES], bits: u32) -> u32x16<I> {
    let starts = u32x16::load_array(s, starts);
    let sources = ((starts >> 3) * 0x0101 + 0x0100).to_bytes() & 15;
    let both = s.shuffle(u8x64::block_splat(load(s, bytes)), sources);
    as_lanes(both) >> (starts & 7) & ((1 << bits) - 1)
}

/// Sixteen flags for each group: its first eight in every byte of a lane, and then its others.
pub type Flags<I> = [u8x64<I>; 2];

/// From bytes `first` and `first + 2` of each lane.
#[inline(always)]
pub fn flags<I: Isa>(s: I, bytes: u8x64<I>, first: u8) -> Flags<I> {
    let lane = u8x64::block_splat(u8x16::load_array(s, lanes!(|byte| byte as u8 / 4 * 4))) + first;
    [s.shuffle(bytes, lane), s.shuffle(bytes, lane + 2)]
}

/// `flagged` for those of a four that have their flag set, and `others` elsewhere.
#[inline(always)]
pub fn by_flag<I: Isa>(
    s: I,
    (flags, four): (Flags<I>, usize),
    flagged: u8x64<I>,
    others: u8x64<I>,
) -> u8x64<I> {
    let bits = u32x16::splat(s, 0x0804_0201 << (four % 2 * 4)).to_bytes();
    (flags[four / 2] & bits).simd_eq(0).select(others, flagged)
}

/// Each of 32 bytes in a half of a lane.
#[inline(always)]
pub fn halves<I: Isa>(bytes: u8x32<I>) -> u32x16<I> {
    let (low, high) = bytes.widen();
    low.combine(high).bitcast()
}

#[inline(always)]
pub fn u16_at(bytes: &[u8], at: usize) -> u16 {
    bytemuck::pod_read_unaligned(&bytes[at..at + 2])
}

#[inline(always)]
pub fn u32_at(bytes: &[u8], at: usize) -> u32 {
    bytemuck::pod_read_unaligned(&bytes[at..at + 4])
}

#[inline(always)]
pub fn f16_at<I: Isa>(s: I, bytes: &[u8], at: usize) -> f32x16<I> {
    s.widen_f16(u16x16::splat(s, u16_at(bytes, at)))
}

#[inline(always)]
pub fn floats<I: Isa>(small: u32x16<I>) -> f32x16<I> {
    small.cast_signed().to_float()
}

/// The high nibbles, moved down. Their own high nibbles are left dirty.
#[inline(always)]
pub fn lowered<I: Isa>(bytes: u8x64<I>) -> u8x64<I> {
    (as_lanes(bytes) >> 4).to_bytes()
}
