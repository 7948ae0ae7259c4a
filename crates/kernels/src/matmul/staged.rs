//! The portable main loop. Weights are decoded into shared memory, one slab of columns ahead of
//! the matrix units.

use super::{Job, MatMul, Work};
use crate::codebook::{Codebook, Copies};
use crate::lanes::thread;
use crate::numbers::swiglu;
use crate::packing::GROUP;
use crate::prelude::*;
use crate::tiles::{Tiles, deal, for_matrix_unit, lane_quad};
use crate::weights::{Piece, Row};
use crate::{MatrixUnit, ptx};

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
    pub fn choose(profile: Profile, tokens: usize, columns: usize, codebook_bytes: usize) -> Self {
        let (planes, tiles) = match profile.matrix_unit {
            _ if profile.narrow() => ((2, 2), (2, 2)),
            MatrixUnit::Lanes => ((2, 4), (4, 2)),
            MatrixUnit::Cooperative { tile: ..16 } => ((2, 2), (4, 4)),
            MatrixUnit::Cooperative { .. } => ((2, 4), (2, 2)),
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
        while tiling.shared_bytes(profile) + codebook_bytes > profile.shared_bytes {
            if tiling.depth > 32 {
                tiling.depth /= 2;
            } else if tiling.planes.1 > 1 {
                tiling.planes.1 /= 2;
            } else {
                tiling.tiles.0 /= 2;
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

    pub fn tokens(self) -> usize {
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
        2 * self.slab_quads(profile) * 4 * profile.operand_bytes()
            + 4 * self.plane_count() * profile.staging_values()
    }
}

arguments! {
    struct Staged from StagedArg {
        product: MatMul,
    } const {
        tiling: Tiling,
    }
}

pub fn launch(job: &Job) -> Launch {
    let profile = job.step.profile;
    let columns = job.product.matrix.columns;
    let tiling = Tiling::choose(profile, job.tokens(), columns, job.codebook_bytes());
    let (product, cubes) = job.divide(tiling.tokens(), tiling.rows());
    let (threads, body) = (
        tiling.plane_count() * profile.plane,
        for_matrix_unit!(profile, multiply),
    );
    Launch::new::<Staged>(
        job.name(),
        profile,
        threads,
        cubes,
        StagedArg { product, tiling },
        body,
    )
}

#[cube]
impl Staged {
    /// For each of this thread's copies, where it starts in the input.
    fn sources(&self, work: &Work) -> Sequence<usize> {
        let tiling = comptime!(self.tiling);
        let threads = comptime!(tiling.plane_count() * self.product.step.profile.plane);
        let octets = tiling.depth / 8;
        let mut sources = Sequence::<usize>::new();
        #[unroll]
        for i in 0..(tiling.tokens() * octets).div_ceil(threads) {
            let task = i * threads + thread();
            sources.push(self.product.input_start(work, task / octets) + task % octets * 2);
        }
        sources
    }

    /// The rows that this thread decodes a group of in each slab: those of `up` last.
    fn rows(&self, work: &Work) -> Sequence<Row> {
        let tiling = comptime!(self.tiling);
        let threads = comptime!(tiling.plane_count() * self.product.step.profile.plane);
        let matrices = comptime!(1 + usize::from(self.product.up.quants.bound()));
        let groups = tiling.depth / GROUP;
        let each = comptime!((groups * tiling.rows() / matrices).div_ceil(threads));
        let mut rows = Sequence::<Row>::new();
        #[unroll]
        for i in 0..each * matrices {
            let row = work.first_output + (i % each * threads + thread()) / groups;
            if i < each {
                rows.push(self.product.matrix.row(work.expert, row));
            } else {
                rows.push(self.product.up.row(work.expert, row));
            }
        }
        rows
    }

    /// The slab past the last repeats it and is never used, which spares the loop two branches.
    fn source_of(&self, slab: usize) -> usize {
        min(
            slab,
            comptime!(self.product.matrix.columns / self.tiling.depth - 1),
        )
    }

    /// Starts copying a slab's inputs, and loads this thread's share of its weights.
    fn begin_slab(
        &self,
        sources: &Sequence<usize>,
        rows: &Sequence<Row>,
        slab: usize,
        shared: &mut [OperandQuad],
    ) -> Sequence<Piece> {
        let tiling = comptime!(self.tiling);
        let profile = comptime!(self.product.step.profile);
        let threads = tiling.plane_count() * profile.plane;
        let octets = tiling.depth / 8;
        let source = self.source_of(slab);
        #[unroll]
        for i in 0..comptime!(sources.len()) {
            let task = i * threads + thread();
            if (i + 1) * threads <= tiling.tokens() * octets || task < tiling.tokens() * octets {
                let from = sources[i] + source * (tiling.depth / 4);
                let to = slab % 2 * tiling.slab_quads(profile)
                    + task / octets * profile.tile_stride(tiling.depth)
                    + task % octets * 2;
                if comptime!(profile.matrix_unit == MatrixUnit::Mma) {
                    ptx::copy_octet::<OperandQuad>(&self.product.input.quads, from, shared, to);
                } else {
                    shared[to] = self.product.input.quads[from];
                    shared[to + 1] = self.product.input.quads[from + 1];
                }
            }
        }
        let mut pieces = Sequence::<Piece>::new();
        let groups = tiling.depth / GROUP;
        #[unroll]
        for i in 0..comptime!(rows.len()) {
            let matrix = if comptime!(self.product.up.quants.bound() && 2 * i >= rows.len()) {
                &self.product.up
            } else {
                &self.product.matrix
            };
            let (piece, _) = matrix.locate(source * groups + thread() % groups);
            pieces.push(matrix.fetch(&rows[i], piece, false));
        }
        pieces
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
        let profile = comptime!(self.product.step.profile);
        let threads = tiling.plane_count() * profile.plane;
        let groups = tiling.depth / GROUP;
        let matrices = comptime!(1 + usize::from(self.product.up.quants.bound()));
        let (each, rows) = comptime!((pieces.len() / matrices, tiling.rows() / matrices));
        let group = self.source_of(slab) * groups + thread() % groups;
        #[unroll]
        for i in 0..each * matrices {
            let (_, part) = if i < each {
                self.product.matrix.locate(group)
            } else {
                self.product.up.locate(group)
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
fn multiply<T: Tiles>(k: &mut Staged) {
    let tiling = comptime!(k.tiling);
    let profile = comptime!(k.product.step.profile);
    let (tile, stride) = (tiling.tile, profile.tile_stride(tiling.depth));
    let matrices = comptime!(1 + usize::from(k.product.up.quants.bound()));
    let slabs = comptime!(k.product.matrix.columns / tiling.depth);
    let across = tiling.tiles.1 / matrices;
    k.product.step.await_inputs();
    let work = k.product.work(tiling.tokens(), tiling.rows() / matrices);
    let (sources, rows) = (k.sources(&work), k.rows(&work));
    let codebook = Codebook::load(&k.product.matrix, &k.product.up, comptime!(Copies::One));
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

    let pieces = k.begin_slab(&sources, &rows, 0usize, &mut shared);
    k.end_slab(&pieces, &codebook, 0usize, &mut shared);
    for slab in 0..slabs {
        let next = slab + 1;
        let pieces = k.begin_slab(&sources, &rows, next, &mut shared);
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
                if comptime!(!k.product.batches.bound() || 2 * i < tiling.tiles.0)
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
                if row < tile {
                    let values = if matrices == 2 {
                        swiglu(quads[q], ups[q], k.product.limit)
                    } else {
                        quads[q]
                    };
                    k.product
                        .put(&work, token, first_row + j * tile + quad * 4, values);
                }
            }
        }
    }
}
