//! From a router's logits to a token's experts and their weights.

use rorqual_ops::Scoring;

use crate::activations::{Activations, Scalars};
use crate::lanes::{plane_largest, thread};
use crate::numbers::{is_finite_bits, sigmoid, sort_key};
use crate::prelude::*;

#[derive(Clone, Copy, Default)]
pub struct Router {
    pub logits: Activations,
    pub scoring: Option<Scoring>,
    pub bias: Option<Place>,
    /// How many groups there are, and how many of them are kept.
    pub groups: Option<(usize, usize)>,
    /// With this, experts are looked up by token.
    pub table: Option<Place>,
    pub scale: f32,
    pub experts: Activations,
    pub weights: Activations,
}

impl Router {
    pub(crate) fn shared_bytes(self) -> usize {
        8 * self.logits.width
    }

    pub(crate) fn chooser(self) -> ChooserArg {
        ChooserArg {
            logits: self.logits.scalars(),
            bias: Binding::read(self.bias),
            table: Binding::read(self.table),
            scale: self.scale,
            experts: self.experts.scalars_out(),
            weights: self.weights.scalars_out(),
            scoring: self.scoring,
            groups: self.groups,
            count: self.logits.width,
            slots: self.experts.width,
        }
    }
}

arguments! {
    pub struct Chooser from ChooserArg {
        logits: Scalars,
        bias: Box<[f32]>,
        table: Box<[u32]>,
        scale: f32,
        experts: Scalars,
        weights: Scalars,
    } const {
        scoring: Option<Scoring>,
        groups: Option<(usize, usize)>,
        count: usize,
        slots: usize,
    }
}

arguments! {
    struct Route from RouteArg {
        step: Step,
        chooser: Chooser,
    } const {
        threads: usize,
    }
}

pub fn route(step: StepArg, router: Router) -> Launch {
    let threads = step.profile.threads_to_bundle(router.logits.width);
    let arguments = RouteArg {
        step,
        chooser: router.chooser(),
        threads,
    };
    let cubes = [step.room, 1];
    Launch::movable::<Route>(
        "route",
        step.profile,
        threads,
        cubes,
        arguments,
        run::expand,
    )
    .with_shared_bytes(router.shared_bytes())
}

#[cube]
fn run(k: &mut Route, cube: &Cube) {
    k.step.admit_dependents();
    let rows = k.step.rows();
    k.step.await_inputs();
    if cube.x < rows {
        k.chooser
            .choose(&mut k.step, cube.x, 0usize, true, comptime!(k.threads));
    }
}

#[cube]
fn softplus(z: f32) -> f32 {
    let e = z.exp();
    // A device's logarithm is too coarse near 1; this is the series of 2 atanh(u).
    let u = e / (2.0f32 + e);
    let mut series = 0.0f32;
    #[unroll]
    for term in 0..5u32 {
        series = fma(series, u * u, comptime!(2.0 / (9 - 2 * term) as f32));
    }
    select(
        z > 20.0f32,
        z,
        select(e < 0.5f32, series * u, (1.0f32 + e).ln()),
    )
}

/// The inverse of [`sort_key`].
#[cube]
fn from_sort_key(key: u32) -> f32 {
    f32::reinterpret(select(key >= 0x8000_0000u32, key ^ 0x8000_0000u32, !key))
}

