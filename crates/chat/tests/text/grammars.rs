use rorqual_chat::{
    AnswerFormat, Chat, Codec, Grammar, Message, Piece, Thinking, ToolCall, ToolChoice,
};
use serde_json::{Value, json};

use crate::calls::{SPELT_LIST, awkward_calls, split_up};
use crate::{Kind, call, chat_with_tools, prompt, reply_with, tool};

fn grammar(codec: &Codec, chat: &Chat) -> Grammar {
    codec.grammar(&prompt(codec, chat), chat).unwrap().unwrap()
}

fn mask(grammar: &mut Grammar) -> Option<Vec<u32>> {
    let mut words = vec![0; 5000];
    grammar.mask(&mut words).unwrap().then_some(words)
}

fn allows(grammar: &mut Grammar, token: u32) -> bool {
    mask(grammar).is_none_or(|words| words[token as usize / 32] >> (token % 32) & 1 == 1)
}

/// Whether a reply may be `tokens` and end there.
fn accepts(codec: &Codec, chat: &Chat, tokens: &[u32]) -> bool {
    let mut grammar = grammar(codec, chat);
    let take = |&token: &u32| allows(&mut grammar, token) && grammar.advance(token).is_ok();
    tokens.iter().all(take) && allows(&mut grammar, codec.stops()[0])
}

fn accepts_calls(codec: &Codec, chat: &Chat, calls: &[ToolCall]) -> bool {
    accepts(codec, chat, &reply_with(codec, "", calls))
}

#[test]
fn well_formed_calls_are_allowed_in_any_order_of_arguments() {
    for (kind, codec) in Kind::each() {
        let tokens = reply_with(codec, "a < b", &awkward_calls());
        for tokens in [split_up(codec, &tokens), tokens] {
            assert!(accepts(codec, &chat_with_tools(), &tokens), "{kind:?}");
        }
    }
}

#[test]
fn malformed_calls_are_ruled_out() {
    for (kind, codec) in Kind::each() {
        let chat = chat_with_tools();
        for wrong in [
            call("walk", json!({})),
            call("run", json!({"seconds": 1})),
            call("run", json!({"command": "ls", "speed": 1})),
            call("run", json!({"command": "ls", "seconds": "soon"})),
            call("run", json!({"command": "ls", "shell": "fish"})),
        ] {
            assert!(
                !accepts_calls(codec, &chat, std::slice::from_ref(&wrong)),
                "{kind:?}: {wrong:?}"
            );
        }
        let whole = reply_with(codec, "", &awkward_calls()[..1]);
        assert!(
            !accepts(codec, &chat, &whole[..whole.len() - 1]),
            "{kind:?}"
        );
    }
}

#[test]
fn granites_spelt_tag_opens_calls_too() {
    let Some(codec) = Kind::Granite.codec() else {
        return;
    };
    for (text, is_allowed) in [
        (SPELT_LIST, true),
        (&SPELT_LIST.replace("now", "then"), false),
    ] {
        let tokens = codec.tokenizer().encode(text).unwrap();
        assert_eq!(accepts(codec, &chat_with_tools(), &tokens), is_allowed);
    }
}

#[test]
fn the_choice_of_tools_is_enforced() {
    for (kind, codec) in Kind::each() {
        let (calls, text) = (awkward_calls(), reply_with(codec, "No.", &[]));
        let verdicts = |tool_choice, single_call| {
            let chat = Chat {
                tool_choice,
                single_call,
                ..chat_with_tools()
            };
            let [one, two] = [1, 2].map(|count| accepts_calls(codec, &chat, &calls[..count]));
            [accepts(codec, &chat, &text), one, two]
        };
        assert_eq!(
            verdicts(ToolChoice::Auto, true),
            [true, true, false],
            "{kind:?}"
        );
        assert_eq!(
            verdicts(ToolChoice::Required, false),
            [false, true, true],
            "{kind:?}"
        );
        assert_eq!(
            verdicts(ToolChoice::Named("run".into()), false),
            [false, true, false]
        );
        // SmolLM2 has no token for the tag, and what it spells is then read as text.
        let spells = kind == Kind::SmolLm;
        assert_eq!(
            verdicts(ToolChoice::None, false),
            [true, spells, spells],
            "{kind:?}"
        );
    }
}

