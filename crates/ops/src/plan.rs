//! One step of a model, as data.

use std::sync::Arc;

use crate::{Matrix, Op, Placement, Project};

/// Which family of kernels a plan uses. The two may differ by rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    /// Any number of sequences, each with up to [`crate::MAX_DECODE_ROWS`] rows. A row's result
    /// does not depend, to the bit, on the rows beside it or on the plan's shape.
    Decode,
    /// One sequence. A token's result does not depend, to the bit, on where the prompt was cut.
    Prompt,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// The inputs of products may be rounded to 8 or 16 bits.
    #[default]
    Fast,
    /// f32 throughout.
    Exact,
}

/// The largest step that a plan can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub phase: Phase,
    pub rows: usize,
    /// Every position is below this.
    pub context: usize,
}

/// Columns of one of a plan's buffers. Values are f32 unless an operation says u32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Buffer {
    /// An index into [`Plan::buffers`].
    pub id: usize,
    /// A multiple of [`crate::WIDTH_UNIT`].
    pub start: usize,
    pub width: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub rows: usize,
    pub width: usize,
}

/// Operations in an order in which they can run. Each buffer is written whole, by one operation
/// or by the host.
#[derive(Clone, Debug)]
pub struct Plan {
    pub shape: Shape,
    pub precision: Precision,
    pub buffers: Vec<Extent>,
    pub ops: Vec<Op>,
    /// Buffers that the host writes before a step.
    pub inputs: Vec<Buffer>,
    /// Buffers that the host may read after a step. The memory of all others is reused.
    pub outputs: Vec<Buffer>,
    pub placement: Placement,
}

impl Plan {
    pub fn new(shape: Shape, precision: Precision) -> Self {
        Self {
            shape,
            precision,
            buffers: Vec::new(),
            ops: Vec::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            placement: Placement::default(),
        }
    }

    /// A new buffer with a row for each row of the step.
    pub fn buffer(&mut self, width: usize) -> Buffer {
        self.buffer_of(self.shape.rows, width)
    }

    /// A new buffer with as many rows as `other`.
    pub fn buffer_like(&mut self, other: Buffer, width: usize) -> Buffer {
        self.buffer_of(self.rows(other), width)
    }

    pub fn buffer_of(&mut self, rows: usize, width: usize) -> Buffer {
        self.buffers.push(Extent { rows, width });
        let id = self.buffers.len() - 1;
        Buffer {
            id,
            start: 0,
            width,
        }
    }

    pub fn rows(&self, buffer: Buffer) -> usize {
        self.buffers[buffer.id].rows
    }

    pub fn push(&mut self, op: impl Into<Op>) {
        self.ops.push(op.into());
    }

    /// Adds one [`Project`], and returns each matrix's columns of its output.
    pub fn project(&mut self, input: Buffer, matrices: &[&Arc<Matrix>]) -> Vec<Buffer> {
        let output = self.buffer_like(input, matrices.iter().map(|matrix| matrix.rows).sum());
        self.push(Project {
            input,
            matrices: matrices.iter().copied().cloned().collect(),
            groups: 1,
            output,
        });
        let mut next = 0;
        let columns = |matrix: &&Arc<Matrix>| {
            let (start, width) = (next, matrix.rows);
            next += width;
            Buffer {
                start,
                width,
                ..output
            }
        };
        matrices.iter().map(columns).collect()
    }
}
