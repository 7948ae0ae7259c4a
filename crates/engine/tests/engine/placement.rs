//! Where `Fit` puts a model that is too large.

use std::collections::HashMap;

use rorqual_engine::{Demand, Error, Fit, Residence, Result};
use rorqual_models::{DraftStep, Drafting, Logits, Model, Picking};
use rorqual_ops::{ExpertSource, Op, Phase, Shape, identity};
use rorqual_tiny::Tiny;

use crate::model;
use crate::watched::Watched;

const AMPLE: u64 = 1 << 32;

const SHORT: Demand = Demand {
    context: Some(256),
    memory: None,
    host_memory: Some(AMPLE),
    cpu_percent: None,
    sequences: 1,
    tokens: None,
    decode_rows: 16,
    elastic: false,
};

fn on_a_card(model: &Model, memory: u64, demand: Demand) -> Result<Fit> {
    let mut card = Watched::default();
    card.card = Some(memory);
    Fit::find(model, &card, &demand)
}

/// The fit of each of ever smaller cards, until one is refused.
fn shrinking(model: &Model, demand: Demand) -> (Vec<Fit>, Error) {
    let mut memory = on_a_card(model, AMPLE, demand).unwrap().total();
    let mut fits = Vec::new();
    loop {
        match on_a_card(model, memory, demand) {
            Ok(fit) => {
                assert!(fit.total() <= memory);
                fits.push(fit);
            }
            Err(refusal) => return (fits, refusal),
        }
        memory -= memory / 10;
    }
}

#[test]
fn experts_give_way_first_and_a_refusal_names_what_would_do() {
    for (tiny, host_memory) in [Tiny::Flash, Tiny::Llama]
        .into_iter()
        .flat_map(|tiny| [(tiny, None), (tiny, Some(AMPLE))])
    {
        let demand = Demand {
            host_memory,
            ..SHORT
        };
        let model = model(tiny);
        let (fits, refusal) = shrinking(&model, demand);
        let mut seen = Vec::from_iter(fits.iter().map(Fit::residence));
        seen.dedup();
        let expected = [
            Some(Residence::Whole),
            (tiny == Tiny::Flash).then_some(Residence::Paged),
            host_memory.map(|_| Residence::Hosted),
        ];
        assert_eq!(seen, Vec::from_iter(expected.into_iter().flatten()));

        let Error::DoesNotFit { needs, host, .. } = refusal else {
            panic!("{refusal}");
        };
        assert_eq!(host, None);
        assert!(on_a_card(&model, needs.total(), demand).is_ok());
        assert!(on_a_card(&model, needs.total() - 1, demand).is_err());
    }
}

