//! NVIDIA's main loop. `mma` says which lane holds which value, so each lane decodes weights
//! straight into its own operands, and only the input passes through shared memory.
//!
//! Lane `4g + t` holds a few neighbouring rows, the `g`th such run of its plane, and of each the
//! `t`th of every four pieces. It ends with the sums of those rows for tokens `2t` and `2t + 1`
//! of every eight.

use super::{Job, MatMul, Work};
use crate::codebook::{Codebook, Copies};
use crate::lanes::thread;
use crate::matvec::Product;
use crate::numbers::{WordPair, swiglu};
use crate::packing::{GROUP, Packing};
use crate::prelude::*;
use crate::weights::Piece;
use crate::{MatrixUnit, ptx};

/// Planes that keep a large card busy.
const BUSY_PLANES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    tokens: usize,
    planes: usize,
    /// Rows that a lane holds: 2 or 4. With an `up`, the last two of four are its.
    rows: usize,
    /// Pieces of each of those rows in a slab, and groups in a piece.
    pieces: usize,
    parts: usize,
}

impl Tiling {
    fn choose(job: &Job) -> Option<Self> {
        let matrix = job.product.matrix;
        let packing = Packing::of(matrix.format);
        let mut tiling = Self {
            tokens: job.tokens().next_power_of_two().clamp(16, 128),
            planes: 8,
            rows: 4,
            pieces: 1,
            parts: packing.parts,
        };
        // A small product is cut finer, until it fills the card.
        let too_few = |tiling: Self| {
            let across = job.matrices() * matrix.rows / (8 * tiling.rows);
            job.batches.is_none() && across * job.tokens().div_ceil(tiling.tokens) < BUSY_PLANES
        };
        let fewest_rows = 2 * job.matrices();
        while tiling.tokens > 16 && too_few(tiling) {
            if tiling.tokens == 64 && tiling.rows > fewest_rows {
                tiling.rows = fewest_rows;
            } else {
                tiling.tokens /= 2;
            }
        }
        if too_few(tiling) {
            (tiling.planes, tiling.rows) = (4, fewest_rows);
        }

        // The deepest slab whose weights fit in registers twice, beside the sums.
        let loads = if tiling.sums() > 64 { 4 } else { 8 };
        let most = (loads / (tiling.rows * packing.loads)).clamp(1, 4 / tiling.parts);
        let divides = |&pieces: &usize| matrix.columns.is_multiple_of(pieces * tiling.depth());
        tiling.pieces = (1..=most).rfind(divides)?;
        while tiling.shared_bytes() + job.codebook_bytes() > job.step.profile.shared_bytes {
            tiling.tokens /= 2;
        }
        Some(tiling)
    }

    /// Registers that hold a lane's sums.
    fn sums(self) -> usize {
        self.tokens * self.rows / 4
    }

    /// Columns in a slab.
    fn depth(self) -> usize {
        4 * self.pieces * self.parts * GROUP
    }

    /// Octets from one token of a slab to the next. The spare one spreads them over banks.
    fn stride(self) -> usize {
        self.depth() / 8 + 1
    }

    fn shared_bytes(self) -> usize {
        self.tokens * (2 * 16 * self.stride() + 4) + 128
    }
}

arguments! {
    struct Direct from DirectArg {
        product: MatMul,
    } const {
        tiling: Tiling,
    }
}

/// Gives `None` for another device, or a matrix that is no whole number of slabs.
pub fn launch(job: &Job) -> Option<Launch> {
    let (profile, Product { matrix, up, .. }) = (job.step.profile, job.product);
    if profile.matrix_unit != MatrixUnit::Mma
        || up.is_some_and(|(up, _)| up.format != matrix.format)
    {
        return None;
    }
    let tiling = Tiling::choose(job)?;
    let (product, cubes) = job.divide(tiling.tokens, 8 * tiling.rows * tiling.planes);
    let (threads, arguments) = (32 * tiling.planes, DirectArg { product, tiling });
    let resident_threads = if tiling.sums() > 32 { 256 } else { 512 };
    let launch = Launch::new::<Direct>(
        job.name(),
        profile,
        threads,
        cubes,
        arguments,
        multiply::expand,
    );
    Some(launch.with_resident_threads(resident_threads))
}

