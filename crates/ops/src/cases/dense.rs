//! The cases of the operations that keep no state.

use std::sync::Arc;

use super::judge::{NETWORK_ERROR, PRODUCT_ERROR};
use super::random::{self, normal};
use super::script::{few, many, poison};
use super::trial::{POISONED_TOKEN, Trial};
use super::{CROSSED, DECODE_FAST, EVERY_MODE, FAST, PROMPT_EXACT, PROMPT_FAST, Table};
use crate::Format::{self, *};
use crate::{
    Addend, Buffer, Bytes, Choice, Embed, Experts, FeedForward, LastRow, Norm, Pick, Project,
    Route, Scoring, SwiGlu, Vector,
};

const VOCABULARY: usize = 161;

pub(super) fn add_cases(table: &mut Table) {
    add_products(table);
    add_norms(table);
    add_routes(table);
    add_heads(table);
}

fn add_products(table: &mut Table) {
    table.add("project/mixed", EVERY_MODE, many, |t| {
        project(
            t,
            &[(Q8_0, 96), (F16, 32), (Q8_0, 64), (Format::FP8_128, 71)],
            96,
            1,
        );
    });
    table.add("project/narrow", FAST, few, |t| {
        project(t, &[(Q8_0, 101)], 32, 1);
    });
    table.add("project/wide", FAST, many, |t| {
        project(t, &[(Q4K, 64), (Q6K, 37)], 2304, 1);
    });
    table.add("project/groups", FAST, many, |t| {
        project(t, &[(Q8_0, 192)], 576, 3);
    });
    table.add("project/groups_fp8", CROSSED, few, |t| {
        project(t, &[(Format::FP8_128, 192)], 576, 2);
    });
    table.add("project/group_starts", EVERY_MODE, many, |t| {
        project_runs(t, &[(Q8_0, 3 * 512)], [128, 192], 3);
    });
    table.add("project/128_group_starts", FAST, few, |t| {
        project_runs(t, &[(Bf16, 128 * 32)], [32, 64], 128);
    });
    table.add("project/one_row", &[DECODE_FAST], few, |t| {
        // A row's error is a share of its norm, which one product alone can leave near zero.
        let input = t.input_of(288, |rng, position, row| {
            row.fill(0.0);
            row[position * 57] = normal(rng);
        });
        let matrix = t.matrix(Bf16, 1, input.width);
        let outputs = t.plan.project(input, &[&matrix]);
        t.plan.outputs.extend(outputs);
        t.allow_when_fast(PRODUCT_ERROR);
    });
    table.add("project/poison", FAST, poison, |t| {
        project(t, &[(Q8_0, 161)], 576, 1);
    });

    let small = Network::new(Q8_0, Q8_0, 160, 96);
    let unclamped = Network {
        limit: f32::INFINITY,
        ..Network::new(Bf16, Bf16, 160, 96)
    };
    table.add("feed_forward/unclamped", EVERY_MODE, many, move |t| {
        feed_forward(t, unclamped);
    });
    table.add("feed_forward/poison", CROSSED, poison, move |t| {
        feed_forward(t, small);
    });

    let q2 = Network::new(Iq2Xxs, Q2K, 512, 256);
    table.add("experts/q2_recipe", EVERY_MODE, many, move |t| {
        experts(t, q2, Router::plain(5, 2));
    });
    table.add("experts/384", FAST, many, |t| {
        experts(t, Network::new(Fp4, Fp4, 96, 32), Router::plain(384, 6));
    });
    table.add("experts/repeated_ids", FAST, many, |t| {
        // Most rows name one of the first experts several times, and most experts stay idle.
        let id = |slot| t.rng.u32(..[2, 3, 160][slot % 3]);
        let table = (0..VOCABULARY * 6).map(id).collect();
        let router = Router::plain(160, 6).by_token(table);
        experts(t, Network::new(Fp4, Fp4, 96, 32), router);
    });
    table.add("experts/poison", FAST, poison, move |t| {
        experts(t, small, Router::plain(5, 2));
    });
}

fn add_norms(table: &mut Table) {
    table.add("norm/plain", FAST, many, |t| norm(t, 96, 0.05, false));
    table.add("norm/addend", FAST, few, |t| norm(t, 2304, 1e6, true));
    table.add("norm/poison", &[DECODE_FAST], poison, |t| {
        norm(t, 2304, 1.0, true);
    });
}

