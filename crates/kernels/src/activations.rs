//! The buffers between kernels. A producer writes each form that its consumers need, so that no
//! kernel runs only to convert.

use crate::lanes::run_max;
use crate::numbers::peak_bits;
use crate::prelude::*;
use crate::ptx;

/// Quads that share a scale in the byte form.
pub const QUADS_PER_SCALE: usize = 8;

/// Columns of a buffer, in the forms that it has.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activations {
    /// f32 values, or u32.
    pub floats: Option<Place>,
    /// f16 values, for tile products.
    pub halves: Option<Place>,
    /// Signed bytes and an f32 scale for each 32, for integer dot products.
    pub bytes: Option<(Place, Place)>,
    /// Values from one row to the next: a multiple of 32, and kernels may write all of them.
    pub stride: usize,
    pub width: usize,
}

impl Activations {
    pub fn columns(self, start: usize, width: usize) -> Self {
        Self {
            floats: self.floats.map(|place| place.advanced(4 * start)),
            halves: self.halves.map(|place| place.advanced(2 * start)),
            bytes: (self.bytes)
                .map(|(bytes, scales)| (bytes.advanced(start), scales.advanced(start / 8))),
            stride: self.stride,
            width,
        }
    }

    pub fn only_floats(self) -> Self {
        Self {
            halves: None,
            bytes: None,
            ..self
        }
    }

    pub(crate) fn rows(self) -> RowsArg {
        RowsArg {
            quads: Binding::read(self.floats),
            stride: self.stride / 4,
        }
    }

    pub(crate) fn scalars(self) -> ScalarsArg {
        ScalarsArg {
            words: Binding::read(self.floats),
            stride: self.stride,
        }
    }

    pub(crate) fn scalars_out(self) -> ScalarsArg {
        ScalarsArg {
            words: Binding::write(self.floats),
            stride: self.stride,
        }
    }

    pub(crate) fn operands(self, profile: Profile) -> OperandsArg {
        OperandsArg {
            quads: Binding::read(match profile.half_operands() {
                true => self.halves,
                false => self.floats,
            }),
            stride: self.stride / 4,
        }
    }

    pub(crate) fn sink(self) -> SinkArg {
        SinkArg {
            floats: Binding::write(self.floats),
            halves: Binding::write(self.halves),
            bytes: Binding::write(self.bytes.map(|places| places.0)),
            scales: Binding::write(self.bytes.map(|places| places.1)),
            stride: self.stride / 4,
        }
    }
}

arguments! {
    /// f32 rows, read four values at a time.
    pub struct Rows from RowsArg {
        quads: Box<[Quad]>,
        stride: usize,
    } const {}
}

#[cube]
impl Rows {
    pub fn get(&self, row: usize, quad: usize) -> Quad {
        self.quads[row * self.stride + quad]
    }
}

arguments! {
    /// Rows of f32 or u32, one value at a time.
    pub struct Scalars from ScalarsArg {
        words: Box<[u32]>,
        stride: usize,
    } const {}
}

#[cube]
impl Scalars {
    pub fn word(&self, row: usize, column: usize) -> u32 {
        self.words[row * self.stride + column]
    }

    /// For a word whose writer has ended, before the kernel waits for its other inputs.
    pub fn fresh_word(&self, row: usize, column: usize) -> u32 {
        ptx::load_fresh(&self.words, row * self.stride + column)
    }

    pub fn float(&self, row: usize, column: usize) -> f32 {
        f32::reinterpret(self.word(row, column))
    }

    pub fn set_word(&mut self, row: usize, column: usize, word: u32) {
        self.words[row * self.stride + column] = word;
    }

    pub fn set_float(&mut self, row: usize, column: usize, value: f32) {
        self.set_word(row, column, u32::reinterpret(value));
    }
}

arguments! {
    /// Rows in the form that tile products take.
    pub struct Operands from OperandsArg {
        quads: Box<[OperandQuad]>,
        stride: usize,
    } const {}
}

arguments! {
    pub struct Sink from SinkArg {
        floats: Box<[Quad]>,
        halves: Box<[OperandQuad]>,
        bytes: Box<[u32]>,
        scales: Box<[f32]>,
        stride: usize,
    } const {}
}

#[cube]
impl Sink {
    /// For the byte form, each aligned run of eight lanes must store eight neighbouring quads.
    pub fn put(&mut self, row: usize, quad: usize, values: Quad) {
        let at = row * self.stride + quad;
        if comptime!(self.floats.bound()) {
            self.floats[at] = values;
        }
        if comptime!(self.halves.bound()) {
            self.halves[at] = OperandQuad::cast_from(values);
        }
        if comptime!(self.bytes.bound()) {
            // A value that is not finite makes the scale so, and with it every product.
            let peak = f32::reinterpret(run_max::<u32>(peak_bits(values), QUADS_PER_SCALE));
            let inverse = 127.0f32 / max(peak, 1e-30f32);
            // Adding 1.5 * 2^23 leaves the nearest integer in the last bits of the sum.
            let bits =
                Words::reinterpret(fma(values, Quad::new(inverse), Quad::new(12_582_912.0f32)));
            let mut bytes = 0u32;
            #[unroll]
            for i in 0..4usize {
                bytes |= (bits.extract(i) & 0xff) << comptime!(8 * i as u32);
            }
            self.bytes[at] = bytes;
            if quad % QUADS_PER_SCALE == 0 {
                self.scales[at / QUADS_PER_SCALE] = peak * (1.0f32 / 127.0f32);
            }
        }
    }
}
