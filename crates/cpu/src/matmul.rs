//! Products of stored weights and activations, [`PANEL`] rows of weights at a time.
//!
//! Decode takes dot products along each row as it streams by. Prompts first turn the rows into a
//! panel, in which each has a lane, and then pass tiles of tokens over it. Either way a token
//! meets the same arithmetic whichever tokens are beside it.

mod activations;
mod apart;
mod dots;
pub mod floats;
#[cfg(target_arch = "aarch64")]
mod i8mm;
pub mod panel;
mod quantised;
mod scheme;
mod sums;
mod tiles;
#[cfg(target_arch = "x86_64")]
mod vnni;

use std::ops::Range;

use rorqual_ops::{Format, Matrix, Phase};

pub use activations::{Inputs, Run, quantise};
pub use dots::floats as float_dots;
pub use quantised::widen_e2m1;
pub use tiles::multiply_floats;

use self::quantised::with_scheme;
use crate::grid::Space;
use crate::simd::{Due, InstructionSet, LANES, prefetch};

/// Rows of weights that are multiplied together.
pub const PANEL: usize = 2 * LANES;

/// A value for each row of a panel.
pub type Line = [f32; PANEL];

/// Receives the results of some consecutive tokens, with the number of the first.
pub type Sink<'a> = dyn FnMut(usize, &[Line]) + 'a;

/// Columns that share a scale in the finest formats. A group has one lane of a vector.
const GROUP: usize = 16;

/// Columns of quantised weights that are unpacked together.
pub const RUN: usize = GROUP * LANES;

/// One matrix, as the file stores it.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    format: Format,
    columns: usize,
    row_bytes: usize,
    values: &'a [u8],
    scales: &'a [u8],
    biases: &'a [u8],
    apart: apart::Layout,
}

impl<'a> Weights<'a> {
    pub fn new(matrix: &'a Matrix, entry: usize) -> Self {
        Self::moved(matrix, matrix.stack[entry].arrays().map(|bytes| &bytes[..]))
    }

    /// An entry of `matrix` whose arrays have been copied elsewhere.
    pub fn moved(matrix: &Matrix, [values, scales, biases]: [&'a [u8]; 3]) -> Self {
        Self {
            scales,
            biases,
            ..Self::over(matrix.format, matrix.columns, values)
        }
    }

    pub fn from_floats(values: &'a [f32], columns: usize) -> Self {
        Self::over(Format::F32, columns, bytemuck::cast_slice(values))
    }

    fn over(format: Format, columns: usize, values: &'a [u8]) -> Self {
        Self {
            format,
            columns,
            row_bytes: format.row_bytes(columns),
            values,
            scales: &[],
            biases: &[],
            apart: apart::Layout::new(format, columns),
        }
    }
}

/// How many bytes ahead of their use weights are asked for, first from memory and then into the
/// nearest cache. The processor's own prefetching stops at the end of each page.
#[derive(Clone, Copy)]
struct Ahead {
    far: usize,
    near: usize,
}

impl Ahead {
    /// Asks for what lies ahead of `bytes` from `start` on.
    #[inline(always)]
    fn of(self, start: *const u8, bytes: usize) {
        prefetch(Due::Soon, start.wrapping_add(self.far), bytes);
        prefetch(Due::Now, start.wrapping_add(self.near), bytes);
    }
}

/// Whether a format's weights are small integers, which can multiply rounded activations.
pub fn is_quantised(format: Format) -> bool {
    format.is_integer()
}

/// One thread's means of multiplying.
pub struct Multiplier<'a> {
    set: InstructionSet,
    phase: Phase,
    panel: &'a mut [Line],
}

impl<'a> Multiplier<'a> {
    /// For matrices of up to `columns`.
    pub fn new(set: InstructionSet, phase: Phase, columns: usize, space: &mut Space<'a>) -> Self {
        let panel = space.take(columns.next_multiple_of(RUN).max(dots::ROOM));
        Self { set, phase, panel }
    }

