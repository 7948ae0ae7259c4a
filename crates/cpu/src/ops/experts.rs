//! Feed-forward networks. Tokens are grouped by expert, so each weight is unpacked once a step.
//! A dense network is one expert that every token visits.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use rorqual_ops::scalar::add_scaled;
use rorqual_ops::{Error, ExpertShare, Experts, FeedForward, Phase, Result, Shape, SwiGlu};

use super::project::{Rounding, copy_lines, multiplier};
use super::{Kernel, Setting};
use crate::grid::{Grid, GridMut, Space, nth, nth_below};
use crate::matmul::{Inputs, Line, Multiplier, PANEL, Weights};
use crate::paged::CachedLayer;
use crate::pass::{Pass, Threads};
use crate::simd::*;

/// A row's visit to an expert.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Visit {
    expert: u32,
    /// Counts the choices of all rows.
    choice: u32,
    weight: f32,
}

/// The visits that one expert gets.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Batch {
    expert: usize,
    start: usize,
    end: usize,
}

/// Visits in order of expert, and within that in the order listed.
struct Schedule<'a> {
    visits: &'a mut [Visit],
    /// The row that makes each visit.
    rows: &'a mut [u32],
    batches: &'a mut [Batch],
}

impl Schedule<'_> {
    /// `choose` gives the expert and the weight for a row and one of its `choices`, unless that
    /// one is left out.
    fn fill(
        self,
        rows: usize,
        choices: usize,
        choose: impl Fn(usize, usize) -> Option<(u32, f32)>,
    ) -> Self {
        let mut made = 0;
        for choice in 0..rows * choices {
            if let Some((expert, weight)) = choose(choice / choices, choice % choices) {
                self.visits[made] = Visit {
                    expert,
                    choice: choice as u32,
                    weight,
                };
                made += 1;
            }
        }
        let visits = &mut self.visits[..made];
        visits.sort_unstable_by_key(|visit| (visit.expert, visit.choice));
        for (row, visit) in self.rows.iter_mut().zip(&*visits) {
            *row = visit.choice / choices as u32;
        }
        let (mut count, mut start) = (0, 0);
        for same in visits.chunk_by(|a, b| a.expert == b.expert) {
            let (expert, end) = (same[0].expert as usize, start + same.len());
            self.batches[count] = Batch { expert, start, end };
            (count, start) = (count + 1, end);
        }
        Self {
            visits,
            rows: self.rows,
            batches: &mut self.batches[..count],
        }
    }

    /// Weighs the results of the visits from `first` on, and adds them to their rows' `columns`.
    ///
    /// # Safety
    ///
    /// Those columns of `output` must be the caller's alone.
    #[inline(always)]
    unsafe fn add<I: Isa>(
        &self,
        s: I,
        lines: &[Line],
        output: &GridMut<f32>,
        first: usize,
        columns: Range<usize>,
    ) {
        for (visit, line) in (first..).zip(lines) {
            if let Some(&next) = self.rows.get(visit + lines.len()) {
                output.view().prefetch(next as usize, columns.clone());
            }
            // SAFETY: the caller's promise.
            let sums = unsafe { output.claim(self.rows[visit] as usize, columns.clone()) };
            let weight = self.visits[visit].weight;
            if sums.len() < PANEL {
                add_scaled(sums, weight, line);
                continue;
            }
            for at in [0, LANES] {
                let (sum, term): (f32x16<I>, f32x16<I>) =
                    (load(s, &sums[at..]), load(s, &line[at..]));
                store(term.mul_add(weight, sum), &mut sums[at..]);
            }
        }
    }
}

#[inline(always)]
fn swiglu<I: Isa>(s: I, gates: &mut [f32], ups: &Line, limit: f32) {
    for at in [0, LANES] {
        let (gate, up): (f32x16<I>, f32x16<I>) = (load(s, &gates[at..]), load(s, &ups[at..]));
        let limited = gate.min(limit);
        let hidden = limited / (exp(s, -limited) + 1.0) * up.max(-limit).min(limit);
        store(hidden + taint(gate) + taint(up), &mut gates[at..]);
    }
}

/// Networks at work on one step.
struct Feeding<'a> {
    networks: &'a SwiGlu,
    cached: Option<CachedLayer<'a>>,
    setting: Setting,
    choices: usize,
    schedule: Schedule<'a>,
    rounded_input: Rounding<'a>,
    /// A row for each visit.
    hidden: GridMut<'a, f32>,
    rounded_hidden: Rounding<'a>,
}

