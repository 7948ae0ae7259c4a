//! One dispatch for several launches that do not depend on each other. Each takes a range of the
//! cubes, so a small kernel rides along with a large one for nothing.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::launch::{Bind, Cube, CubeExpand};
use crate::prelude::*;

/// Threads in a cube of a bundle. Every device allows this many.
pub(crate) const BUNDLE_THREADS: usize = 256;

/// Cubes in a row that every device allows.
const MOST_CUBES: usize = 65535;

/// Shared memory that a member may take beyond what it declares.
const FEW_SUMS_BYTES: usize = 1024;

impl Profile {
    pub fn bundles(self) -> bool {
        self.bundle_buffers > 0
    }

    /// As [`Self::threads_for`], for a kernel that should be able to join a bundle.
    pub(crate) fn threads_to_bundle(self, tasks: usize) -> usize {
        match self.bundles() {
            true => BUNDLE_THREADS,
            false => self.threads_for(tasks),
        }
    }
}

impl Launch {
    fn cube_count(&self) -> usize {
        self.cubes.iter().product()
    }

    /// Its scalars, its place in a bundle, and two lengths for each buffer.
    fn info_words(&self) -> usize {
        self.scalars.len() + 2 + 2 * self.buffers.len()
    }

    pub fn can_join(&self, others: &[Self]) -> bool {
        let all = || others.iter().chain([self]);
        all().all(|launch| launch.movable && launch.threads == self.threads)
            && all().map(Self::cube_count).sum::<usize>() <= MOST_CUBES
            && all()
                .map(|launch| launch.shared_bytes + FEW_SUMS_BYTES)
                .sum::<usize>()
                <= self.profile.shared_bytes
            && all().map(|launch| launch.buffers.len()).sum::<usize>()
                <= self.profile.bundle_buffers
            && all().map(Self::info_words).sum::<usize>() <= crate::compile::INFO_WORDS
    }

    /// Each member must have passed [`Self::can_join`].
    pub fn bundle(mut members: Vec<Self>) -> Self {
        if members.len() == 1 {
            return members.remove(0);
        }
        // Cubes start in order, and a member of few cubes is bound by its latency.
        members.sort_by_key(Self::cube_count);
        let mut variant = DefaultHasher::new();
        let (mut scalars, mut ranges, mut end) = (Vec::new(), Vec::new(), 0);
        for member in &members {
            (member.variant, member.cubes[0]).hash(&mut variant);
            let count = member.cube_count();
            scalars.extend(&member.scalars);
            scalars.extend([end, count].map(|scalar| scalar as u32));
            ranges.push([end, count]);
            end += count;
        }
        let names: Vec<_> = members.iter().map(|member| &*member.name).collect();
        let heaviest = members.iter().max_by_key(|member| member.weight_bytes);
        let heaviest = heaviest.expect("a bundle has members");
        heaviest.resident_threads.hash(&mut variant);
        if heaviest.profile.specialised {
            ranges.hash(&mut variant);
        }
        Self {
            name: names.join(" + "),
            variant: variant.finish(),
            profile: heaviest.profile,
            threads: heaviest.threads,
            resident_threads: heaviest.resident_threads,
            shared_bytes: members.iter().map(|it| it.shared_bytes).sum(),
            cubes: [end, 1, 1],
            buffers: members.iter().flat_map(|it| it.buffers.clone()).collect(),
            scalars,
            weight_bytes: members.iter().map(|it| it.weight_bytes).sum(),
            served: members.iter().flat_map(|it| it.served.clone()).collect(),
            writes_apart: members.iter().any(|it| it.writes_apart),
            movable: false,
            declare: Box::new(move |builder| {
                let parts: Vec<_> = (members.iter().zip(&ranges))
                    .map(|(member, range)| {
                        let body = (member.declare)(builder);
                        let range = range.map(|it| usize::declare(&it, builder));
                        (body, range, member.cubes[0])
                    })
                    .collect();
                Box::new(move |scope, whole: &CubeExpand| {
                    for (body, [first, count], across) in parts {
                        let inside = holds::expand(scope, whole, first, count);
                        if_expand(scope, inside, |scope| {
                            body(scope, &within::expand(scope, whole, first, across));
                        });
                    }
                })
            }),
        }
    }
}

#[cube]
fn holds(whole: &Cube, first: usize, count: usize) -> bool {
    whole.x >= first && whole.x < first + count
}

/// With `across` known only at run time, a width of 3 gave wrong results on NVIDIA's Vulkan driver.
#[cube]
fn within(whole: &Cube, first: usize, #[comptime] across: usize) -> Cube {
    Cube {
        x: (whole.x - first) % across,
        y: (whole.x - first) / across,
    }
}
