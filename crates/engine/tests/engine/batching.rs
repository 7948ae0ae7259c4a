use std::assert_matches;
use std::sync::mpsc;

use rorqual_engine::{Draft, Error, Event, Finish, Guess, Guesser, Request, Scheduler, Settings};
use rorqual_tiny::Tiny;

use crate::model_with_a_bad_token;
use crate::rig::{Reply, Rig, always_drafting, fast, request, text};

fn without(token: u32, mut request: Request) -> Request {
    request.sampling.bias.push((token, -100.0));
    request
}

#[test]
fn requests_that_outgrow_the_pages_take_turns_and_reply_as_they_would_alone() {
    for tiny in [Tiny::Flash, Tiny::V32, Tiny::Llama] {
        let model = fast(tiny);
        let requests = || (0..5).map(|seed| request(&text(seed, 200 + seed as usize), 110));
        let mut rig = Rig::with(&model, 512, Settings::default());
        let replies = rig.run_all(requests());
        assert!(rig.generator.counters().preemptions > 0, "{tiny:?}");
        for (request, reply) in requests().zip(replies) {
            assert_eq!(reply.tokens, Rig::new(&model).run(request).tokens);
            assert_eq!(reply.summary().finish, Finish::MaxTokens);
        }
    }
}

#[test]
fn a_random_crowd_that_cancels_gets_only_right_replies() {
    for tiny in [Tiny::V41, Tiny::Llama] {
        let (model, mut rng) = (fast(tiny), fastrand::Rng::with_seed(1));
        let prompts = [
            (0, 30),
            (250, 3),
            (250, 40),
            (100, 150),
            (0, 500),
            (250, 250),
        ];
        let prompts =
            prompts.map(|(shared, own)| [text(0, shared), text(own, own as usize)].concat());
        let alone = (prompts.each_ref()).map(|it| Rig::new(&model).run(request(it, 12)).tokens);
        let mut rig = Rig::with(&model, 512, Settings::default());
        let (mut tickets, mut asked) = (Vec::new(), Vec::new());
        for _ in 0..40 {
            let index = rng.usize(..prompts.len());
            let (ticket, events) = rig.submit(request(&prompts[index], 12));
            tickets.push(ticket);
            asked.push((index, events));
            (0..rng.usize(..12)).for_each(|_| rig.generator.step());
            if rng.bool() {
                tickets[rng.usize(tickets.len().saturating_sub(4)..tickets.len())].cancel();
            }
        }
        rig.finish();
        let mut cancelled = 0;
        for (index, events) in asked {
            let reply = Reply::of(&events);
            assert!(alone[index].starts_with(&reply.tokens), "{tiny:?}");
            match reply.summary().finish {
                Finish::Cancelled => cancelled += 1,
                _ => assert_eq!(reply.tokens.len(), 12),
            }
        }
        assert!((1..25).contains(&cancelled), "{cancelled}");
    }
}

#[test]
fn a_stream_and_a_short_prompt_go_on_during_a_long_prompt() {
    let mut rig = Rig::new(&fast(Tiny::Flash));
    let (_stream, streamed) = rig.submit(request(&text(1, 5), 3000));
    (0..3).for_each(|_| rig.generator.step());
    let (_long, long) = rig.submit(request(&text(2, 1000), 1));
    let (_short, short) = rig.submit(request(&text(3, 20), 1));
    let (mut chunks, mut short_is_done) = (0, false);
    while chunks < 10 {
        rig.generator.step();
        short_is_done |= short.try_iter().any(|event| matches!(event, Event::End(_)));
        if let Ok(Event::Prompt { done: 1.., .. }) = long.try_recv() {
            chunks += 1;
            assert!(streamed.try_iter().count() > 0);
        }
    }
    assert!(short_is_done);
}

