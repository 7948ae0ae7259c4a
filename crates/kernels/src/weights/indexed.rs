//! Decoders of the IQ formats, whose codes are indices into tables.

use rorqual_ops::Format;
use rorqual_ops::decode::{self, IQ4_LEVELS};

use super::groups::{Floats, Integers, SUBNORMAL_FACTOR};
use super::piece::{CODES, HEADER, Piece};
use crate::codebook::Codebook;
use crate::numbers::{EVEN_BYTES, ONES, byte, from_f16, from_f16_woven};
use crate::packing::SignOrder;
use crate::prelude::*;
use crate::ptx;

/// `bits` bits of a word, the `index`th such run.
#[cube]
fn field(word: u32, index: usize, #[comptime] bits: usize) -> u32 {
    (word >> (index * bits) as u32) & comptime!((1u32 << bits) - 1)
}

/// Scales count in odd numbers.
#[cube]
fn odd(factor: u32) -> f32 {
    f32::cast_from(2 * factor + 1)
}

/// A group of IQ2 or IQ3: two runs of eight magnitudes, and their signs.
#[derive(CubeType)]
pub struct Octets {
    /// Four words of magnitudes, or two of selectors.
    entries: Sequence<u32>,
    /// For each run, a sign in the lowest bit of each nibble. The other bits are arbitrary.
    signs: Sequence<u32>,
    scale: f32,
    #[cube(comptime)]
    order: SignOrder,
}

/// IQ2_XXS has four indices and then a word of signs and scale for each 32 weights, and IQ3_XXS
/// such words in its third field. IQ2_XS has its signs above each index, and then scales. The S
/// formats have fields of signs, of the indices' top bits, and of scales.
#[cube]
pub fn octets(piece: &Piece, part: usize, codebook: &Codebook) -> Octets {
    let format = comptime!(piece.format);
    let mut entries = Sequence::<u32>::new();
    let mut signs = Sequence::<u32>::new();
    #[unroll]
    for i in 0..2usize {
        // Among the four of its 32 weights.
        let octet = part % 2 * 2 + i;
        if comptime!(format == Format::Iq2Xxs) {
            let codes = piece.one_of_four(CODES, part / 2 * 2);
            codebook.push_for_byte(&mut entries, 0u32, codes, octet, format);
        } else if comptime!(format == Format::Iq2Xs) {
            let index = if comptime!(piece.profile.as_stored) {
                field(piece.one_of_four(CODES, part), i, 16usize) & 511
            } else {
                let indices = piece.one_of_four(CODES, part / 2 * 2);
                let last = (indices >> 27) | (sign_word(piece, part) >> 28 << 5);
                select(octet == 3, last, field(indices, octet, 9usize))
            };
            codebook.push(&mut entries, index, format);
        } else if comptime!(format == Format::Iq2S) {
            let top = field(piece.word(3usize, 0usize), 2 * part + i, 2usize);
            let codes = piece.one_of_two(CODES, part / 2);
            codebook.push_for_byte(&mut entries, top, codes, octet, format);
        } else {
            #[unroll]
            for j in 2 * i..2 * i + 2 {
                let mut top = 0u32;
                if comptime!(format == Format::Iq3S) {
                    top = field(piece.word(3usize, 0usize), 4 * part + j, 1usize);
                }
                let codes = piece.one_of_four(CODES, part);
                codebook.push_for_byte(&mut entries, top, codes, j, format);
            }
        }
        signs.push(eight_signs(piece, part, i));
    }
    let factor = match format {
        Format::Iq2Xs => odd(field(piece.word(2usize, 0usize), part, 4usize)),
        Format::Iq2S => odd(field(piece.word(4usize, 0usize), part, 4usize)),
        Format::Iq3S => odd(field(piece.word(4usize, 0usize), part / 2, 4usize)),
        _ => f32::cast_from((sign_word(piece, part) >> 27) | 1),
    };
    let step = comptime!(match format {
        Format::Iq3S => 1.0f32,
        Format::Iq3Xxs => 0.25,
        _ => 0.125,
    });
    Octets {
        entries,
        signs,
        scale: piece.unit(0usize) * step * factor,
        order: comptime!(SignOrder::of(piece.profile).unwrap_or(SignOrder::Bytes)),
    }
}

/// The word with the signs of a part's 32 weights, for all but IQ2_XS as stored.
#[cube]
fn sign_word(piece: &Piece, part: usize) -> u32 {
    if comptime!(matches!(piece.format, Format::Iq2Xxs | Format::Iq2Xs)) {
        piece.one_of_four(CODES, part / 2 * 2 + 1)
    } else {
        piece.one_of_two(2usize, part / 2)
    }
}

/// For one half of a part, as [`Octets`] has them.
#[cube]
fn eight_signs(piece: &Piece, part: usize, half: usize) -> u32 {
    let (word, octet) = (sign_word(piece, part), part % 2 * 2 + half);
    let all_stored = comptime!(matches!(piece.format, Format::Iq2S | Format::Iq3S));
    if comptime!(piece.profile.as_stored) {
        let stored = if comptime!(piece.format == Format::Iq2Xs) {
            piece.one_of_four(CODES, part) >> (16 * half + 9) as u32
        } else {
            word >> (octet * comptime!(7 + usize::from(all_stored))) as u32
        };
        let seven = stored & 0x7f;
        // Where it is not stored, the eighth makes the number of minuses even.
        let eighth = if all_stored {
            stored >> 7
        } else {
            seven.count_ones()
        };
        // Four copies, seven bits apart.
        seven * 0x0020_4081 + (eighth << 28)
    } else if all_stored {
        word >> octet as u32
    } else {
        ((word & 0x0fff_ffffu32) ^ (word << 4)) >> octet as u32
    }
}

