use fastrand::Rng;
use rorqual_paging::{Banks, least_bytes};

use crate::{LARGE, Model, SMALL};

fn assert_slots_are_apart_and_inside(banks: &Banks) {
    let blocks = Vec::from_iter(banks.blocks());
    for (layer, networks) in banks.layers().iter().enumerate() {
        let (count, spare) = (networks.gate.stack.len(), banks.spare_slot(layer));
        assert!(spare >= count);
        for (expert, slot) in (0..count).flat_map(|it| (0..=spare).map(move |slot| (it, slot))) {
            for part in banks.parts(layer, expert, slot) {
                let stride = blocks[part.block] / (spare + 1);
                assert!(part.offset >= slot * stride);
                assert!(part.offset + part.bytes.len() <= (slot + 1) * stride);
                assert_eq!(part.offset % 16, part.bytes.as_ptr().addr() % 16);
            }
        }
    }
}

#[test]
fn blocks_stay_within_the_budget_and_the_largest_size() {
    let mut splits = 0;
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let model = Model::mixed(rng, if seed % 20 == 0 { LARGE } else { SMALL });
        let (plan, budget) = (&model.plan, model.some_budget(rng));
        let least = Banks::new(plan, least_bytes(plan), usize::MAX).unwrap();
        let tight = least.blocks().max().unwrap();
        let counts = [usize::MAX, rng.usize(tight..2 * tight)].map(|largest| {
            let banks = Banks::new(plan, budget, largest).unwrap();
            assert!(
                banks.blocks().sum::<usize>() as u64 <= budget,
                "seed {seed}"
            );
            assert!(banks.blocks().all(|bytes| bytes <= largest), "seed {seed}");
            assert_slots_are_apart_and_inside(&banks);
            banks.blocks().count()
        });
        splits += usize::from(counts[1] > counts[0]);
    }
    assert!(splits > 20, "{splits}");
}

#[test]
fn the_least_budget_is_the_least() {
    for seed in 0..100 {
        let plan = Model::mixed(&mut Rng::with_seed(seed), SMALL).plan;
        let least = least_bytes(&plan);
        Banks::new(&plan, least, usize::MAX).unwrap();
        if let Ok(banks) = Banks::new(&plan, least / 2, usize::MAX) {
            panic!("seed {seed}: {:?}", Vec::from_iter(banks.blocks()));
        }
    }
}

#[test]
fn small_experts_do_not_get_the_slots_of_large_ones() {
    let layers = [(16, [1024, 0, 0]), (16, [4096, 0, 0])].repeat(6);
    let plan = Model::new(&mut Rng::with_seed(0), &layers).plan;
    let all = 6 * 16 * 3 * (1024 + 4096);
    let coverage = |budget| Banks::new(&plan, budget, usize::MAX).unwrap().coverage();
    assert!(
        (0.47..=0.5).contains(&coverage(all / 2)),
        "{}",
        coverage(all / 2)
    );
    assert_eq!(coverage(2 * all), 1.0);
}
