//! Seeded properties of the cache, on layers of random bytes.

mod banks;
mod loader;
mod slots;

use std::io::Write;
use std::sync::Arc;

use fastrand::Rng;
use rorqual_ops::{Bytes, Experts, Format, Matrix, Phase, Plan, Precision, Shape, Stored, SwiGlu};
use tempfile::NamedTempFile;

/// A layer's count of experts, and the bytes of the three arrays of each of their matrices.
type Layer = (usize, [usize; 3]);

/// Experts in a file, of which the last ends it.
struct Model {
    plan: Plan,
    file: NamedTempFile,
}

impl Model {
    fn new(rng: &mut Rng, layers: &[Layer]) -> Self {
        let bytes = |(count, sizes): &Layer| 3 * count * sizes.iter().sum::<usize>();
        let mut end = rng.usize(..5000);
        let mut contents = vec![0; end + layers.iter().map(bytes).sum::<usize>()];
        rng.fill(&mut contents);
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(&contents).unwrap();
        // SAFETY: the file is the test's own. Reading it while it is cut short fails the test.
        let mapping = unsafe { memmap2::Mmap::map(file.as_file()) }.unwrap();
        let whole = Bytes::mapped(mapping, file.path());
        let mut matrix = |&(count, sizes): &Layer| {
            let stored = |_| {
                let [values, scales, biases] = sizes.map(|size| {
                    end += size;
                    whole.slice(end - size..end).unwrap()
                });
                Stored {
                    values,
                    scales,
                    biases,
                }
            };
            let (name, format, stack) = (
                "experts".into(),
                Format::F32,
                (0..count).map(stored).collect(),
            );
            Arc::new(Matrix {
                name,
                format,
                rows: 1,
                columns: 1,
                stack,
            })
        };
        let shape = Shape {
            phase: Phase::Decode,
            rows: 1,
            context: 1,
        };
        let mut plan = Plan::new(shape, Precision::Fast);
        let any = plan.buffer(1);
        for layer in layers {
            let [gate, up, down] = [layer; 3].map(&mut matrix);
            plan.push(Experts {
                input: any,
                experts: any,
                weights: any,
                networks: SwiGlu {
                    gate,
                    up,
                    down,
                    limit: 1.0,
                },
                shared: None,
                forecast: None,
                output: any,
            });
        }
        Self { plan, file }
    }

    /// Up to nine layers of up to three sizes, whose matrices have at least `least` bytes.
    fn mixed(rng: &mut Rng, least: usize) -> Self {
        let kinds = [0, 1, 2].map(|apart| {
            let small = |index| if index < apart { 1 + least / 8 } else { 0 };
            (
                rng.usize(2..8),
                [rng.usize(least..2 * least), small(0), small(1)],
            )
        });
        let layers = Vec::from_iter((0..rng.usize(1..10)).map(|_| kinds[rng.usize(..3)]));
        Self::new(rng, &layers)
    }

    /// From the least that it can run with to about all that it could use.
    fn some_budget(&self, rng: &mut Rng) -> u64 {
        let least = rorqual_paging::least_bytes(&self.plan);
        least + rng.u64(..least * self.plan.ops.len() as u64) * rng.u64(..3) / 2
    }
}

/// Bytes of a matrix whose expert is read through the system's cache, and of one that is not.
const SMALL: usize = 100;
const LARGE: usize = 90_000;
