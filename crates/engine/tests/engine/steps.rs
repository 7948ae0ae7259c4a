use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use rorqual_engine::{Demand, Engine, Error, Fit, Sampling, SequenceId};
use rorqual_models::Model;
use rorqual_tiny::Tiny;

use crate::watched::{Log, PROMPT_ROWS, Watched};
use crate::{model, model_of};

const CONTEXT: usize = 512;

/// With room for three sequences that share one context's worth of pages.
fn start(model: Model) -> (Engine, Arc<Mutex<Log>>) {
    let backend = Watched::default();
    let log = backend.log.clone();
    let demand = Demand {
        context: Some(CONTEXT),
        sequences: 3,
        decode_rows: 48,
        ..Demand::default()
    };
    let fit = Fit::find(&model, &backend, &demand).unwrap();
    (Engine::new(model, Box::new(backend), fit), log)
}

/// The logits after `tokens`, fed as a prompt.
fn feed(engine: &mut Engine, id: SequenceId, tokens: &[u32]) -> Vec<f32> {
    let output = engine.prompt(id, tokens, |_| ControlFlow::Continue(()));
    output.unwrap().unwrap().logits(0).unwrap().to_vec()
}

fn step(engine: &mut Engine, id: SequenceId, tokens: &[u32]) -> Vec<f32> {
    let mut output = engine.decode(&[(id, tokens)]).unwrap();
    output.logits(0).unwrap().to_vec()
}

#[test]
fn scoring_and_decoding_match_transformers() {
    for tiny in [Tiny::Flash, Tiny::Granite] {
        let (mut engine, _) = start(model(tiny));
        let (id, tokens) = (engine.open().unwrap(), tiny.tokens());
        let mut logits = Vec::new();
        let keep = |rows: &[f32]| {
            logits.extend_from_slice(rows);
            Ok::<_, Error>(())
        };
        engine.score(id, &tokens[..241], keep).unwrap();
        for rows in tokens[241..].chunks(7) {
            logits.extend(step(&mut engine, id, rows));
        }
        tiny.assert_matches(&logits);
    }
}

#[test]
fn sequences_decode_together_as_they_do_alone() {
    let (mut engine, _) = start(model(Tiny::Flash));
    let tokens = Tiny::Flash.tokens();
    // The first crosses into a page that does not follow its own.
    let texts = [(0, 250, 16), (100, 30, 1), (7, 126, 5)].map(|(start, length, rows)| {
        let id = engine.open().unwrap();
        feed(&mut engine, id, &tokens[start..][..length]);
        (id, length, &tokens[start + length..][..rows])
    });
    let mut output = engine
        .decode(&texts.map(|(id, _, rows)| (id, rows)))
        .unwrap();
    let together = [0, 1, 2].map(|index| output.logits(index).unwrap().to_vec());
    for ((id, length, rows), together) in texts.into_iter().zip(together) {
        assert_eq!(engine.rewind(id, length), length);
        assert_eq!(step(&mut engine, id, rows), together);
    }
}

#[test]
fn going_back_keeps_only_state_that_is_still_right() {
    for (tiny, far_kept) in [(Tiny::Flash, 0), (Tiny::Llama, 119)] {
        let (mut engine, _) = start(model(tiny));
        let (id, tokens) = (engine.open().unwrap(), &tiny.tokens()[..140]);
        let expected = feed(&mut engine, id, tokens);

        // A rejected draft that closes groups of 4 and 128.
        engine.rewind(id, 0);
        feed(&mut engine, id, &tokens[..120]);
        step(&mut engine, id, &[(tokens[120] + 1) % 40; 16]);
        assert_eq!(engine.reuse(id, tokens), 120);
        assert_eq!(feed(&mut engine, id, &tokens[120..]), expected);

        // Two short steps back are as far as one long one.
        assert_eq!(engine.rewind(id, 130), 130);
        assert_eq!(engine.rewind(id, 119), far_kept);
        assert_eq!(feed(&mut engine, id, &tokens[far_kept..]), expected);
    }
}

