//! Prompts' products: a tile of tokens passes over a panel, with its sums in registers.

use super::panel::CodedRun;
use super::quantised::Scheme;
use super::{GROUP, Inputs, Line, PANEL, Run, Sink};
use crate::grid::Grid;
use crate::simd::*;

/// The most tokens in a tile, on any instruction set.
const MOST_TOKENS: usize = 6;

/// Tokens in the tiles that take what is left over. Fewer would wait on their own sums.
const FEW_TOKENS: usize = 3;

/// A value for each token of a tile, and each vector of a panel's width.
type Tile<V> = [[V; PANEL / LANES]; MOST_TOKENS];

/// A product that can be made one tile at a time.
trait Product<I: Isa> {
    /// The sums of `tokens` from `first` on, over [`Isa::TILE_VECTORS`] from lane `at` on.
    /// `tokens` is a constant once this is inlined.
    fn tile(&self, s: I, first: usize, tokens: usize, at: usize) -> Tile<f32x16<I>>;
}

#[inline(always)]
fn fill_lines<I: Isa>(s: I, product: &impl Product<I>, first: usize, lines: &mut [Line]) {
    for at in (0..PANEL).step_by(I::TILE_VECTORS * LANES) {
        let sums = product.tile(s, first, lines.len(), at);
        for (line, sums) in lines.iter_mut().zip(sums) {
            for (vector, &sum) in sums[..I::TILE_VECTORS].iter().enumerate() {
                store(sum, &mut line[at + vector * LANES..]);
            }
        }
    }
}

#[inline(always)]
fn each_tile<I: Isa>(
    s: I,
    product: impl Product<I>,
    tokens: usize,
    mut sink: impl FnMut(usize, &[Line]),
) {
    let Aligned(lines) = &mut Aligned([[0.0; PANEL]; MOST_TOKENS]);
    let mut first = 0;
    while first < tokens {
        let left = tokens - first;
        if left > FEW_TOKENS || I::TILE_TOKENS <= FEW_TOKENS {
            fill_lines(s, &product, first, &mut lines[..I::TILE_TOKENS]);
        } else {
            fill_lines(s, &product, first, &mut lines[..FEW_TOKENS]);
        }
        sink(first, &lines[..left.min(I::TILE_TOKENS)]);
        first += I::TILE_TOKENS;
    }
}

struct FloatProduct<'a> {
    panel: Grid<'a, f32>,
    inputs: &'a Inputs<'a>,
}

impl<I: Isa> Product<I> for FloatProduct<'_> {
    #[inline(always)]
    fn tile(&self, s: I, first: usize, tokens: usize, at: usize) -> Tile<f32x16<I>> {
        let panel = self.panel.columns(at..at + I::TILE_VECTORS * LANES);
        let mut inputs: [&[f32]; MOST_TOKENS] = Default::default();
        for (token, input) in inputs[..tokens].iter_mut().enumerate() {
            *input = &self.inputs.floats(first + token)[..panel.height()];
        }
        let mut sums: Tile<_> = [[f32x16::splat(s, 0.0); _]; _];
        for column in 0..panel.height() {
            for vector in 0..I::TILE_VECTORS {
                let weights: f32x16<I> = load(s, &panel.row(column)[vector * LANES..]);
                for (sums, input) in sums[..tokens].iter_mut().zip(inputs) {
                    sums[vector] = weights.mul_add(input[column], sums[vector]);
                }
            }
        }
        sums
    }
}

/// Multiplies each of `inputs` by a grid [`PANEL`] wide, with a row for each of their columns.
#[inline(always)]
pub fn multiply_floats<I: Isa>(
    s: I,
    panel: Grid<f32>,
    inputs: &Inputs,
    sink: impl FnMut(usize, &[Line]),
) {
    each_tile(s, FloatProduct { panel, inputs }, inputs.count(), sink);
}

pub fn floats(set: InstructionSet, panel: &[Line], inputs: &Inputs, sink: &mut Sink) {
    let panel = Grid::new(panel.as_flattened(), PANEL);
    vectorized!(set, |s| multiply_floats(s, panel, inputs, sink));
}

/// `SHARING` groups have one scale, so their dot products are summed as integers. Among
/// them they have `MINIMUMS` minimums.
struct CodedProduct<'a, const SHARING: usize, const MINIMUMS: usize> {
    panel: &'a [CodedRun],
    inputs: &'a Inputs<'a>,
}

