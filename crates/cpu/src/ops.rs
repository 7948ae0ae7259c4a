//! The operations.

mod attention;
mod compress;
mod experts;
mod flash;
mod hyper;
mod pick;
mod project;
mod rows;
mod select;
mod sparse;
mod store;

use rorqual_ops::{Op, Plan, Precision, Rope, Shape};

pub use experts::Assisting;

use crate::grid::Space;
use crate::pass::{Pass, Threads};
use crate::simd::InstructionSet;

/// What stays the same for all the steps of a plan.
#[derive(Clone, Copy)]
pub struct Setting {
    set: InstructionSet,
    shape: Shape,
    precision: Precision,
}

impl Setting {
    pub fn new(plan: &Plan, set: InstructionSet) -> Self {
        Self {
            set,
            shape: plan.shape,
            precision: plan.precision,
        }
    }
}

pub trait Kernel {
    /// Takes the most scratch that [`Kernel::run`] does: what its threads share, and what each has
    /// to itself.
    fn reserve(&self, _setting: Setting, _shared: &mut Space, _own: &mut Space) {}

    fn run(&self, pass: &Pass, threads: &mut Threads, shared: &mut Space);
}

pub fn kernel(op: &Op) -> &dyn Kernel {
    match op {
        Op::Embed(op) => op,
        Op::Norm(op) => op,
        Op::HyperConnect(op) => op,
        Op::Engram(op) => op,
        Op::Join(op) => op,
        Op::Project(op) => op,
        Op::FeedForward(op) => op,
        Op::Route(op) => op,
        Op::Experts(op) => op,
        Op::Attention(op) => op,
        Op::Compress(op) => op,
        Op::Store(op) => op,
        Op::Recall(op) => op,
        Op::Select(op) => op,
        Op::SparseAttention(op) => op,
        Op::LatentAttention(op) => op,
        Op::LastRow(op) => op,
        Op::Pick(op) => op,
    }
}

/// A rope's sines and cosines at one position, for all the heads there.
struct Angles<'a> {
    rope: &'a Rope,
    pairs: &'a mut [[f32; 2]],
}

impl<'a> Angles<'a> {
    fn new<'s: 'a>(rope: &'a Rope, space: &mut Space<'s>) -> Self {
        let pairs = space.take(rope.frequencies.len());
        Self { rope, pairs }
    }

    fn move_to(&mut self, position: usize) {
        for (pair, angle) in self.pairs.iter_mut().zip(self.rope.angles(position as f32)) {
            *pair = angle.into();
        }
    }

    fn turn(&self, head: &mut [f32]) {
        self.rope
            .turn(head, self.pairs.iter().map(|&[sin, cos]| (sin, cos)));
    }

    fn turn_back(&self, head: &mut [f32]) {
        self.rope
            .turn(head, self.pairs.iter().map(|&[sin, cos]| (-sin, cos)));
    }
}
