use std::assert_matches;
use std::ops::ControlFlow;

use rorqual_engine::{Constraint, Error, Event, Request, Sampling};
use rorqual_tiny::Tiny;

use crate::model;
use crate::rig::{Rig, always_drafting, request, text};

#[test]
fn penalties_biases_and_log_probabilities_follow_their_definitions() {
    let (mut rig, prompt) = (Rig::new(&model(Tiny::Llama)), text(1, 12));
    let request = Request {
        prompt: prompt.clone(),
        max_tokens: Some(80),
        odds: Some(3),
        sampling: Sampling {
            repetition_penalty: Some(1.3),
            presence_penalty: 0.4,
            frequency_penalty: 0.3,
            bias: vec![(7, 2.0), (9, -1.0)],
            ..Sampling::default()
        },
        ..Request::default()
    };
    let mut picks = Vec::new();
    let summary = rig.generator.generate(request, |event| {
        if let Event::Token { token, odds } = event {
            picks.push((token, odds.unwrap()));
        }
        ControlFlow::Continue(())
    });
    assert_eq!(summary.unwrap().tokens, 80);

    let (engine, mut reply) = (rig.generator.engine_mut(), Vec::new());
    let (id, mut rows) = (engine.open().unwrap(), prompt.clone());
    for (picked, odds) in picks {
        let mut output = engine.decode(&[(id, &rows)]).unwrap();
        let logits = output.logits(0).unwrap();
        let logits = &logits[logits.len() - logits.len() / rows.len()..];
        let adjusted = |token: u32| {
            let count = reply.iter().filter(|&&other| other == token).count() as f32;
            let logit = match logits[token as usize] {
                logit if count == 0.0 && !prompt.contains(&token) => logit,
                logit if logit < 0.0 => logit * 1.3,
                logit => logit / 1.3,
            };
            let bias = 2.0 * f32::from(token == 7) - f32::from(token == 9);
            logit + bias - 0.4 * count.min(1.0) - 0.3 * count
        };
        let mut order: Vec<u32> = (0..logits.len() as u32).collect();
        order.sort_by(|&a, &b| adjusted(b).total_cmp(&adjusted(a)));
        assert_eq!(picked, order[0]);

        let total = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        order.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        assert!(
            odds.likeliest
                .iter()
                .map(|(token, _)| token)
                .eq(&order[..3])
        );
        for (token, found) in odds.likeliest.into_iter().chain([(picked, odds.picked)]) {
            assert!((logits[token as usize] - total - found).abs() < 1e-3);
        }
        reply.push(picked);
        rows = vec![picked];
    }
}

/// Allows only the tokens of a script, and none after its end.
struct Script(Vec<u32>, usize);

impl Constraint for Script {
    fn mask(&mut self, allowed: &mut [u32]) -> Result<bool, String> {
        if let Some(&token) = self.0.get(self.1) {
            allowed[token as usize / 32] |= 1 << (token % 32);
        }
        Ok(true)
    }

    fn advance(&mut self, token: u32) -> Result<(), String> {
        assert_eq!(token, self.0[self.1]);
        self.1 += 1;
        Ok(())
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), String> {
        self.1 -= tokens;
        Ok(())
    }
}

#[test]
fn a_constrained_copy_is_drafted_and_a_dead_end_fails_its_request_alone() {
    let mut rig = Rig::with(&model(Tiny::Llama), 1024, always_drafting());
    let prompt = text(1, 100);
    let script = [&prompt[10..60], &[1], &prompt[70..]].concat();
    let scripted = |count| Request {
        constraint: Some(Box::new(Script(script.clone(), 0))),
        ..request(&prompt, count)
    };
    let replies = rig.run_all([scripted(81), scripted(90), request(&prompt, 81)]);
    assert_eq!([&replies[0].tokens, &replies[1].tokens], [&script; 2]);
    assert!(replies[0].summary().accepted > 10);
    assert_matches!(replies[1].end, Err(Error::Constraint(_)));
    assert_eq!(replies[2].tokens, rig.run(request(&prompt, 81)).tokens);
}

#[test]
fn meaningless_settings_are_refused() {
    let spoilers: [fn(&mut Sampling); 6] = [
        |it| it.temperature = Some(-1.0),
        |it| it.temperature = Some(f32::NAN),
        |it| it.top_p = Some(1.5),
        |it| it.repetition_penalty = Some(0.0),
        |it| it.frequency_penalty = f32::INFINITY,
        |it| it.bias = vec![(1, f32::NAN)],
    ];
    for spoil in spoilers {
        let mut sampling = Sampling::default();
        assert!(sampling.check().is_ok());
        spoil(&mut sampling);
        assert!(sampling.check().is_err(), "{sampling:?}");
    }
}
