//! The two forms that a decoder gives 16 weights in, and the ways from one to what kernels use.

use crate::numbers::{EVEN_BYTES, add_byte_dot, from_f16_woven, two};
use crate::prelude::*;
use crate::ptx;

/// A small integer, taken for the bits of an f16, is subnormal and this many times too small.
/// That conversion is free or fast on every GPU, and one from integers is slow on most.
pub const SUBNORMAL_FACTOR: f32 = 16_777_216.0;

/// Sixteen weights: `scale * (byte - zero) + offset`, with the bytes read as signed.
#[derive(CubeType)]
pub struct Integers {
    pub bytes: Words,
    pub scale: f32,
    pub offset: f32,
    /// How far the codes were shifted down within their bytes.
    pub(super) shift: u32,
    #[cube(comptime)]
    pub zero: i32,
    #[cube(comptime)]
    pub has_offset: bool,
    /// Whether a byte may be negative.
    #[cube(comptime)]
    pub(super) signed: bool,
}

/// Sixteen weights: `scale * (value - zero / SUBNORMAL_FACTOR) + offset`.
#[derive(CubeType)]
pub struct Floats {
    pub quads: Sequence<Quad>,
    pub scale: f32,
    pub offset: f32,
    #[cube(comptime)]
    pub zero: i32,
    #[cube(comptime)]
    pub has_offset: bool,
}

#[cube]
impl Integers {
    pub(super) fn signed(bytes: Words, scale: f32) -> Integers {
        Integers {
            bytes,
            scale,
            offset: 0.0f32,
            shift: 0u32,
            zero: 0i32,
            has_offset: false,
            signed: true,
        }
    }

    pub(super) fn around(bytes: Words, #[comptime] zero: i32, scale: f32) -> Integers {
        Integers {
            bytes,
            scale,
            offset: 0.0f32,
            shift: 0u32,
            zero,
            has_offset: false,
            signed: false,
        }
    }

    pub(super) fn with_offset(bytes: Words, shift: u32, scale: f32, offset: f32) -> Integers {
        Integers {
            bytes,
            scale,
            offset,
            shift,
            zero: 0i32,
            has_offset: true,
            signed: false,
        }
    }

    /// How many bits too large [`Integers::add_dot`] makes its products.
    pub fn excess_bits(&self, #[comptime] profile: Profile) -> u32 {
        if comptime!(profile.ptx) {
            self.shift
        } else {
            0u32.runtime()
        }
    }

    /// Adds the products of the bytes with those of `input`.
    pub fn add_dot(&self, start: i32, input: Words, #[comptime] profile: Profile) -> i32 {
        if comptime!(profile.ptx && !self.signed) {
            let mut sum = start;
            #[unroll]
            for i in 0..4usize {
                // Shifting back cancels the decoder's shift.
                sum =
                    ptx::add_mixed_dot(sum, self.bytes.extract(i) << self.shift, input.extract(i));
            }
            sum
        } else {
            add_byte_dot(start, self.bytes, input)
        }
    }

    fn unsigned_word(&self, #[comptime] index: usize) -> u32 {
        self.bytes.extract(index) ^ comptime!(if self.signed { 0x8080_8080u32 } else { 0 })
    }

    pub(super) fn floats(&self) -> Floats {
        let mut quads = Sequence::<Quad>::new();
        #[unroll]
        for i in 0..4usize {
            // Shifting back cancels the decoder's shift, and the scale makes up for it.
            let bytes = self.unsigned_word(i) << self.shift;
            quads.push(from_f16_woven(
                bytes & EVEN_BYTES,
                (bytes >> 8) & EVEN_BYTES,
            ));
        }
        let factor = comptime!(SUBNORMAL_FACTOR.to_bits()) - (self.shift << 23);
        Floats {
            quads,
            scale: self.scale * f32::reinterpret(factor),
            offset: self.offset,
            zero: comptime!(self.zero + 128 * i32::from(self.signed)),
            has_offset: comptime!(self.has_offset),
        }
    }

    /// In f16 arithmetic, which needs PTX. A byte under the exponent 0x64 reads as 1024 more than
    /// itself, which spares the slow integer conversion.
    pub(super) fn halves(&self) -> Sequence<OperandQuad> {
        let scale = ptx::pack_halves(self.scale, self.scale);
        let offset = ptx::pack_halves(self.offset, self.offset);
        let one = 0x3c00_3c00u32;
        let zero = comptime!((self.zero + 128 * i32::from(self.signed)) as u32);
        let minus_zero = comptime!((0xe400 + zero) * 0x1_0001);
        let mut quads = Sequence::<OperandQuad>::new();
        #[unroll]
        for i in 0..4usize {
            let mut pairs = Sequence::<u32>::new();
            #[unroll]
            for half in 0..2u32 {
                let selector = comptime!(0x4140 + 0x0202 * half);
                let pair = ptx::permute(self.unsigned_word(i), 0x64u32, selector);
                let exact = ptx::fma_halves(pair, one, minus_zero);
                pairs.push(ptx::fma_halves(exact, scale, offset));
            }
            quads.push(OperandQuad::reinterpret(two::<u32>(
                pairs[0usize],
                pairs[1usize],
            )));
        }
        quads
    }
}

#[cube]
impl Floats {
    pub(super) fn scaled(quads: Sequence<Quad>, scale: f32) -> Floats {
        Floats {
            quads,
            scale,
            offset: 0.0f32,
            zero: 0i32,
            has_offset: false,
        }
    }

    /// What to add to each value before it is scaled.
    pub fn centring(&self) -> f32 {
        comptime!(-self.zero as f32 / SUBNORMAL_FACTOR).runtime()
    }

    pub(super) fn values(&self) -> Sequence<Quad> {
        let offset = if comptime!(self.zero == 0) {
            self.offset
        } else {
            fma(self.centring(), self.scale, self.offset)
        };
        let mut quads = Sequence::<Quad>::new();
        #[unroll]
        for i in 0..4usize {
            quads.push(fma(self.quads[i], Quad::new(self.scale), Quad::new(offset)));
        }
        quads
    }
}
