//! What each operation reads, writes and keeps.

use std::collections::HashSet;
use std::sync::Arc;

use crate::{Buffer, Cache, Choice, Matrix, Op, Plan, Route, SwiGlu, Vector};

fn list<T>(always: impl IntoIterator<Item = T>, maybe: impl IntoIterator<Item = T>) -> Vec<T> {
    always.into_iter().chain(maybe).collect()
}

impl SwiGlu {
    pub fn matrices(&self) -> [&Arc<Matrix>; 3] {
        [&self.gate, &self.up, &self.down]
    }
}

impl Op {
    pub fn reads(&self) -> Vec<Buffer> {
        match self {
            Self::Embed(_) => Vec::new(),
            Self::Norm(op) => list([op.input], op.addend.iter().map(|addend| addend.branch)),
            Self::HyperConnect(op) => list(
                [op.streams],
                op.fold.iter().flat_map(|f| [f.branch, f.coefficients]),
            ),
            Self::Project(op) => vec![op.input],
            Self::FeedForward(op) => vec![op.input],
            Self::Route(op) => vec![op.logits],
            Self::Experts(op) => list([op.input, op.experts, op.weights], op.shared),
            Self::Attention(op) => vec![op.queries, op.keys, op.values],
            Self::Compress(op) => vec![op.values, op.gates],
            Self::Select(op) => vec![op.queries, op.head_weights],
            Self::SparseAttention(op) => list(
                [op.queries, op.key],
                op.compressed.iter().filter_map(|rows| rows.selected),
            ),
            Self::LastRow(op) => vec![op.input],
            Self::Pick(op) => vec![op.logits],
        }
    }

    pub fn writes(&self) -> Vec<Buffer> {
        match self {
            Self::Embed(op) => vec![op.output],
            Self::Norm(op) => list([op.output], op.addend.iter().map(|addend| addend.sum)),
            Self::HyperConnect(op) => list(
                [op.output],
                list(op.coefficients, op.fold.iter().map(|fold| fold.streams)),
            ),
            Self::Project(op) => vec![op.output],
            Self::FeedForward(op) => vec![op.output],
            Self::Route(op) => vec![op.experts, op.weights],
            Self::Experts(op) => vec![op.output],
            Self::Attention(op) => vec![op.output],
            Self::Select(op) => vec![op.output],
            Self::SparseAttention(op) => vec![op.output],
            Self::LastRow(op) => vec![op.output],
            Self::Compress(_) | Self::Pick(_) => Vec::new(),
        }
    }

    /// The buffer, among those it reads or writes, whose values are u32.
    pub fn ids(&self) -> Option<Buffer> {
        match self {
            Self::Route(op) => Some(op.experts),
            Self::Experts(op) => Some(op.experts),
            Self::Select(op) => Some(op.output),
            Self::SparseAttention(op) => op.compressed.as_ref()?.selected,
            _ => None,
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
            Self::Select(op) => vec![&op.keys],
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
            Self::HyperConnect(op) => vec![&op.mixer, &op.base, &op.norm.weight],
            Self::Route(Route {
                choice: Choice::Best { bias },
                ..
            }) => bias.iter().collect(),
            Self::Attention(op) => vec![&op.rope.frequencies],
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
    all.filter(|arc| seen.insert(Arc::as_ptr(arc).cast::<()>()))
        .collect()
}

impl Plan {
    pub fn matrices(&self) -> Vec<&Arc<Matrix>> {
        distinct(self.ops.iter().flat_map(Op::matrices))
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
