//! Some weights of one row, and the choice of their decoder.

use rorqual_ops::{Format, Number};

use super::groups::{Floats, Integers};
use super::source::Loaded;
use super::{floating, indexed, linear};
use crate::MatrixUnit;
use crate::codebook::{Codebook, Table};
use crate::numbers::{element, from_e8m0, from_f16};
use crate::prelude::*;

/// The field of the codes.
pub const CODES: usize = 0;
/// The field that scales the whole block.
pub const HEADER: usize = 1;

#[derive(CubeType)]
pub struct Piece {
    pub(super) fields: Sequence<Loaded>,
    /// Among the pieces of its row.
    pub(super) index: usize,
    #[cube(comptime)]
    pub format: Format,
    #[cube(comptime)]
    pub profile: Profile,
}

#[cube]
impl Piece {
    /// For a piece that was declared mutable, and so can carry its words around a loop.
    pub fn take_words(&mut self, other: &Piece) {
        #[unroll]
        for i in 0..comptime!(other.fields.len()) {
            let (own, theirs) = (&mut self.fields[i], &other.fields[i]);
            #[unroll]
            for j in 0..comptime!(theirs.words.len()) {
                own.words[j] = theirs.words[j];
            }
        }
    }

    /// For the formats of [`Format::is_integer`].
    pub fn integers(&self, part: usize, codebook: &Codebook) -> Integers {
        let format = comptime!(self.format);
        match format {
            Format::Q4_0 | Format::Q4_1 | Format::Q5_0 | Format::Q5_1 => linear::q4_q5(self, part),
            Format::Q8_0 => linear::q8_0(self),
            Format::Q2K => linear::q2_k(self, part),
            Format::Q3K => linear::q3_k(self, part),
            Format::Q4K | Format::Q5K => linear::q4_k_q5_k(self, part),
            Format::Q6K => linear::q6_k(self, part),
            Format::Affine { .. } => linear::affine(self, part),
            Format::Fp4 | Format::Mxfp4 => floating::e2m1_integers(self, part),
            Format::Iq1S | Format::Iq1M => indexed::iq1(self, part, codebook),
            Format::Iq4Nl | Format::Iq4Xs => indexed::iq4(self, part, codebook),
            _ => indexed::octets(self, part, codebook).integers(),
        }
    }

    /// Formats that can skip the bytes do.
    pub fn floats(&self, part: usize, codebook: &Codebook) -> Floats {
        let format = comptime!(self.format);
        let table = comptime!(Table::of(format, self.profile));
        if comptime!(!format.is_integer()) {
            floating::floats(self)
        } else if comptime!(matches!(format, Format::Fp4 | Format::Mxfp4)) {
            floating::e2m1_floats(self, part)
        } else if comptime!(matches!(format, Format::Affine { bits: 4, .. })) {
            linear::affine_nibbles(self, part)
        } else if comptime!(matches!(table, Some(Table::Magnitudes(_))) && !self.profile.ptx) {
            indexed::octets(self, part, codebook).floats()
        } else {
            self.integers(part, codebook).floats()
        }
    }

    /// A group's weights in full.
    pub fn values(&self, part: usize, codebook: &Codebook) -> Sequence<Quad> {
        self.floats(part, codebook).values()
    }

    /// A group's weights as tile products take them.
    pub fn operands(&self, part: usize, codebook: &Codebook) -> Sequence<OperandQuad> {
        if comptime!(self.profile.matrix_unit == MatrixUnit::Mma && self.format.is_integer()) {
            self.integers(part, codebook).halves()
        } else {
            let values = self.values(part, codebook);
            let mut quads = Sequence::<OperandQuad>::new();
            #[unroll]
            for i in 0..4usize {
                quads.push(OperandQuad::cast_from(values[i]));
            }
            quads
        }
    }

    pub(super) fn word(&self, #[comptime] field: usize, #[comptime] index: usize) -> u32 {
        self.fields[field].word(index)
    }

    /// A field of 16 bytes.
    pub(super) fn words(&self, #[comptime] field: usize) -> Words {
        four::<u32>(
            self.word(field, 0usize),
            self.word(field, 1usize),
            self.word(field, 2usize),
            self.word(field, 3usize),
        )
    }

    /// One word of a field of 16 bytes.
    pub(super) fn one_of_four(&self, #[comptime] field: usize, index: usize) -> u32 {
        element::<u32>(self.words(field), index)
    }

    /// One word of a field of 8 bytes.
    pub(super) fn one_of_two(&self, #[comptime] field: usize, index: usize) -> u32 {
        select(
            index == 0,
            self.word(field, 0usize),
            self.word(field, 1usize),
        )
    }

    /// One of the f16 numbers that the header starts with.
    pub(super) fn unit(&self, index: usize) -> f32 {
        from_f16(self.word(HEADER, 0usize), index)
    }

    /// A field that is one number: the scale, or after it the bias.
    pub(super) fn number(&self, #[comptime] field: usize) -> f32 {
        let word = self.word(field, 0usize);
        let number = comptime!(self.format.scales().map_or(Number::E8m0, |all| all.number));
        match number {
            Number::E8m0 => from_e8m0(word & 0xff),
            Number::F16 => from_f16(word, 0usize),
            Number::Bf16 => f32::reinterpret(word << 16),
            Number::F32 => f32::reinterpret(word),
        }
    }
}