fn own<'a>(networks: &SwiGlu, setting: Setting, space: &mut Space<'a>) -> Multiplier<'a> {
    multiplier(
        setting,
        networks.gate.columns.max(networks.down.columns),
        space,
    )
}

impl<'a> Feeding<'a> {
    fn new<'s: 'a>(
        networks: &'a SwiGlu,
        choices: usize,
        setting: Setting,
        space: &mut Space<'s>,
    ) -> Self {
        let SwiGlu { gate, up, down, .. } = networks;
        let (rows, visits) = (setting.shape.rows, setting.shape.rows * choices);
        Self {
            networks,
            cached: None,
            setting,
            choices,
            schedule: Schedule {
                visits: space.take(visits),
                rows: space.take(visits),
                batches: space.take(gate.stack.len()),
            },
            rounded_input: Rounding::new(setting, [gate, up], (rows, 1), space),
            hidden: space.grid(visits, down.columns),
            rounded_hidden: Rounding::new(setting, [down], (visits, 1), space),
        }
    }

    fn run(
        self,
        (input, shared): (Grid<'a, f32>, Option<Grid<f32>>),
        choose: impl Fn(usize, usize) -> Option<(u32, f32)>,
        output: GridMut<f32>,
        threads: &mut Threads,
    ) {
        let work = Work {
            networks: self.networks,
            cached: self.cached,
            setting: self.setting,
            schedule: self.schedule.fill(input.height(), self.choices, choose),
        };
        let inputs = self.rounded_input.apply(input, self.setting, threads);
        work.activate(inputs, &self.hidden, threads);
        let hidden = self.hidden.into_view().rows(0..work.schedule.visits.len());
        let hidden = self.rounded_hidden.apply(hidden, self.setting, threads);
        work.gather(hidden, shared, output, threads);
    }
}

struct Work<'a> {
    networks: &'a SwiGlu,
    cached: Option<CachedLayer<'a>>,
    setting: Setting,
    schedule: Schedule<'a>,
}

impl Work<'_> {
    /// An expert's gate, up and down matrices.
    fn weights(&self, expert: usize) -> [Weights<'_>; 3] {
        match self.cached {
            Some(layer) => layer.weights(expert),
            None => (self.networks.matrices()).map(|matrix| Weights::new(matrix, expert)),
        }
    }

    /// The gate and up projections, and their SwiGLU. A task is a panel of one expert.
    fn activate(&self, inputs: Inputs, hidden: &GridMut<f32>, threads: &mut Threads) {
        let (limit, set) = (self.networks.limit, self.setting.set);
        let Schedule { rows, batches, .. } = &self.schedule;
        let panels = self.networks.gate.rows / PANEL;
        threads.share(batches.len() * panels, |tasks, space| {
            let mut multiplier = own(self.networks, self.setting, space);
            for index in tasks.start / panels..tasks.end.div_ceil(panels) {
                let (batch, its) = (batches[index], nth(index, panels));
                let inputs = inputs.pick(&rows[batch.start..batch.end]);
                let [gate, up, _] = self.weights(batch.expert);
                for task in tasks.start.max(its.start)..tasks.end.min(its.end) {
                    let columns = move || nth(task - its.start, PANEL);
                    multiplier.multiply(&gate, columns(), &inputs, &mut |first, gates| {
                        vectorized!(set, |s| {
                            // SAFETY: these columns of the batch's rows are this task's.
                            unsafe { copy_lines(s, gates, hidden, batch.start + first, columns()) }
                        });
                    });
                    multiplier.multiply(&up, columns(), &inputs, &mut |first, ups| {
                        vectorized!(set, |s| {
                            for (visit, line) in (batch.start + first..).zip(ups) {
                                hidden.view().prefetch(visit + ups.len(), columns());
                                // SAFETY: as above.
                                swiglu(s, unsafe { hidden.claim(visit, columns()) }, line, limit);
                            }
                        });
                    });
                }
            }
        });
    }

    /// The down projections, and their weighted sum. A task is a panel of all experts, so each
    /// sum is made by one thread, in order.
    fn gather(
        &self,
        hidden: Inputs,
        shared: Option<Grid<f32>>,
        output: GridMut<f32>,
        threads: &mut Threads,
    ) {
        let (height, width) = (output.view().height(), output.view().width());
        let (schedule, output) = (&self.schedule, &output);
        threads.share(width.div_ceil(PANEL), |panels, space| {
            let mut multiplier = own(self.networks, self.setting, space);
            let ours = panels.start * PANEL..width.min(panels.end * PANEL);
            // SAFETY: these panels' columns are this task's, and it holds one row at a time.
            let sums = |row| unsafe { output.claim(row, ours.clone()) };
            (0..height).for_each(|row| sums(row).fill(0.0));
            for batch in &*schedule.batches {
                let [.., down] = self.weights(batch.expert);
                let inputs = hidden.rows(batch.start..batch.end);
                for panel in panels.clone() {
                    let columns = move || nth_below(panel, PANEL, width);
                    multiplier.multiply(&down, columns(), &inputs, &mut |first, lines| {
                        vectorized!(self.setting.set, |s| {
                            // SAFETY: as above.
                            unsafe {
                                schedule.add(s, lines, output, batch.start + first, columns())
                            }
                        });
                    });
                }
            }
            if let Some(shared) = shared.map(|shared| shared.columns(ours.clone())) {
                (0..height).for_each(|row| add_scaled(sums(row), 1.0, shared.row(row)));
            }
        });
    }
}

