//! Gives a lowered plan its scratch memory, and finds which of its launches may run side by side.

use std::ops::Range;

use rorqual_kernels::Place;
use rorqual_ops::scratch::{self, Layout, Lifetime};
use rorqual_ops::{Phase, Plan};

use crate::access::Access;
use crate::device::{Address, Allocation, Dispatch, Pipeline};
use crate::lower::Lowered;
use crate::resident::Resident;

/// In decoding, memory rests for this many launches before it is reused, so that reuse never
/// makes one launch wait for another that it could run beside.
const DECODE_REST: usize = 12;

pub struct Program {
    pub plan: Plan,
    pub lowered: Lowered,
    layout: Layout,
}

/// Bytes of one of the inventory's blocks, or of scratch.
#[derive(Clone)]
struct Region {
    block: Option<usize>,
    bytes: Range<usize>,
}

impl Region {
    fn overlaps(&self, other: &Self) -> bool {
        self.block == other.block
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }
}

impl Program {
    pub fn new(plan: Plan, lowered: Lowered) -> Self {
        let rest = if plan.shape.phase == Phase::Decode {
            DECODE_REST
        } else {
            0
        };
        let mut uses = vec![None; lowered.scratch.len()];
        let mut touch = |place: Place, first: usize, last: usize| {
            if let Some(index) = place.block.checked_sub(lowered.first_scratch) {
                let (from, to) = uses[index].unwrap_or((first, last));
                uses[index] = Some((first.min(from), last.max(to)));
            }
        };
        for (moment, launch) in lowered.launches.iter().enumerate() {
            for place in launch.buffers.iter().filter_map(|binding| binding.place()) {
                touch(place, moment, moment + rest);
            }
        }
        for pause in &lowered.pauses {
            for rows in pause.errand.buffers() {
                touch(rows.place, pause.after.saturating_sub(1), pause.after);
            }
        }
        let hosts = plan.inputs.iter().chain(&plan.outputs);
        for place in hosts
            .filter_map(|&buffer| lowered.view(buffer).floats)
            .chain([lowered.step])
        {
            touch(place, 0, usize::MAX);
        }
        let lifetime = |(&size, used): (&usize, Option<(usize, usize)>)| match used {
            Some((first, last)) => Lifetime {
                size,
                during: first..=last,
            },
            None => Lifetime {
                size: 0,
                during: 0..=0,
            },
        };
        let lifetimes: Vec<_> = lowered.scratch.iter().zip(uses).map(lifetime).collect();
        Self {
            layout: scratch::lay_out(&lifetimes),
            plan,
            lowered,
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.layout.size
    }

    /// The whole of the block that holds a place.
    fn region(&self, place: Place) -> Region {
        match place.block.checked_sub(self.lowered.first_scratch) {
            Some(index) => {
                let start = self.layout.offsets[index];
                Region {
                    block: None,
                    bytes: start..start + self.lowered.scratch[index],
                }
            }
            None => Region {
                block: Some(place.block),
                bytes: 0..usize::MAX,
            },
        }
    }

    pub fn address(&self, place: Place, resident: &Resident, scratch: Allocation) -> Address {
        match self.region(place) {
            Region { block: Some(_), .. } => resident.address(place),
            Region { bytes, .. } => Address {
                allocation: scratch,
                offset: bytes.start + place.offset,
            },
        }
    }

    pub fn dispatches(
        &self,
        pipelines: &[Pipeline],
        resident: &Resident,
        scratch: Allocation,
    ) -> Vec<Dispatch> {
        let launches = &self.lowered.launches;
        let touched: Vec<Vec<_>> = launches
            .iter()
            .map(|launch| {
                Access::all(launch)
                    .map(|it| (it, self.region(it.place)))
                    .collect()
            })
            .collect();
        let conflict = |a: usize, b: usize| {
            let clash = |(access, region): &(Access, Region)| {
                let mut others = touched[b].iter();
                others.any(|(other, theirs)| access.conflicts(*other) && region.overlaps(theirs))
            };
            touched[a].iter().any(clash)
        };
        let order = dependencies(launches.len(), conflict);
        (launches.iter().zip(pipelines).zip(order))
            .map(|((launch, &pipeline), after)| Dispatch {
                pipeline,
                threads: launch.threads as u32,
                cubes: launch.cubes.map(|count| count as u32),
                buffers: (launch.buffers.iter().filter_map(|binding| binding.place()))
                    .map(|place| self.address(place, resident, scratch))
                    .collect(),
                info: launch.info_block(),
                after,
                waits_itself: launch.profile.overlap,
            })
            .collect()
    }
}

/// For each task, the fewest earlier ones to wait for so that it follows all it conflicts with.
fn dependencies(count: usize, conflict: impl Fn(usize, usize) -> bool) -> Vec<Vec<usize>> {
    let mut ancestors: Vec<Vec<bool>> = Vec::with_capacity(count);
    (0..count)
        .map(|task| {
            let (mut follows, mut direct) = (vec![false; task], Vec::new());
            for earlier in (0..task).rev() {
                if !follows[earlier] && conflict(task, earlier) {
                    direct.push(earlier);
                    follows[earlier] = true;
                    (follows.iter_mut().zip(&ancestors[earlier]))
                        .for_each(|(own, theirs)| *own |= theirs);
                }
            }
            ancestors.push(follows);
            direct
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dependency_that_others_imply_is_left_out() {
        let conflicts = [(1, 0), (2, 0), (3, 0), (3, 1), (3, 2), (4, 0)];
        let after = dependencies(5, |task, earlier| conflicts.contains(&(task, earlier)));
        assert_eq!(after, [vec![], vec![0], vec![0], vec![2, 1], vec![0]]);
    }
}