#[test]
fn the_host_keeps_the_experts_only_if_it_has_room() {
    let model = model(Tiny::V41);
    let whole = on_a_card(&model, AMPLE, SHORT).unwrap();
    let (experts, dense) = (whole.experts, whole.total() - whole.experts);
    let find = |memory, host, cpu_percent| {
        let demand = Demand {
            host_memory: Some(host),
            cpu_percent,
            ..SHORT
        };
        on_a_card(&model, memory, demand)
    };
    let paging = |host, cpu_percent| {
        let fit = find(dense + experts / 3, host, cpu_percent).unwrap();
        let paging = fit.placement.paging.unwrap();
        assert_eq!(
            paging.cache_bytes + fit.scratch,
            experts / 3 + whole.scratch
        );
        assert_eq!(fit.prompt_rows, 4 * whole.prompt_rows);
        paging.source
    };
    let memory = |cpu_percent| ExpertSource::Memory { cpu_percent };
    assert_eq!(paging(2 * experts, None), memory(None));
    assert_eq!(paging(2 * experts, Some(0)), memory(Some(0)));
    assert_eq!(paging(experts, None), ExpertSource::Disk);
    assert_eq!(paging(experts, Some(50)), memory(Some(50)));

    let only_experts = find(dense, 2 * experts, None).unwrap();
    assert_eq!(only_experts.hosted_weights, experts);
    let from_disk = find(dense, experts / 2, None).unwrap();
    assert!(from_disk.paging().unwrap().cache_bytes < experts / 2);

    let refusal = find(dense / 2, dense / 4, None).unwrap_err().to_string();
    assert!(refusal.contains("the host can add only"), "{refusal}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_file_in_tmpfs_is_in_the_host_already() {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    Tiny::V41.write_folder(folder.path());
    let checkpoint = rorqual_checkpoint::Checkpoint::open(folder.path()).unwrap();
    let model = Model::load(&checkpoint, Default::default()).unwrap();
    let demand = Demand {
        host_memory: Some(0),
        ..SHORT
    };
    let whole = on_a_card(&model, AMPLE, demand).unwrap();
    let fit = on_a_card(&model, whole.total() - whole.experts / 2, demand).unwrap();
    let source = fit.placement.paging.unwrap().source;
    assert_eq!(source, ExpertSource::Memory { cpu_percent: None });
}

#[test]
fn a_few_experts_are_paged_for_a_useful_context() {
    let model = model(Tiny::V32);
    let demand = Demand {
        context: None,
        ..SHORT
    };
    let whole = on_a_card(&model, AMPLE, demand).unwrap();
    let fit = on_a_card(&model, whole.total() - whole.experts / 8, demand).unwrap();
    assert_eq!(
        (fit.residence(), fit.context),
        (Residence::Paged, model.context())
    );
}

#[test]
fn shared_memory_has_one_budget_for_everything() {
    let (model, backend) = (model(Tiny::V41), Watched::default());
    let find = |memory| {
        let demand = Demand {
            memory: Some(memory),
            ..SHORT
        };
        Fit::find(&model, &backend, &demand)
    };
    let mut memory = find(AMPLE).unwrap().total();
    let mut last = None;
    while let Ok(fit) = find(memory) {
        assert!(fit.snapshots > 0);
        assert!(fit.weights + fit.caches + fit.scratch + fit.snapshots <= memory);
        (memory, last) = (memory - memory / 50, Some(fit));
    }
    let paging = last.unwrap().placement.paging;
    assert_eq!(paging.unwrap().source, ExpertSource::Disk);
}

/// Else a row's result would depend on its plan, or a side would lack a weight or a cache.
#[test]
fn a_hosted_operation_has_one_side_in_every_plan() {
    for tiny in Tiny::ALL {
        let model = model(tiny);
        let shape = |phase, context| Shape {
            phase,
            rows: 16,
            context,
        };
        let mut plans = Vec::new();
        for context in [16, model.context()] {
            let (prompt, decode) = (shape(Phase::Prompt, context), shape(Phase::Decode, context));
            plans.push(model.shortcut_plan(prompt));
            plans.push(model.plan(prompt, Logits::Last, Picking::Greedy));
            plans.push(model.plan(decode, Logits::All, Picking::Greedy));
            let steps = match model.drafting() {
                Some(Drafting::Block { .. }) => &[DraftStep::Block, DraftStep::Next][..],
                Some(Drafting::Chain) => &[DraftStep::Next],
                None => &[],
            };
            plans.extend((steps.iter()).map(|&it| model.draft_plan(decode, it, Picking::Greedy)));
        }
        let (fits, _) = shrinking(&model, SHORT);
        assert_eq!(fits.last().unwrap().residence(), Residence::Hosted);
        for Fit { placement, .. } in fits {
            let mut sides = HashMap::new();
            for plan in plans.iter().map(|it| it.plan.clone().placed(&placement)) {
                for (op, side) in plan.ops.iter().zip(plan.hosted_ops()) {
                    let mut kept = Vec::from_iter(op.matrices().into_iter().map(identity));
                    kept.extend(op.caches().into_iter().map(identity));
                    if matches!(op, Op::Norm(_) | Op::HyperConnect(_) | Op::Route(_)) {
                        kept.extend(op.vectors().into_iter().map(identity));
                    }
                    for id in kept {
                        assert_eq!(*sides.entry(id).or_insert(side), side, "{tiny:?}: {op:?}");
                    }
                }
            }
        }
    }
}