impl<const SHARING: usize, const MINIMUMS: usize> CodedProduct<'_, SHARING, MINIMUMS> {
    /// Adds the groups that share a scale with `group` to `sums`.
    #[inline(always)]
    fn add_groups<I: Isa>(
        s: I,
        (coded, group, at): (&CodedRun, usize, usize),
        inputs: &[&Run],
        sums: &mut Tile<f32x16<I>>,
    ) {
        let mut dots: Tile<_> = [[i32x16::splat(s, 0); _]; _];
        if MINIMUMS == 0 && I::CODE_BIAS != 0 {
            for (dots, input) in dots.iter_mut().zip(inputs) {
                *dots = [i32x16::splat(s, input.totals[SHARING - 1].unbias[group]); _];
            }
        }
        for (group, fours) in (group..).zip(&coded.codes[group..group + SHARING]) {
            for (four, codes) in fours.iter().enumerate() {
                for (dots, input) in dots.iter_mut().zip(inputs) {
                    let input = u32x16::splat(s, input.codes[four][group]).to_bytes();
                    for (vector, dot) in dots[..I::TILE_VECTORS].iter_mut().enumerate() {
                        let codes: u32x16<I> = load(s, &codes[at + vector * LANES..]);
                        *dot = s.dot(MINIMUMS > 0, *dot, codes.to_bytes(), input);
                    }
                }
            }
        }
        for (token, input) in inputs.iter().enumerate() {
            for (vector, sum) in sums[token][..I::TILE_VECTORS].iter_mut().enumerate() {
                let at = at + vector * LANES;
                let scales: f32x16<I> = load(s, &coded.scales[group][at..]);
                let dot: f32x16<I> = dots[token][vector].to_float();
                *sum = dot.mul_add(scales * input.scales[group], *sum);
                for group in group..group + MINIMUMS {
                    let minimums: f32x16<I> = load(s, &coded.minimums[group][at..]);
                    let sums = &input.totals[SHARING - MINIMUMS].sums;
                    *sum = (-minimums).mul_add(sums[group], *sum);
                }
            }
        }
    }
}

impl<I: Isa, const SHARING: usize, const MINIMUMS: usize> Product<I>
    for CodedProduct<'_, SHARING, MINIMUMS>
{
    #[inline(always)]
    fn tile(&self, s: I, first: usize, tokens: usize, at: usize) -> Tile<f32x16<I>> {
        let mut rows: [&[Run]; MOST_TOKENS] = Default::default();
        for (token, row) in rows[..tokens].iter_mut().enumerate() {
            *row = &self.inputs.runs(first + token)[..self.panel.len()];
        }
        let mut sums: Tile<_> = [[f32x16::splat(s, 0.0); _]; _];
        for (run, coded) in self.panel.iter().enumerate() {
            let mut inputs = [&rows[0][run]; MOST_TOKENS];
            for (input, row) in inputs[..tokens].iter_mut().zip(rows) {
                *input = &row[run];
            }
            let groups = LANES.min(self.inputs.columns() / GROUP - run * LANES);
            for shared in 0..groups / SHARING {
                Self::add_groups(
                    s,
                    (coded, shared * SHARING, at),
                    &inputs[..tokens],
                    &mut sums,
                );
            }
        }
        sums
    }
}

pub fn codes(
    set: InstructionSet,
    scheme: Scheme,
    panel: &[CodedRun],
    inputs: &Inputs,
    sink: &mut Sink,
) {
    fn multiply<const SHARING: usize, const MINIMUMS: usize>(
        set: InstructionSet,
        panel: &[CodedRun],
        inputs: &Inputs,
        sink: &mut Sink,
    ) {
        let product = CodedProduct::<SHARING, MINIMUMS> { panel, inputs };
        vectorized!(set, |s| each_tile(s, product, inputs.count(), sink));
    }
    let multiply = match scheme {
        Scheme::Signed => multiply::<1, 0>,
        Scheme::SignedPairs => multiply::<2, 0>,
        Scheme::Affine => multiply::<2, 2>,
        Scheme::AffinePairs => multiply::<2, 1>,
    };
    multiply(set, panel, inputs, sink);
}
