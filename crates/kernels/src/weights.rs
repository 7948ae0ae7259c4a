//! One decoder for each storage format, shared by every kernel that reads a matrix.
//!
//! A thread fetches a [`Piece`] of a row, and decodes it into groups of 16 weights.

use rorqual_ops::Format;

use crate::codebook::Codebook;
use crate::numbers::{
    E4M3_FACTOR, byte, doubled_e2m1, element, from_bf16_quad, from_e4m3_quad, from_e8m0, from_f16,
    from_f16_quad, from_i8_quad, spread_nibbles, two,
};
use crate::packing::{GROUP, Packing, row_bytes};
use crate::prelude::*;
use crate::{MatrixUnit, ptx};

/// Rows of packed matrices in device memory.
#[derive(Clone, Copy, Debug)]
pub struct PackedMatrix {
    pub format: Format,
    /// Rows of one expert, or of all the matrices that are used as one.
    pub rows: usize,
    pub columns: usize,
    pub quants: Place,
    pub headers: Option<Place>,
    /// Rows of other matrices that come first in those arrays.
    pub first_row: usize,
    /// [`rorqual_ops::decode::IQ2_XXS_GRID`], if the format needs it.
    pub grid: Option<Place>,
}

impl PackedMatrix {
    pub(crate) fn bytes(self) -> usize {
        let (quants, headers) = row_bytes(self.format, self.columns);
        self.rows * (quants + headers)
    }

    pub(crate) fn weights(self, profile: Profile) -> WeightsArg {
        WeightsArg {
            quants: Binding::Read(self.quants),
            headers: Binding::read(self.headers),
            grid: Binding::read(self.grid),
            first_row: self.first_row,
            rows: self.rows,
            format: self.format,
            columns: self.columns,
            profile,
        }
    }

    /// For a kernel that could take a second matrix, and does not.
    pub(crate) fn weights_or_none(self, other: Option<Self>, profile: Profile) -> WeightsArg {
        other.map_or(
            WeightsArg {
                quants: Binding::Absent,
                headers: Binding::Absent,
                grid: Binding::Absent,
                ..self.weights(profile)
            },
            |other| other.weights(profile),
        )
    }
}

arguments! {
    pub struct Weights from WeightsArg {
        quants: Box<[Words]>,
        headers: Box<[u32]>,
        grid: Box<[u32]>,
        first_row: usize,
        rows: usize,
    } const {
        format: Format,
        columns: usize,
        profile: Profile,
    }
}

#[cube]
impl Weights {
    /// Where a row of an expert lies. Rows past the end repeat the last.
    pub fn row(&self, expert: usize, row: usize) -> usize {
        self.first_row + expert * self.rows + min(row, self.rows - 1)
    }

    /// Which group of its row a part of a piece is.
    pub fn group(&self, piece: usize, part: usize) -> usize {
        let run = comptime!(Packing::of(self.format).interleave);
        let parts = comptime!(Packing::of(self.format).parts);
        piece / run * (run * parts) + part * run + piece % run
    }

    /// The piece that holds a group, and which part of it the group is.
    pub fn locate(&self, group: usize) -> (usize, usize) {
        let run = comptime!(Packing::of(self.format).interleave);
        let parts = comptime!(Packing::of(self.format).parts);
        (
            group / (run * parts) * run + group % run,
            group / run % parts,
        )
    }

    fn load(&self, index: usize, #[comptime] once: bool) -> Words {
        if comptime!(once && self.profile.matrix_unit == MatrixUnit::Mma) {
            ptx::stream(&self.quants, index)
        } else {
            self.quants[index]
        }
    }

