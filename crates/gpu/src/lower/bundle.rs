//! Orders a step's launches in waves, and makes each wave as few dispatches as it can.

use std::cmp::Reverse;
use std::collections::HashMap;

use rorqual_kernels::Launch;

use crate::access::Access;

/// A product that reads this much takes longer than any small kernel.
const LONG_BYTES: u64 = 4 << 20;

/// For each launch, the earlier ones that it conflicts with.
fn predecessors(launches: &[Launch]) -> Vec<Vec<usize>> {
    let mut users: HashMap<usize, Vec<(usize, Access)>> = HashMap::new();
    let mut after = vec![Vec::new(); launches.len()];
    for (index, launch) in launches.iter().enumerate() {
        for access in Access::all(launch) {
            let earlier = users.entry(access.place.block).or_default();
            // The step and the small parameters have a thousand readers and no writer.
            let writers = earlier.partition_point(|(_, other)| other.writes);
            let (rivals, position) = match access.writes {
                true => (earlier.len(), writers),
                false => (writers, earlier.len()),
            };
            for &(other, theirs) in &earlier[..rivals] {
                after[index].extend((other != index && access.conflicts(theirs)).then_some(other));
            }
            earlier.insert(position, (index, access));
        }
    }
    after
}

/// There are as many waves as the longest chain has launches. A launch that is not on such a
/// chain waits for a dispatch that it can join, for as long as that delays nothing. A small one
/// would slow another small one, so it waits one wave for a long product.
pub fn bundle(launches: Vec<Launch>) -> Vec<Launch> {
    let after = predecessors(&launches);
    let mut followers = vec![0; launches.len()];
    for (index, earlier) in after.iter().enumerate().rev() {
        for &other in earlier {
            followers[other] = followers[other].max(followers[index] + 1);
        }
    }
    let mut waiting: Vec<usize> = (0..launches.len()).collect();
    waiting.sort_by_key(|&index| Reverse(followers[index]));
    let mut unplaced: Vec<_> = launches.into_iter().map(Some).collect();

    let mut waited = vec![false; unplaced.len()];
    let mut dispatches = Vec::new();
    while let Some(&first) = waiting.first() {
        let is_ready = |&index: &usize| after[index].iter().all(|&it| unplaced[it].is_none());
        let ready: Vec<_> = waiting.iter().copied().filter(is_ready).collect();
        let mut wave: Vec<Vec<Launch>> = Vec::new();
        for index in ready {
            let launch = &mut unplaced[index];
            let urgent = followers[index] == followers[first];
            let fits = |others: &&mut Vec<Launch>| {
                let mut all = others.iter().chain(launch.iter());
                (urgent || waited[index] || all.any(|it| it.weight_bytes >= LONG_BYTES))
                    && launch.iter().all(|it| it.can_join(others))
            };
            match wave.iter_mut().find(fits) {
                Some(others) => others.extend(launch.take()),
                None if urgent => wave.push(Vec::from_iter(launch.take())),
                None => waited[index] = true,
            }
        }
        waiting.retain(|&index| unplaced[index].is_some());
        dispatches.extend(wave.into_iter().map(Launch::bundle));
    }
    dispatches
}