impl Kernel for FeedForward {
    fn reserve(&self, setting: Setting, shared: &mut Space, space: &mut Space) {
        Feeding::new(&self.network, 1, setting, shared);
        own(&self.network, setting, space);
    }

    fn run(&self, pass: &Pass, threads: &mut Threads, shared: &mut Space) {
        let feeding = Feeding::new(&self.network, 1, pass.setting, shared);
        let inputs = (pass.input(self.input), None);
        feeding.run(
            inputs,
            |_, _| Some((0, 1.0)),
            pass.output(self.output),
            threads,
        );
    }
}

impl Kernel for Experts {
    fn reserve(&self, setting: Setting, shared: &mut Space, space: &mut Space) {
        Feeding::new(&self.networks, self.experts.width, setting, shared);
        own(&self.networks, setting, space);
    }

    fn run(&self, pass: &Pass, threads: &mut Threads, shared: &mut Space) {
        let feeding = Feeding {
            cached: pass.paged.map(|paged| paged.layer(&self.networks)),
            ..Feeding::new(&self.networks, self.experts.width, pass.setting, shared)
        };
        let (ids, weights) = (pass.input(self.experts), pass.input(self.weights));
        let choose = |row, choice| Some((ids.row(row)[choice], weights.row(row)[choice]));
        let inputs = (pass.input(self.input), self.shared.map(|b| pass.input(b)));
        feeding.run(inputs, choose, pass.output(self.output), threads);
    }
}

/// A share of a layer's experts, which is computed for another device.
pub struct Assisting<'a> {
    share: &'a ExpertShare<'a>,
    setting: Setting,
    choices: usize,
}

impl<'a> Assisting<'a> {
    /// For an output of `values`.
    pub fn new(share: &'a ExpertShare, values: usize, set: InstructionSet) -> Result<Self> {
        let SwiGlu { gate, down, .. } = share.networks;
        let rows = share.input.len() / gate.columns;
        let choices = share.experts.len() / rows.max(1);
        let sizes = [share.input, share.weights].map(<[f32]>::len);
        let sizes = (sizes, share.experts.len(), values);
        if sizes
            != (
                [rows * gate.columns, rows * choices],
                rows * choices,
                rows * down.rows,
            )
        {
            let name = &gate.name;
            return Err(Error::Invalid(format!(
                "a share of {name} is not of {rows} whole rows"
            )));
        }
        let shape = Shape {
            phase: Phase::Decode,
            rows,
            context: 0,
        };
        let setting = Setting {
            set,
            shape,
            precision: share.precision,
        };
        Ok(Self {
            share,
            setting,
            choices,
        })
    }

    /// The bytes of scratch that threads share, and that each has to itself.
    pub fn scratch_bytes(&self) -> (usize, usize) {
        let (mut shared, mut space) = (Space::measuring(), Space::measuring());
        Feeding::new(self.share.networks, self.choices, self.setting, &mut shared);
        own(self.share.networks, self.setting, &mut space);
        (shared.taken(), space.taken())
    }

    pub fn run(&self, output: &mut [f32], threads: &mut Threads, shared: &mut Space) {
        let (share, SwiGlu { gate, down, .. }) = (self.share, self.share.networks);
        let is_ours = |&id: &u32| (share.first..gate.stack.len()).contains(&(id as usize));
        if !share.experts.iter().any(is_ours) {
            return output.fill(0.0);
        }
        let choose = |row, choice| {
            let at: usize = row * self.choices + choice;
            is_ours(&share.experts[at]).then(|| (share.experts[at], share.weights[at]))
        };
        let feeding = Feeding::new(share.networks, self.choices, self.setting, shared);
        let inputs = (Grid::new(share.input, gate.columns), None);
        feeding.run(inputs, choose, GridMut::new(output, down.rows), threads);
    }
}