    /// `once` says that the cube reads these quants no second time.
    pub fn fetch(&self, row: usize, piece: usize, #[comptime] once: bool) -> Piece {
        let format = comptime!(self.format);
        let packing = comptime!(Packing::of(format));
        let start = row * comptime!(row_bytes(format, self.columns).0 / 16);
        let per_header = comptime!((packing.header_weights / (GROUP * packing.parts)).max(1));
        let block = piece / per_header;
        let header = row * comptime!(self.columns.div_ceil(packing.header_weights)) + block;

        let mut quants = Sequence::<Words>::new();
        let mut scales = Sequence::<u32>::new();
        if comptime!(format == Format::Q4K) {
            quants.push(self.load(start + block * 9 + 1 + piece % 8, once));
            quants.push(self.quants[start + block * 9]);
        } else if comptime!(format == Format::Q6K) {
            quants.push(self.load(start + block * 12 + piece % 8, once));
            quants.push(self.quants[start + block * 12 + 8 + piece % 8 / 4 * 2 + piece % 2]);
        } else {
            let loads = packing.loads;
            #[unroll]
            for i in 0..loads {
                quants.push(self.load(start + piece * loads + i, once && loads == 1));
            }
        }
        if comptime!(packing.header_bytes == 20) {
            // The eight group scales of the piece's half of the block, and the block's own.
            let half = piece % per_header / (per_header / 2);
            scales.push(self.headers[header * 5 + half * 2]);
            scales.push(self.headers[header * 5 + half * 2 + 1]);
            scales.push(self.headers[header * 5 + 4]);
        } else if comptime!(packing.header_bytes > 0) {
            scales.push(self.headers[header / comptime!(4 / packing.header_bytes)]);
        }
        Piece {
            quants,
            scales,
            index: piece,
            header,
            format,
            profile: comptime!(self.profile),
        }
    }
}

/// Some weights of one row, as loaded.
#[derive(CubeType)]
pub struct Piece {
    quants: Sequence<Words>,
    scales: Sequence<u32>,
    /// Among the pieces of its row.
    index: usize,
    /// Among all headers.
    header: usize,
    #[cube(comptime)]
    format: Format,
    #[cube(comptime)]
    profile: Profile,
}

/// Sixteen weights: `scale * byte + offset`.
#[derive(CubeType)]
pub struct Integers {
    pub bytes: Words,
    pub scale: f32,
    pub offset: f32,
}

/// Sixteen weights: `scale * value + offset`.
#[derive(CubeType)]
pub struct Floats {
    pub quads: Sequence<Quad>,
    pub scale: f32,
    pub offset: f32,
}

pub(crate) fn has_offset(format: Format) -> bool {
    matches!(format, Format::Q2K | Format::Q4K)
}

#[cube]
impl Piece {
    /// For a piece that was declared mutable, and so can carry its words around a loop.
    pub fn take_words(&mut self, other: &Piece) {
        #[unroll]
        for i in 0..comptime!(other.quants.len()) {
            self.quants[i] = other.quants[i];
        }
        #[unroll]
        for i in 0..comptime!(other.scales.len()) {
            self.scales[i] = other.scales[i];
        }
    }

    pub fn integers(&self, part: usize, codebook: &Codebook) -> Integers {
        let format = comptime!(self.format);
        if comptime!(format == Format::Q8_0) {
            centred(self.quants[0], from_f16(self.scales[0], self.header))
        } else if comptime!(format == Format::Iq2Xxs) {
            self.iq2_xxs(part, codebook)
        } else if comptime!(format == Format::Q2K) {
            self.q2_k(part)
        } else if comptime!(format == Format::Q4K) {
            self.q4_k(part)
        } else if comptime!(format == Format::Q6K) {
            self.q6_k(part)
        } else {
            self.e2m1(part)
        }
    }

    pub fn floats(&self, part: usize, codebook: &Codebook) -> Floats {
        let format = comptime!(self.format);
        let mut quads = Sequence::<Quad>::new();
        if comptime!(Packing::of(format).integer) {
            let group = self.integers(part, codebook);
            #[unroll]
            for i in 0..4usize {
                quads.push(from_i8_quad(group.bytes.extract(i)));
            }
            Floats {
                quads,
                scale: group.scale,
                offset: group.offset,
            }
        } else {
            #[unroll]
            for i in 0..4usize {
                quads.push(self.float_quad(i));
            }
            let scale = if comptime!(format == Format::Fp8) {
                from_e8m0(byte(self.scales[0], self.header)) * E4M3_FACTOR
            } else if comptime!(format == Format::Fp8F32Scales) {
                f32::reinterpret(self.scales[0]) * E4M3_FACTOR
            } else {
                1.0f32.runtime()
            };
            Floats {
                quads,
                scale,
                offset: 0.0f32,
            }
        }
    }