#[cube]
impl Direct {
    /// This lane's pieces of a slab. The slab past the last repeats it.
    fn fetch(&self, work: &Work, first_output: usize, slab: usize) -> Sequence<Piece> {
        let tiling = comptime!(self.tiling);
        let gated = comptime!(self.product.up.quants.bound());
        let slab = min(
            slab,
            comptime!(self.product.matrix.columns / tiling.depth() - 1),
        );
        let mut pieces = Sequence::<Piece>::new();
        #[unroll]
        for i in 0..tiling.pieces * tiling.rows {
            let matrix = if gated && i % 4 >= 2 {
                &self.product.up
            } else {
                &self.product.matrix
            };
            let row = work.first_output
                + first_output
                + comptime!(i % if gated { 2 } else { tiling.rows });
            let piece = (slab * tiling.pieces + i / tiling.rows) * 4 + thread() % 4;
            pieces.push(matrix.fetch(&matrix.row(work.expert, row), piece, false));
        }
        pieces
    }

    /// Starts copying a slab of the input, with the four groups that are used together side by side.
    fn copy(&self, work: &Work, starts: &[usize], slab: usize, shared: &mut [Words]) {
        let tiling = comptime!(self.tiling);
        let octets = tiling.depth() / 8;
        let octet = thread() % octets;
        let (piece, part) = self.product.matrix.locate(octet / 2);
        let slot = ((piece / 4 * tiling.parts + part) * 4 + piece % 4) * 2 + octet % 2;
        let at_once = 32 * tiling.planes / octets;
        #[unroll]
        for i in 0..tiling.tokens.div_ceil(at_once) {
            let token = i * at_once + thread() / octets;
            if token < work.tokens && thread() < at_once * octets {
                let to = (slab % 2 * tiling.tokens + token) * tiling.stride() + slot;
                ptx::copy_octet::<Words>(
                    &self.product.input.quads,
                    starts[token] + (slab * octets + octet) * 2,
                    shared,
                    to,
                );
            }
        }
    }
}

#[cube]
fn take_words(pieces: &mut Sequence<Piece>, others: &Sequence<Piece>) {
    #[unroll]
    for i in 0..comptime!(others.len()) {
        let piece = &mut pieces[i];
        piece.take_words(&others[i]);
    }
}

/// One group of two rows, as the left operands of four `mma`s.
#[cube]
pub fn left_operands(
    upper: &Piece,
    lower: &Piece,
    part: usize,
    codebook: &Codebook,
) -> Sequence<Words> {
    let (upper, lower) = (
        upper.operands(part, codebook),
        lower.operands(part, codebook),
    );
    let mut steps = Sequence::<Words>::new();
    #[unroll]
    for i in 0..4usize {
        let (a, b) = (
            WordPair::reinterpret(upper[i]),
            WordPair::reinterpret(lower[i]),
        );
        steps.push(four::<u32>(
            a.extract(0usize),
            b.extract(0usize),
            a.extract(1usize),
            b.extract(1usize),
        ));
    }
    steps
}

