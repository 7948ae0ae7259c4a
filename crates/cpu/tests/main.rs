//! The table of cases, on every instruction set that this machine has.

use rorqual_cpu::{Cpu, InstructionSet};
use rorqual_ops::cases;

#[test]
fn every_instruction_set_passes_every_case() {
    let mut failures = Vec::new();
    let cases = cases::all();
    for set in InstructionSet::available() {
        let mut cpu = Cpu::with_instructions(set, Some(3)).unwrap();
        for case in &cases {
            if let Err(why) = case.check(&mut cpu) {
                failures.push(format!("{} on {}: {why}", case.name(), set.name()));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
