//! Where a step with paged experts stops for the host.

use rorqual_kernels::activations::Activations;
use rorqual_kernels::{Place, splice};
use rorqual_ops::{Experts, Phase, Result};

use super::{Forms, Lowering, bundle};

#[derive(Clone, Copy)]
pub struct Pause {
    /// How many launches come before it.
    pub after: usize,
    /// As [`rorqual_paging::Banks`] numbers them.
    pub layer: usize,
    /// Rows in the layer's buffers.
    pub room: usize,
    pub errand: Errand,
}

/// Rows that the host reads or writes.
#[derive(Clone, Copy)]
pub struct Floats {
    pub place: Place,
    pub stride: usize,
    pub width: usize,
}

impl From<Activations> for Floats {
    fn from(rows: Activations) -> Self {
        Self {
            place: rows.floats.expect("what the host touches has floats"),
            stride: rows.stride,
            width: rows.width,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Errand {
    /// The host waits for the route, and starts fetching the experts that the device lacks.
    Fetch {
        experts: Floats,
        /// A later layer, and its likely ids.
        forecast: Option<(usize, Floats)>,
        /// The input and the weights, where the CPU has a share.
        share: Option<[Floats; 2]>,
    },
    /// While the device runs its own experts, the CPU computes its share into `sums`.
    Assist { sums: Floats },
}

impl Errand {
    /// For profiles.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fetch { .. } => "fetch experts",
            Self::Assist { .. } => "experts on the CPU",
        }
    }

    pub fn buffers(self) -> Vec<Floats> {
        match self {
            Self::Fetch {
                experts,
                forecast,
                share,
            } => {
                let others = share.into_iter().flatten().chain(forecast.map(|it| it.1));
                [experts].into_iter().chain(others).collect()
            }
            Self::Assist { sums } => vec![sums],
        }
    }
}

impl Lowering<'_> {
    pub(super) fn is_assisted(&self) -> bool {
        self.inventory.assisted && self.plan.shape.phase == Phase::Decode
    }

    pub(super) fn experts(&mut self, op: &Experts) -> Result<()> {
        let (output, room) = (self.view(op.output), self.plan.rows(op.input));
        let Some(layer) = self.inventory.paged_layer(&op.networks) else {
            return self.resident_experts(op, output);
        };
        let pause = |lowering: &mut Self, errand| {
            lowering.lowered.pauses.push(Pause {
                after: lowering.lowered.launches.len(),
                layer,
                room,
                errand,
            });
        };
        let forecast = op.forecast.as_ref().and_then(|forecast| {
            let later = self.inventory.paged_layer(&forecast.networks)?;
            Some((later, self.view(forecast.experts).into()))
        });
        let share = || [op.input, op.weights].map(|buffer| self.view(buffer).into());
        let fetch = Errand::Fetch {
            experts: self.view(op.experts).into(),
            forecast,
            share: self.is_assisted().then(share),
        };
        pause(self, fetch);

        // Packing an expert on its way would take longer than the transfer.
        let as_stored = std::mem::replace(&mut self.profile.as_stored, true);
        let own = match self.is_assisted() {
            true => self.temporary(room, output.width, Forms::FLOATS),
            false => output,
        };
        self.resident_experts(op, own)?;
        self.profile.as_stored = as_stored;
        if self.is_assisted() {
            let sums = self.temporary(room, output.width, Forms::FLOATS);
            pause(self, Errand::Assist { sums: sums.into() });
            self.push(splice::sum(self.step(op.input), &[own, sums], 1.0, output));
        }
        Ok(())
    }

    /// Bundles the launches between each two pauses.
    pub(super) fn bundle(&mut self) {
        let lowered = &mut self.lowered;
        let (mut rest, mut done) = (std::mem::take(&mut lowered.launches).into_iter(), 0);
        for pause in &mut lowered.pauses {
            let piece = rest.by_ref().take(pause.after - done).collect();
            lowered.launches.extend(bundle::bundle(piece));
            done = std::mem::replace(&mut pause.after, lowered.launches.len());
        }
        lowered.launches.extend(bundle::bundle(rest.collect()));
    }
}
