//! Matrix products for prompts. Weights are decoded into shared memory, one slab of columns
//! ahead of the matrix units. Each sum runs over the columns in order, whatever the tiling.

use cubecl::frontend::barrier::copy_async;

use crate::activations::{Operands, Sink};
use crate::lanes::thread;
use crate::matvec::Product;
use crate::numbers::swiglu;
use crate::packing::GROUP;
use crate::prelude::*;
use crate::tiles::{Tiles, deal, for_matrix_unit, lane_quad};
use crate::weights::{Codebook, Piece, Weights};
use crate::{MatrixUnit, ptx};

/// A step's pairs of token and expert, sorted by expert by [`crate::route::sort_pairs`].
#[derive(Clone, Copy)]
pub struct Batches {
    /// Pair numbers, `token * slots + slot`.
    pub order: Place,
    /// For each batch: its expert, where it starts in `order`, and its size, which may be zero.
    pub list: Place,
    pub slots: usize,
    pub experts: usize,
    /// The most pairs in a batch.
    pub size: usize,
    /// The most batches in a step.
    pub count: usize,
}

/// The size and the greatest count of the batches for `pairs` pairs.
pub fn batching(profile: Profile, pairs: usize, experts: usize) -> (usize, usize) {
    // A second batch decodes the expert again, so leave room for uneven routing.
    let size = Tiling::choose(profile, (pairs * 5 / 4).div_ceil(experts), 64, true).tokens();
    (size, pairs.min(pairs / size + experts))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    tile: usize,
    /// Planes along the tokens, and along the matrix's rows.
    planes: (usize, usize),
    /// Tiles that each plane holds, likewise.
    tiles: (usize, usize),
    /// Columns in a slab.
    depth: usize,
}

impl Tiling {
    fn choose(profile: Profile, tokens: usize, columns: usize, routed: bool) -> Self {
        let (planes, tiles) = match profile.matrix_unit {
            _ if profile.narrow() => ((2, 2), (2, 2)),
            MatrixUnit::Lanes => ((2, 4), (4, 2)),
            MatrixUnit::Cooperative { tile: ..16 } => ((2, 2), (4, 4)),
            MatrixUnit::Cooperative { .. } => ((2, 4), (2, 2)),
            MatrixUnit::Mma if routed => ((2, 4), (4, 2)),
            MatrixUnit::Mma => ((2, 4), (4, 2)),
        };
        let mut tiling = Self {
            tile: profile.tile(),
            planes,
            tiles,
            depth: if profile.narrow() { 32 } else { 64 },
        };
        while tiling.planes.0 * tiling.planes.1 > profile.max_planes() {
            tiling.planes.1 /= 2;
        }
        while tiling.shared_bytes(profile) > profile.shared_bytes {
            if tiling.depth > 32 {
                tiling.depth /= 2;
            } else {
                tiling.planes.1 /= 2;
            }
        }
        while tiling.tiles.0 > 1 && tiling.tokens() >= 2 * tokens {
            tiling.tiles.0 /= 2;
        }
        while !columns.is_multiple_of(tiling.depth) {
            tiling.depth /= 2;
        }
        tiling
    }

    fn tokens(self) -> usize {
        self.planes.0 * self.tiles.0 * self.tile
    }

    /// Rows of weights in a slab: half of them from `up`, if there is one.
    fn rows(self) -> usize {
        self.planes.1 * self.tiles.1 * self.tile
    }

    fn plane_count(self) -> usize {
        self.planes.0 * self.planes.1
    }

    fn slab_quads(self, profile: Profile) -> usize {
        (self.tokens() + self.rows()) * profile.tile_stride(self.depth)
    }

    fn shared_bytes(self, profile: Profile) -> usize {
        let codebook = size_of_val(&rorqual_ops::decode::IQ2_XXS_GRID);
        2 * self.slab_quads(profile) * 4 * profile.operand_bytes()
            + 4 * self.plane_count() * profile.staging_values()
            + codebook
    }
}