fn add_routes(table: &mut Table) {
    table.add("route/biased", FAST, many, |t| {
        // As in real layers, the bias is far larger than the differences between its values.
        let bias = Some(random::vector(&mut t.rng, 384, 8.7, 0.05));
        let mut router = Router::plain(384, 6);
        router.choice = Choice::Best { bias };
        route_alone(t, router);
    });
    for (name, scoring, experts, chosen) in [
        ("route/ties", Scoring::SqrtSoftplus, 160, 6),
        ("route/softmax_ties", Scoring::Softmax, 40, 8),
    ] {
        table.add(name, &[DECODE_FAST], many, move |t| {
            let router = Router {
                scoring,
                logit: |z| z.round() + 100.0,
                ..Router::plain(experts, chosen)
            };
            route_alone(t, router);
        });
    }
    for (name, modes, script, experts, groups) in [
        (
            "route/groups_256",
            FAST,
            many as fn(_) -> _,
            [256, 8],
            [8, 4],
        ),
        ("route/groups_tiny", &[DECODE_FAST], many, [16, 4], [4, 2]),
        (
            "route/groups_poison",
            &[DECODE_FAST],
            poison,
            [256, 8],
            [8, 4],
        ),
    ] {
        table.add(name, modes, script, move |t| {
            let router = Router::in_groups(t, experts, groups);
            route_alone(t, router);
        });
    }
    table.add("route/groups_ties", &[DECODE_FAST], many, |t| {
        let (bias, groups, kept) = ([-2.0; 15].into(), 5, 2);
        let router = Router {
            choice: Choice::InGroups { bias, groups, kept },
            scoring: Scoring::Sigmoid,
            logit: |z| z.round().abs(),
            ..Router::plain(15, 5)
        };
        route_alone(t, router);
    });
    table.add("route/by_token", FAST, many, |t| {
        let table = (0..VOCABULARY * 2).map(|_| t.rng.u32(..160)).collect();
        let router = Router {
            logit: |z| 10.0 * z,
            ..Router::plain(160, 2).by_token(table)
        };
        route_alone(t, router);
    });
    table.add("route/poison", &[DECODE_FAST], poison, |t| {
        route_alone(t, Router::plain(160, 6));
    });
    table.add("route/id_out_of_range", &[DECODE_FAST], poison, |t| {
        let mut table: Vec<u32> = (0..VOCABULARY * 2).map(|_| t.rng.u32(..160)).collect();
        table[2 * POISONED_TOKEN as usize + 1] = 160;
        // The logits come from the token, so that the id is all that is wrong.
        let logits = embed(t, F32, 160, 1);
        let (experts, weights) = (t.output(2), t.output(2));
        let router = Router::plain(160, 2).by_token(table.into());
        router.push(t, logits, experts, weights);
    });
}

fn add_heads(table: &mut Table) {
    table.add("last_row/head", &[PROMPT_EXACT], many, |t| {
        let logits = head(t);
        t.plan.push(Pick { logits, draw: None });
    });
    table.add("last_row/head", &[PROMPT_FAST], many, |t| {
        t.allow_when_fast(PRODUCT_ERROR);
        head(t);
    });
}

pub(super) fn embed(t: &mut Trial, format: Format, columns: usize, copies: usize) -> Buffer {
    let table = t.matrix(format, VOCABULARY, columns);
    let (scale, output) = (12.0, t.output(copies * columns));
    t.plan.push(Embed {
        table,
        scale,
        output,
    });
    output
}

pub(super) fn project(t: &mut Trial, matrices: &[(Format, usize)], columns: usize, groups: usize) {
    project_runs(t, matrices, [columns; 2], groups);
}

/// Each group sees the first `columns` of its `run` of the input.
fn project_runs(
    t: &mut Trial,
    matrices: &[(Format, usize)],
    [columns, run]: [usize; 2],
    groups: usize,
) {
    t.allow_when_fast(PRODUCT_ERROR);
    let op = Project {
        input: t.input(groups * run, 1.0),
        matrices: (matrices.iter())
            .map(|&(format, rows)| t.matrix(format, rows, columns))
            .collect(),
        groups,
        output: t.output(matrices.iter().map(|(_, rows)| rows).sum()),
    };
    t.plan.push(op);
}

/// With arrays that start as a GGUF file's do. Only then may neighbouring rows, read as stored,
/// share one address.
pub(super) fn project_aligned(t: &mut Trial, format: Format, rows: usize, columns: usize) {
    t.allow_when_fast(PRODUCT_ERROR);
    let input = t.input(columns, 1.0);
    let mut matrix = t.matrix(format, rows, columns);
    let stored = &mut Arc::get_mut(&mut matrix).expect("it is new").stack[0];
    for array in [&mut stored.values, &mut stored.scales, &mut stored.biases] {
        let mut padded = vec![0; array.len() + 32];
        let start = padded.as_ptr().align_offset(32);
        let place = start..start + array.len();
        padded[place.clone()].copy_from_slice(array);
        *array = Bytes::new(padded).slice(place).expect("it is in range");
    }
    let op = Project {
        input,
        matrices: vec![matrix],
        groups: 1,
        output: t.output(rows),
    };
    t.plan.push(op);
}

#[derive(Clone, Copy)]
pub(super) struct Network {
    gate_and_up: Format,
    down: Format,
    width: usize,
    hidden: usize,
    limit: f32,
}

impl Network {
    /// Its limit is low enough to be reached often.
    pub(super) fn new(gate_and_up: Format, down: Format, width: usize, hidden: usize) -> Self {
        Self {
            gate_and_up,
            down,
            width,
            hidden,
            limit: 1.5,
        }
    }

