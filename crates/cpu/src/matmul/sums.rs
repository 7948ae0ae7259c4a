//! Exact sums of products of bytes, also on machines that add them up in 16 bits.

use crate::simd::*;

/// A sum for each lane. `PINNED` ones follow [`Isa::pin`].
#[derive(Clone, Copy)]
pub struct DotSums<I: Isa, const PINNED: bool> {
    settled: i32x16<I>,
    /// As [`Isa::dot`] keeps them.
    open: i32x16<I>,
}

impl<I: Isa, const PINNED: bool> DotSums<I, PINNED> {
    #[inline(always)]
    pub fn new(range: CodeRange, start: i32x16<I>) -> Self {
        let zero = i32x16::splat(start.simd, 0);
        let (settled, open) = match I::narrow_dots(range) {
            Some(_) => (start, zero),
            None => (zero, start),
        };
        Self { settled, open }
    }

    /// As [`Isa::dot`]. `step` counts the calls before this one, and is a constant once inlined.
    #[inline(always)]
    pub fn add(&mut self, range: CodeRange, step: usize, codes: u8x64<I>, inputs: u8x64<I>) {
        self.open = codes.simd.dot(range, self.open, codes, inputs);
        match I::narrow_dots(range) {
            Some(most) if (step + 1).is_multiple_of(most) => {
                *self = Self::new(range, Self::pin(self.total()));
            }
            _ => self.open = Self::pin(self.open),
        }
    }

    #[inline(always)]
    fn pin(sums: i32x16<I>) -> i32x16<I> {
        if PINNED { sums.simd.pin(sums) } else { sums }
    }

    #[inline(always)]
    pub fn total(self) -> i32x16<I> {
        self.open.simd.settle(self.settled, self.open)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEPS: usize = 32;

    /// The sum of a lane in which every code is `code`, and every input `input`.
    #[inline(always)]
    fn repeated<I: Isa>(s: I, range: CodeRange, code: i32, input: i32) -> i32 {
        let bias = i32::from(I::bias(range));
        let start = i32x16::splat(s, -bias * input * 4 * STEPS as i32);
        let (codes, inputs) = (
            u8x64::splat(s, (code + bias) as u8),
            u8x64::splat(s, input as u8),
        );
        let mut sums = DotSums::<I, true>::new(range, start);
        for step in 0..STEPS {
            sums.add(range, step, codes, inputs);
        }
        sums.total()[LANES - 1]
    }

    #[test]
    fn the_ends_of_every_range_neither_saturate_nor_wrap() {
        let signed = (3..=8).map(|bits| CodeRange { signed: true, bits });
        let unsigned = (3..8).map(|bits| CodeRange {
            signed: false,
            bits,
        });
        for range in signed.chain(unsigned) {
            let (least, most) = range.codes().into_inner();
            for (code, input) in [(least, -127), (least, 127), (most, -127), (most, 127)] {
                for set in InstructionSet::available() {
                    let sum = vectorized!(set, |s| repeated(s, range, code, input));
                    assert_eq!(
                        sum,
                        code * input * 4 * STEPS as i32,
                        "{range:?} on {}",
                        set.name()
                    );
                }
            }
        }
    }
}
