//! The table of cases, on every instruction set that this machine has.

use rorqual_cpu::{Cpu, InstructionSet};
use rorqual_ops::{Backend, cases, testing};

/// More than divide any size evenly.
const THREADS: usize = 3;

fn passes_every_case(set: InstructionSet) {
    let mut cpu = Cpu::with_instructions(set, Some(THREADS)).unwrap();
    let cases = cases::all();
    let failures: Vec<_> = cases
        .iter()
        .filter_map(|c| c.check(&mut cpu).err())
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn vector_instructions_pass_every_case() {
    let mut sets = InstructionSet::available();
    sets.pop();
    if sets.is_empty() {
        testing::skip("this machine has no AVX2 or NEON dot products");
    }
    sets.into_iter().for_each(passes_every_case);
}

#[test]
fn portable_code_passes_every_case() {
    passes_every_case(InstructionSet::available().pop().unwrap());
}

#[test]
fn no_threads_is_refused() {
    let error = Cpu::new(Some(0)).err().unwrap();
    assert!(error.to_string().contains("at least one thread"));
    assert!(Cpu::new(Some(1)).unwrap().name().ends_with("1 thread)"));
}
