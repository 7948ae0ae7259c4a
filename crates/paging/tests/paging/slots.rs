use std::collections::HashSet;

use fastrand::Rng;
use rorqual_ops::Phase;
use rorqual_paging::{Banks, Slots};

use crate::Model;

const LAYERS: usize = 8;
const EXPERTS: u32 = 16;

/// Slots for three layers' experts.
fn slots(cpu_percent: u8) -> Slots {
    let plan = Model::new(
        &mut Rng::with_seed(0),
        &[(EXPERTS as usize, [64, 0, 0]); LAYERS],
    )
    .plan;
    let budget = rorqual_paging::least_bytes(&plan) / 17 * 49;
    Slots::new(Banks::new(&plan, budget, usize::MAX).unwrap(), cpu_percent)
}

/// A step in which every layer chooses `ids`. Gives the count of experts that were fetched.
fn step(slots: &mut Slots, phase: Phase, rows: usize, ids: &[u32]) -> usize {
    slots.begin_step(phase, rows);
    (0..LAYERS)
        .map(|layer| slots.require(layer, ids).len())
        .sum()
}

#[test]
fn a_prompts_scan_does_not_flush_what_decode_uses() {
    let mut slots = slots(0);
    for _ in 0..50 {
        step(&mut slots, Phase::Decode, 1, &[3, 7]);
    }
    let all = Vec::from_iter(0..EXPERTS);
    step(&mut slots, Phase::Prompt, 8, &all);
    assert_eq!(step(&mut slots, Phase::Decode, 1, &[3, 7]), 0);
}

#[test]
fn each_step_of_a_long_prompt_finds_some_of_the_last_ones_experts() {
    let (mut slots, all) = (slots(0), Vec::from_iter(0..EXPERTS).repeat(32));
    let fetched = [(); 4].map(|()| step(&mut slots, Phase::Prompt, 256, &all));
    // Evicting the least recently used would fetch all 128 each time.
    assert!(fetched[1..].iter().all(|&count| count <= 96), "{fetched:?}");
}

#[test]
fn old_favourites_give_way_to_new_ones() {
    let mut slots = slots(0);
    for ids in [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]] {
        let fetched = [(); 300].map(|()| step(&mut slots, Phase::Decode, 1, &ids));
        assert!(fetched[200..].iter().all(|&count| count == 0));
    }
}

#[test]
fn the_cpus_share_needs_slots_only_in_a_prompt() {
    let mut slots = slots(25);
    assert_eq!(
        step(&mut slots, Phase::Decode, 2, &[11, 12, 12, 99]),
        LAYERS
    );
    let traffic = slots.traffic();
    assert_eq!((traffic.misses, traffic.on_cpu), (8, 16));
    assert_eq!(step(&mut slots, Phase::Prompt, 1, &[11, 12]), LAYERS);
}

#[test]
fn a_forecast_takes_no_slot_that_is_in_use() {
    let (mut slots, all) = (slots(0), Vec::from_iter(0..EXPERTS));
    slots.begin_step(Phase::Prompt, 16);
    let mut fetches = slots.require(0, &all);
    for layer in 1..LAYERS {
        fetches.extend(slots.foresee(layer, &all));
    }
    let taken = HashSet::<usize>::from_iter(fetches.iter().map(|fetch| fetch.slot));
    assert_eq!((fetches.len(), taken.len()), (48, 48));
}
