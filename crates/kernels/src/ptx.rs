//! The leaves that are written for NVIDIA alone.
//!
//! CubeCL hands a variable, such as the output of another `gpu_asm!`, to one as a pointer, so
//! inputs go through [`settled`].

use cubecl::intrinsic;
use cubecl_cpp::cuda::ptx::generic_to_shared;

use crate::numbers::{ONES, WordPair, two};
use crate::prelude::*;

#[cube]
#[allow(unused_variables)]
fn settled<T: CubePrimitive>(value: T) -> T {
    intrinsic!(|scope| value.read_value(scope).into())
}

/// Byte `i` of the result is byte `(selector >> 4i) & 7` of `low` and `high` joined.
#[cube]
pub fn permute(low: u32, high: u32, selector: u32) -> u32 {
    let bytes: u32;
    gpu_asm!(
        "prmt.b32 {}, {}, {}, {};",
        out(_) bytes, in(_) settled::<u32>(low), in(_) settled::<u32>(high), in(_) settled::<u32>(selector),
        options(pure, nomem),
    );
    bytes
}

/// `sum` plus the products of four unsigned bytes with four signed ones.
#[cube]
pub fn add_mixed_dot(sum: i32, unsigned: u32, signed: u32) -> i32 {
    let total: i32;
    gpu_asm!(
        "dp4a.u32.s32 {}, {}, {}, {};",
        out(_) total, in(_) settled::<u32>(unsigned), in(_) settled::<u32>(signed),
        in(_) settled::<i32>(sum),
        options(pure, nomem),
    );
    total
}

/// Rounds two values to f16 and joins them.
#[cube]
pub fn pack_halves(low: f32, high: f32) -> u32 {
    let pair: u32;
    gpu_asm!(
        "cvt.rn.f16x2.f32 {}, {}, {};",
        out(_) pair, in(_) settled::<f32>(high), in(_) settled::<f32>(low),
        options(pure, nomem),
    );
    pair
}

/// `a * b + c` on pairs of f16.
#[cube]
pub fn fma_halves(a: u32, b: u32, c: u32) -> u32 {
    let pair: u32;
    gpu_asm!(
        "fma.rn.f16x2 {}, {}, {}, {};",
        out(_) pair, in(_) settled::<u32>(a), in(_) settled::<u32>(b), in(_) settled::<u32>(c),
        options(pure, nomem),
    );
    pair
}

/// A permute takes one constant, and the compiler would move a second to a register before each
/// use. It cannot tell that a thread's second coordinate is always 0, so this stays in one.
#[cube]
pub fn in_register(#[comptime] constant: u32) -> u32 {
    let value: u32;
    gpu_asm!(
        "{{ .reg .u32 zero; mov.u32 zero, %%tid.y; add.u32 {value}, zero, {constant}; }}",
        value = out(_) value,
        options(pure, nomem),
    );
    value
}

/// The level of each of the four nibbles in the low 16 bits, plus a `bias` that leaves none
/// negative. The first eight levels must have one sign, and the last eight the other.
#[cube]
pub fn look_up_nibbles(nibbles: u32, #[comptime] levels: [i8; 16], #[comptime] bias: u32) -> u32 {
    // A selector above 7 gives its byte's sign bit, which for a magnitude is zero.
    let first = permute(
        in_register(comptime!(magnitudes(levels, 0))),
        comptime!(magnitudes(levels, 1)),
        nibbles,
    );
    let last = permute(
        in_register(comptime!(magnitudes(levels, 2))),
        comptime!(magnitudes(levels, 3)),
        nibbles ^ 0x8888_8888u32,
    );
    if comptime!(levels[7] > 0) {
        first + comptime!(bias * ONES) - last
    } else {
        last + comptime!(bias * ONES) - first
    }
}

fn magnitudes(levels: [i8; 16], word: usize) -> u32 {
    u32::from_le_bytes(levels.as_chunks().0[word].map(i8::unsigned_abs))
}

/// Likewise for the low nibble of each byte, or for plane 1 the high one.
#[cube]
pub fn look_up_plane(
    codes: u32,
    plane: usize,
    #[comptime] levels: [i8; 16],
    #[comptime] bias: u32,
) -> u32 {
    permute(
        look_up_nibbles(codes, levels, bias),
        look_up_nibbles(codes >> 16, levels, bias),
        select(plane == 0, 0x6420u32, 0x7531u32),
    )
}

/// `table[first + step * byte index of codes]`, for a table in shared memory and a step under 64,
/// in two instructions.
#[cube]
pub fn look_up(table: &[u32], first: usize, step: usize, codes: u32, index: usize) -> u32 {
    let start = generic_to_shared::<u32>(table[first..first + 1].as_ptr());
    let entry: u32;
    gpu_asm!(
        "{{ .reg .u32 at; dp4a.u32.u32 at, {codes}, {factor}, {start}; ld.shared.u32 {entry}, [at]; }}",
        entry = out(_) entry, codes = in(_) settled::<u32>(codes),
        factor = in(_) ((4 * step) << (8 * index)) as u32, start = in(_) start,
        options(nomem),
    );
    entry
}

