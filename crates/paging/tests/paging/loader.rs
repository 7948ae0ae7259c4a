use std::os::unix::fs::FileExt;
use std::ptr::NonNull;

use fastrand::Rng;
use memmap2::MmapMut;
use rorqual_ops::{Phase, Result, Stored};
use rorqual_paging::{Banks, Loader, Slots, copy_matrices};

use crate::{LARGE, Model, SMALL};

struct Cache {
    loader: Loader,
    _blocks: Vec<MmapMut>,
}

impl Cache {
    /// Each block starts `shift` bytes into a page. Any but 0 rules out direct reads.
    fn new(model: &Model, budget: u64, shift: usize) -> Self {
        let banks = Banks::new(&model.plan, budget, usize::MAX).unwrap();
        let map = |bytes| MmapMut::map_anon(shift + bytes).unwrap();
        let mut blocks = Vec::from_iter(banks.blocks().map(map));
        let starts = blocks
            .iter_mut()
            .map(|it| NonNull::from(&mut it[shift..]).cast());
        // SAFETY: the blocks are dropped after the loader, and nothing else uses them.
        let loader = unsafe { Loader::new(Slots::new(banks, 0), starts.collect()) }.unwrap();
        Self {
            loader,
            _blocks: blocks,
        }
    }

    /// Some of a layer's ids, with repeats.
    fn choose(&self, rng: &mut Rng, layer: usize) -> Vec<u32> {
        let count = self.loader.slots().banks().layers()[layer].gate.stack.len() as u32;
        (0..rng.u32(1..2 * count))
            .map(|_| rng.u32(..count))
            .collect()
    }

    /// Requires some experts, with any forecast at all.
    fn require_some(&mut self, rng: &mut Rng, layer: usize) -> Result<Vec<u32>> {
        let later = (layer + rng.usize(1..3)) % self.loader.slots().banks().layers().len();
        let (ids, mut likely) = (self.choose(rng, layer), self.choose(rng, later));
        likely.push(u32::MAX);
        let forecast = (rng.u8(..4) > 0).then_some((later, &likely[..]));
        self.loader.require(layer, &ids, forecast).map(|()| ids)
    }

    fn assert_serves_steps(&mut self, rng: &mut Rng, steps: usize) {
        let layers = self.loader.slots().banks().layers().to_vec();
        for _ in 0..steps {
            let phase = rng.choice([Phase::Decode, Phase::Prompt]).unwrap();
            self.loader.begin_step(phase, rng.usize(1..100));
            for (layer, networks) in layers.iter().enumerate() {
                for expert in self.require_some(rng, layer).unwrap() {
                    let stored = networks.matrices().map(|it| &it.stack[expert as usize]);
                    assert!(self.loader.arrays(layer, expert as usize) == stored.map(slices));
                }
            }
        }
    }
}

fn slices(stored: &Stored) -> [&[u8]; 3] {
    stored.arrays().map(|bytes| &bytes[..])
}

#[test]
fn required_experts_hold_their_bytes_after_any_history() {
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let model = Model::mixed(rng, if seed % 5 == 0 { LARGE } else { SMALL });
        let shift = 16 * (seed % 2) as usize;
        Cache::new(&model, model.some_budget(rng), shift).assert_serves_steps(rng, 6);
    }
}

#[test]
fn arrays_that_take_several_reads_arrive_whole() {
    let rng = &mut Rng::with_seed(0);
    let model = Model::new(rng, &[(1, [(4 << 20) + 4000, 5, 0]); 2]);
    let mut cache = Cache::new(&model, u64::MAX, 0);
    cache.assert_serves_steps(rng, 2);
    let read = cache.loader.slots().traffic().bytes_read;
    assert_eq!(read, 6 * ((4 << 20) + 4005));

    let matrices = model.plan.matrices();
    let copies = copy_matrices(&matrices, &|_| {}).unwrap();
    for (copy, matrix) in copies.iter().zip(matrices) {
        assert!(slices(&copy.stack[0]) == slices(&matrix.stack[0]));
        assert!(copy.stack[0].values.file().is_none());
    }
}

#[test]
fn reads_past_a_cut_name_the_file_and_leave_nothing_half_read() {
    for seed in 0..12 {
        let rng = &mut Rng::with_seed(seed);
        let size = [SMALL, LARGE][seed as usize % 2];
        let model = Model::new(rng, &[(4, [size, 7, 0]); 3]);
        let (file, path) = (model.file.as_file(), model.file.path());
        let mut cache = Cache::new(&model, model.some_budget(rng), 0);
        let contents = std::fs::read(path).unwrap();
        let lost = if seed < 2 {
            1
        } else {
            rng.usize(1..contents.len())
        };
        file.set_len((contents.len() - lost) as u64).unwrap();
        (0..2).for_each(|layer| _ = cache.require_some(rng, layer));
        let errors = [
            cache.loader.require(2, &[0, 1, 2, 3], None).unwrap_err(),
            copy_matrices(&model.plan.matrices(), &|_| {}).unwrap_err(),
        ];
        let message = format!(
            "cannot read {}: it was cut short while in use",
            path.display()
        );
        assert_eq!(errors.map(|error| error.to_string()), [&*message; 2]);
        file.write_all_at(&contents, 0).unwrap();
        cache.assert_serves_steps(rng, 3);
    }
}
