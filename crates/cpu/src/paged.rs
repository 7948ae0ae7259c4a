//! The weights of a plan whose experts are paged. No step touches a mapping, since its file may be
//! cut short, or its pages evicted: dense weights are copied once, and experts as they are chosen.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::Arc;

use rorqual_ops::{Buffer, Choice, Experts, Matrix, Op, Plan, Result, SwiGlu, Traffic, identity};
use rorqual_paging::{Banks, Loader, Slots, copy_matrices};

use crate::machine::Region;
use crate::matmul::Weights;
use crate::pass::Pass;

pub struct Paged {
    /// Each original and its copy, by the identity of the first.
    dense: HashMap<usize, (Arc<Matrix>, Arc<Matrix>)>,
    /// Before the blocks, so that its reads end before they are freed.
    loader: Loader,
    _blocks: Vec<Region>,
}

/// A layer whose chosen experts are in the cache.
#[derive(Clone, Copy)]
pub struct CachedLayer<'a> {
    loader: &'a Loader,
    layer: usize,
}

/// The matrices of an operation, unless they are routed experts.
fn dense_matrices(op: &mut Op) -> Vec<&mut Arc<Matrix>> {
    match op {
        Op::Embed(op) => vec![&mut op.table],
        Op::Project(op) => op.matrices.iter_mut().collect(),
        Op::FeedForward(op) => {
            let SwiGlu { gate, up, down, .. } = &mut op.network;
            vec![gate, up, down]
        }
        _ => Vec::new(),
    }
}

impl Paged {
    /// `None` unless the plan pages. The cache starts empty, so that the first token comes soon.
    pub fn new(plan: &Plan, progress: &(dyn Fn(u64) + Sync)) -> Result<Option<Self>> {
        let Some(paging) = plan.placement.paging.filter(|_| plan.expert_bytes() > 0) else {
            return Ok(None);
        };
        let banks = Banks::new(plan, paging.cache_bytes, usize::MAX)?;
        let blocks = banks
            .blocks()
            .map(Region::dense)
            .collect::<Result<Vec<_>>>()?;
        let start = |block: &Region| NonNull::new(block.values::<u8>(0, 0).cast()).expect("mapped");
        let starts = blocks.iter().map(start).collect();
        // SAFETY: the blocks outlive the loader, and only `CachedLayer` reads them.
        let loader = unsafe { Loader::new(Slots::new(banks, 0), starts) }?;

        let mut dense = plan.clone();
        dense.ops.retain(|op| !matches!(op, Op::Experts(_)));
        let originals = dense.matrices();
        let copies = copy_matrices(&originals, progress)?;
        let pair = |(original, copy): (&Arc<Matrix>, Matrix)| {
            (identity(original), (original.clone(), Arc::new(copy)))
        };
        progress(paging.cache_bytes);
        Ok(Some(Self {
            dense: originals.into_iter().zip(copies).map(pair).collect(),
            loader,
            _blocks: blocks,
        }))
    }

    /// Points a plan at the copies. `None` if it has weights that were not loaded.
    pub fn adopt(&self, plan: &mut Plan) -> Option<()> {
        for networks in plan.expert_layers() {
            self.number(networks)?;
        }
        for matrix in plan.ops.iter_mut().flat_map(dense_matrices) {
            *matrix = self.dense.get(&identity(matrix))?.1.clone();
        }
        Some(())
    }

    fn number(&self, networks: &SwiGlu) -> Option<usize> {
        self.loader.slots().banks().layer(&networks.gate)
    }

    pub fn traffic(&self) -> Traffic {
        self.loader.slots().traffic()
    }

    /// No forecast reaches the first layer, but if it routes by token its experts are known now.
    pub fn begin_step(&mut self, pass: &Pass) {
        let plan = &pass.program.plan;
        self.loader.begin_step(plan.shape.phase, pass.rows());
        if let Some(first) = plan.ops.iter().position(|op| matches!(op, Op::Experts(_)))
            && let (Op::Experts(op), Some((_, route))) = (&plan.ops[first], plan.route_of(first))
            && let Choice::ByToken { table } = &route.choice
        {
            let tokens = pass.step.iter().flat_map(|span| span.tokens);
            let rows =
                tokens.filter_map(|&token| table.chunks(op.experts.width).nth(token as usize));
            let layer = self.layer(&op.networks).layer;
            self.loader
                .foresee(layer, &Vec::from_iter(rows.flatten().copied()));
        }
    }

    /// Waits for the experts that `op` has chosen, and sends for those of its forecast.
    pub fn require(&mut self, op: &Experts, pass: &Pass) -> Result<()> {
        let ids = |buffer: Buffer| {
            let rows = pass.input::<u32>(buffer);
            Vec::from_iter((0..rows.height()).flat_map(|row| rows.row(row)).copied())
        };
        let forecast = op.forecast.as_ref();
        let forecast = forecast.and_then(|it| Some((self.number(&it.networks)?, ids(it.experts))));
        let forecast = forecast.as_ref().map(|(layer, ids)| (*layer, &ids[..]));
        let layer = self.layer(&op.networks).layer;
        self.loader.require(layer, &ids(op.experts), forecast)
    }

    /// That of the last [`Self::require`].
    pub fn layer(&self, networks: &SwiGlu) -> CachedLayer<'_> {
        CachedLayer {
            loader: &self.loader,
            layer: self
                .number(networks)
                .expect("checked when the plan was prepared"),
        }
    }
}

impl<'a> CachedLayer<'a> {
    /// The gate, up and down matrices of a chosen expert.
    pub fn weights(self, expert: usize) -> [Weights<'a>; 3] {
        let (arrays, banks) = (
            self.loader.arrays(self.layer, expert),
            self.loader.slots().banks(),
        );
        let matrices = banks.layers()[self.layer].matrices();
        std::array::from_fn(|index| Weights::moved(matrices[index], arrays[index]))
    }
}
