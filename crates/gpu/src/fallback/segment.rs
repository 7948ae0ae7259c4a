//! Some of a plan's operations as a plan of their own, and the buffers that pass between such.

use std::collections::{BTreeSet, HashMap};

use rorqual_ops::{Backend, Buffer, Op, Plan, Prepared, Result};

/// The first rows of whole buffers, by id.
pub type Values = HashMap<usize, Vec<f32>>;

pub fn whole(plan: &Plan, id: usize) -> Buffer {
    Buffer {
        id,
        start: 0,
        width: plan.buffers[id].width,
    }
}

/// Experts trust only the ids of a route in their own plan, so they bring a copy of theirs.
pub fn with_routes(plan: &Plan, chosen: impl Iterator<Item = usize>) -> BTreeSet<usize> {
    let with_route = |index| {
        let route = plan.route_of(index).map(|(route, _)| route);
        [index].into_iter().chain(route)
    };
    chosen.flat_map(with_route).collect()
}

/// The chosen operations [`with_routes`], over the same buffers. Its inputs are what they take
/// from the rest, and its outputs what the rest or the caller takes from them.
pub fn extract(plan: &Plan, chosen: impl IntoIterator<Item = usize>) -> Plan {
    let chosen = BTreeSet::from_iter(chosen);
    let included = with_routes(plan, chosen.iter().copied());
    let ids = |indices: &BTreeSet<usize>, of: fn(&Op) -> Vec<Buffer>| -> BTreeSet<usize> {
        let buffers = indices.iter().flat_map(|&index| of(&plan.ops[index]));
        buffers.map(|buffer| buffer.id).collect()
    };
    let (read, written) = (ids(&included, Op::reads), ids(&included, Op::writes));
    let own = ids(&chosen, Op::writes);
    let others = (0..plan.ops.len()).filter(|index| !chosen.contains(index));
    let mut wanted = ids(&with_routes(plan, others), Op::reads);
    wanted.extend(plan.outputs.iter().map(|output| output.id));

    let buffer = |&id: &usize| whole(plan, id);
    Plan {
        buffers: plan.buffers.clone(),
        ops: Vec::from_iter(included.iter().map(|&index| plan.ops[index].clone())),
        inputs: read.difference(&written).map(buffer).collect(),
        outputs: own.intersection(&wanted).map(buffer).collect(),
        placement: plan.placement.clone(),
        ..Plan::new(plan.shape, plan.precision)
    }
}

/// The operations that the plan's placement gives to the host, or those that it does not.
pub fn side(plan: &Plan, host: bool) -> Plan {
    let sides = plan.hosted_ops();
    match sides.contains(&!host) {
        true => extract(plan, (0..sides.len()).filter(|&op| sides[op] == host)),
        false => plan.clone(),
    }
}

/// Writes a segment's inputs, for a step of `rows`.
pub fn feed(
    backend: &mut dyn Backend,
    prepared: Prepared,
    plan: &Plan,
    rows: usize,
    values: &Values,
) -> Result<()> {
    for &input in &plan.inputs {
        let held = values.get(&input.id).map_or(&[][..], Vec::as_slice);
        let rows = rows.min(plan.rows(input)).min(held.len() / input.width);
        backend.write(prepared, input, &held[..rows * input.width])?;
    }
    Ok(())
}

/// Reads a segment's outputs, after a step of `rows`.
pub fn collect(
    backend: &mut dyn Backend,
    prepared: Prepared,
    plan: &Plan,
    rows: usize,
    values: &mut Values,
) -> Result<()> {
    for &output in &plan.outputs {
        let rows = rows.min(plan.rows(output));
        values.insert(output.id, backend.read(prepared, output, rows)?);
    }
    Ok(())
}
