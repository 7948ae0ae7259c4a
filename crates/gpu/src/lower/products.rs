//! Projections, feed-forward networks and experts.

use std::sync::Arc;

use rorqual_kernels::activations::Activations;
use rorqual_kernels::matmul::{self, Batches};
use rorqual_kernels::matvec::{self, Product, Routing};
use rorqual_kernels::route::{self, Router};
use rorqual_kernels::step::StepArg;
use rorqual_kernels::weights::PackedMatrix;
use rorqual_ops::{
    Buffer, Choice, Experts, FeedForward, Matrix, Op, Phase, Project, Result, Route, SwiGlu,
};

use super::{Forms, Lowering};

/// Up to this many rows, every cube routes its token for itself. That spares a dispatch, which on
/// an H200 is worth a percent or two at most.
const SELF_ROUTED_ROWS: usize = 2;

/// From this many rows on, a decode step's tokens are sorted by expert, and taken in twos.
const SORTED_ROWS: usize = 12;

/// The buffer that an operation multiplies, and the matrices that it multiplies it by.
pub(super) fn first_products(op: &Op) -> Option<(Buffer, Vec<&Arc<Matrix>>)> {
    match op {
        Op::Project(op) => Some((op.input, op.matrices.iter().collect())),
        Op::FeedForward(FeedForward { input, network, .. })
        | Op::Experts(Experts {
            input,
            networks: network,
            ..
        }) => Some((*input, vec![&network.gate, &network.up])),
        _ => None,
    }
}

