//! Where a plan's weights are, when its device cannot hold them all.

use std::collections::BTreeSet;
use std::ops::AddAssign;
use std::sync::Arc;

use crate::{Experts, Forecast, Matrix, Op, Plan, Route, identity};

/// The same for the plan that is loaded and for all that are prepared after it. By default,
/// everything is on the device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Placement {
    /// How the device gets its routed experts, if it holds only some at a time.
    pub paging: Option<Paging>,
    /// Beside a GPU, the weights and caches whose operations run on the CPU, by [`identity`].
    pub hosted: Arc<BTreeSet<usize>>,
    /// How the CPU gets the routed experts among those.
    pub hosted_paging: Option<Paging>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Paging {
    /// The device's room for routed experts. It must hold all of one layer's.
    pub cache_bytes: u64,
    pub source: ExpertSource,
}

/// Where the experts are that the device does not hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ExpertSource {
    /// In their files. Each layer also runs the next one's router, to start reading early.
    Disk,
    /// In the host's memory, beside a GPU that has its own.
    Memory {
        /// The part of each layer's experts, the last by id, that the CPU computes in decode. By
        /// default the device finds at load the part that is fastest.
        cpu_percent: Option<u8>,
    },
}

/// What paging has cost so far. An expert counts once for each step that uses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Experts that were in the cache.
    pub hits: u64,
    /// Experts that were fetched ahead of their use.
    pub foreseen: u64,
    /// Experts that were fetched when they were needed.
    pub misses: u64,
    /// Experts that the CPU computed as its share.
    pub on_cpu: u64,
    /// Bytes fetched into the cache, those of wrong forecasts included.
    pub bytes_read: u64,
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, more: Self) {
        self.hits += more.hits;
        self.foreseen += more.foreseen;
        self.misses += more.misses;
        self.on_cpu += more.on_cpu;
        self.bytes_read += more.bytes_read;
    }
}

impl Traffic {
    /// What has been added since `earlier`.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        Self {
            hits: self.hits - earlier.hits,
            foreseen: self.foreseen - earlier.foreseen,
            misses: self.misses - earlier.misses,
            on_cpu: self.on_cpu - earlier.on_cpu,
            bytes_read: self.bytes_read - earlier.bytes_read,
        }
    }

    /// The experts that had to be in the cache, however they came there.
    pub fn needed(self) -> u64 {
        self.hits + self.foreseen + self.misses
    }
}

impl Placement {
    fn paging_of(&self, op: &Experts) -> Option<Paging> {
        match self.hosted.contains(&identity(&op.networks.gate)) {
            true => self.hosted_paging,
            false => self.paging,
        }
    }
}

impl Plan {
    /// The plan under `placement`, with the forecasts that it calls for.
    #[must_use]
    pub fn placed(mut self, placement: &Placement) -> Self {
        self.placement = placement.clone();
        let paging = |op: &Op| match op {
            Op::Experts(op) => Some(placement.paging_of(op)),
            _ => None,
        };
        let layers = self.ops.iter().map(paging).enumerate();
        let layers = Vec::from_iter(layers.filter_map(|(index, it)| Some((index, it?))));
        // From the end, so that what is inserted moves no layer that is still to come.
        for pair in layers.windows(2).rev() {
            let ((this, paging), (next, its_paging)) = (pair[0], pair[1]);
            if paging == its_paging && paging.is_some_and(|it| it.source == ExpertSource::Disk) {
                self.add_forecast(this, next);
            }
        }
        self
    }

    /// Has the experts at `this` give their input to the router of the first ones from `next` on.
    fn add_forecast(&mut self, this: usize, next: usize) -> Option<()> {
        let later = (next..self.ops.len()).find(|&at| matches!(self.ops[at], Op::Experts(_)))?;
        let (Op::Experts(op), Op::Experts(target)) = (&self.ops[this], &self.ops[later]) else {
            return None;
        };
        let (_, route) = self.route_of(later)?;
        let router = self.router_of(route)?.clone();
        let (input, networks, route) = (op.input, target.networks.clone(), route.clone());
        if input.width != router.columns || self.rows(input) != self.rows(target.input) {
            return None;
        }
        let rest = self.ops.split_off(this);
        let logits = self.project(input, &[&router])[0];
        let [experts, weights] = [(); 2].map(|()| self.buffer_like(input, route.experts.width));
        self.push(Route {
            logits,
            experts,
            weights,
            ..route
        });
        let moved = self.ops.len();
        self.ops.extend(rest);
        if let Op::Experts(op) = &mut self.ops[moved] {
            op.forecast = Some(Forecast { experts, networks });
        }
        Some(())
    }

    /// The operation that routes the one at `index`, if that is [`Op::Experts`].
    pub fn route_of(&self, index: usize) -> Option<(usize, &Route)> {
        let Op::Experts(experts) = &self.ops[index] else {
            return None;
        };
        let mut earlier = self.ops[..index].iter().enumerate().rev();
        earlier.find_map(|(index, op)| match op {
            Op::Route(route) if route.experts == experts.experts => Some((index, route)),
            _ => None,
        })
    }

    fn router_of(&self, route: &Route) -> Option<&Arc<Matrix>> {
        self.ops.iter().find_map(|op| match op {
            Op::Project(op) if op.output == route.logits && op.groups == 1 => {
                op.matrices.first().filter(|_| op.matrices.len() == 1)
            }
            _ => None,
        })
    }
}
