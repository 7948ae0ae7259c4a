//! What each operation reads, writes and keeps.

use std::collections::HashSet;
use std::sync::Arc;

use crate::{
    Buffer, Cache, Choice, Draw, Experts, Fold, Matrix, Op, Plan, Route, SwiGlu, Vector, Weighting,
};

/// What a back end knows a weight or a cache by. It is unique for as long as the `Arc` lives.
pub fn identity<T: ?Sized>(shared: &Arc<T>) -> usize {
    Arc::as_ptr(shared).addr()
}

fn list<T>(always: impl IntoIterator<Item = T>, maybe: impl IntoIterator<Item = T>) -> Vec<T> {
    always.into_iter().chain(maybe).collect()
}

impl SwiGlu {
    pub fn matrices(&self) -> [&Arc<Matrix>; 3] {
        [&self.gate, &self.up, &self.down]
    }
}

impl Choice {
    pub fn bias(&self) -> Option<&Vector> {
        match self {
            Self::Best { bias } => bias.as_ref(),
            Self::InGroups { bias, .. } => Some(bias),
            Self::ByToken { .. } => None,
        }
    }
}

impl Experts {
    pub fn forecast_ids(&self) -> Option<Buffer> {
        self.forecast.as_ref().map(|forecast| forecast.experts)
    }
}

impl Fold {
    fn reads(&self) -> [Buffer; 2] {
        [self.branch, self.coefficients]
    }
}

impl Draw {
    fn reads(&self) -> Vec<Buffer> {
        list([self.rules], list(self.allowed, self.adjustments))
    }
}

impl Op {
    pub fn reads(&self) -> Vec<Buffer> {
        match self {
            Self::Embed(_) => Vec::new(),
            Self::Norm(op) => list([op.input], op.addend.iter().map(|addend| addend.branch)),
            Self::HyperConnect(op) => {
                let mut reads = list([op.streams], op.fold.iter().flat_map(Fold::reads));
                if let Weighting::Carried(coefficients) = op.weighting {
                    reads.push(coefficients);
                }
                reads
            }
            Self::Engram(op) => list(
                [op.streams, op.recalled],
                op.fold.iter().flat_map(Fold::reads),
            ),
            Self::Join(op) => op.parts.concat(),
            Self::Project(op) => vec![op.input],
            Self::FeedForward(op) => vec![op.input],
            Self::Route(op) => vec![op.logits],
            Self::Experts(op) => list(
                [op.input, op.experts, op.weights],
                list(op.shared, op.forecast_ids()),
            ),
            Self::Attention(op) => vec![op.queries, op.keys, op.values],
            Self::Compress(op) => vec![op.values, op.gates],
            Self::Store(op) => vec![op.input],
            Self::Recall(op) => op.fresh.into_iter().collect(),
            Self::Select(op) => list(
                [op.queries, op.head_weights],
                op.within.map(|blocks| blocks.ids),
            ),
            Self::SparseAttention(op) => list(
                [op.queries, op.key],
                op.compressed.iter().filter_map(|rows| rows.selected),
            ),
            Self::LatentAttention(op) => list([op.queries, op.rotary], op.rows.selected),
            Self::LastRow(op) => vec![op.input],
            Self::Pick(op) => list([op.logits], op.draw.iter().flat_map(Draw::reads)),
        }
    }

    pub fn writes(&self) -> Vec<Buffer> {
        match self {
            Self::Embed(op) => vec![op.output],
            Self::Norm(op) => list([op.output], op.addend.iter().map(|addend| addend.sum)),
            Self::HyperConnect(op) => list(
                [op.output],
                list(
                    op.mixer.as_ref().and_then(|mixer| mixer.coefficients),
                    op.fold.iter().map(|fold| fold.streams),
                ),
            ),
            Self::Engram(op) => list([op.output], op.fold.iter().map(|fold| fold.streams)),
            Self::Join(op) => vec![op.output],
            Self::Project(op) => vec![op.output],
            Self::FeedForward(op) => vec![op.output],
            Self::Route(op) => vec![op.experts, op.weights],
            Self::Experts(op) => vec![op.output],
            Self::Attention(op) => vec![op.output],
            Self::Compress(op) => op.latent.into_iter().collect(),
            Self::Store(_) => Vec::new(),
            Self::Recall(op) => vec![op.output],
            Self::Select(op) => list([op.output], op.best_blocks.map(|blocks| blocks.ids)),
            Self::SparseAttention(op) => vec![op.output],
            Self::LatentAttention(op) => vec![op.output],
            Self::LastRow(op) => vec![op.output],
            Self::Pick(op) => op.draw.iter().filter_map(|draw| draw.report).collect(),
        }
    }

