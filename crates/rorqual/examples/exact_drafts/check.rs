//! Checks that drafting and batching change no token. It panics where they do.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, mpsc};

use rorqual_engine::{
    Constraint, Demand, Draft, Engine, Event, Generator, Guess, Guesser, Request, Sampling,
    Settings, Summary,
};
use rorqual_ops::MAX_DECODE_ROWS;

/// Tokens in a reply: enough for one whole draft, and a little more.
const REPLY: usize = 20;

/// From these the replies cross the end of a page, of the longest group and of a window. The last
/// is also where the first compressed rows appear.
const PROMPTS: [usize; 4] = [245, 118, 125, 2];

pub fn demand() -> Demand {
    Demand {
        context: Some(512),
        sequences: PROMPTS.len(),
        tokens: Some(1024),
        decode_rows: 3 * MAX_DECODE_ROWS,
        ..Demand::default()
    }
}

fn text(engine: &Engine, length: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(length as u64);
    let vocabulary = engine.limits().vocabulary as u32;
    Vec::from_fn(length, |_| rng.u32(..vocabulary))
}

/// A row's logits are the same to the bit in a step of each of these `sizes` as in one of its own.
pub fn rows(engine: &mut Engine, sizes: impl IntoIterator<Item = usize>) {
    let (start, id) = (PROMPTS[0], engine.open().unwrap());
    let tokens = text(engine, start + MAX_DECODE_ROWS);
    let prompt = engine.prompt(id, &tokens[..start], |_| ControlFlow::Continue(()));
    prompt.unwrap().unwrap().picks(0).unwrap();
    let bits = |engine: &mut Engine, rows: &[u32]| -> Vec<u32> {
        let mut output = engine.decode(&[(id, rows)]).unwrap();
        bytemuck::cast_slice(output.logits(0).unwrap()).to_vec()
    };
    let alone = tokens[start..].chunks(1).flat_map(|row| bits(engine, row));
    let alone: Vec<u32> = alone.collect();
    for size in sizes {
        assert_eq!(engine.rewind(id, start), start);
        let together = bits(engine, &tokens[start..][..size]);
        assert!(alone.starts_with(&together), "{size} rows differ");
    }
    engine.close(id);
}

/// What a scripted drafter does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Script {
    Right,
    /// Wrong from this position of every draft on.
    WrongAt(usize),
    /// Wrong at a position that moves on each round.
    WrongInTurn,
}

struct Scripted {
    /// The prompt and its plain reply.
    truth: Vec<u32>,
    script: Script,
    rounds: usize,
}

impl Guesser for Scripted {
    fn guess(&mut self, tokens: &[u32], most: usize, guesses: &mut Vec<Guess>) {
        self.rounds += 1;
        let wrong = match self.script {
            Script::Right => most,
            Script::WrongAt(position) => position,
            Script::WrongInTurn => self.rounds,
        };
        let future = self.truth[tokens.len()..].iter().take(most).enumerate();
        guesses.extend(future.map(|(position, &token)| Guess {
            token: if position < wrong {
                token
            } else {
                token.abs_diff(1)
            },
            chance: 1.0,
        }));
    }
}

/// A grammar that depends on all that has come: it allows two thirds of the tokens, or all.
struct Checksum(Vec<u32>);

impl Constraint for Checksum {
    fn mask(&mut self, allowed: &mut [u32]) -> Result<bool, String> {
        let sum: u32 = self.0.iter().sum();
        allowed[0] = 0xdb6d_b6db_u32.rotate_left(sum);
        Ok(!self.0.len().is_multiple_of(5))
    }

    fn advance(&mut self, token: u32) -> Result<(), String> {
        self.0.push(token);
        Ok(())
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), String> {
        self.0.truncate(self.0.len() - tokens);
        Ok(())
    }
}

/// Greedy, filtered, penalised under a grammar, and so hot that the noise alone decides. A model's
/// drafter shares that noise, so it is right about the last even with random weights.
fn request(engine: &Engine, index: usize) -> Request {
    let mut request = Request {
        prompt: text(engine, PROMPTS[index]),
        max_tokens: Some(REPLY),
        sampling: Sampling {
            temperature: Some([0.0, 0.9, 1.2, 1e9][index]),
            seed: Some(index as u64),
            ..Sampling::default()
        },
        ..Request::default()
    };
    let sampling = &mut request.sampling;
    if index == 1 {
        (sampling.top_k, sampling.top_p, sampling.min_p) = (Some(30), Some(0.9), Some(0.01));
    } else if index == 2 {
        (sampling.presence_penalty, sampling.frequency_penalty) = (0.7, 0.9);
        (sampling.repetition_penalty, sampling.bias) = (Some(1.4), vec![(3, 4.0), (4, 4.0)]);
        request.constraint = Some(Box::new(Checksum(Vec::new())));
    }
    request
}