    /// A group's weights in full.
    pub fn values(&self, part: usize, codebook: &Codebook) -> Sequence<Quad> {
        let group = self.floats(part, codebook);
        let mut quads = Sequence::<Quad>::new();
        #[unroll]
        for i in 0..4usize {
            quads.push(fma(
                group.quads[i],
                Quad::new(group.scale),
                Quad::new(group.offset),
            ));
        }
        quads
    }

    /// A group's weights as tile products take them.
    pub fn operands(&self, part: usize, codebook: &Codebook) -> Sequence<OperandQuad> {
        let mut quads = Sequence::<OperandQuad>::new();
        let mma = comptime!(self.profile.matrix_unit == MatrixUnit::Mma);
        if comptime!(mma && Packing::of(self.format).integer) {
            let group = self.integers(part, codebook);
            let scale = ptx::pack_halves(group.scale, group.scale);
            let offset = ptx::pack_halves(group.offset, group.offset);
            #[unroll]
            for i in 0..4usize {
                let biased = group.bytes.extract(i) ^ 0x8080_8080u32;
                quads.push(OperandQuad::reinterpret(two::<u32>(
                    scaled_halves(biased, 0x4140u32, scale, offset),
                    scaled_halves(biased, 0x4342u32, scale, offset),
                )));
            }
        } else {
            let values = self.values(part, codebook);
            #[unroll]
            for i in 0..4usize {
                quads.push(OperandQuad::cast_from(values[i]));
            }
        }
        quads
    }

    fn float_quad(&self, #[comptime] i: usize) -> Quad {
        let format = comptime!(self.format);
        if comptime!(format == Format::F32) {
            Quad::reinterpret(self.quants[i])
        } else if comptime!(format.block_bytes() == 1) {
            from_e4m3_quad(self.quants[0].extract(i))
        } else {
            let words = self.quants[i / 2];
            let (low, high) = (words.extract(i % 2 * 2), words.extract(i % 2 * 2 + 1));
            if comptime!(format == Format::F16) {
                from_f16_quad(low, high)
            } else {
                from_bf16_quad(low, high)
            }
        }
    }

    /// FP4 keeps neighbours in one byte; MXFP4 keeps weights 16 apart there.
    fn e2m1(&self, part: usize) -> Integers {
        let (quants, ptx) = (self.quants[0], comptime!(self.profile.ptx));
        let mut bytes = Words::new(0u32);
        #[unroll]
        for i in 0..4usize {
            let word = quants.extract(i);
            let doubled = if comptime!(self.format == Format::Fp4) {
                let nibbles =
                    element::<u32>(quants, part * 2 + i / 2) >> comptime!(i as u32 % 2 * 16);
                if ptx {
                    look_up_e2m1(nibbles)
                } else {
                    doubled_e2m1(spread_nibbles(nibbles))
                }
            } else if ptx {
                let selector = select(part == 0, 0x6420u32, 0x7531u32);
                ptx::permute(look_up_e2m1(word), look_up_e2m1(word >> 16), selector)
            } else {
                doubled_e2m1((word >> (part * 4) as u32) & 0x0f0f_0f0fu32)
            };
            bytes.insert(i, doubled);
        }
        centred(bytes, from_e8m0(byte(self.scales[0], self.header)) * 0.5f32)
    }

