//! Where each operation runs.
//!
//! What a plan's own placement hosts is on the host. Beyond that, operations move when their
//! kernels fail. Like operations share a place in all plans of a phase, so that a row's result still does not
//! depend on the plan's shape. All that touch a cache run where the cache is.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use rorqual_ops::{Cache, Op, Phase, Plan, Precision, identity};

use super::segment;
use crate::backend::signature;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Tuned,
    /// On the GPU in f32, with no matrix unit, no integer products and nothing fused.
    Plain,
    Host,
}

/// Neighbouring operations of one level.
pub struct Segment {
    pub level: Level,
    pub plan: Plan,
    /// Where each of its operations is in the whole plan.
    pub indices: Vec<usize>,
}

#[derive(Clone, Default)]
pub struct Moves {
    /// Whether even tuned kernels each have a dispatch of their own.
    pub unbundled: bool,
    /// By signature, each with a name for messages.
    moved: HashMap<(u64, Phase), (Level, String)>,
    host_caches: BTreeSet<usize>,
}

impl Moves {
    pub fn hosts(&self, cache: &Arc<Cache>) -> bool {
        self.host_caches.contains(&identity(cache))
    }

    pub fn has_same_caches(&self, other: &Self) -> bool {
        self.host_caches == other.host_caches
    }

    /// Whether a failure has moved anything to the host.
    pub fn need_host(&self) -> bool {
        self.moved.values().any(|(level, _)| *level == Level::Host)
    }

    fn level(&self, op: &Op, phase: Phase) -> Level {
        if self.moved.is_empty() {
            return Level::Tuned;
        }
        if op.caches().into_iter().any(|cache| self.hosts(cache)) {
            return Level::Host;
        }
        let moved = self.moved.get(&(signature(op), phase));
        moved.map_or(Level::Tuned, |(level, _)| *level)
    }

    fn place(&mut self, op: &Op, phase: Phase, level: Level) {
        let mut words: Vec<&str> = op.matrices().iter().map(|it| it.format.name()).collect();
        words.dedup();
        words.insert(0, op.name());
        let level = level.max(self.level(op, phase));
        (self.moved).insert((signature(op), phase), (level, words.join(" ")));
    }

    /// Moves an operation that failed at `level` to the next.
    pub fn demote(&mut self, op: &Op, phase: Phase, level: Level) {
        match level {
            Level::Tuned => self.place(op, phase, Level::Plain),
            _ => self.place(op, phase, Level::Host),
        }
    }

    /// Moves experts to their route, and to the host the caches of the operations there, and so
    /// all else that touches those.
    pub fn follow<'a>(&mut self, plans: impl Iterator<Item = &'a Plan> + Clone) {
        let mut known = None;
        while known != Some(self.host_caches.len()) {
            known = Some(self.host_caches.len());
            for plan in plans.clone() {
                let hosted = plan.hosted_ops();
                for (index, op) in plan.ops.iter().enumerate().filter(|it| !hosted[it.0]) {
                    let level = self.level_in(plan, index);
                    if level != Level::Tuned {
                        self.place(op, plan.shape.phase, level);
                    }
                    if level == Level::Host {
                        self.host_caches
                            .extend(op.caches().into_iter().map(identity));
                    }
                }
            }
        }
    }

    fn level_in(&self, plan: &Plan, index: usize) -> Level {
        let own = |index: usize| self.level(&plan.ops[index], plan.shape.phase);
        (plan.route_of(index)).map_or(own(index), |(route, _)| own(index).max(own(route)))
    }

    pub fn cut(&self, plan: &Plan) -> Vec<Segment> {
        let level = |(index, hosted)| match hosted {
            true => (index, Level::Host),
            false => (index, self.level_in(plan, index)),
        };
        let levels = Vec::from_iter(plan.hosted_ops().into_iter().enumerate().map(level));
        let segment = |run: &[(usize, Level)]| {
            let (level, chosen) = (run[0].1, run.iter().map(|&(index, _)| index));
            let mut part = match run.len() == levels.len() {
                true => plan.clone(),
                false => segment::extract(plan, chosen.clone()),
            };
            if level == Level::Plain {
                part.precision = Precision::Exact;
            }
            Segment {
                level,
                plan: part,
                indices: Vec::from_iter(segment::with_routes(plan, chosen)),
            }
        };
        levels.chunk_by(|a, b| a.1 == b.1).map(segment).collect()
    }

    /// Such as `with Select on the CPU`, unless all is as it should be.
    pub fn describe(&self) -> Option<String> {
        let mut parts = Vec::new();
        for (wanted, place) in [(Level::Host, "the CPU"), (Level::Plain, "simpler kernels")] {
            let there = self.moved.values().filter(|(level, _)| *level == wanted);
            let names = Vec::from_iter(BTreeSet::from_iter(there.map(|(_, name)| &**name)));
            parts.extend((!names.is_empty()).then(|| format!("{} on {place}", names.join(", "))));
        }
        parts.extend(self.unbundled.then(|| "no fused dispatches".into()));
        (!parts.is_empty()).then(|| format!("with {}", parts.join(" and ")))
    }
}
