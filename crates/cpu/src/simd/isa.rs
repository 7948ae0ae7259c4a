//! The few primitives that differ between instruction sets.

use super::*;

/// Some bits of a byte, and where they go in an otherwise empty one.
#[derive(Clone, Copy)]
pub struct Field {
    /// For each lane. The two lanes of a pair agree.
    pub from: [u32; LANES],
    pub bits: u32,
    pub to: u32,
}

/// What the codes of a product can be. The narrower they are, the quicker it is on some machines.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(any(target_arch = "x86_64", test)), expect(dead_code))]
pub struct CodeRange {
    /// Signed codes lie within half of `2^bits` of zero, and the others are under `2^bits`.
    pub signed: bool,
    /// From 3 to 8, and 8 only if signed. There the largest is 127.
    pub bits: u32,
}

#[cfg(test)]
impl CodeRange {
    pub fn codes(self) -> std::ops::RangeInclusive<i32> {
        let span = 1 << self.bits;
        match self.signed {
            true => -span / 2..=(span / 2).min(127),
            false => 0..=span - 1,
        }
    }
}

pub trait Isa: Simd {
    /// A product keeps this many vectors of sums in registers for each of [`Isa::TILE_TOKENS`].
    const TILE_VECTORS: usize = 1;
    const TILE_TOKENS: usize = 4;

    /// The same for floats, which need fewer registers besides.
    const FLOAT_TILE_TOKENS: usize = Self::TILE_TOKENS;

    /// Whether the speed is worth compiling a format's unpacking into a product of its own.
    const FUSES: bool = true;

    /// Whether codebooks are best read with a load for each entry, and not by [`Isa::look_up`].
    const FETCHES_SINGLY: bool = false;

    /// What [`Isa::dot`] needs added to each code: nothing, or a power of two.
    #[inline(always)]
    fn bias(_: CodeRange) -> u8 {
        0
    }

    /// Adds to each lane the products of its four `codes`, which have [`Isa::bias`], and its four
    /// `inputs`, which are signed and not -128.
    fn dot(
        self,
        range: CodeRange,
        sums: i32x16<Self>,
        codes: u8x64<Self>,
        inputs: u8x64<Self>,
    ) -> i32x16<Self>;

    /// If [`Isa::dot`] keeps a lane's sum as two narrow halves: how many calls those can hold.
    #[inline(always)]
    fn narrow_dots(_: CodeRange) -> Option<usize> {
        None
    }

    /// Adds the `open` sums of [`Isa::dot`] to plain ones.
    #[inline(always)]
    fn settle(self, settled: i32x16<Self>, open: i32x16<Self>) -> i32x16<Self> {
        settled + open
    }

    /// Has `sums` be made now. If [`Isa::dot`] ends in a plain addition, the compiler would put
    /// that off until all its terms are known, and a tile would run out of registers.
    #[inline(always)]
    fn pin(self, sums: i32x16<Self>) -> i32x16<Self> {
        sums
    }

    fn widen_f16(self, halves: u16x16<Self>) -> f32x16<Self>;

    /// Lane `g` of result `j` gets the `j`th four of the `g`th 16 bytes.
    #[inline(always)]
    fn deal(self, [a, b, c, d]: [u8x64<Self>; 4]) -> [u8x64<Self>; 4] {
        let early = as_lanes(a).deinterleave(as_lanes(b));
        let late = as_lanes(c).deinterleave(as_lanes(d));
        let (first, third) = early.0.deinterleave(late.0);
        let (second, last) = early.1.deinterleave(late.1);
        fours!(|four| [first, second, third, last][four].to_bytes())
    }

