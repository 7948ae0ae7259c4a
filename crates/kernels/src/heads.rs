//! What happens to a query or a key between its projection and its use: norm, rope, Hadamard
//! transform and rounding. A plane holds one head, each lane every `plane`-th octet of it.

use rorqual_ops::{Cache, CacheFormat, Retention};

use crate::activations::{Activations, Rows, Sink};
use crate::cache::{CacheRows, CacheWriter, CacheWriterArg, round_octet};
use crate::lanes::{run_sum, thread};
use crate::numbers::{add_dot, is_finite_bits, peak_bits};
use crate::prelude::*;
use crate::rope::{Frequencies, Rope, RopeArg};

/// The steps that a head goes through, in this order.
#[derive(Clone, Copy, Default)]
pub struct Treatment {
    pub width: usize,
    /// With this, the head is divided by its root mean square.
    pub epsilon: Option<f32>,
    pub weight: Option<Place>,
    pub rope: Option<Frequencies>,
    pub hadamard: bool,
}

impl Treatment {
    pub(crate) fn finisher(self, profile: Profile) -> FinisherArg {
        FinisherArg {
            weight: Binding::read(self.weight),
            epsilon: self.epsilon.unwrap_or_default(),
            rope: RopeArg::of(self.rope, self.width),
            width: self.width,
            normed: self.epsilon.is_some(),
            hadamard: self.hadamard,
            plane: profile.plane,
        }
    }
}

arguments! {
    pub struct Finisher from FinisherArg {
        weight: Box<[Quad]>,
        epsilon: f32,
        rope: Rope,
    } const {
        width: usize,
        normed: bool,
        hadamard: bool,
        plane: usize,
    }
}

/// Quads of a head that each lane holds.
pub(crate) fn lane_quads(width: usize, plane: usize) -> usize {
    2 * width.div_ceil(8 * plane)
}

#[cube]
impl Finisher {
    /// Which quad of the head is this lane's `i`th. Past the head's end it holds zeros.
    pub fn quad(&self, #[comptime] i: usize) -> usize {
        let plane = comptime!(self.plane);
        thread() % plane * 2 + (i / 2 * plane * 2 + i % 2)
    }

    pub fn inside(&self, #[comptime] i: usize) -> bool {
        self.quad(i) < comptime!(self.width / 4)
    }

    /// Treats a head, and tells whether this lane's part of the result is finite.
    pub fn finish(&self, head: &mut Array<Quad>, position: usize) -> bool {
        let count = comptime!(lane_quads(self.width, self.plane));
        if comptime!(self.normed) {
            let mut squares = 0.0f32;
            #[unroll]
            for i in 0..count {
                squares = add_dot(squares, head[i], head[i]);
            }
            let scale = inverse_rms(
                run_sum(squares, comptime!(self.plane)),
                comptime!(self.width),
                self.epsilon,
            );
            #[unroll]
            for i in 0..count {
                head[i] *= Quad::new(scale);
            }
        }
        #[unroll]
        for i in 0..count {
            if self.inside(i) {
                if comptime!(self.weight.bound()) {
                    head[i] *= self.weight[self.quad(i)];
                }
                if comptime!((i / 2 + 1) * self.plane * 2 > self.rope.first_quad) {
                    head[i] = self.rope.turn(head[i], self.quad(i), position, false);
                }
            }
        }
        if comptime!(self.hadamard) {
            self.transform(head);
        }
        let mut peak = 0u32;
        #[unroll]
        for i in 0..count {
            peak = max(peak, peak_bits(head[i]));
        }
        is_finite_bits(peak)
    }

    /// The Hadamard transform, from the nearest pairs to the farthest.
    fn transform(&self, head: &mut Array<Quad>) {
        let count = comptime!(lane_quads(self.width, self.plane));
        #[unroll]
        for i in 0..count {
            let (a, b) = (head[i].extract(0usize), head[i].extract(1usize));
            let (c, d) = (head[i].extract(2usize), head[i].extract(3usize));
            head[i] = four::<f32>(
                (a + b) + (c + d),
                (a - b) + (c - d),
                (a + b) - (c + d),
                (a - b) - (c - d),
            );
        }
        butterflies(head, count, 1usize);
        #[unroll]
        for stage in 0..comptime!(self.plane.min(self.width / 8).ilog2()) {
            let distance = comptime!(1u32 << stage);
            let sign = Quad::new(select(UNIT_POS_X & distance == 0, 1.0f32, -1.0f32));
            #[unroll]
            for i in 0..count {
                head[i] = fma(head[i], sign, plane_shuffle_xor(head[i], distance));
            }
        }
        #[unroll]
        for stage in 1..comptime!(count.ilog2()) {
            butterflies(head, count, comptime!(1usize << stage));
        }
        #[unroll]
        for i in 0..count {
            head[i] *= Quad::new(comptime!((self.width as f32).sqrt().recip()));
        }
    }

    /// Stores a head, starting at octet `first` of a cache's row.
    pub fn store(&self, head: &Array<Quad>, cache: &mut CacheWriter, row: usize, first: usize) {
        #[unroll]
        for i in 0..comptime!(lane_quads(self.width, self.plane) / 2) {
            cache.put(
                row,
                first + self.quad(2 * i) / 2,
                head[2 * i],
                head[2 * i + 1],
                self.inside(2 * i),
            );
        }
    }
}