    pub(super) fn weights(self, t: &mut Trial, entries: usize) -> SwiGlu {
        t.allow_when_fast(NETWORK_ERROR);
        let inward = [entries, self.hidden, self.width];
        SwiGlu {
            gate: random::matrix(&mut t.rng, self.gate_and_up, inward),
            up: random::matrix(&mut t.rng, self.gate_and_up, inward),
            down: random::matrix(&mut t.rng, self.down, [entries, self.width, self.hidden]),
            limit: self.limit,
        }
    }
}

pub(super) fn feed_forward(t: &mut Trial, network: Network) {
    let op = FeedForward {
        input: t.input(network.width, 1.0),
        network: network.weights(t, 1),
        output: t.output(network.width),
    };
    t.plan.push(op);
}

pub(super) struct Router {
    pub experts: usize,
    chosen: usize,
    pub scoring: Scoring,
    choice: Choice,
    /// Makes a logit of a standard normal value.
    logit: fn(f32) -> f32,
}

impl Router {
    pub(super) fn plain(experts: usize, chosen: usize) -> Self {
        Self {
            experts,
            chosen,
            scoring: Scoring::SqrtSoftplus,
            choice: Choice::Best { bias: None },
            logit: |z| 2.0 * z,
        }
    }

    /// Its biased scores are negative, so that a zero is no way to leave an expert out.
    pub(super) fn in_groups(
        t: &mut Trial,
        [experts, chosen]: [usize; 2],
        [groups, kept]: [usize; 2],
    ) -> Self {
        let bias = random::vector(&mut t.rng, experts, -2.0, 0.05);
        Self {
            scoring: Scoring::Sigmoid,
            choice: Choice::InGroups { bias, groups, kept },
            ..Self::plain(experts, chosen)
        }
    }

    /// Gives it a bias that no logit can overcome, so that only the weights depend on them.
    pub(super) fn settle(&mut self) {
        let steps = (0..self.experts).map(|id| id * 5 % self.experts);
        let decisive: Vector = steps.map(|step| 10.0 * step as f32).collect();
        match &mut self.choice {
            Choice::InGroups { bias, .. } => *bias = decisive,
            choice => {
                *choice = Choice::Best {
                    bias: Some(decisive),
                }
            }
        }
    }

    fn by_token(self, table: Arc<[u32]>) -> Self {
        let choice = Choice::ByToken { table };
        Self { choice, ..self }
    }

    pub(super) fn logits(&self, t: &mut Trial) -> Buffer {
        let logit = self.logit;
        t.input_of(self.experts, move |rng, _, row| {
            row.fill_with(|| logit(normal(rng)));
        })
    }

    fn push(self, t: &mut Trial, logits: Buffer, experts: Buffer, weights: Buffer) {
        t.plan.push(Route {
            logits,
            scoring: self.scoring,
            choice: self.choice,
            scale: 1.5,
            experts,
            weights,
        });
    }

    /// Routes `input` through new experts.
    pub(super) fn mix(
        self,
        t: &mut Trial,
        network: Network,
        [input, logits, output]: [Buffer; 3],
        shared: Option<Buffer>,
    ) {
        let networks = network.weights(t, self.experts);
        let (experts, weights) = (t.plan.buffer(self.chosen), t.plan.buffer(self.chosen));
        self.push(t, logits, experts, weights);
        t.plan.push(Experts {
            input,
            experts,
            weights,
            networks,
            shared,
            forecast: None,
            output,
        });
    }
}

fn route_alone(t: &mut Trial, router: Router) {
    let logits = router.logits(t);
    let (experts, weights) = (t.output(router.chosen), t.output(router.chosen));
    router.push(t, logits, experts, weights);
}

/// Routers that choose two have a shared expert, and the others none.
pub(super) fn experts(t: &mut Trial, network: Network, router: Router) {
    let (input, output) = (t.input(network.width, 1.0), t.output(network.width));
    let shared = (router.chosen == 2).then(|| t.input(network.width, 0.2));
    let logits = router.logits(t);
    router.mix(t, network, [input, logits, output], shared);
}

fn norm(t: &mut Trial, width: usize, deviation: f32, has_addend: bool) {
    let op = Norm {
        input: t.input(width, deviation),
        addend: has_addend.then(|| Addend {
            branch: t.input(width, deviation),
            scale: 0.22,
            sum: t.output(width),
        }),
        norm: t.norm(width, 1.0),
        output: t.output(width),
    };
    t.plan.push(op);
}

/// The logits of a step's last row.
fn head(t: &mut Trial) -> Buffer {
    let input = t.input(576, 3.0);
    let [last, normed] = [(); 2].map(|()| t.plan.buffer_of(1, input.width));
    t.plan.push(LastRow {
        input,
        output: last,
    });
    let op = Norm {
        input: last,
        addend: None,
        norm: t.norm(input.width, 1.0),
        output: normed,
    };
    t.plan.push(op);
    let matrix = t.matrix(Q8_0, VOCABULARY, input.width);
    let logits = t.plan.project(normed, &[&matrix])[0];
    t.plan.outputs.push(logits);
    logits
}