arguments! {
    struct MatMul from MatMulArg {
        step: Step,
        input: Operands,
        matrix: Weights,
        up: Weights,
        limit: f32,
        /// Rows in a group, whose outputs start at a multiple of 32.
        group_rows: usize,
        group_cubes: usize,
        order: Box<[u32]>,
        batches: Box<[Words]>,
        /// Pairs that share a row of the input.
        sharing: usize,
        output: Sink,
    } const {
        tiling: Tiling,
    }
}

/// With `batches`, the output has a row for each pair. So has the input, unless there is an `up`.
pub fn mat_mul(step: StepArg, product: Product, batches: Option<Batches>) -> Launch {
    let Product {
        input,
        matrix,
        output,
        ..
    } = product;
    let (profile, up) = (step.profile, product.up.map(|(up, _)| up));
    let tokens = batches.map_or(step.room, |batches| batches.size);
    let tiling = Tiling::choose(profile, tokens, matrix.columns, batches.is_some());
    let group_rows = matrix.rows.next_multiple_of(32) / product.groups;
    let group_cubes = group_rows.div_ceil(tiling.rows() / (1 + usize::from(up.is_some())));
    let arguments = MatMulArg {
        step: step.silent(),
        input: input.operands(profile),
        matrix: matrix.weights(profile),
        up: matrix.weights_or_none(up, profile),
        limit: product.up.map_or(0.0, |(_, limit)| limit),
        group_rows,
        group_cubes,
        order: Binding::read(batches.map(|batches| batches.order)),
        batches: Binding::read(batches.map(|batches| batches.list)),
        sharing: batches
            .filter(|_| up.is_some())
            .map_or(1, |batches| batches.slots),
        output: output.sink(),
        tiling,
    };
    let (name, token_cubes, copies) = match batches {
        Some(batches) => (
            "expert mat-mul",
            batches.count,
            batches.experts.min(step.room * batches.slots),
        ),
        None => ("mat-mul", step.room.div_ceil(tiling.tokens()), 1),
    };
    let cubes = [group_cubes * product.groups, token_cubes, 1];
    let threads = tiling.plane_count() * profile.plane;
    let body = for_matrix_unit!(profile, multiply);
    Launch::new::<MatMul>(product.name(name), profile, threads, cubes, arguments, body)
        .reading_weights(copies * product.bytes())
}

/// What one cube computes.
#[derive(CubeType)]
struct Work {
    expert: usize,
    /// The first token, or the first entry of the order.
    start: usize,
    tokens: usize,
    first_output: usize,
    end_output: usize,
    /// For each of this thread's copies, where it starts in the input.
    sources: Sequence<usize>,
}

#[cube]
impl MatMul {
    fn work(&self) -> Work {
        let tiling = comptime!(self.tiling);
        let outputs = comptime!(tiling.rows() / (1 + usize::from(self.up.quants.bound())));
        let threads = comptime!(tiling.plane_count() * self.step.profile.plane);
        let mut expert = 0usize;
        let mut start = CUBE_POS_Y as usize * tiling.tokens();
        let mut tokens = min(max(self.step.rows(), start) - start, tiling.tokens());
        if comptime!(self.batches.bound()) {
            let batch = self.batches[CUBE_POS_Y as usize];
            expert = batch.extract(0usize) as usize;
            start = batch.extract(1usize) as usize;
            tokens = batch.extract(2usize) as usize;
        }
        if tokens == 0 {
            terminate!();
        }
        let group = CUBE_POS_X as usize / self.group_cubes;
        let octets = tiling.depth / 8;
        let mut sources = Sequence::<usize>::new();
        #[unroll]
        for i in 0..(tiling.tokens() * octets).div_ceil(threads) {
            let task = i * threads + thread();
            let row = self.output_row(start + min(task / octets, tokens - 1)) / self.sharing;
            let column = group * comptime!(self.matrix.columns / 4) + task % octets * 2;
            sources.push(row * self.input.stride + column);
        }
        Work {
            expert,
            start,
            tokens,
            first_output: group * self.group_rows
                + CUBE_POS_X as usize % self.group_cubes * outputs,
            end_output: (group + 1) * self.group_rows,
            sources,
        }
    }

