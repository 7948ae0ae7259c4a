//! The tuned CPU back end.
//!
//! [`Cpu`] runs a plan one operation at a time, and shares each among its threads. Weights stay
//! where the file was mapped, and are unpacked as they are used. A plan whose experts are paged
//! has its weights read into the back end's own memory instead.

mod backend;
mod cache;
mod grid;
mod machine;
mod matmul;
mod ops;
mod paged;
mod pass;
mod pool;
mod program;
mod simd;

pub use backend::Cpu;
pub use simd::InstructionSet;
