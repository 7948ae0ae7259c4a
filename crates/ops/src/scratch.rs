//! Lays out scratch memory ahead of time, so that nothing is allocated during a step.

use std::ops::RangeInclusive;

/// A block of memory and the moments between which it holds something.
#[derive(Clone, Debug)]
pub struct Lifetime {
    pub size: usize,
    pub during: RangeInclusive<usize>,
}

#[derive(Clone, Debug)]
pub struct Layout {
    /// For each lifetime, in the order given. Each is a sum of sizes, and so as aligned as they.
    pub offsets: Vec<usize>,
    pub size: usize,
}

/// Gives each block the lowest offset that is free throughout its life, largest blocks first.
pub fn lay_out(lifetimes: &[Lifetime]) -> Layout {
    let mut order: Vec<usize> = (0..lifetimes.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(lifetimes[index].size));
    let mut offsets = vec![0; lifetimes.len()];
    let mut size = 0;
    for (placed, &index) in order.iter().enumerate() {
        let block = &lifetimes[index];
        let mut taken: Vec<(usize, usize)> = order[..placed]
            .iter()
            .map(|&other| (offsets[other], &lifetimes[other]))
            .filter(|(_, other)| {
                other.during.start() <= block.during.end()
                    && block.during.start() <= other.during.end()
            })
            .map(|(offset, other)| (offset, offset + other.size))
            .collect();
        taken.sort_unstable();
        let mut offset = 0;
        for (start, end) in taken {
            if offset + block.size <= start {
                break;
            }
            offset = offset.max(end);
        }
        offsets[index] = offset;
        size = size.max(offset + block.size);
    }
    Layout { offsets, size }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_share_memory_only_when_their_lives_do_not_meet() {
        let mut rng = fastrand::Rng::with_seed(1);
        let lifetimes: Vec<Lifetime> = (0..200)
            .map(|first| Lifetime {
                size: rng.usize(1..100),
                during: first..=first + rng.usize(0..6),
            })
            .collect();
        let Layout { offsets, size } = lay_out(&lifetimes);
        for (i, a) in lifetimes.iter().enumerate() {
            assert!(offsets[i] + a.size <= size);
            for (j, b) in lifetimes[..i].iter().enumerate() {
                let apart = offsets[i] + a.size <= offsets[j] || offsets[j] + b.size <= offsets[i];
                assert!(apart || b.during.end() < a.during.start());
            }
        }
        assert!(size < 1000, "{size} bytes for at most six live blocks");
    }
}