    fn output_row(&self, entry: usize) -> usize {
        if comptime!(self.order.bound()) {
            self.order[entry] as usize
        } else {
            entry
        }
    }

    /// The slab past the last repeats it and is never used, which spares the loop two branches.
    fn source_of(&self, slab: usize) -> usize {
        min(slab, comptime!(self.matrix.columns / self.tiling.depth - 1))
    }

    /// Starts copying a slab's inputs, and loads this thread's share of its weights.
    fn begin_slab(&self, work: &Work, slab: usize, shared: &mut [OperandQuad]) -> Sequence<Piece> {
        let tiling = comptime!(self.tiling);
        let profile = comptime!(self.step.profile);
        let threads = tiling.plane_count() * profile.plane;
        let octets = tiling.depth / 8;
        let source = self.source_of(slab);
        #[unroll]
        for i in 0..comptime!(work.sources.len()) {
            let task = i * threads + thread();
            if (i + 1) * threads <= tiling.tokens() * octets || task < tiling.tokens() * octets {
                let from = work.sources[i] + source * (tiling.depth / 4);
                let to = slab % 2 * tiling.slab_quads(profile)
                    + task / octets * profile.tile_stride(tiling.depth)
                    + task % octets * 2;
                if comptime!(profile.matrix_unit == MatrixUnit::Mma) {
                    copy_async(
                        &self.input.quads[from..from + 2],
                        &mut shared[to..to + 2],
                        8u32,
                    );
                } else {
                    shared[to] = self.input.quads[from];
                    shared[to + 1] = self.input.quads[from + 1];
                }
            }
        }
        let mut pieces = Sequence::<Piece>::new();
        self.fetch(&self.matrix, work, source, &mut pieces);
        if comptime!(self.up.quants.bound()) {
            self.fetch(&self.up, work, source, &mut pieces);
        }
        pieces
    }

    fn fetch(&self, matrix: &Weights, work: &Work, slab: usize, pieces: &mut Sequence<Piece>) {
        let tiling = comptime!(self.tiling);
        let threads = comptime!(tiling.plane_count() * self.step.profile.plane);
        let groups = tiling.depth / GROUP;
        let tasks = comptime!(groups * tiling.rows() / (1 + usize::from(self.up.quants.bound())));
        let (piece, _) = matrix.locate(slab * groups + thread() % groups);
        #[unroll]
        for i in 0..tasks.div_ceil(threads) {
            let row = work.first_output + (i * threads + thread()) / groups;
            pieces.push(matrix.fetch(matrix.row(work.expert, row), piece, false));
        }
    }

    /// Decodes what [`Self::begin_slab`] loaded, and waits until the whole slab is there.
    fn end_slab(
        &self,
        pieces: &Sequence<Piece>,
        codebook: &Codebook,
        slab: usize,
        shared: &mut [OperandQuad],
    ) {
        let tiling = comptime!(self.tiling);
        let profile = comptime!(self.step.profile);
        let threads = tiling.plane_count() * profile.plane;
        let groups = tiling.depth / GROUP;
        let matrices = comptime!(1 + usize::from(self.up.quants.bound()));
        let (each, rows) = comptime!((pieces.len() / matrices, tiling.rows() / matrices));
        let group = self.source_of(slab) * groups + thread() % groups;
        #[unroll]
        for i in 0..each * matrices {
            let (_, part) = if i < each {
                self.matrix.locate(group)
            } else {
                self.up.locate(group)
            };
            let row = (i % each * threads + thread()) / groups;
            if (i % each + 1) * threads <= rows * groups || row < rows {
                let quads = pieces[i].operands(part, codebook);
                let to = slab % 2 * tiling.slab_quads(profile)
                    + (tiling.tokens() + i / each * rows + row) * profile.tile_stride(tiling.depth)
                    + thread() % groups * 4;
                #[unroll]
                for j in 0..4usize {
                    shared[to + j] = quads[j];
                }
            }
        }
        if comptime!(profile.matrix_unit == MatrixUnit::Mma) {
            ptx::await_copies();
        }
        sync_cube();
    }
}

