//! Projections, feed-forward networks and experts.

use std::sync::Arc;

use rorqual_kernels::activations::Activations;
use rorqual_kernels::matmul::{self, Batches};
use rorqual_kernels::matvec::{self, Product, Routing};
use rorqual_kernels::route;
use rorqual_kernels::step::StepArg;
use rorqual_kernels::weights::PackedMatrix;
use rorqual_ops::{Buffer, Experts, FeedForward, Matrix, Op, Phase, Project, Result, SwiGlu};

use super::{Forms, Lowering};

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
        for matrix in runs {
            let product = Product {
                input: self.view(op.input),
                matrix,
                up: None,
                groups: op.groups,
                output: self.view(op.output).columns(start, matrix.rows),
            };
            self.dense(self.step(op.input), product);
            start += matrix.rows;
        }
        Ok(())
    }

    /// The two products of a network, with `rows` rows of hidden values between them.
    fn swiglu(
        &mut self,
        network: &SwiGlu,
        input: Buffer,
        rows: usize,
        output: Activations,
    ) -> Result<[Product; 2]> {
        let mut forms = Forms::default();
        self.add_input_form(&mut forms, network.down.format);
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
        for product in self.swiglu(&op.network, op.input, step.room, self.view(op.output))? {
            self.dense(step, product);
        }
        Ok(())
    }

    pub(super) fn experts(&mut self, op: &Experts) -> Result<()> {
        let step = self.step(op.input);
        let (experts, weights, output) = (
            self.view(op.experts),
            self.view(op.weights),
            self.view(op.output),
        );
        let shared = op.shared.map(|shared| self.view(shared));
        let pairs = step.room * experts.width;
        if self.plan.shape.phase == Phase::Decode {
            let [gate_up, down] = self.swiglu(&op.networks, op.input, pairs, output)?;
            let spread = Routing {
                experts,
                count: op.networks.gate.stack.len(),
                weights: None,
                shared: None,
            };
            let summed = Routing {
                weights: Some(weights),
                shared,
                ..spread
            };
            self.push(matvec::mat_vec(step, gate_up, Some(spread)));
            self.push(matvec::mat_vec(step, down, Some(summed)));
            return Ok(());
        }
        let (size, count) = matmul::batching(self.profile, pairs, op.networks.gate.stack.len());
        let batches = Batches {
            order: self.lowered.block(4 * pairs),
            list: self.lowered.block(16 * count),
            slots: experts.width,
            experts: op.networks.gate.stack.len(),
            size,
            count,
        };
        self.push(route::sort_pairs(step, experts, batches));
        let results = self.temporary(pairs, output.width, Forms::FLOATS);
        for product in self.swiglu(&op.networks, op.input, pairs, results)? {
            self.push(matmul::mat_mul(step, product, Some(batches)));
        }
        self.push(route::mix_experts(step, results, weights, shared, output));
        Ok(())
    }
}
