//! How many bytes a plan holds, and how many a step reads.

use std::sync::Arc;

use crate::{Capacity, Matrix, Op, Plan, SwiGlu};

fn matrix_bytes<'a>(matrices: impl IntoIterator<Item = &'a Arc<Matrix>>) -> usize {
    matrices.into_iter().map(|m| m.bytes_each()).sum()
}

fn slice_bytes<T>(slices: Vec<&Arc<[T]>>) -> usize {
    slices.iter().map(|slice| size_of_val(&slice[..])).sum()
}

impl Op {
    /// Bytes of weights that a step of `rows` rows reads, each counted once. For experts this is
    /// the mean under even routing, which is exact for one row.
    pub fn weight_bytes_read(&self, rows: usize) -> u64 {
        let matrices = match self {
            Self::Embed(op) => rows.min(op.table.rows) * op.table.bytes() / op.table.rows,
            Self::Experts(op) => {
                let experts = op.networks.gate.stack.len() as f64;
                let idle = (1.0 - op.experts.width as f64 / experts).powf(rows as f64);
                let each = matrix_bytes(op.networks.matrices()) as f64;
                (experts * (1.0 - idle) * each).round() as usize
            }
            _ => matrix_bytes(self.matrices()),
        };
        (matrices + slice_bytes(self.vectors())) as u64
    }
}

impl Plan {
    /// The sum of [`Op::weight_bytes_read`].
    pub fn weight_bytes_read(&self, rows: usize) -> u64 {
        let bytes = |op: &Op| {
            let room = op.writes().first().map(|&output| self.rows(output));
            op.weight_bytes_read(rows.min(room.unwrap_or(rows)))
        };
        self.ops.iter().map(bytes).sum()
    }

    /// Bytes of all routed experts, as stored.
    pub fn expert_bytes(&self) -> u64 {
        let matrices = self.expert_layers().into_iter().flat_map(SwiGlu::matrices);
        matrices.map(|matrix| matrix.bytes() as u64).sum()
    }

    /// Bytes of the weights as stored, and of the packed caches. Routed experts that are paged
    /// count as their cache. Scratch is not counted.
    pub fn resident_bytes(&self, capacity: Capacity) -> u64 {
        let matrices: usize = self.matrices().iter().map(|matrix| matrix.bytes()).sum();
        let caches = self.caches().into_iter();
        let caches: usize = caches.map(|c| c.rows(capacity) * c.row_bytes()).sum();
        let small = slice_bytes(self.vectors()) + slice_bytes(self.expert_tables());
        let whole = (matrices + caches + small) as u64;
        match self.placement.paging.filter(|_| self.expert_bytes() > 0) {
            Some(paging) => whole - self.expert_bytes() + paging.cache_bytes,
            None => whole,
        }
    }
}
