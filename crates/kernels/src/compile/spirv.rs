//! Mends how CubeCL's SPIR-V uses shared memory.

use std::collections::{HashMap, HashSet};

pub const HEADER_WORDS: usize = 5;

// Opcodes.
const TYPE_INT: u32 = 21;
const TYPE_POINTER: u32 = 32;
const CONSTANT: u32 = 43;
const VARIABLE: u32 = 59;
const LOAD: u32 = 61;
const STORE: u32 = 62;
const ACCESS_CHAIN: u32 = 65;
const IN_BOUNDS_POINTER_ACCESS_CHAIN: u32 = 70;
const COPY_OBJECT: u32 = 83;
const SELECT: u32 = 169;
const PHI: u32 = 245;
const MATRIX_LOAD: u32 = 4457;
const MATRIX_STORE: u32 = 4458;

const WORKGROUP_STORAGE: u32 = 4;
const WORKGROUP_SCOPE: u32 = 2;

// Memory operands.
const MAKE_AVAILABLE: u32 = 0x8;
const MAKE_VISIBLE: u32 = 0x10;
const NON_PRIVATE: u32 = 0x20;

/// Each instruction's opcode and operands.
pub fn instructions(module: &[u32]) -> impl Iterator<Item = (u32, &[u32])> {
    let mut rest = &module[HEADER_WORDS..];
    std::iter::from_fn(move || {
        let (first, whole) = (*rest.first()?, rest);
        rest = &whole[first as usize >> 16..];
        Some((first & 0xffff, &whole[1..first as usize >> 16]))
    })
}

/// Keeps each instruction with the operands that `edit` leaves it, if that returns true.
fn rewrite(module: &[u32], mut edit: impl FnMut(u32, &mut Vec<u32>) -> bool) -> Vec<u32> {
    let (mut mended, mut edited) = (module[..HEADER_WORDS].to_vec(), Vec::new());
    for (opcode, operands) in instructions(module) {
        operands.clone_into(&mut edited);
        if edit(opcode, &mut edited) {
            mended.push((edited.len() as u32 + 1) << 16 | opcode);
            mended.extend(&edited);
        }
    }
    mended
}

pub(super) fn mend(module: &[u32]) -> Vec<u32> {
    share_accesses(&unwrap_variables(module))
}

/// CubeCL declares each shared array as a pointer to a pointer, unless it may use an extension
/// that MoltenVK lacks. This gives the variables the inner type, and drops the outer.
fn unwrap_variables(module: &[u32]) -> Vec<u32> {
    let mut pointees = HashMap::new();
    rewrite(module, |opcode, operands| {
        match (opcode, &mut operands[..]) {
            (TYPE_POINTER, &mut [id, WORKGROUP_STORAGE, pointee]) => {
                pointees.insert(id, pointee);
                !pointees.contains_key(&pointee)
            }
            (VARIABLE, [pointer, _, WORKGROUP_STORAGE]) => {
                if pointees.contains_key(&pointees[pointer]) {
                    *pointer = pointees[pointer];
                }
                true
            }
            _ => true,
        }
    })
}

/// Under Vulkan's memory model, which CubeCL declares, a plain load or store is private to its
/// thread, and a driver may move it across a barrier. This marks those of shared memory.
fn share_accesses(module: &[u32]) -> Vec<u32> {
    let (mut types, mut pointers) = (HashSet::new(), HashSet::new());
    let (mut word_type, mut scope) = (None, None);
    for (opcode, operands) in instructions(module) {
        match (opcode, operands) {
            (TYPE_INT, &[id, 32, 0]) => word_type = Some(id),
            (CONSTANT, &[of, id, WORKGROUP_SCOPE]) if Some(of) == word_type => scope = Some(id),
            (TYPE_POINTER, &[id, WORKGROUP_STORAGE, _]) => types.extend([id]),
            (
                VARIABLE
                | ACCESS_CHAIN..=IN_BOUNDS_POINTER_ACCESS_CHAIN
                | COPY_OBJECT
                | SELECT
                | PHI,
                &[of, id, ..],
            ) if types.contains(&of) => pointers.extend([id]),
            _ => {}
        }
    }
    // With no constant for the scope there is no barrier, and so nothing to order.
    let Some(scope) = scope else {
        return module.to_vec();
    };
    rewrite(module, |opcode, operands| {
        let (pointer, mask, flag) = match opcode {
            LOAD => (2, 3, MAKE_VISIBLE),
            STORE => (0, 2, MAKE_AVAILABLE),
            MATRIX_LOAD => (2, 5, MAKE_VISIBLE),
            MATRIX_STORE => (0, 4, MAKE_AVAILABLE),
            _ => return true,
        };
        if pointers.contains(&operands[pointer]) {
            operands.resize(operands.len().max(mask + 1), 0);
            operands[mask] |= NON_PRIVATE | flag;
            // It follows any alignment.
            operands.push(scope);
        }
        true
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn module(body: &[(u32, &[u32])]) -> Vec<u32> {
        let words = |&(opcode, operands): &(u32, &[u32])| {
            [&[(operands.len() as u32 + 1) << 16 | opcode], operands].concat()
        };
        let body = body.iter().flat_map(words);
        [0; HEADER_WORDS].into_iter().chain(body).collect()
    }

    /// A software driver runs lanes in turn, and so cannot show that the marks are missing.
    #[test]
    fn only_accesses_of_shared_memory_are_ordered_by_barriers() {
        let with = |load: &[u32], store: &[u32], tile: &[u32]| {
            module(&[
                (TYPE_INT, &[1, 32, 0]),
                (CONSTANT, &[1, 2, WORKGROUP_SCOPE]),
                (TYPE_POINTER, &[3, WORKGROUP_STORAGE, 1]),
                (TYPE_POINTER, &[4, 7, 1]),
                (ACCESS_CHAIN, &[3, 5, 20, 2]),
                (ACCESS_CHAIN, &[4, 6, 21, 2]),
                (LOAD, load),
                (LOAD, &[1, 8, 6, 0x2, 4]),
                (STORE, store),
                (MATRIX_LOAD, tile),
            ])
        };
        let plain = with(&[1, 7, 5, 0x2, 4], &[5, 8], &[22, 9, 5, 2, 2]);
        let marked = with(
            &[1, 7, 5, 0x32, 4, 2],
            &[5, 8, 0x28, 2],
            &[22, 9, 5, 2, 2, 0x30, 2],
        );
        assert_eq!(mend(&plain), marked);
    }
}
