use std::assert_matches;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use rorqual_engine::{Demand, Engine, Error, Fit, Sampling, SequenceId};
use rorqual_models::Model;
use rorqual_tiny::Tiny;

use crate::watched::{Log, PROMPT_ROWS, Watched};
use crate::{model, model_with_a_bad_token};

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
    for tiny in [Tiny::Flash, Tiny::V41, Tiny::Granite] {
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
        assert_eq!(engine.rewind(id, 120), 120);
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
    assert_eq!(engine.tokens(id).len(), PROMPT_ROWS);
    let resumed = feed(&mut engine, id, &tokens[PROMPT_ROWS..]);
    let cold = engine.open().unwrap();
    assert_eq!(resumed, feed(&mut engine, cold, tokens));
}

#[test]
fn plans_are_kept_and_only_picks_come_back() {
    let (mut engine, log) = start(model(Tiny::Llama));
    let id = engine.open().unwrap();
    for rows in [1, 1, 3, 4, 9, 16, 1] {
        let output = engine.decode(&[(id, &vec![1; rows])]).unwrap();
        assert_eq!(output.picks(0).unwrap().len(), rows);
    }
    let sampling = Sampling {
        temperature: Some(1.0),
        ..Sampling::default()
    };
    engine.sample(&[(id, &[1])], &sampling).unwrap();

    let log = log.lock().unwrap();
    let rows: Vec<usize> = log.prepared.iter().map(|shape| shape.rows).collect();
    assert_eq!((log.loads, rows, log.reads), (1, vec![1, 4, 16, 1], 0));
}

#[test]
fn a_fault_fails_only_its_own_sequence() {
    let (mut engine, log) = start(model_with_a_bad_token());
    let [good, bad] = [(); 2].map(|()| engine.open().unwrap());

    let mut output = engine.decode(&[(bad, &[5, 0]), (good, &[5, 6])]).unwrap();
    assert_matches!(output.picks(0), Err(Error::Fault { position: 1 }));
    let expected = output.logits(1).unwrap().to_vec();
    let last = &expected[expected.len() / 2..];
    assert_eq!(engine.tokens(bad), [5]);

    log.lock().unwrap().poison = Some(7);
    let failure = engine.decode(&[(bad, &[7])]).err().unwrap();
    assert_eq!(failure.to_string(), "the device failed");
    assert_eq!(step(&mut engine, bad, &[6]), last);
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
    assert_matches!(long.err(), Some(Error::PastContext { tokens: 513, .. }));
    assert_eq!(log.lock().unwrap().loads, 0);
}

#[test]
fn closing_a_sequence_frees_its_slot_and_pages() {
    let (mut engine, _) = start(model(Tiny::Llama));
    let [a, b, c] = [(); 3].map(|()| engine.open().unwrap());
    assert_matches!(engine.open(), Err(Error::Full(_)));
    feed(&mut engine, a, &[1; 257]);
    feed(&mut engine, b, &[1; 257]);
    assert_matches!(engine.decode(&[(c, &[1])]).err(), Some(Error::Full(_)));
    engine.close(a);
    step(&mut engine, c, &[1]);
    assert_eq!(engine.open().unwrap(), a);
}