    /// As [`Isa::deal`] for nibbles, which are left under dirty ones. Of each 16 bytes, or each 32
    /// if `wide`, the low nibbles come first and then the high.
    #[inline(always)]
    fn deal_nibbles(self, [low, high]: [u8x64<Self>; 2], wide: bool) -> [u8x64<Self>; 4] {
        let (even, odd) = as_lanes(low).deinterleave(as_lanes(high));
        let halves: [_; 2] = even.deinterleave(odd).into();
        fours!(|four| {
            let (once, again) = (halves[four / 2], halves[four / 2] >> 4);
            if wide {
                let both = once
                    .bitcast::<u64x8<Self>>()
                    .interleave(again.bitcast::<u64x8<Self>>());
                <[_; 2]>::from(both)[four % 2].to_bytes()
            } else {
                <[_; 2]>::from(once.interleave(again))[four % 2].to_bytes()
            }
        })
    }

    /// Transposes a square of the machine's own width.
    #[inline(always)]
    fn turn(self, rows: &mut [Self::u32s; LANES]) {
        let side = Self::u32s::LEN;
        for _ in 0..side.ilog2() {
            let before = *rows;
            for index in 0..side / 2 {
                let pair = before[index].interleave(before[index + side / 2]);
                (rows[2 * index], rows[2 * index + 1]) = pair;
            }
        }
    }

    /// Each lane gets the sum of one of `vectors`. Done together, that takes far fewer shuffles.
    #[inline(always)]
    fn totals(self, mut vectors: [f32x16<Self>; LANES]) -> f32x16<Self> {
        for round in 1..=LANES.ilog2() {
            for pair in 0..LANES / 2 {
                if pair < LANES >> round {
                    let (even, odd) = vectors[2 * pair].deinterleave(vectors[2 * pair + 1]);
                    vectors[pair] = even + odd;
                }
            }
        }
        vectors[0]
    }

    /// Takes `field` out of each byte.
    #[inline(always)]
    fn extract(self, bytes: u8x64<Self>, field: Field) -> u8x64<Self> {
        let shifted = bytes.bitcast::<u32x16<Self>>() >> u32x16::load_array(self, field.from);
        (shifted << field.to).to_bytes() & (((1 << field.bits) - 1) << field.to)
    }

    /// Byte `i` of a lane gets the `bits` from bit `first + i * bits` of that lane, under dirty ones.
    #[inline(always)]
    fn fields(self, words: u32x16<Self>, first: u32, bits: u32) -> u8x64<Self> {
        if bits == 4 && first.is_multiple_of(8) {
            let order = u8x16::load_array(self, lanes!(|byte| (byte / 4 * 4 + byte % 4 / 2) as u8));
            let order = u8x64::block_splat(order + first as u8 / 8);
            let pairs = as_lanes(self.shuffle(words.to_bytes(), order)) & 0x00ff_00ff;
            return (pairs | pairs << 4).to_bytes();
        }
        let words = words >> first;
        let pairs = words & 0xffff | words << (16 - 2 * bits) & 0xffff_0000;
        (pairs & 0x00ff_00ff | pairs << (8 - bits) & 0xff00_ff00).to_bytes()
    }

    /// Each byte chooses among the 16 `bytes` that it lies with.
    #[inline(always)]
    fn shuffle(self, bytes: u8x64<Self>, sources: u8x64<Self>) -> u8x64<Self> {
        bytes.swizzle_dyn_within_blocks(sources)
    }

    /// Each byte chooses among all the `bytes`.
    #[inline(always)]
    fn permute(self, bytes: u8x64<Self>, sources: u8x64<Self>) -> u8x64<Self> {
        bytes.swizzle_dyn(sources)
    }

    /// Looks up the low nibble of each byte.
    #[inline(always)]
    fn translate(self, table: u8x16<Self>, nibbles: u8x64<Self>) -> u8x64<Self> {
        self.shuffle(u8x64::block_splat(table), nibbles & 15)
    }

    /// Looks up each index modulo `N`, which is a power of two from 64 to 2048.
    #[inline(always)]
    fn look_up<const N: usize>(self, table: &[u16; N], indices: u16x32<Self>) -> u16x32<Self> {
        look_up_each(table, indices)
    }
}

#[inline(always)]
pub fn look_up_each<I: Isa, const N: usize>(table: &[u16; N], mut indices: u16x32<I>) -> u16x32<I> {
    for value in indices.as_mut_slice() {
        *value = table[usize::from(*value) % N];
    }
    indices
}
