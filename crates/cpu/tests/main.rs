//! The table of cases, on every instruction set that this machine has.

use rorqual_cpu::{Cpu, InstructionSet};
use rorqual_ops::cases;

#[test]
fn every_instruction_set_passes_every_case() {
    let (cases, mut failures) = (cases::all(), Vec::new());
    for set in InstructionSet::available() {
        let mut cpu = Cpu::with_instructions(set, Some(3)).unwrap();
        failures.extend(cases.iter().filter_map(|case| case.check(&mut cpu).err()));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
