//! The table of cases, on every instruction set that this machine has.

mod experts;

use rorqual_cpu::{Cpu, InstructionSet};
use rorqual_ops::{Backend, cases, testing};

/// An odd number, so that work divides unevenly.
const THREADS: usize = 3;

fn assert_passes(set: InstructionSet, wanted: impl Fn(&str) -> bool) {
    let mut cpu = Cpu::with_instructions(set, Some(THREADS)).unwrap();
    let mut cases = cases::all();
    cases.retain(|case| wanted(&case.name));
    assert!(!cases.is_empty());
    let failures: Vec<_> = cases
        .iter()
        .filter_map(|case| case.check(&mut cpu).err())
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn vector_sets() -> Vec<InstructionSet> {
    let mut sets = InstructionSet::available();
    sets.pop();
    if sets.is_empty() {
        testing::skip("this machine has neither AVX2 nor NEON's dot products");
    }
    sets
}

/// These cases reach every primitive of an instruction set, and are quick enough for an emulator.
fn is_projection(name: &str) -> bool {
    name.starts_with("project/")
}

#[test]
fn vector_code_passes_the_projections() {
    for set in vector_sets() {
        assert_passes(set, is_projection);
    }
}

#[test]
fn vector_code_passes_the_other_cases() {
    for set in vector_sets() {
        assert_passes(set, |name| !is_projection(name));
    }
}

#[test]
fn portable_code_passes_all_cases() {
    assert_passes(InstructionSet::available().pop().unwrap(), |_| true);
}

#[test]
fn draws_fit_the_exact_distribution() {
    for set in InstructionSet::available() {
        let mut cpu = Cpu::with_instructions(set, Some(THREADS)).unwrap();
        cases::frequencies::check(&mut cpu, 20_000).unwrap();
    }
}

#[test]
fn a_senseless_number_of_threads_is_refused() {
    for threads in [0, 100_000] {
        let error = Cpu::new(Some(threads)).err().unwrap();
        assert!(error.to_string().contains("1 to 1024 threads"), "{error}");
    }
    assert!(Cpu::new(Some(1)).unwrap().name().ends_with(" 1 thread)"));
}