#[cube]
impl Chooser {
    /// Returns the row's expert for `slot`, and writes all of them if `writes`. The whole cube
    /// must call this.
    pub fn choose(
        &mut self,
        step: &mut Step,
        row: usize,
        slot: usize,
        writes: bool,
        #[comptime] threads: usize,
    ) -> usize {
        let (count, slots, profile) = comptime!((self.count, self.slots, step.profile));
        let plane = profile.plane;
        let mut peak = 0.0f32;
        if comptime!(self.scoring == Some(Scoring::Softmax)) {
            // Each plane finds it for itself, which spares two barriers.
            let mut best = 0u32;
            #[unroll(!profile.narrow())]
            for i in 0..count.div_ceil(plane) {
                let expert = min(i * plane + thread() % plane, count - 1);
                best = max(best, sort_key(self.logits.float(row, expert)));
            }
            peak = from_sort_key(plane_largest(best, profile));
        }

        let mut scores = Shared::<[f32]>::new_slice(count);
        // Totally ordered, even those of a NaN, and never zero.
        let mut keys = Shared::<[u32]>::new_aligned_slice(count, 16usize);
        let mut chosen = Shared::<[u32]>::new_slice(slots);
        for expert in range_stepped(thread(), count, threads) {
            let logit = self.logits.float(row, expert);
            let score = if comptime!(self.scoring == Some(Scoring::Softmax)) {
                (logit - peak).exp()
            } else if comptime!(self.scoring == Some(Scoring::Sigmoid)) {
                sigmoid(logit)
            } else {
                softplus(logit).sqrt()
            };
            let biased = if comptime!(self.bias.bound()) {
                score + self.bias[expert]
            } else {
                score
            };
            if !is_finite_bits(u32::reinterpret(logit)) || !is_finite_bits(u32::reinterpret(biased))
            {
                step.fault(row);
            }
            scores[expert] = score;
            keys[expert] = max(sort_key(biased), 1u32);
        }
        if comptime!(self.table.bound()) {
            for own in range_stepped(thread(), slots, threads) {
                let expert = self.table[step.token(row) * slots + own];
                if expert as usize >= count {
                    step.fault(row);
                }
                chosen[own] = min(expert, count as u32 - 1);
            }
        } else {
            sync_cube();
            let (groups, kept) = comptime!(self.groups.unwrap_or((1, 1)));
            let totals = group_keys(&keys, count, groups, threads);
            if thread() < plane {
                let mut left = Array::<u32>::new(count.div_ceil(plane));
                #[unroll]
                for i in 0..count.div_ceil(plane) {
                    let expert = min(i * plane + thread(), count - 1);
                    let within = rank(&totals, expert / (count / groups), groups) < kept;
                    let key = select(within, keys[expert], 0u32);
                    left[i] = select(i * plane + thread() < count, key, 0u32);
                }
                take_best(&mut left, &mut chosen, count, slots, profile);
            }
        }
        sync_cube();

        let mut found = 0u32;
        let mut total = 0.0f32;
        #[unroll]
        for own in 0..slots {
            total += scores[chosen[own] as usize];
        }
        // Each plane sorts the ids for itself.
        for first in range_stepped(0usize, slots, plane) {
            let own = min(first + thread() % plane, slots - 1);
            let expert = chosen[own];
            let mut place = 0usize;
            #[unroll]
            for other in 0..slots {
                place += usize::cast_from(chosen[other] < expert + u32::cast_from(other < own));
            }
            found = max(
                found,
                plane_largest(select(place == slot, expert, 0u32), profile),
            );
            if writes && first + thread() == own {
                let weight = self.scale * scores[expert as usize] / (total + 1e-20f32);
                self.experts.set_word(row, place, expert);
                self.weights.set_float(row, place, weight);
            }
        }
        found as usize
    }
}

/// For each of several groups, the key of the sum of its best two. The whole cube must call this.
#[cube]
fn group_keys(
    keys: &[u32],
    #[comptime] count: usize,
    #[comptime] groups: usize,
    #[comptime] threads: usize,
) -> Shared<[u32]> {
    let mut totals = Shared::<[u32]>::new_slice(groups);
    if groups > 1 {
        for group in range_stepped(thread(), groups, threads) {
            let mut best = 0u32;
            let mut second = 0u32;
            #[unroll(count / groups <= 32)]
            for i in 0..count / groups {
                let key = keys[group * (count / groups) + i];
                second = max(second, min(best, key));
                best = max(best, key);
            }
            totals[group] = sort_key(from_sort_key(best) + from_sort_key(second));
        }
        sync_cube();
    }
    totals
}

/// How many groups come before one. Ties go to the lower group.
#[cube]
fn rank(totals: &[u32], group: usize, #[comptime] groups: usize) -> usize {
    let mut ahead = 0usize;
    if groups > 1 {
        #[unroll]
        for other in 0..groups {
            let (theirs, own) = (totals[other], totals[group]);
            ahead += usize::cast_from(select(other < group, theirs >= own, theirs > own));
        }
    }
    ahead
}

/// One plane takes the best key out of its registers, `slots` times. Ties go to the lower id.
#[cube]
fn take_best(
    left: &mut Array<u32>,
    chosen: &mut [u32],
    #[comptime] count: usize,
    #[comptime] slots: usize,
    #[comptime] profile: Profile,
) {
    let (plane, own) = (profile.plane, count.div_ceil(profile.plane));
    for slot in 0..slots {
        let mut best = 0u32;
        let mut id = 0u32;
        #[unroll]
        for i in 0..own {
            id = select(left[i] > best, (i * plane + thread()) as u32, id);
            best = max(best, left[i]);
        }
        let leads = best == plane_largest(best, profile);
        let winner = !plane_largest(select(leads, !id, 0u32), profile);
        #[unroll]
        for i in 0..own {
            left[i] = select((i * plane + thread()) as u32 == winner, 0u32, left[i]);
        }
        if thread() == 0 {
            chosen[slot] = winner;
        }
    }
}