#[test]
fn reasoning_and_free_text_need_no_mask() {
    let Some(codec) = Kind::V4.codec() else {
        return;
    };
    let mut grammar = grammar(
        codec,
        &Chat {
            thinking: Thinking::On,
            ..chat_with_tools()
        },
    );
    let text = "<｜DSML｜ is a tag</think>So a < b, </｜DSML｜ and <｜DSML｜";
    for token in codec.tokenizer().encode(text).unwrap() {
        assert!(mask(&mut grammar).is_none());
        grammar.advance(token).unwrap();
    }
    assert!(mask(&mut grammar).is_some());
}

#[test]
fn rolling_back_restores_every_mask() {
    for (kind, codec) in Kind::each() {
        for tool_choice in [ToolChoice::Auto, ToolChoice::Required] {
            let tokens = reply_with(codec, "", &awkward_calls()[..2]);
            let mut grammar = grammar(
                codec,
                &Chat {
                    tool_choice,
                    ..chat_with_tools()
                },
            );
            for at in 0..tokens.len() {
                let (before, draft) = (mask(&mut grammar), &tokens[at..tokens.len().min(at + 4)]);
                draft
                    .iter()
                    .for_each(|&token| grammar.advance(token).unwrap());
                mask(&mut grammar);
                grammar.roll_back(draft.len()).unwrap();
                assert!(mask(&mut grammar) == before, "{kind:?} at {at}");
                grammar.advance(tokens[at]).unwrap();
            }
            assert!(allows(&mut grammar, codec.stops()[0]));
        }
    }
}

#[test]
fn a_rejected_draft_leaves_no_mask_behind() {
    let mut chat = Chat::new([Message::user("Go on.")], Thinking::Off);
    chat.format = AnswerFormat::Schema(json!({}));
    for (kind, codec) in Kind::each() {
        let advance = |grammar: &mut Grammar, text| {
            for token in codec.tokenizer().encode(text).unwrap() {
                grammar.advance(token).unwrap();
            }
        };
        let (mut drafted, mut plain) = (grammar(codec, &chat), grammar(codec, &chat));
        advance(&mut drafted, "[");
        advance(&mut plain, "[");
        // Both end as far into a string, but only a key is followed by a colon.
        let (draft, pick) = ("[\"", "{\"");
        advance(&mut drafted, draft);
        mask(&mut drafted);
        let rejected = codec.tokenizer().encode(draft).unwrap().len();
        drafted.roll_back(rejected).unwrap();
        advance(&mut drafted, pick);
        advance(&mut plain, pick);
        assert!(mask(&mut drafted) == mask(&mut plain), "{kind:?}");
    }
}

/// What a model that picks at random among the allowed tokens writes.
fn ramble(codec: &Codec, chat: &Chat, rng: &mut fastrand::Rng) -> Vec<Piece> {
    let mut grammar = grammar(codec, chat);
    let mut reader = codec.reader(&prompt(codec, chat), Some(chat), &[]);
    let mut pieces = Vec::new();
    loop {
        let words = mask(&mut grammar).unwrap().into_iter().zip(0..);
        let words = Vec::from_iter(words.filter(|&(word, _)| word != 0));
        let (word, index) = rng.choice(words).unwrap();
        let bits = Vec::from_iter((0..32).filter(|bit| word >> bit & 1 == 1));
        let token = index * 32 + rng.choice(bits).unwrap();
        if codec.stops().contains(&token) {
            return [pieces, reader.finish(false)].concat();
        }
        grammar.advance(token).unwrap();
        pieces.extend(reader.push(token));
    }
}

