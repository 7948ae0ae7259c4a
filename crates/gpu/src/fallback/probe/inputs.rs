//! What a probe makes up: the rows of caches, and the inputs of a step.

use std::sync::Arc;

use fastrand::Rng;
use rorqual_ops::cases::random::normal;
use rorqual_ops::sampling::Rule;
use rorqual_ops::{
    Backend, Buffer, Cache, CacheRun, Op, PAGE_TOKENS, Phase, Pick, Plan, Precision, Result,
    Retention, Shape, Span, Store,
};

use super::Probe;

/// Rows in each step that fills the caches.
const FILLER_ROWS: usize = 64;

impl Probe<'_> {
    /// The first page stands for all but the last, so any depth needs only two.
    pub(super) fn pages(&self, end: usize) -> Vec<u32> {
        let mut pages = vec![0; end.div_ceil(PAGE_TOKENS)];
        if let [_, .., last] = &mut pages[..] {
            *last = u32::from(self.capacity.pages > 1);
        }
        pages
    }

    /// The rows on the device that a run overwrites.
    pub fn borrowed_rows(&self) -> Vec<CacheRun> {
        let mut borrowed = Vec::new();
        for cache in self.caches() {
            let units = match cache.retention {
                Retention::Ring { .. } => 1,
                Retention::Paged { .. } => self.capacity.pages.min(2),
            };
            borrowed.extend((0..units).map(|unit| CacheRun {
                cache: cache.clone(),
                rows: unit * cache.rows_each()..(unit + 1) * cache.rows_each(),
            }));
        }
        borrowed
    }

    /// Gives the first ring and the first two pages of some caches the same rows everywhere.
    pub(super) fn fill_caches<B: Backend + ?Sized>(
        &self,
        backend: &mut B,
        caches: Vec<&Arc<Cache>>,
    ) -> Result<()> {
        let all = self.caches();
        if caches.is_empty() {
            return Ok(());
        }
        let width = all.iter().map(|cache| cache.width).fold(0, usize::max);
        let tokens = all.iter().map(|cache| cache.rows_each());
        let tokens = tokens.fold(2 * PAGE_TOKENS, usize::max);
        let shape = Shape {
            phase: Phase::Prompt,
            rows: FILLER_ROWS,
            context: tokens.next_multiple_of(FILLER_ROWS),
        };
        let mut filler = Plan::new(shape, Precision::Exact);
        filler.placement.hosted = self.plan.placement.hosted.clone();
        let input = filler.buffer(width);
        filler.inputs.push(input);
        for cache in caches {
            let width = cache.width;
            filler.push(Store {
                input: Buffer { width, ..input },
                norm: None,
                rope: None,
                hadamard: false,
                cache: cache.clone(),
            });
        }
        let prepared = backend.prepare(filler)?;
        // Faint, so that the rows which a step adds stand out. Each step shifts them by a few.
        let mut rng = Rng::with_seed(0);
        let values = std::iter::repeat_with(|| 0.25 * normal(&mut rng));
        let values: Vec<f32> = values.take(FILLER_ROWS * width + tokens).collect();
        for position in (0..tokens).step_by(FILLER_ROWS) {
            let rows = &values[position / FILLER_ROWS..][..FILLER_ROWS * width];
            backend.write(prepared, input, rows)?;
            let span = Span {
                slot: 0,
                pages: &self.pages(position + FILLER_ROWS),
                position,
                tokens: &[0; FILLER_ROWS],
            };
            backend.run(prepared, &[span])?;
        }
        Ok(())
    }

    /// One row of one of the plan's inputs.
    pub(super) fn input_row(&self, input: Buffer, rng: &mut Rng) -> Vec<f32> {
        let columns = 0..input.width as u32;
        let reader = self.plan.ops.iter().find(|op| op.ids().contains(&input));
        match reader {
            Some(Op::Pick(Pick {
                draw: Some(draw), ..
            })) if input == draw.rules => {
                let rule = Rule {
                    seed: rng.u64(..),
                    top_k: 40,
                    top_p: 0.9,
                    ..Rule::default()
                };
                rule.words().into()
            }
            Some(Op::Pick(Pick {
                draw: Some(draw), ..
            })) if Some(input) == draw.allowed => vec![f32::from_bits(0xfff_ffff); input.width],
            Some(Op::Pick(_)) => vec![0.0; input.width],
            Some(_) => columns.map(f32::from_bits).collect(),
            None => columns.map(|_| normal(rng)).collect(),
        }
    }
}