type Reply = (Vec<u32>, Summary);

fn run(generator: &mut Generator, together: bool) -> Vec<Reply> {
    let mut submitted = Vec::new();
    for index in 0..PROMPTS.len() {
        let (sender, events) = mpsc::channel();
        let request = request(generator.engine(), index);
        let ticket = generator.submit(request, move |event| drop(sender.send(event)));
        submitted.push((ticket.unwrap(), events));
        while !generator.is_idle() && (!together || index + 1 == PROMPTS.len()) {
            generator.step();
        }
    }
    let reply = |events: &mpsc::Receiver<Event>| {
        let mut reply = Reply::default();
        events.iter().for_each(|event| match event {
            Event::Prompt { .. } => {}
            Event::Token { token, .. } => reply.0.push(token),
            Event::End(summary) => reply.1 = summary.unwrap(),
        });
        reply
    };
    submitted.iter().map(|(_, events)| reply(events)).collect()
}

/// Every way of drafting gives the plain replies: in a batch and, if asked, alone as well.
/// Returns a line for each.
pub fn drafts(engine: Engine, scripts: &[Script], alone_too: bool) -> Vec<String> {
    let has_drafter = engine.model().drafting().is_some();
    let prompts = PROMPTS.map(|length| text(&engine, length));
    let with =
        |engine, draft, settings| Generator::new(engine, Settings { draft, ..settings }).unwrap();
    let mut generator = with(engine, Draft::Off, Settings::default());
    let plain: Vec<_> = run(&mut generator, false)
        .into_iter()
        .map(|it| it.0)
        .collect();
    assert!(plain.iter().all(|reply| reply.len() == REPLY));

    let mut lines = Vec::new();
    let mut check = |generator: &mut Generator, name: &str, expect: &dyn Fn(&[Reply]) -> bool| {
        for together in [true, false].into_iter().take(1 + usize::from(alone_too)) {
            let replies = run(generator, together);
            let (tokens, summaries): (Vec<_>, Vec<_>) = replies.iter().cloned().unzip();
            assert_eq!(tokens, plain, "{name}, together: {together}");
            assert!(expect(&replies), "{name}: {summaries:?}");
            let sum = |count: fn(&Summary) -> usize| summaries.iter().map(count).sum::<usize>();
            let (drafted, accepted) = (sum(|it| it.drafted), sum(|it| it.accepted));
            let how = if together { "in a batch" } else { "alone" };
            lines.push(format!(
                "{name}, {how}: equal, with {accepted} of {drafted} drafts kept"
            ));
        }
    };

    let script = Arc::new(Mutex::new(Script::Right));
    let (current, truths) = (script.clone(), prompts.iter().zip(&plain));
    let truths: Vec<_> = truths.map(|(a, b)| [&a[..], b].concat()).collect();
    let scripted = Settings {
        guesser: Box::new(move |prompt| {
            let index = PROMPTS.iter().position(|&length| length == prompt.len());
            Box::new(Scripted {
                truth: truths[index.unwrap()].clone(),
                script: *current.lock().unwrap(),
                rounds: 0,
            })
        }),
        ..Settings::default()
    };
    generator = with(generator.into_engine(), Draft::Always, scripted);
    for &next in scripts {
        *script.lock().unwrap() = next;
        let expect = |replies: &[Reply]| {
            replies.iter().all(|(_, it)| match next {
                Script::Right => it.rounds <= 3,
                Script::WrongAt(0) => it.accepted == 0 && it.drafted > 0,
                _ => it.accepted > 0,
            })
        };
        check(&mut generator, &format!("{next:?}"), &expect);
    }
    if has_drafter {
        generator = with(generator.into_engine(), Draft::Always, Settings::default());
        let expect = |replies: &[Reply]| replies[3].1.accepted > REPLY / 2;
        check(&mut generator, "the model's drafter", &expect);
    }
    lines
}