/// A shuffle by a whole plane. CubeCL's asks which lanes are active, which keeps the compiler
/// from overlapping several.
#[cube]
pub fn exchange(value: f32, #[comptime] distance: u32) -> f32 {
    let other: f32;
    gpu_asm!(
        "shfl.sync.bfly.b32 {}, {}, {distance}, 31, 0xffffffff;",
        out(_) other, in(_) settled::<f32>(value),
        options(nomem),
    );
    other
}

/// The largest value in a whole plane, in one instruction of the cards that have `mma`.
#[cube]
pub fn largest(value: u32) -> u32 {
    let most: u32;
    gpu_asm!(
        "redux.sync.max.u32 {}, {}, 0xffffffff;",
        out(_) most, in(_) settled::<u32>(value),
        options(nomem),
    );
    most
}

/// Loads four matrices of 8 by 8 from shared memory. Each lane names one of their rows.
#[cube]
pub fn load_matrices(source: &[OperandQuad], at: usize, #[comptime] transposed: bool) -> Words {
    let address = generic_to_shared::<OperandQuad>(source[at..at + 2].as_ptr());
    let layout = comptime!(if transposed { ".trans" } else { "" });
    let registers: Words;
    gpu_asm!(
        "ldmatrix.sync.aligned.m8n8.x4{layout}.shared.b16 {}, [{}];",
        out(_) registers, in(_) address,
    );
    registers
}

#[cube]
fn half_of(words: Words, #[comptime] half: usize) -> WordPair {
    settled::<WordPair>(two::<u32>(
        words.extract(2 * half),
        words.extract(2 * half + 1),
    ))
}

/// `sums + left * right`, where `right` is one half, of 8 columns, of a tile of 16.
#[cube]
pub fn mma(left: Words, right: Words, #[comptime] half: usize, sums: Quad) -> Quad {
    let result: Quad;
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {}, {}, {}, {};",
        out(_) result, in(_) settled::<Words>(left), in(_) half_of(right, half),
        in(_) settled::<Quad>(sums),
        options(nomem),
    );
    result
}

/// Four [`mma`]s in a row, over 64 columns. A lane gives 16 values of two rows on the left, and
/// the same 16 of one column on the right; which 16 those are makes no difference to the sums.
#[cube]
pub fn mma_group(left: &Sequence<Words>, low: Words, high: Words, sums: Quad) -> Quad {
    let result: Quad;
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {d}, {a0}, {b0}, {c};",
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {d}, {a1}, {b1}, {d};",
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {d}, {a2}, {b2}, {d};",
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {d}, {a3}, {b3}, {d};",
        d = out(_) result, c = in(_) settled::<Quad>(sums),
        a0 = in(_) settled::<Words>(left[0]), a1 = in(_) settled::<Words>(left[1]),
        a2 = in(_) settled::<Words>(left[2]), a3 = in(_) settled::<Words>(left[3]),
        b0 = in(_) half_of(low, 0usize), b1 = in(_) half_of(low, 1usize),
        b2 = in(_) half_of(high, 0usize), b3 = in(_) half_of(high, 1usize),
        options(nomem),
    );
    result
}

/// A policy under which a model's weights do not push code and activations out of the cache.
#[cube]
fn evict_first() -> u64 {
    let policy: u64;
    gpu_asm!("createpolicy.fractional.L2::evict_first.b64 {}, 1.0;", out(_) policy, options(pure, nomem),);
    settled::<u64>(policy)
}

/// `source[first + i]`, for words that never change and are read once. It leaves the caches to
/// others.
#[cube]
pub fn stream(source: &[Words], first: usize, #[comptime] i: usize) -> Words {
    let (address, offset) = (source[first..first + 1].as_ptr(), comptime!(16 * i));
    let words: Words;
    gpu_asm!(
        "ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {}, [{}+{offset}], {};",
        out(_) words, in(_) address, in(_) evict_first(),
        options(pure, nomem),
    );
    words
}

/// Reads past the multiprocessor's own cache, which may be stale until [`await_producers`].
#[cube]
pub fn load_fresh(source: &[u32], index: usize) -> u32 {
    let word: u32;
    gpu_asm!(
        "ld.relaxed.gpu.global.u32 {}, [{}];",
        out(_) word, in(_) source[index..index + 1].as_ptr(),
    );
    word
}

/// Starts copying two quads to shared memory.
#[cube]
pub fn copy_octet<T: CubePrimitive>(
    source: &[OperandQuad],
    from: usize,
    target: &mut [T],
    to: usize,
) {
    let address = generic_to_shared::<T>(target[to..to + 1].as_ptr());
    gpu_asm!(
        "cp.async.cg.shared.global [{}], [{}], 16;",
        in(_) address, in(_) source[from..from + 2].as_ptr(),
    );
}

/// Waits for the asynchronous copies that this thread has begun.
#[cube]
pub fn await_copies() {
    gpu_asm!("cp.async.wait_all;");
}

/// Waits until the kernels that this one depends on have ended, then lets its own dependents start.
#[cube]
pub fn await_producers() {
    gpu_asm!("griddepcontrol.wait;");
    admit_dependents();
}

/// Lets the kernels that depend on this one start. They still wait for it to end.
#[cube]
pub fn admit_dependents() {
    gpu_asm!("griddepcontrol.launch_dependents;");
}
