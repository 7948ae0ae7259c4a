//! The leaves that are written for NVIDIA alone.
//!
//! CubeCL hands a variable, such as the output of another `gpu_asm!`, to one as a pointer, so
//! inputs go through [`settled`].

use cubecl::intrinsic;
use cubecl_cpp::cuda::ptx::generic_to_shared;

use crate::numbers::{WordPair, two};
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

/// `sums + left * right`, where `right` is one half, of 8 columns, of a tile of 16.
#[cube]
pub fn mma(left: Words, right: Words, #[comptime] half: usize, sums: Quad) -> Quad {
    let columns = two::<u32>(right.extract(2 * half), right.extract(2 * half + 1));
    let result: Quad;
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {}, {}, {}, {};",
        out(_) result, in(_) settled::<Words>(left), in(_) settled::<WordPair>(columns),
        in(_) settled::<Quad>(sums),
        options(nomem),
    );
    result
}

/// Loads words that never change and are read once, leaving the first-level cache to others.
#[cube]
pub fn stream(source: &[Words], index: usize) -> Words {
    let address = source[index..index + 1].as_ptr();
    let words: Words;
    gpu_asm!(
        "ld.global.nc.L1::no_allocate.v4.u32 {}, [{}];",
        out(_) words, in(_) address,
        options(pure, nomem),
    );
    words
}

/// Starts bringing `count` elements into the second-level cache.
#[cube]
pub fn prefetch(source: &[Words], index: usize, count: usize) {
    let address = source[index..index + 1].as_ptr();
    gpu_asm!(
        "cp.async.bulk.prefetch.L2.global [{}], {};",
        in(_) address, in(_) count * 16,
        options(nomem),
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
    gpu_asm!("griddepcontrol.launch_dependents;");
}