    /// Multiplies each of `inputs` by up to [`PANEL`] rows. The rest of each line means nothing.
    pub fn multiply(
        &mut self,
        weights: &Weights,
        rows: Range<usize>,
        inputs: &Inputs,
        sink: &mut Sink,
    ) {
        let (set, panel) = (self.set, &mut *self.panel);
        match (
            is_quantised(weights.format),
            inputs.are_quantised(),
            self.phase,
        ) {
            (true, true, Phase::Decode) => dots::quantised(set, weights, rows, inputs, panel, sink),
            (true, true, Phase::Prompt) => {
                let panel = panel::pack_codes(set, weights, rows, panel);
                with_scheme!(weights.format, S => {
                 tiles::codes::<S>(set, panel, inputs, sink)
                });
            }
            (false, _, Phase::Decode) => dots::floats(set, weights, rows, inputs, sink),
            (false, _, Phase::Prompt) => {
                let panel = panel::pack_floats(set, weights, rows, panel);
                tiles::floats(set, panel, inputs, sink);
            }
            (true, false, _) => {
                let panel = panel::pack_widened(set, weights, rows, panel);
                tiles::floats(set, panel, inputs, sink);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use rorqual_ops::cases::random;
    use rorqual_ops::{Number, Scales};

    use super::scheme::Scheme;
    use super::*;

    /// The table of cases has only some of the combinations of parameters.
    fn every_format() -> Vec<Format> {
        let mut formats = Format::ALL.to_vec();
        for number in [Number::E8m0, Number::F16, Number::Bf16, Number::F32] {
            for (rows, columns) in [(1, 32), (32, 32), (64, 64), (128, 128)] {
                formats.push(Format::Fp8(Scales::new(rows, columns, number)));
                formats.extend((2..=8).map(|bits| Format::affine(bits, columns as u8, number)));
            }
        }
        formats.retain(|format| format.is_supported());
        formats
    }

    /// A code outside it could overflow a sum, but only with rare inputs.
    #[test]
    fn every_code_is_in_the_range_of_its_formats_scheme() {
        let mut rng = fastrand::Rng::with_seed(2);
        let portable = *InstructionSet::available().last().unwrap();
        for format in every_format().into_iter().filter(|&it| is_quantised(it)) {
            let matrix = random::matrix(&mut rng, format, [1, PANEL, RUN]);
            let mut room = vec![panel::CodedRun::zeroed()];
            let room = bytemuck::cast_slice_mut(&mut room);
            let panel = panel::pack_codes(portable, &Weights::new(&matrix, 0), 0..PANEL, room);
            let range = with_scheme!(format, S => S::CODES).codes();
            let codes: &[i8] = bytemuck::cast_slice(&panel[0].codes);
            let stray = codes.iter().find(|&&code| !range.contains(&code.into()));
            assert_eq!(stray, None, "{format}");
        }
    }

    #[test]
    fn every_weight_of_every_format_is_the_reference_decoders() {
        let mut rng = fastrand::Rng::with_seed(1);
        for format in every_format() {
            // The last rows, which end within a run if they can, and straddle two tiles of scales.
            let (rows, columns) = (109..130, 2 * RUN + format.block_weights().max(32));
            let matrix = random::matrix(&mut rng, format, [1, rows.end, columns]);
            let weights = Weights::new(&matrix, 0);
            let pack = match is_quantised(format) {
                true => panel::pack_widened,
                false => panel::pack_floats,
            };
            let (mut room, mut expected) = (vec![[0.0; PANEL]; columns], vec![0.0; columns]);
            for set in InstructionSet::available() {
                let panel = pack(set, &weights, rows.clone(), &mut room);
                for (lane, row) in rows.clone().enumerate() {
                    matrix.decode_row(0, row, &mut expected);
                    // Codes of eight bits are centred first, which rounds otherwise.
                    let centred = matches!(format, Format::Affine { bits: 8, .. });
                    let slack = if centred { 1e-7 } else { 0.0 };
                    let mut pairs = panel.iter().zip(&expected);
                    let wrong = pairs
                        .position(|(line, w)| !(0.0..=slack).contains(&(line[lane] - w).abs()));
                    assert_eq!(wrong, None, "{format} on {}, row {row}", set.name());
                }
            }
        }
    }
}
