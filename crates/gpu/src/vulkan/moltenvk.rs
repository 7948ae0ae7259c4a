//! Rewrites a SPIR-V module so that MoltenVK can translate it to MSL.

use std::collections::HashMap;

use rorqual_kernels::compile::spirv::{HEADER_WORDS, instructions};

const BOUND: usize = 3;

const ENTRY_POINT: u32 = 15;
const EXECUTION_MODE: u32 = 16;
const CAPABILITY: u32 = 17;
const TYPE_STRUCT: u32 = 30;
const TYPE_POINTER: u32 = 32;
const CONSTANT: u32 = 43;
const VARIABLE: u32 = 59;
const ACCESS_CHAIN: u32 = 65;
const IN_BOUNDS_ACCESS_CHAIN: u32 = 66;
const DECORATE: u32 = 71;
const MEMBER_DECORATE: u32 = 72;
const COPY_OBJECT: u32 = 83;

const INPUT: u32 = 1;
const BUILT_IN: u32 = 11;

/// SignedZeroInfNanPreserve, as a capability and as an execution mode.
const PRESERVE_CAPABILITY: u32 = 4466;
const PRESERVE_MODE: u32 = 4461;

/// Makes two changes.
///
/// CubeCL gathers the built-in inputs in one block, and SPIRV-Cross then declares none of them, so
/// each becomes a variable of its own. And MoltenVK compiles with fast maths, under which no value
/// is a NaN, unless the module asks that they be kept.
pub fn adapt(module: &[u32]) -> Vec<u32> {
    let (mut block, mut variable) = (None, None);
    let (mut structs, mut constants) = (HashMap::new(), HashMap::new());
    for instruction in instructions(module) {
        match instruction {
            (MEMBER_DECORATE, &[of, _, BUILT_IN, _]) => block = Some(of),
            (VARIABLE, &[_, id, INPUT]) => variable = Some(id),
            (TYPE_STRUCT, [id, members @ ..]) => _ = structs.insert(*id, members),
            (CONSTANT, &[_, id, value]) => _ = constants.insert(id, value),
            _ => {}
        }
    }
    let members = block.map_or(&[][..], |block| structs[&block]);
    let is_block = |id: u32| block.is_some() && variable == Some(id);
    // Each member gets two new ids: one for its variable, and the next for that one's type.
    let own = |member: u32| module[BOUND] + 2 * member;
    let count = members.len() as u32;

    let mut adapted = module[..HEADER_WORDS].to_vec();
    adapted[BOUND] = own(count);
    let mut emit = |opcode: u32, operands: &[u32]| {
        adapted.push((operands.len() as u32 + 1) << 16 | opcode);
        adapted.extend(operands);
    };
    emit(CAPABILITY, &[PRESERVE_CAPABILITY]);
    for (opcode, operands) in instructions(module) {
        match (opcode, operands) {
            (ENTRY_POINT, [model, function, rest @ ..]) => {
                // The words of the name are too large to be taken for an id.
                let kept = rest.iter().copied().filter(|&word| !is_block(word));
                let listed = kept.chain((0..count).map(own));
                emit(
                    opcode,
                    &Vec::from_iter([*model, *function].into_iter().chain(listed)),
                );
                emit(EXECUTION_MODE, &[*function, PRESERVE_MODE, 32]);
            }
            (MEMBER_DECORATE, &[_, member, BUILT_IN, which]) => {
                emit(DECORATE, &[own(member), BUILT_IN, which]);
            }
            (VARIABLE, &[_, id, INPUT]) if is_block(id) => {
                for (id, &pointee) in (0..).map(own).zip(members) {
                    emit(TYPE_POINTER, &[id + 1, INPUT, pointee]);
                    emit(VARIABLE, &[id + 1, id, INPUT]);
                }
            }
            (ACCESS_CHAIN | IN_BOUNDS_ACCESS_CHAIN, [kind, id, base, member, rest @ ..])
                if is_block(*base) =>
            {
                let base = own(constants[member]);
                match rest {
                    [] => emit(COPY_OBJECT, &[base + 1, *id, base]),
                    _ => emit(opcode, &[&[*kind, *id, base], rest].concat()),
                }
            }
            _ => emit(opcode, operands),
        }
    }
    adapted
}