#[cube]
fn multiply(k: &mut Direct) {
    let tiling = comptime!(k.tiling);
    let gated = comptime!(k.product.up.quants.bound());
    let slabs = comptime!(k.product.matrix.columns / tiling.depth());
    let outputs = comptime!(if gated { 2 } else { tiling.rows });
    let (tiles, columns) = (tiling.rows / 2, tiling.tokens / 8);
    // Runs of this many times eight tokens are skipped when an expert has too few.
    let run = comptime!(if k.product.batches.bound() {
        columns.min(2)
    } else {
        columns
    });
    k.product.step.await_inputs();
    let work = k.product.work(tiling.tokens, 8 * outputs * tiling.planes);
    let first_output = thread() / 4 * outputs;
    let mut ahead = k.fetch(&work, first_output, 0usize);
    let codebook = Codebook::load(&k.product.matrix, &k.product.up, comptime!(Copies::One));
    let mut starts = Shared::<[usize]>::new_slice(tiling.tokens);
    for token in range_stepped(thread(), work.tokens, 32 * tiling.planes) {
        starts[token] = k.product.input_start(&work, token);
    }
    sync_cube();
    let mut shared =
        Shared::<[Words]>::new_aligned_slice(2 * tiling.tokens * tiling.stride(), 128usize);
    k.copy(&work, &starts, 0usize, &mut shared);

    let mut sums = Array::<Quad>::new(columns * tiles);
    for slab in 0..slabs {
        // This only says where the pieces are. Their words were loaded in the last round.
        let mut pieces = k.fetch(&work, first_output, slab);
        take_words(&mut pieces, &ahead);
        take_words(&mut ahead, &k.fetch(&work, first_output, slab + 1));
        ptx::await_copies();
        sync_cube();
        if slab + 1 < slabs {
            k.copy(&work, &starts, slab + 1, &mut shared);
        }
        let own =
            (slab % 2 * tiling.tokens + thread() % 32 / 4) * tiling.stride() + thread() % 4 * 2;
        #[unroll]
        for piece in 0..tiling.pieces {
            #[unroll(tiling.parts * columns <= 16)]
            for part in 0..tiling.parts {
                let mut lefts = Sequence::<Sequence<Words>>::new();
                #[unroll]
                for tile in 0..tiles {
                    let first = piece * tiling.rows + 2 * tile;
                    lefts.push(left_operands(
                        &pieces[first],
                        &pieces[first + 1],
                        part,
                        &codebook,
                    ));
                }
                #[unroll]
                for first in 0..columns / run {
                    if first == 0 || first * run * 8 < work.tokens {
                        #[unroll]
                        for column in first * run..(first + 1) * run {
                            let at = own
                                + (piece * tiling.parts + part) * 8
                                + column * 8 * tiling.stride();
                            let (low, high) = (shared[at], shared[at + 1]);
                            #[unroll]
                            for tile in 0..tiles {
                                let index = column * tiles + tile;
                                sums[index] = ptx::mma_group(&lefts[tile], low, high, sums[index]);
                            }
                        }
                    }
                }
            }
        }
    }

    #[unroll]
    for column in 0..columns {
        let token = column * 8 + thread() % 4 * 2;
        let (first, last) = (sums[column * tiles], sums[column * tiles + tiles - 1]);
        if outputs == 4 {
            #[unroll]
            for i in 0..2usize {
                let values = four::<f32>(
                    first.extract(i),
                    first.extract(2 + i),
                    last.extract(i),
                    last.extract(2 + i),
                );
                k.product.put(&work, token + i, first_output, values);
            }
        } else {
            let values = if gated {
                swiglu(first, last, k.product.limit)
            } else {
                first
            };
            // Two lanes with two outputs for two tokens trade, to have four for one each.
            let odd = thread() / 4 % 2 == 1;
            let (a, b, c, d) = (
                values.extract(0usize),
                values.extract(1usize),
                values.extract(2usize),
                values.extract(3usize),
            );
            let (x, y) = (
                ptx::exchange(select(odd, a, b), 4u32),
                ptx::exchange(select(odd, c, d), 4u32),
            );
            let values = select(odd, four::<f32>(x, y, b, d), four::<f32>(a, c, x, y));
            k.product.put(
                &work,
                token + thread() / 4 % 2,
                first_output / 4 * 4,
                values,
            );
        }
    }
}