    /// The buffers, among those it reads or writes, whose values are u32.
    pub fn ids(&self) -> Vec<Buffer> {
        match self {
            Self::Route(op) => vec![op.experts],
            Self::Experts(op) => list([op.experts], op.forecast_ids()),
            Self::Select(op) => list(
                [op.output],
                op.within.or(op.best_blocks).map(|blocks| blocks.ids),
            ),
            Self::SparseAttention(op) => op
                .compressed
                .iter()
                .filter_map(|rows| rows.selected)
                .collect(),
            Self::LatentAttention(op) => op.rows.selected.into_iter().collect(),
            Self::Pick(op) => op.draw.iter().flat_map(Draw::reads).collect(),
            _ => Vec::new(),
        }
    }

    pub fn matrices(&self) -> Vec<&Arc<Matrix>> {
        match self {
            Self::Embed(op) => vec![&op.table],
            Self::Project(op) => op.matrices.iter().collect(),
            Self::FeedForward(op) => op.network.matrices().into(),
            Self::Experts(op) => op.networks.matrices().into(),
            _ => Vec::new(),
        }
    }

    /// The caches that it reads or writes.
    pub fn caches(&self) -> Vec<&Arc<Cache>> {
        match self {
            Self::Attention(op) => vec![&op.cache],
            Self::Compress(op) => vec![&op.pending, &op.rows],
            Self::Store(op) => vec![&op.cache],
            Self::Recall(op) => vec![&op.ring],
            Self::Select(op) => vec![&op.keys],
            Self::LatentAttention(op) => vec![&op.rows.rows],
            Self::SparseAttention(op) => list(
                [&op.window],
                op.compressed.iter().map(|compressed| &compressed.rows),
            ),
            _ => Vec::new(),
        }
    }

    pub fn vectors(&self) -> Vec<&Vector> {
        match self {
            Self::Norm(op) => vec![&op.norm.weight],
            Self::HyperConnect(op) => list(
                [&op.norm.weight],
                op.mixer
                    .iter()
                    .flat_map(|mixer| [&mixer.matrix, &mixer.base]),
            ),
            Self::Engram(op) => vec![&op.gate],
            Self::Route(op) => op.choice.bias().into_iter().collect(),
            Self::Attention(op) => {
                let norms = op.norms.iter().flatten().map(|norm| &norm.weight);
                list(
                    [&op.rope.frequencies],
                    op.biases.iter().flatten().chain(norms),
                )
            }
            Self::Store(op) => list(
                op.norm
                    .iter()
                    .flat_map(|row| list([&row.norm.weight], &row.bias)),
                op.rope.iter().map(|rope| &rope.frequencies),
            ),
            Self::LatentAttention(op) => vec![&op.rope.frequencies],
            Self::Compress(op) => vec![&op.position_bias, &op.norm.weight, &op.rope.frequencies],
            Self::Select(op) => vec![&op.rope.frequencies],
            Self::SparseAttention(op) => {
                vec![&op.key_norm.weight, &op.rope.frequencies, &op.sinks]
            }
            _ => Vec::new(),
        }
    }

    /// The table of a [`Choice::ByToken`].
    pub fn expert_table(&self) -> Option<&Arc<[u32]>> {
        match self {
            Self::Route(Route {
                choice: Choice::ByToken { table },
                ..
            }) => Some(table),
            _ => None,
        }
    }

    /// Whether it needs each row's token or position, and so cannot follow a [`crate::LastRow`].
    pub fn is_positional(&self) -> bool {
        matches!(self, Self::Embed(_)) || self.expert_table().is_some() || !self.caches().is_empty()
    }
}

/// Each allocation once, in the order of first use.
fn distinct<'a, T: ?Sized>(all: impl Iterator<Item = &'a Arc<T>>) -> Vec<&'a Arc<T>> {
    let mut seen = HashSet::new();
    all.filter(|arc| seen.insert(identity(arc))).collect()
}

impl Plan {
    pub fn matrices(&self) -> Vec<&Arc<Matrix>> {
        distinct(self.ops.iter().flat_map(Op::matrices))
    }

    /// The routed experts of each layer, once, in the order of first use.
    pub fn expert_layers(&self) -> Vec<&SwiGlu> {
        let mut seen = HashSet::new();
        let layers = self.ops.iter().filter_map(|op| match op {
            Op::Experts(op) => Some(&op.networks),
            _ => None,
        });
        layers
            .filter(|it| seen.insert(identity(&it.gate)))
            .collect()
    }

    pub fn caches(&self) -> Vec<&Arc<Cache>> {
        distinct(self.ops.iter().flat_map(Op::caches))
    }

    pub fn vectors(&self) -> Vec<&Vector> {
        distinct(self.ops.iter().flat_map(Op::vectors))
    }

    pub fn expert_tables(&self) -> Vec<&Arc<[u32]>> {
        distinct(self.ops.iter().filter_map(Op::expert_table))
    }
}
