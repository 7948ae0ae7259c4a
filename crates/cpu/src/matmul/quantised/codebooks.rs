//! The two ways to read a codebook. A [`Book`] has 16 bits an entry, so that the small ones fit in
//! wide registers. A [`WideBook`] serves the machines that load each entry on its own.

use fearless_simd::u32x4;
use rorqual_ops::decode::Codebook;

use super::lanes::*;
use super::{Quantised, bias};
use crate::simd::*;

/// A codebook, in whose entries nibble `i` chooses weight `i` and any weight `i + 4`.
pub struct Book<const N: usize> {
    entries: Aligned<[u16; N]>,
    /// What a nibble stands for among the first four weights, and among the others.
    levels: [[i8; 16]; 2],
}

impl<const N: usize> Book<N> {
    /// With each level multiplied by `factor`.
    pub const fn new(book: &Codebook, factor: i8) -> Self {
        let (mut entries, mut levels) = ([0; N], [[0; 16]; 2]);
        let mut at = 0;
        while at < N * book.width {
            let (entry, place) = (at / book.width, at % book.width);
            entries[entry] |= (book.level(entry, place) as u16) << (place % 4 * 4 + place / 4 * 2);
            at += 1;
        }
        let (mut nibble, choices) = (0, 1 << (16 / book.width));
        while nibble < 16 {
            levels[0][nibble] = factor * book.levels[nibble % choices % book.levels.len()];
            levels[1][nibble] = factor * book.levels[nibble / choices % book.levels.len()];
            nibble += 1;
        }
        let entries = Aligned(entries);
        Self { entries, levels }
    }

    /// From an index in each half of a lane, where entries have eight weights.
    #[inline(always)]
    pub fn eights<I: Isa, F: Quantised>(&self, s: I, indices: u32x16<I>) -> Codes<I> {
        let found = s.look_up(&self.entries.0, indices.bitcast()).bitcast();
        let nibbles = [s.fields(found, 0, 4), s.fields(found, 16, 4)];
        fours!(|four| translate(s, self.levels[four % 2], bias::<I, F>(), nibbles[four / 2]))
    }

    /// Where entries have four weights: from the indices of the even fours, and of the odd.
    #[inline(always)]
    pub fn fours<I: Isa, F: Quantised>(&self, s: I, even: u32x16<I>, odd: u32x16<I>) -> Codes<I> {
        let even = s.look_up(&self.entries.0, even.bitcast()).bitcast();
        let odd = s.look_up(&self.entries.0, odd.bitcast()).bitcast();
        fours!(|four| {
            let nibbles = s.fields([even, odd][four % 2], four as u32 / 2 * 16, 4);
            translate(s, self.levels[0], bias::<I, F>(), nibbles)
        })
    }
}

/// The top bit of each nibble.
pub const FLAGS: u32 = 0x8888_8888;

/// A codebook, in whose entries byte `i` has the levels of weight `i` and of any weight `i + 4`.
/// Each nibble has room for a flag, so one shuffle gives a finished code.
pub struct WideBook<const N: usize> {
    entries: [u32; N],
    width: usize,
    /// What a nibble stands for.
    codes: [i8; 16],
}

impl<const N: usize> WideBook<N> {
    /// A code is `factor * level + offset`, with the second of each for a flagged weight.
    pub const fn new(book: &Codebook, factors: [i8; 2], offsets: [i8; 2]) -> Self {
        let (mut entries, mut codes, width) = ([0; N], [0; 16], book.width);
        let mut at = 0;
        while at < N * width {
            let (entry, place) = (at / width, at % width);
            entries[entry] |= (book.level(entry, place) as u32) << (place % 4 * 8 + place / 4 * 4);
            at += 1;
        }
        let mut nibble = 0;
        while nibble < 16 {
            let level = book.levels[nibble % 8 % book.levels.len()];
            codes[nibble] = factors[nibble / 8] * level + offsets[nibble / 8];
            nibble += 1;
        }
        Self {
            entries,
            width,
            codes,
        }
    }

    /// A flag is a minus.
    pub const fn signed(book: &Codebook) -> Self {
        Self::new(book, [1, -1], [0, 0])
    }

    /// `flags` are [`FLAGS`] for the first eight of each group, and for the second.
    #[inline(always)]
    pub fn read<I: Isa, F: Indexed>(&self, s: I, bytes: &[u8], flags: [u32x16<I>; 2]) -> Codes<I> {
        // Loading each index is quicker than taking it out of a vector, as the compiler would.
        let bytes = &std::hint::black_box(bytes)[..F::RUN_BYTES];
        let mut eights = flags;
        fours!(|four| if four < 16 / self.width {
            let [a, b, c, d] = fours!(|quarter| u32x4::load_array(
                s,
                fours!(|lane| {
                    self.entries[F::index(bytes, 16 / self.width * (4 * quarter + lane) + four) % N]
                })
            ));
            let place = (four * self.width) as u32;
            eights[place as usize / 8] |= a.combine(b).combine(c.combine(d)) << (place % 8);
        });
        fours!(|four| {
            let nibbles = (eights[four / 2] >> (four as u32 % 2 * 4)).to_bytes();
            translate(s, self.codes, bias::<I, F>(), nibbles)
        })
    }
}

/// A format that a [`WideBook`] can be read for.
pub trait Indexed: Quantised {
    /// The `n`th index of a run, under any dirty bits.
    fn index(bytes: &[u8], n: usize) -> usize;
}

/// [`FLAGS`] from the signs in the low byte of each lane. With `parity`, only seven are stored, and
/// the last makes the number of minuses even.
#[inline(always)]
pub fn minuses<I: Isa>(signs: u32x16<I>, parity: bool) -> u32x16<I> {
    // Four copies, each a bit lower in its byte than the one before.
    let seven = ((signs & 127) * 0x0102_0408) & FLAGS;
    // The last nibble of this product is the sum of all.
    let last = if parity {
        seven * 0x1111_1111
    } else {
        signs << 24
    };
    seven | last & (1 << 31)
}