#[test]
fn a_fault_or_a_failed_step_ends_only_the_request_that_caused_it() {
    let model = model_with_a_bad_token();
    let good = || without(1, without(0, request(&text(1, 20), 12)));
    let expected = Rig::new(&model).run(good()).tokens;
    let forced = |token| {
        let mut request = request(&text(2, 20), 12);
        request.sampling.bias = vec![(token, 100.0)];
        request
    };
    let settings = Settings {
        draft: Draft::Off,
        ..Settings::default()
    };
    let mut rig = Rig::with(&model, 1024, settings);
    rig.log().poison = Some(1);
    let replies = rig.run_all([good(), forced(0), forced(1), request(&[5, 1], 2), good()]);
    assert_matches!(replies[1].end, Err(Error::Fault { position: 20 }));
    assert_matches!(replies[2].end, Err(Error::Backend(_)));
    assert_matches!(replies[3].end, Err(Error::Backend(_)));
    assert_eq!([&replies[0].tokens, &replies[4].tokens], [&expected; 2]);
}

#[test]
fn a_wrong_draft_that_faults_fails_nothing() {
    struct Bad;
    impl Guesser for Bad {
        fn guess(&mut self, _: &[u32], most: usize, guesses: &mut Vec<Guess>) {
            let (token, chance) = (0, 1.0);
            guesses.resize(most, Guess { token, chance });
        }
    }
    let (model, prompt) = (model_with_a_bad_token(), text(1, 120));
    let settings = Settings {
        draft: Draft::Always,
        guesser: Box::new(|_| Box::new(Bad)),
        ..Settings::default()
    };
    let [drafted, plain] = [Rig::with(&model, 1024, settings), Rig::new(&model)]
        .map(|mut rig| rig.run(without(0, request(&prompt, 20))));
    assert!(drafted.summary().drafted > 100);
    assert_eq!(drafted.tokens, plain.tokens);
}

#[test]
fn a_reply_ends_at_a_stop_token_or_with_the_context_even_inside_a_draft() {
    let mut rig = Rig::with(&fast(Tiny::Flash), 256, always_drafting());
    // At such a temperature the noise alone decides, so the drafter is always right.
    let hot = |length| {
        let mut request = request(&text(1, length), usize::MAX);
        request.sampling.temperature = Some(1e9);
        request
    };
    let whole = rig.run(hot(230));
    assert_eq!(
        (whole.tokens.len(), whole.summary().finish),
        (27, Finish::Context)
    );
    assert!(whole.summary().rounds < 10);
    assert_eq!(rig.run(hot(256)).tokens.len(), 1);
    for &stop in &whole.tokens[..8] {
        let stops = vec![stop];
        let stopped = rig.run(Request { stops, ..hot(230) });
        assert_eq!(stopped.summary().finish, Finish::Stop);
        assert_eq!(
            Some(&*stopped.tokens),
            whole.tokens.split(|&it| it == stop).next()
        );
    }
}

#[test]
fn a_scheduler_prepares_ahead_bounds_its_queue_and_ends_every_request() {
    let model = fast(Tiny::Flash);
    let settings = Settings {
        queue: 1,
        ..Settings::default()
    };
    let Rig { generator, log } = Rig::with(&model, 4096, settings);
    let scheduler = Scheduler::start(generator).unwrap();
    let prepared = log.lock().unwrap().prepared.len();
    let submit = |request| {
        let (sender, events) = mpsc::channel();
        let ticket = scheduler.submit(request, move |event| drop(sender.send(event)));
        ticket.map(|ticket| (ticket, events))
    };
    let long = || request(&text(1, 2040), 20);
    let (_ticket, events) = submit(long()).unwrap();
    assert_eq!(
        Reply::of(&events).tokens,
        Rig::new(&model).run(long()).tokens
    );
    assert_eq!(log.lock().unwrap().prepared.len(), prepared);

    assert_matches!(submit(request(&[], 1)).err(), Some(Error::Invalid(_)));
    assert_matches!(
        submit(without(9999, long())).err(),
        Some(Error::UnknownToken { .. })
    );
    // No step can end while the log is held.
    let held = log.lock().unwrap();
    let endless = || submit(request(&text(2, 3), 4000));
    let taken: Vec<_> = (0..5).map(|_| endless().unwrap()).collect();
    assert_matches!(endless().err(), Some(Error::Busy(5)));
    drop(held);

    taken[0].0.cancel();
    assert_eq!(Reply::of(&taken[0].1).summary().finish, Finish::Cancelled);
    scheduler.shut_down();
    for (_, events) in &taken[1..] {
        assert_matches!(Reply::of(events).end, Err(Error::Stopped));
    }
    assert!(matches!(endless(), Err(Error::Stopped)) && !scheduler.is_running());
}