impl Lowering<'_> {
    fn dense(&mut self, step: StepArg, product: Product) {
        self.push(match self.plan.shape.phase {
            Phase::Decode => matvec::mat_vec(step, product, None),
            Phase::Prompt => matmul::mat_mul(step, product, None),
        });
    }

    pub(super) fn project(&mut self, op: &Project) -> Result<()> {
        let mut runs: Vec<PackedMatrix> = Vec::new();
        for matrix in &op.matrices {
            let next = self.inventory.matrix(matrix)?;
            match runs.last_mut() {
                Some(run)
                    if run.quants == next.quants && run.first_row + run.rows == next.first_row =>
                {
                    run.rows += next.rows;
                }
                _ => runs.push(next),
            }
        }
        let mut start = 0;
        self.side_by_side(|lowering| {
            for matrix in runs {
                let product = Product {
                    input: lowering.view(op.input),
                    matrix,
                    up: None,
                    groups: op.groups,
                    output: lowering.view(op.output).columns(start, matrix.rows),
                };
                lowering.dense(lowering.step(op.input), product);
                start += matrix.rows;
            }
        });
        Ok(())
    }

    /// The two products of a network, with `rows` rows of hidden values between them.
    fn swiglu(
        &mut self,
        network: &SwiGlu,
        input: Buffer,
        rows: usize,
        routed: bool,
        output: Activations,
    ) -> Result<[Product; 2]> {
        let mut forms = Forms::default();
        self.add_input_forms(&mut forms, &[&network.down], routed);
        let hidden = self.temporary(rows, network.down.columns, forms);
        Ok([
            Product {
                input: self.view(input),
                matrix: self.inventory.matrix(&network.gate)?,
                up: Some((self.inventory.matrix(&network.up)?, network.limit)),
                groups: 1,
                output: hidden,
            },
            Product {
                input: hidden,
                matrix: self.inventory.matrix(&network.down)?,
                up: None,
                groups: 1,
                output,
            },
        ])
    }

    pub(super) fn feed_forward(&mut self, op: &FeedForward) -> Result<()> {
        let step = self.step(op.input);
        for product in self.swiglu(
            &op.network,
            op.input,
            step.room,
            false,
            self.view(op.output),
        )? {
            self.dense(step, product);
        }
        Ok(())
    }

    fn router(&self, op: &Route) -> Result<Router> {
        let (groups, table) = match &op.choice {
            Choice::Best { .. } => (None, None),
            Choice::InGroups { groups, kept, .. } => (Some((*groups, *kept)), None),
            Choice::ByToken { table } => (None, Some(table)),
        };
        Ok(Router {
            logits: self.view(op.logits),
            scoring: Some(op.scoring),
            bias: self.optional_constant(op.choice.bias())?,
            groups,
            table: self.optional_constant(table)?,
            scale: op.scale,
            experts: self.view(op.experts),
            weights: self.view(op.weights),
        })
    }

    pub(super) fn route(&mut self, op: &Route) -> Result<()> {
        let router = self.router(op)?;
        self.push(route::route(self.step(op.logits), router));
        Ok(())
    }

    /// The index of the operation that routes `op`, if it serves nothing else.
    fn own_route(&self, op: &Experts) -> Option<(usize, &Route)> {
        let (index, route) = self.plan.route_of(self.current?)?;
        let mut between = self.plan.ops[index + 1..self.current?]
            .iter()
            .flat_map(Op::reads);
        let shared = between.any(|it| [op.experts.id, op.weights.id].contains(&it.id));
        (route.weights == op.weights && !shared).then_some((index, route))
    }

    /// Adds the first product of a decode step's experts, in place of their route if it can.
    fn spread(&mut self, op: &Experts, product: Product, routing: Routing) -> Result<()> {
        let step = self.step(op.input);
        let few = self.profile.bundles() && step.room <= SELF_ROUTED_ROWS;
        // The host needs the route of paged experts before they run.
        let resident = self.inventory.paged_layer(&op.networks).is_none();
        if let Some((index, route)) = self.own_route(op).filter(|_| few && resident) {
            let router = Some(self.router(route)?);
            let mut launch = matvec::mat_vec(step, product, Some(Routing { router, ..routing }));
            if launch.buffers.len() <= self.profile.bundle_buffers {
                launch.served.push(index);
                self.lowered.launches.retain(|it| it.served != [index]);
                self.push(launch);
                return Ok(());
            }
        }
        self.push(matvec::mat_vec(step, product, Some(routing)));
        Ok(())
    }

    /// For experts that are on the device by the time that these launches run.
    pub(super) fn resident_experts(&mut self, op: &Experts, output: Activations) -> Result<()> {
        let step = self.step(op.input);
        let (experts, weights) = (self.view(op.experts), self.view(op.weights));
        let shared = op.shared.map(|shared| self.view(shared));
        let (pairs, stack) = (step.room * experts.width, op.networks.gate.stack.len());
        let decoding = self.plan.shape.phase == Phase::Decode;
        let spread = Routing {
            experts,
            count: stack,
            weights: None,
            shared: None,
            router: None,
            batches: None,
        };
        if decoding && step.room < SORTED_ROWS {
            let [gate_up, down] = self.swiglu(&op.networks, op.input, pairs, true, output)?;
            let summed = Routing {
                weights: Some(weights),
                shared,
                ..spread
            };
            self.spread(op, gate_up, spread)?;
            self.push(matvec::mat_vec(step, down, Some(summed)));
            return Ok(());
        }
        let (size, count) = match decoding {
            true => (2, (pairs + pairs.min(stack)) / 2),
            false => matmul::batching(self.profile, pairs, stack),
        };
        let batches = Batches {
            order: self.lowered.block(4 * pairs),
            list: self.lowered.block(16 * count),
            slots: experts.width,
            experts: stack,
            size,
            count,
        };
        self.push(route::sort_pairs(step, experts, batches));
        let results = self.temporary(pairs, output.width, Forms::FLOATS);
        for product in self.swiglu(&op.networks, op.input, pairs, true, results)? {
            let batches = Some(batches);
            self.push(match decoding {
                true => matvec::mat_vec(step, product, Some(Routing { batches, ..spread })),
                false => matmul::mat_mul(step, product, batches),
            });
        }
        self.push(route::mix_experts(step, results, weights, shared, output));
        Ok(())
    }
}
