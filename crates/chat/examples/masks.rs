//! Times the masks of replies that are held to a tool call or a JSON schema, on one core.
//!
//!     cargo run --release -p rorqual-chat --example masks -- MODEL
//!
//! It reads only the model's tokenizer and chat format.

use std::error::Error;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rorqual_chat::{AnswerFormat, Chat, Codec, Message, Thinking, Tool, ToolCall};
use rorqual_checkpoint::Checkpoint;
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Each token's shortest time counts, so that other work on the machine does not.
const ROUNDS: usize = 5;
const CODE: &str = include_str!("../src/memo.rs");

fn main() -> Result<()> {
    let path = PathBuf::from(std::env::args_os().nth(1).ok_or("name a model")?);
    let codec = Codec::new(Checkpoint::open(&path)?.text()?, None)?;
    let began = Instant::now();
    codec.prepare_grammars()?;
    println!("preparing the vocabulary: {:.0?}", began.elapsed());

    let text = json!({"type": "string"});
    let short = json!({"type": "string", "maxLength": 120});
    for (name, (chat, reply)) in [
        ("a call that writes a file", call(&text)),
        ("records", records(&text)),
        ("records with a maxLength", records(&short)),
    ] {
        for (drafts, note) in [(false, ""), (true, ", after a rejected draft")] {
            let mut times = token_times(&codec, &chat, &reply, drafts)?;
            times.sort();
            let (count, sum) = (times.len(), times.iter().sum::<Duration>());
            let (mean, most) = (sum / count as u32, times[count - 1]);
            println!("{name}{note}: {count} tokens, mean {mean:.0?}, most {most:.1?}");
        }
    }
    Ok(())
}

fn question() -> Chat {
    Chat::new([Message::user("Go on.")], Thinking::Off)
}

fn object(properties: Value) -> Value {
    let names = Vec::from_iter(properties.as_object().into_iter().flat_map(|it| it.keys()));
    json!({"type": "object", "properties": properties, "required": names})
}

/// One call among twenty tools.
fn call(text: &Value) -> (Chat, Message) {
    let tool = |index| Tool {
        name: format!("write_{index}"),
        parameters: object(json!({"path": text, "text": text})),
        ..Tool::default()
    };
    let (mut chat, mut reply) = (question(), Message::assistant(""));
    chat.tools.extend((0..20).map(tool));
    reply.calls.push(ToolCall {
        id: String::new(),
        name: "write_7".into(),
        arguments: json!({"path": "src/memo.rs", "text": CODE}).to_string(),
    });
    (chat, reply)
}

/// A list with an object for each line of a file.
fn records(text: &Value) -> (Chat, Message) {
    let record = object(json!({"line": {"type": "integer"}, "text": text}));
    let lines = CODE.lines().map(str::trim).zip(1..);
    let list = lines.map(|(text, line)| json!({"line": line, "text": text}));
    let mut chat = question();
    chat.format = AnswerFormat::Schema(json!({"type": "array", "items": record}));
    (chat, Message::assistant(Value::from_iter(list).to_string()))
}

/// What it takes to find the mask for each token of `reply`, and to accept that token.
fn token_times(codec: &Codec, chat: &Chat, reply: &Message, drafts: bool) -> Result<Vec<Duration>> {
    let prompt = codec.prompt(chat, usize::MAX)?;
    let mut later = chat.clone();
    later.messages.push(reply.clone());
    let whole = codec.prompt(&later, usize::MAX)?.tokens;
    let rest = whole.strip_prefix(&*prompt.tokens);
    let rest = rest.ok_or("this model's format rewrites a finished turn; name another model")?;
    let tokens = rest.iter().take_while(|id| !codec.stops().contains(id));

    let mut times = vec![Duration::MAX; tokens.count()];
    let mut mask = vec![0; 1 << 13];
    for _ in 0..ROUNDS {
        let mut grammar = codec.grammar(&prompt, chat)?.ok_or("it has no grammar")?;
        for (&token, time) in rest.iter().zip(&mut times) {
            if drafts {
                grammar.advance(token)?;
                grammar.roll_back(1)?;
            }
            let began = Instant::now();
            grammar.mask(&mut mask)?;
            grammar.advance(token)?;
            *time = began.elapsed().min(*time);
        }
    }
    Ok(times)
}