/// IQ2's magnitudes times `sign`, a byte for each.
fn iq2_levels(sign: i8) -> u32 {
    let levels = decode::Codebook::IQ2_XXS.levels.iter().rev();
    levels.fold(0, |word, level| word << 8 | u32::from((sign * level) as u8))
}

#[cube]
impl Octets {
    pub fn integers(&self) -> Integers {
        let mut bytes = Words::new(0u32);
        #[unroll]
        for i in 0..4usize {
            let (signs, half) = (self.signs[i / 2], comptime!(i as u32 % 2));
            let minuses = (signs << 2) & 0x4444_4444u32;
            // No magnitude is zero, so no negation carries into the next byte.
            let word = if comptime!(self.entries.len() == 2) {
                let selectors = (self.entries[i / 2] | minuses) >> (16 * half);
                let positive = ptx::in_register(comptime!(iq2_levels(1)));
                ptx::permute(positive, comptime!(iq2_levels(-1)), selectors)
            } else if comptime!(self.order == SignOrder::Selectors) {
                let selectors = (0x3210_3210u32 | minuses) >> (16 * half);
                ptx::permute(self.entries[i], !self.entries[i] + ONES, selectors)
            } else {
                let negative = (signs >> (4 * half)) & ONES;
                (self.entries[i] ^ (negative * 0xff)) + negative
            };
            bytes.insert(i, word);
        }
        Integers::signed(bytes, self.scale)
    }

    /// Each magnitude becomes a subnormal f16, and its sign is shifted to the top of that. The
    /// signs must be in [`SignOrder::Bytes`].
    pub fn floats(&self) -> Floats {
        let mut quads = Sequence::<Quad>::new();
        #[unroll]
        for i in 0..4usize {
            let signs = self.signs[i / 2] << comptime!(7 - i as u32 % 2 * 4);
            let (magnitudes, tops) = (self.entries[i], 0x8000_8000u32);
            quads.push(from_f16_woven(
                (magnitudes & EVEN_BYTES) | ((signs << 8) & tops),
                ((magnitudes >> 8) & EVEN_BYTES) | (signs & tops),
            ));
        }
        Floats::scaled(quads, self.scale * SUBNORMAL_FACTOR)
    }
}

/// A weight is -1, 0 or 1, moved an eighth up or down, so it is counted in eighths. The third
/// field has the indices' top bits and the directions, and IQ1_S's scales. IQ1_M's header has its
/// scales, under a nibble of their unit in each half word.
#[cube]
pub fn iq1(piece: &Piece, part: usize, codebook: &Codebook) -> Integers {
    let format = comptime!(piece.format);
    let medium = comptime!(format == Format::Iq1M);
    let extras = piece.word(2usize, 0usize) >> (part / 2 * 16) as u32;
    let mut entries = Sequence::<u32>::new();
    let mut bytes = Words::new(0u32);
    #[unroll]
    for i in 0..2usize {
        let octet = part % 2 * 2 + i;
        let top = (extras >> (octet * comptime!(3 + usize::from(medium))) as u32) & 7;
        let codes = piece.one_of_two(CODES, part / 2);
        codebook.push_for_byte(&mut entries, top, codes, octet, format);
        let down = if medium {
            field(extras, 4 * octet + 3, 1usize)
        } else {
            field(extras, 15usize, 1usize)
        };
        let moved = select(down == 0, comptime!(2 * ONES), 0u32);
        let levels = entries[i];
        bytes.insert(2 * i, (levels & 0x1818_1818u32) | moved);
        bytes.insert(2 * i + 1, ((levels >> 2) & 0x1818_1818u32) | moved);
    }
    let scale = if medium {
        let (low, high) = (piece.word(HEADER, 0usize), piece.word(HEADER, 1usize));
        let nibbles = ((low >> 12) & 0x000f_000fu32) | ((high >> 4) & 0x0f00_0f00u32);
        let own = piece.one_of_two(HEADER, piece.index % 4 / 2) >> (piece.index % 2 * 16) as u32;
        from_f16(nibbles | (nibbles >> 12), 0usize) * 0.125f32 * odd(field(own, part, 3usize))
    } else {
        piece.unit(0usize) * 0.125f32 * odd(field(extras, 4usize, 3usize))
    };
    Integers::around(bytes, 9i32, scale)
}

/// After its unit, IQ4_XS's header has the top two bits and then the low nibble of each scale.
#[cube]
pub fn iq4(piece: &Piece, part: usize, codebook: &Codebook) -> Integers {
    let format = comptime!(piece.format);
    let mut bytes = Words::new(0u32);
    #[unroll]
    for i in 0..4usize {
        let codes = piece.word(CODES, i);
        let word = if comptime!(piece.profile.ptx) {
            ptx::look_up_plane(codes, part, IQ4_LEVELS, 128u32) ^ 0x8080_8080u32
        } else {
            // Each has two levels of the first part, and above them two of the second.
            let mut pairs = Sequence::<u32>::new();
            #[unroll]
            for j in 0..2usize {
                let second = codebook.word(byte(codes, 2 * j + 1), format);
                pairs.push(codebook.word(byte(codes, 2 * j), format) | (second << 8));
            }
            field(pairs[0usize], part, 16usize) | (field(pairs[1usize], part, 16usize) << 16)
        };
        bytes.insert(i, word);
    }
    if comptime!(format == Format::Iq4Nl) {
        Integers::signed(bytes, piece.unit(0usize))
    } else {
        let top = field(piece.word(HEADER, 0usize), 8 + piece.index % 8, 2usize);
        let factor = field(piece.word(HEADER, 1usize), piece.index % 8, 4usize) | (top << 4);
        Integers::signed(
            bytes,
            piece.unit(0usize) * (f32::cast_from(factor) - 32.0f32),
        )
    }
}
