use rorqual_engine::{Demand, Fit, Result};
use rorqual_models::Model;
use rorqual_tiny::Tiny;

use crate::model;
use crate::watched::Watched;

fn find(model: &Model, context: Option<usize>, memory: Option<u64>) -> Result<Fit> {
    let mut backend = Watched::default();
    backend.prompt_rows = 2048;
    let demand = Demand {
        context,
        memory,
        ..Demand::default()
    };
    Fit::find(model, &backend, &demand)
}

#[test]
fn the_chunk_shrinks_first_and_then_the_default_context() {
    let model = model(Tiny::Llama);
    let mut fit = find(&model, None, None).unwrap();
    let mut limits = vec![(fit.context, fit.prompt_rows)];
    while let Ok(smaller) = find(&model, None, Some(fit.total() - 1)) {
        assert!(smaller.total() < fit.total());
        fit = smaller;
        limits.push((fit.context, fit.prompt_rows));
    }
    let start = [(1024, 2048), (1024, 1024), (1024, 512), (768, 512)];
    assert_eq!(limits[..4], start);
    assert_eq!(limits.last(), Some(&(256, 32)));
}

#[test]
fn a_given_context_is_kept_or_refused_with_one_that_fits() {
    let model = model(Tiny::Llama);
    let budget = Some(find(&model, Some(512), None).unwrap().total() - 20_000);
    let fit = find(&model, Some(512), budget).unwrap();
    assert_eq!((fit.context, fit.prompt_rows), (512, 256));

    let refusal = find(&model, Some(1000), budget).unwrap_err().to_string();
    assert!(refusal.contains("for 1000 tokens"), "{refusal}");
    assert!(refusal.contains("within 512 tokens"), "{refusal}");
    let refusal = find(&model, Some(1025), None).unwrap_err().to_string();
    assert!(
        refusal.contains("1025") && refusal.contains("1024"),
        "{refusal}"
    );
}

#[test]
fn a_server_takes_more_pages_or_fewer_sequences_as_memory_allows() {
    let (model, backend) = (model(Tiny::Flash), Watched::default());
    let serve = |memory| {
        let demand = Demand {
            memory,
            sequences: 32,
            decode_rows: 64,
            elastic: true,
            ..Demand::default()
        };
        Fit::find(&model, &backend, &demand).unwrap()
    };
    let ample = serve(Some(1 << 32)).capacity;
    assert_eq!((ample.sequences, ample.pages), (32, 32 * 16));

    let budget = find(&model, None, None).unwrap().total();
    let tight = serve(Some(budget));
    assert!(tight.total() <= budget && tight.capacity.sequences < 32);
    assert!(tight.context > 2048, "{tight:?}");
}