    /// Each 32 weights are four codes, then four times seven signs and a scale.
    fn iq2_xxs(&self, part: usize, codebook: &Codebook) -> Integers {
        let codes = element::<u32>(self.quants[0], part / 2 * 2);
        let rest = element::<u32>(self.quants[0], part / 2 * 2 + 1);
        let mut bytes = Words::new(0u32);
        #[unroll]
        for i in 0..2usize {
            let octet = part % 2 * 2 + i;
            let weights = codebook.octet(codes, rest, octet);
            bytes.insert(2 * i, weights.extract(0usize));
            bytes.insert(2 * i + 1, weights.extract(1usize));
        }
        let step = from_f16(self.scales[0], self.header) * 0.125f32;
        centred(bytes, step * f32::cast_from((rest >> 27) | 1))
    }

    fn group_scale(&self, group: usize) -> u32 {
        byte(select(group >= 4, self.scales[1], self.scales[0]), group)
    }

    fn q2_k(&self, part: usize) -> Integers {
        let both = self.group_scale(part * 2 + self.index % 2);
        Integers {
            bytes: (self.quants[0] >> Words::new((part * 2) as u32)) & Words::new(0x0303_0303u32),
            scale: from_f16(self.scales[2], 0usize) * f32::cast_from(both & 0xf),
            offset: -from_f16(self.scales[2], 1usize) * f32::cast_from(both >> 4),
        }
    }

    fn nibbles(&self, part: usize) -> Words {
        (self.quants[0] >> Words::new((part * 4) as u32)) & Words::new(0x0f0f_0f0fu32)
    }

    /// Scales and offsets have six bits. The last four of each borrow their top two from the first.
    fn q4_k(&self, part: usize) -> Integers {
        let header = self.quants[1];
        let run = self.index % 8 / 2 * 2 + part;
        let scale = byte(header.extract(1usize), run);
        let offset = byte(header.extract(2usize), run);
        let late = byte(header.extract(3usize), run);
        let scale = select(run < 4, scale & 63, (late & 0xf) | ((scale >> 6) << 4));
        let offset = select(run < 4, offset & 63, (late >> 4) | ((offset >> 6) << 4));
        Integers {
            bytes: self.nibbles(part),
            scale: from_f16(header.extract(0usize), 0usize) * f32::cast_from(scale),
            offset: -from_f16(header.extract(0usize), 1usize) * f32::cast_from(offset),
        }
    }

    fn q6_k(&self, part: usize) -> Integers {
        let shift = (part * 4 + self.index % 4 / 2 * 2) as u32;
        let high = (self.quants[1] >> Words::new(shift)) & Words::new(0x0303_0303u32);
        let unsigned = self.nibbles(part) | (high << Words::new(4u32));
        // Takes 32 from each byte, with no borrow between them.
        let bytes = (unsigned + Words::new(0x6060_6060u32)) ^ Words::new(0x8080_8080u32);
        let scale = i32::reinterpret(self.group_scale(part * 4 + self.index % 4) << 24) >> 24;
        centred(
            bytes,
            from_f16(self.scales[2], 0usize) * f32::cast_from(scale),
        )
    }
}

#[cube]
fn centred(bytes: Words, scale: f32) -> Integers {
    Integers {
        bytes,
        scale,
        offset: 0.0f32,
    }
}

/// [`doubled_e2m1`] of the four nibbles in the low 16 bits.
#[cube]
fn look_up_e2m1(nibbles: u32) -> u32 {
    let magnitudes = nibbles & 0x7777u32;
    let positive = ptx::permute(0x0302_0100u32, 0x0c08_0604u32, magnitudes);
    let negative = ptx::permute(0xfdfe_ff00u32, 0xf4f8_fafcu32, magnitudes);
    ptx::permute(positive, negative, 0x3210u32 | ((nibbles & 0x8888u32) >> 1))
}

/// Two bytes that are 128 too large, as f16 times `scale` plus `offset`. A byte under the
/// exponent 0x64 reads as 1024 more than itself, which spares the slow integer conversion.
#[cube]
fn scaled_halves(biased: u32, selector: u32, scale: u32, offset: u32) -> u32 {
    let (one, minus_1152) = (0x3c00_3c00u32, 0xe480_e480u32);
    let exact = ptx::fma_halves(ptx::permute(biased, 0x64u32, selector), one, minus_1152);
    ptx::fma_halves(exact, scale, offset)
}