#[cube]
fn multiply<T: Tiles>(k: &mut MatMul) {
    let tiling = comptime!(k.tiling);
    let profile = comptime!(k.step.profile);
    let (tile, stride) = (tiling.tile, profile.tile_stride(tiling.depth));
    let matrices = comptime!(1 + usize::from(k.up.quants.bound()));
    let slabs = comptime!(k.matrix.columns / tiling.depth);
    let across = tiling.tiles.1 / matrices;
    k.step.await_inputs();
    let work = k.work();
    let codebook = Codebook::load(&k.matrix, &k.up);
    let mut shared =
        Shared::<[OperandQuad]>::new_aligned_slice(2 * tiling.slab_quads(profile), 128usize);

    // Planes take turns along the tokens, so that a short batch still busies all of them.
    let first_token = thread() / profile.plane / tiling.planes.1 * tile;
    let token_step = tiling.planes.0 * tile;
    let first_row = thread() / profile.plane % tiling.planes.1 * (across * tile);
    let mut sums = Sequence::<T::Sums>::new();
    #[unroll]
    for _ in 0..tiling.tiles.0 * tiling.tiles.1 {
        sums.push(T::zeros(profile));
    }

    let pieces = k.begin_slab(&work, 0usize, &mut shared);
    k.end_slab(&pieces, &codebook, 0usize, &mut shared);
    for slab in 0..slabs {
        let next = slab + 1;
        let pieces = k.begin_slab(&work, next, &mut shared);
        #[unroll(!profile.narrow())]
        for step in 0..tiling.depth / tile {
            let at = slab % 2 * tiling.slab_quads(profile) + step * (tile / 4);
            let mut rights = Sequence::<T::Right>::new();
            #[unroll]
            for j in 0..tiling.tiles.1 {
                let row = first_row
                    + (tiling.tokens()
                        + j / across * (tiling.rows() / matrices)
                        + j % across * tile);
                rights.push(T::right(&shared, at + row * stride, stride, false, profile));
            }
            #[unroll]
            for i in 0..tiling.tiles.0 {
                let token = first_token + i * token_step;
                if comptime!(!k.batches.bound() || 2 * i < tiling.tiles.0 || 1 == 0)
                    || token < work.tokens
                {
                    let left = T::left(&shared, at + token * stride, stride, profile);
                    #[unroll]
                    for j in 0..tiling.tiles.1 {
                        T::multiply(
                            &left,
                            &rights[j],
                            &mut sums[i * tiling.tiles.1 + j],
                            profile,
                        );
                    }
                }
            }
        }
        k.end_slab(&pieces, &codebook, next, &mut shared);
    }

    let mut staging = Shared::<[f32]>::new_aligned_slice(
        tiling.plane_count() * profile.staging_values(),
        32usize,
    );
    #[unroll]
    for i in 0..tiling.tiles.0 {
        #[unroll]
        for j in 0..across {
            let quads = deal::<T>(&sums[i * tiling.tiles.1 + j], &mut staging, profile);
            let mut ups = Sequence::<Quad>::new();
            if matrices == 2 {
                let dealt = deal::<T>(
                    &sums[i * tiling.tiles.1 + across + j],
                    &mut staging,
                    profile,
                );
                #[unroll]
                for q in 0..profile.quads_per_lane() {
                    ups.push(dealt[q]);
                }
            }
            #[unroll]
            for q in 0..profile.quads_per_lane() {
                let (row, quad) = lane_quad(q, profile);
                let token = first_token + i * token_step + row;
                let column = work.first_output + first_row + j * tile + quad * 4;
                if row < tile && token < work.tokens && column < work.end_output {
                    let values = if matrices == 2 {
                        swiglu(quads[q], ups[q], k.limit)
                    } else {
                        quads[q]
                    };
                    let output_row = k.output_row(work.start + token);
                    k.output.put(output_row, column / 4, values);
                }
            }
        }
    }
}