#[test]
fn a_cancelled_prompt_resumes_where_it_stopped() {
    let (mut engine, _) = start(model(Tiny::Flash));
    let (id, tokens) = (engine.open().unwrap(), &Tiny::Flash.tokens()[..150]);
    let stop_after_one = |done| match done {
        0 => ControlFlow::Continue(()),
        _ => ControlFlow::Break(()),
    };
    assert!(engine.prompt(id, tokens, stop_after_one).unwrap().is_none());
    assert_eq!(engine.reuse(id, tokens), PROMPT_ROWS);
    let resumed = feed(&mut engine, id, &tokens[PROMPT_ROWS..]);
    let cold = engine.open().unwrap();
    assert_eq!(resumed, feed(&mut engine, cold, tokens));
}

#[test]
fn plans_are_kept_and_greedy_steps_read_no_logits() {
    let (mut engine, log) = start(model(Tiny::Llama));
    let id = engine.open().unwrap();
    let mut sampling = Sampling {
        temperature: 0.0,
        ..Sampling::default()
    };
    engine.prepare_decode(4, 100).unwrap();
    for rows in [1, 1, 3, 4, 9, 16, 1] {
        let mut output = engine.decode(&[(id, &vec![1; rows])]).unwrap();
        let likeliest = output.picks(0).unwrap()[rows - 1];
        assert_eq!(output.sample(0, &sampling).unwrap(), likeliest);
    }
    assert_eq!(log.lock().unwrap().reads, 0);
    sampling.temperature = 1.0;
    let mut output = engine.decode(&[(id, &[1])]).unwrap();
    output.sample(0, &sampling).unwrap();

    let log = log.lock().unwrap();
    let rows: Vec<usize> = log.prepared.iter().map(|shape| shape.rows).collect();
    assert_eq!((log.loads, rows, log.reads), (1, vec![4, 1, 16], 1));
}

#[test]
fn a_fault_fails_only_its_own_sequence() {
    let mut tensors = Tiny::Flash.tensors();
    let table = tensors.iter_mut().find(|t| t.name == "embed.weight");
    table.unwrap().data[..4].fill(0xff);
    let (mut engine, log) = start(model_of(Tiny::Flash, &tensors));
    let [good, bad] = [(); 2].map(|()| engine.open().unwrap());

    let mut output = engine.decode(&[(bad, &[5, 0]), (good, &[5, 6])]).unwrap();
    assert!(matches!(output.picks(0), Err(Error::Fault { position: 1 })));
    let expected = output.logits(1).unwrap().to_vec();
    assert!(engine.tokens(bad).is_empty());
    assert_eq!(step(&mut engine, bad, &[5, 6]), expected);

    log.lock().unwrap().fail_next_run = true;
    let failure = engine.decode(&[(good, &[7])]).err().unwrap();
    assert_eq!(failure.to_string(), "the device was lost");
    assert_eq!(step(&mut engine, good, &[5, 6]), expected);
}

#[test]
fn bad_steps_are_refused_before_the_weights_are_loaded() {
    let (mut engine, log) = start(model(Tiny::Llama));
    let id = engine.open().unwrap();
    let steps: [&[(SequenceId, &[u32])]; 5] = [
        &[],
        &[(id, &[])],
        &[(id, &[47])],
        &[(id, &[1; 17])],
        &[(id, &[1]), (id, &[1])],
    ];
    for step in steps {
        assert!(engine.decode(step).is_err(), "{step:?}");
    }
    let long = engine.prompt(id, &[1; CONTEXT + 1], |_| ControlFlow::Continue(()));
    assert!(matches!(long, Err(Error::PastContext { tokens: 513, .. })));
    assert_eq!(log.lock().unwrap().loads, 0);
}

#[test]
fn closing_a_sequence_frees_its_slot_and_pages() {
    let (mut engine, _) = start(model(Tiny::Llama));
    let [a, b, c] = [(); 3].map(|()| engine.open().unwrap());
    assert!(matches!(engine.open(), Err(Error::Full(_))));
    feed(&mut engine, a, &[1; 257]);
    feed(&mut engine, b, &[1; 257]);
    assert!(matches!(engine.decode(&[(c, &[1])]), Err(Error::Full(_))));
    engine.close(a);
    step(&mut engine, c, &[1]);
    assert_eq!(engine.open().unwrap(), a);
}