#[cube]
fn butterflies(head: &mut Array<Quad>, #[comptime] count: usize, #[comptime] distance: usize) {
    #[unroll]
    for i in 0..count {
        if i & distance == 0 {
            let (a, b) = (head[i], head[i + distance]);
            head[i] = a + b;
            head[i + distance] = a - b;
        }
    }
}

/// `1 / sqrt(mean + epsilon)`. A sum that overflowed gives NaN, not the zero that would hide it.
#[cube]
pub(crate) fn inverse_rms(squares: f32, #[comptime] width: usize, epsilon: f32) -> f32 {
    let scale = 1.0f32 / (squares / comptime!(width as f32) + epsilon).sqrt();
    let finite = is_finite_bits(u32::reinterpret(squares));
    f32::reinterpret(select(finite, u32::reinterpret(scale), 0x7fc0_0000u32))
}

/// Where treated heads go.
#[derive(Clone, Copy)]
pub enum Target {
    /// To a buffer, rounded as `like` would round them.
    Buffer {
        output: Activations,
        like: Option<Cache>,
    },
    /// To the row's position in a cache, from `column` on. A ring takes only its last rows.
    Cache { rows: CacheRows, column: usize },
    /// To a block that has a cache's format and a row for each row of the step.
    Fresh(CacheRows),
}

arguments! {
    struct Heads from HeadsArg {
        step: Step,
        input: Rows,
        heads: usize,
        finisher: Finisher,
        output: Sink,
        cache: CacheWriter,
        first_octet: usize,
    } const {
        fresh: bool,
    }
}

pub fn treat_heads(
    name: &str,
    step: StepArg,
    input: Activations,
    treatment: Treatment,
    target: Target,
) -> Launch {
    let profile = step.profile;
    let heads = input.width / treatment.width;
    let (output, cache, column) = match target {
        Target::Buffer { output, like } => {
            let unrounded = Cache {
                retention: Retention::Paged { ratio: 1 },
                format: CacheFormat::F32,
                width: treatment.width,
            };
            let cache = CacheWriterArg {
                words: Binding::Absent,
                bytes: Binding::Absent,
                cache: like.unwrap_or(unrounded),
            };
            (output, cache, 0)
        }
        Target::Cache { rows, column } => (Activations::default(), rows.writer(), column),
        Target::Fresh(rows) => (Activations::default(), rows.writer(), 0),
    };
    let arguments = HeadsArg {
        step,
        input: input.rows(),
        heads,
        finisher: treatment.finisher(profile),
        output: output.sink(),
        cache,
        first_octet: column / 8,
        fresh: matches!(target, Target::Fresh(_)),
    };
    let planes = heads.min(4);
    let cubes = [step.room, heads.div_ceil(planes), 1];
    Launch::new::<Heads>(
        name,
        profile,
        planes * profile.plane,
        cubes,
        arguments,
        treat::expand,
    )
}

#[cube]
fn treat(k: &mut Heads) {
    let plane = comptime!(k.finisher.plane);
    let width = comptime!(k.finisher.width);
    let cache = comptime!(k.cache.cache);
    let count = comptime!(lane_quads(width, plane));
    let row = CUBE_POS_X as usize;
    let index = (CUBE_POS_Y * CUBE_DIM_X + UNIT_POS_X) as usize / plane;
    let rows = k.step.rows();
    let position = k.step.position(min(row, rows - 1));
    k.step.await_inputs();
    if row >= rows || index >= k.heads {
        terminate!();
    }
    if comptime!(
        !k.fresh && k.cache.words.bound() && matches!(cache.retention, Retention::Ring { .. })
    ) {
        if k.step.is_overwritten(row, cache) {
            terminate!();
        }
    }

    let first = index * (width / 4);
    let mut head = Array::<Quad>::new(count);
    #[unroll]
    for i in 0..count {
        if k.finisher.inside(i) {
            let quad = k.finisher.quad(i);
            head[i] = k.input.get(row, first + quad);
            if comptime!(k.finisher.rope.halves) {
                let partner = k.input.get(row, first + k.finisher.rope.partner(quad));
                head[i] = k.finisher.rope.turn_with(head[i], partner, quad, position);
            }
        }
    }
    if !k.finisher.finish(&mut head, position) {
        k.step.fault(row);
    }

    if comptime!(k.cache.words.bound()) {
        let at = if comptime!(k.fresh) {
            row
        } else {
            k.step.cache_row(row, position, cache)
        };
        k.finisher
            .store(&head, &mut k.cache, at, k.first_octet + first / 2);
    } else {
        #[unroll]
        for i in 0..count / 2 {
            let quad = k.finisher.quad(2 * i);
            let rounded = round_octet(head[2 * i], head[2 * i + 1], quad / 2, cache);
            if k.finisher.inside(2 * i) {
                k.output.put(row, first + quad, rounded[0]);
                k.output.put(row, first + quad + 1, rounded[1]);
            }
        }
    }
}