#[test]
fn whatever_is_allowed_satisfies_a_strict_schema() {
    let schema = json!({
        "type": "object",
        "properties": {
            "n": {"type": "integer", "minimum": 3, "maximum": 9},
            "code": {"$ref": "#/$defs/code"},
        },
        "required": ["n", "code"],
        "additionalProperties": false,
        "$defs": {"code": {"type": "string", "pattern": "^[0-9]{2}$"}},
    });
    let check = |json: &str| {
        let value: Value = serde_json::from_str(json).unwrap();
        assert!((3..=9).contains(&value["n"].as_i64().unwrap()), "{json}");
        assert!(
            value["code"].as_str().unwrap().parse::<u8>().is_ok(),
            "{json}"
        );
    };
    let mut rng = fastrand::Rng::with_seed(1);
    for (kind, codec) in Kind::each() {
        let mut chat = Chat::new([Message::user("Write a poem.")], Thinking::Off);
        chat.format = AnswerFormat::Schema(schema.clone());
        let text = |piece| match piece {
            Piece::Answer(text) => text,
            other => panic!("{other:?}"),
        };
        check(&String::from_iter(
            ramble(codec, &chat, &mut rng).into_iter().map(text),
        ));

        chat.tools = vec![tool("pick", schema.clone())];
        (chat.tools[0].strict, chat.single_call, chat.tool_choice) =
            (true, true, ToolChoice::Required);
        match ramble(codec, &chat, &mut rng).last() {
            Some(Piece::Call(call)) => check(&call.arguments),
            other => panic!("{kind:?}: {other:?}"),
        }
    }
}

#[test]
fn reasoning_comes_before_a_schema_and_keeps_to_its_budget() {
    for (kind, open) in [(Kind::V4, ""), (Kind::Qwen3, "<think>")] {
        let Some(codec) = kind.codec() else { continue };
        let chat = Chat {
            format: AnswerFormat::Object,
            thinking_budget: Some(3),
            ..Chat::new([Message::user("Hi")], Thinking::On)
        };
        for (text, is_allowed) in [
            ("a b c</think>\n\n{\"n\": 1}", true),
            ("a b c d</think>{}", false),
            ("a</think>b", false),
            ("a", false),
        ] {
            let tokens = codec.tokenizer().encode(&format!("{open}{text}")).unwrap();
            assert_eq!(
                accepts(codec, &chat, &tokens),
                is_allowed,
                "{kind:?}: {text}"
            );
        }
    }
}

#[test]
fn loose_and_very_wide_tools_can_be_called() {
    let wide = (0..70).map(|index| (format!("p{index}"), json!({"type": ["string", "null"]})));
    let wide = json!({"properties": Value::from_iter(wide), "required": ["p69"]});
    let chat = Chat {
        tools: vec![tool("any", json!({"type": "object"})), tool("wide", wide)],
        ..chat_with_tools()
    };
    let calls = [
        call("any", json!({"a": 1, "b": "c"})),
        call("wide", json!({"p69": "x", "p3": null})),
    ];
    for (kind, codec) in Kind::each() {
        assert!(accepts_calls(codec, &chat, &calls), "{kind:?}");
    }
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused() {
    let Some(codec) = Kind::SmolLm.codec() else {
        return;
    };
    for (schema, cause) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"$ref": "#/$defs/absent"}), "absent"),
        (
            json!({"type": "integer", "minimum": 2, "maximum": 1}),
            "minimum",
        ),
        (json!([]), "no JSON object"),
    ] {
        let chat = Chat {
            format: AnswerFormat::Schema(schema),
            ..chat_with_tools()
        };
        let refusal = codec
            .grammar(&prompt(codec, &chat), &chat)
            .err()
            .unwrap()
            .to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn as_many_tools_as_a_server_takes_can_be_called() {
    let property = |tool, index| {
        let schema = match index % 3 {
            0 => json!({"type": "string"}),
            1 => json!({"enum": [format!("a{tool}"), "b"]}),
            _ => json!({"type": "array"}),
        };
        (format!("p{index}_{tool}"), schema)
    };
    let define = |at| {
        let properties = Value::from_iter((0..12).map(|index| property(at, index)));
        tool(&format!("mcp__{at}"), json!({"properties": properties}))
    };
    let mut chat = chat_with_tools();
    chat.tools = (0..1024).map(define).collect();
    let calls = [
        call("mcp__1", json!({"p1_1": "a1"})),
        call("mcp__999", json!({"p2_999": [], "p1_999": "a999"})),
    ];
    for kind in [Kind::V4, Kind::Qwen3] {
        if let Some(codec) = kind.codec() {
            assert!(accepts_calls(codec, &chat, &calls), "{kind:?}");
        }
    }
}
