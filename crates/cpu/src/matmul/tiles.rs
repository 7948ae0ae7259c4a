//! Prompts' products: a tile of tokens passes over a panel, with its sums in registers.

use std::marker::PhantomData;

use super::panel::CodedRun;
use super::scheme::Scheme;
use super::sums::DotSums;
use super::{GROUP, Inputs, Line, PANEL, Run, Sink};
use crate::grid::Grid;
use crate::simd::*;

/// The most tokens in a tile, on any instruction set.
const MOST_TOKENS: usize = 6;

/// Tokens in the tiles that take what is left over. Fewer would wait on their own sums.
const FEW_TOKENS: usize = 3;

/// A value for each token of a tile, and each vector of a panel's width.
pub(super) type Tile<V> = [[V; PANEL / LANES]; MOST_TOKENS];

/// A product that can be made one tile at a time.
trait Product<I: Isa> {
    const TOKENS: usize;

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
fn each_tile<I: Isa, P: Product<I>>(
    s: I,
    product: P,
    tokens: usize,
    mut sink: impl FnMut(usize, &[Line]),
) {
    let Aligned(lines) = &mut Aligned([[0.0; PANEL]; MOST_TOKENS]);
    let mut first = 0;
    while first < tokens {
        let left = tokens - first;
        if left > FEW_TOKENS || P::TOKENS <= FEW_TOKENS {
            fill_lines(s, &product, first, &mut lines[..P::TOKENS]);
        } else {
            fill_lines(s, &product, first, &mut lines[..FEW_TOKENS]);
        }
        sink(first, &lines[..left.min(P::TOKENS)]);
        first += P::TOKENS;
    }
}

struct FloatProduct<'a> {
    panel: Grid<'a, f32>,
    inputs: &'a Inputs<'a>,
}

impl<I: Isa> Product<I> for FloatProduct<'_> {
    const TOKENS: usize = I::FLOAT_TILE_TOKENS;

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

/// Which groups of a run of a panel are multiplied: the run, the first group, the first lane.
pub(super) type Part<'a> = (&'a CodedRun, usize, usize);

/// A way to multiply the integers of the groups that share a scale.
pub(super) trait Integers: Copy {
    fn dots<I: Isa, S: Scheme>(self, s: I, part: Part, inputs: &[&Run]) -> Tile<i32x16<I>>;
}

/// By [`Isa::dot`].
#[derive(Clone, Copy)]
struct Dots;

/// Adds one `four` of the `shared`th group of `part` for each token.
#[inline(always)]
fn add_fours<I: Isa, S: Scheme>(
    s: I,
    (coded, first, at): Part,
    (shared, four): (usize, usize),
    inputs: &[&Run],
    dots: &mut Tile<DotSums<I, true>>,
) {
    let (group, step) = (first + shared, 4 * shared + four);
    for (dots, input) in dots.iter_mut().zip(inputs) {
        let input = u32x16::splat(s, input.codes[four][group]).to_bytes();
        for (vector, dot) in dots[..I::TILE_VECTORS].iter_mut().enumerate() {
            let codes: u32x16<I> = load(s, &coded.codes[group][four][at + vector * LANES..]);
            dot.add(S::CODES, step, codes.to_bytes(), input);
        }
    }
}

impl Integers for Dots {
    #[inline(always)]
    fn dots<I: Isa, S: Scheme>(
        self,
        s: I,
        part @ (_, group, _): Part,
        inputs: &[&Run],
    ) -> Tile<i32x16<I>> {
        let mut dots: Tile<DotSums<I, true>> =
            [[DotSums::new(S::CODES, i32x16::splat(s, 0)); _]; _];
        for (dots, input) in dots.iter_mut().zip(inputs) {
            let start = input.totals[S::SHARING - 1].unbias(s, I::bias(S::CODES), Some(group));
            *dots = [DotSums::new(S::CODES, start); _];
        }
        if I::narrow_dots(S::CODES).is_some() {
            // Each step must be a constant, and the compiler would not unroll loops of this size.
            fours!(|shared| if shared < S::SHARING {
                fours!(|four| add_fours::<I, S>(s, part, (shared, four), inputs, &mut dots));
            });
        } else {
            for shared in 0..S::SHARING {
                for four in 0..4 {
                    add_fours::<I, S>(s, part, (shared, four), inputs, &mut dots);
                }
            }
        }
        let mut totals: Tile<_> = [[i32x16::splat(s, 0); _]; _];
        for (totals, dots) in totals[..inputs.len()].iter_mut().zip(&dots) {
            for vector in 0..I::TILE_VECTORS {
                totals[vector] = dots[vector].total();
            }
        }
        totals
    }
}

struct CodedProduct<'a, D, S> {
    scheme: PhantomData<S>,
    integers: D,
    panel: &'a [CodedRun],
    inputs: &'a Inputs<'a>,
}

impl<D: Integers, S: Scheme> CodedProduct<'_, D, S> {
    #[inline(always)]
    fn add_groups<I: Isa>(&self, s: I, part: Part, inputs: &[&Run], sums: &mut Tile<f32x16<I>>) {
        let ((coded, group, at), dots) = (part, self.integers.dots::<I, S>(s, part, inputs));
        for (token, input) in inputs.iter().enumerate() {
            for (vector, sum) in sums[token][..I::TILE_VECTORS].iter_mut().enumerate() {
                let at = at + vector * LANES;
                let scales: f32x16<I> = load(s, &coded.scales[group][at..]);
                let dot: f32x16<I> = dots[token][vector].to_float();
                *sum = dot.mul_add(scales * input.scales[group], *sum);
                for group in group..group + S::MINIMUMS {
                    let minimums: f32x16<I> = load(s, &coded.minimums[group][at..]);
                    let sums = &input.totals[S::SHARING - S::MINIMUMS].sums;
                    *sum = (-minimums).mul_add(sums[group], *sum);
                }
            }
        }
    }
}

impl<I: Isa, D: Integers, S: Scheme> Product<I> for CodedProduct<'_, D, S> {
    const TOKENS: usize = I::TILE_TOKENS;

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
            for shared in 0..groups / S::SHARING {
                let part = (coded, shared * S::SHARING, at);
                self.add_groups(s, part, &inputs[..tokens], &mut sums);
            }
        }
        sums
    }
}

#[inline(always)]
pub(super) fn multiply_codes<I: Isa, D: Integers, S: Scheme>(
    s: I,
    integers: D,
    panel: &[CodedRun],
    inputs: &Inputs,
    sink: &mut Sink,
) {
    let product = CodedProduct::<D, S> {
        scheme: PhantomData,
        integers,
        panel,
        inputs,
    };
    each_tile(s, product, inputs.count(), sink);
}

/// May rearrange `panel`.
pub fn codes<S: Scheme>(
    set: InstructionSet,
    panel: &mut [CodedRun],
    inputs: &Inputs,
    sink: &mut Sink,
) {
    #[cfg(target_arch = "aarch64")]
    if let (Token::I8mm(s, i8mm), 2) = (set.0, S::SHARING) {
        return super::i8mm::multiply::<S>(s, i8mm, panel, inputs, sink);
    }
    #[cfg(target_arch = "x86_64")]
    if let Token::Vnni(s, vnni) = set.0 {
        return super::vnni::multiply::<S>(s, vnni, panel, inputs, sink);
    }
    vectorized!(set, |s| multiply_codes::<_, _, S>(
        s, Dots, panel, inputs, sink
    ));
}
