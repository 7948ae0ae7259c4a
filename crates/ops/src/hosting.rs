//! Which operations run on the CPU beside a GPU that cannot hold them all.
//!
//! An operation goes where its weights and caches are, so it has one side in plans of any shape.

use std::collections::{BTreeSet, HashMap};

use crate::{Op, Placement, Plan, identity};

impl Op {
    /// The identities of what ties it to a side: its matrices and caches, or else its vectors.
    /// A route has none, so that it stays with its router.
    fn anchors(&self) -> Vec<usize> {
        let (matrices, caches) = (self.matrices().into_iter(), self.caches().into_iter());
        let large = Vec::from_iter(matrices.map(identity).chain(caches.map(identity)));
        match large.is_empty() && !matches!(self, Self::Route(_)) {
            true => self.vectors().into_iter().map(identity).collect(),
            false => large,
        }
    }
}

impl Placement {
    /// As the CPU sees its own part.
    #[must_use]
    pub fn of_host(&self) -> Self {
        Self {
            paging: self.hosted_paging,
            ..Self::default()
        }
    }
}

impl Plan {
    /// For each operation, whether [`Placement::hosted`] gives it to the CPU. One that keeps
    /// nothing runs where its first input was made.
    pub fn hosted_ops(&self) -> Vec<bool> {
        let hosted = &self.placement.hosted;
        if hosted.is_empty() {
            return vec![false; self.ops.len()];
        }
        let mut made_on_host = vec![false; self.buffers.len()];
        let side = |op: &Op| {
            let on_host = match op.anchors().first() {
                Some(anchor) => hosted.contains(anchor),
                None => op.reads().first().is_some_and(|it| made_on_host[it.id]),
            };
            (op.writes().iter()).for_each(|output| made_on_host[output.id] = on_host);
            on_host
        };
        self.ops.iter().map(side).collect()
    }
}

/// All that [`Placement::hosted`] may name in `plan`, but for routed experts, in groups that must
/// not be parted. They come in the order of their last use, so that hosting the
/// first few makes a step cross to the GPU once.
pub fn dense_groups(plan: &Plan) -> Vec<BTreeSet<usize>> {
    let mut groups = Vec::<BTreeSet<usize>>::new();
    let mut homes = HashMap::<usize, usize>::new();
    for op in plan.ops.iter().filter(|op| !matches!(op, Op::Experts(_))) {
        let mut group = BTreeSet::from_iter(op.anchors());
        for home in op.anchors().iter().filter_map(|anchor| homes.get(anchor)) {
            group.append(&mut groups[*home]);
        }
        homes.extend(group.iter().map(|&anchor| (anchor, groups.len())));
        groups.push(group);
    }
    groups.retain(|group| !group.is_empty());
    groups
}
