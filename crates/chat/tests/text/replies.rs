use rorqual_chat::Part::{Answer, Reasoning};
use rorqual_chat::{Part, ReplyDecoder, Tokenizer};

use crate::{END, END_THINK, THINK, byte_vocabulary, bytes};

/// What each token adds, and then what is left at the end.
fn stream(prompt: &[u32], tokens: &[u32]) -> Vec<(Part, String)> {
    let tokenizer = Tokenizer::from_gguf(&byte_vocabulary()).unwrap();
    let mut decoder = ReplyDecoder::chat(&tokenizer, prompt);
    let mut pieces: Vec<_> = tokens.iter().map(|&token| decoder.push(token)).collect();
    pieces.push(decoder.finish());
    pieces
}

fn deltas(tokens: &[u32]) -> Vec<String> {
    let pieces = stream(&[], tokens).into_iter();
    pieces.map(|(_, text)| text).collect()
}

#[test]
fn a_character_split_over_tokens_arrives_whole() {
    assert_eq!(deltas(&bytes("😀ok")), ["", "", "", "😀", "o", "k", ""]);
}

#[test]
fn invalid_or_cut_bytes_become_one_replacement_each() {
    assert_eq!(deltas(&[0x61, 0x80, 0x62]), ["a", "\u{fffd}", "b", ""]);
    assert_eq!(deltas(&[0x61, 0xf0, 0x9f]), ["a", "", "", "\u{fffd}"]);
}

#[test]
fn the_stream_equals_the_whole_for_any_bytes() {
    let mut rng = fastrand::Rng::with_seed(1);
    let likely = [0x61, 0x80, 0x98, 0x9f, 0xbf, 0xc3, 0xe2, 0xed, 0xf0, 0xff];
    let raw: Vec<u8> = (0..5000).map(|_| rng.choice(likely).unwrap()).collect();
    let tokens: Vec<u32> = raw.iter().map(|&byte| byte.into()).collect();
    assert_eq!(deltas(&tokens).concat(), String::from_utf8_lossy(&raw));
}

#[test]
fn control_tokens_and_padding_ids_add_no_text() {
    assert_eq!(deltas(&[0x61, END, 9999, 0x62]).concat(), "ab");
}

#[test]
fn reasoning_is_kept_apart_from_the_answer() {
    let parts = |prompt: &[u32], tokens: &[u32]| {
        let pieces = stream(prompt, tokens);
        [Reasoning, Answer].map(|wanted| -> String {
            let of_part = pieces.iter().filter(|(part, _)| *part == wanted);
            of_part.map(|(_, text)| &**text).collect()
        })
    };
    assert_eq!(parts(&[THINK], &[0x61, END_THINK, 0x62]), ["a", "b"]);
    assert_eq!(parts(&[], &[THINK, 0x61, END_THINK, 0x62]), ["a", "b"]);
    assert_eq!(parts(&[THINK, END_THINK], &[0x62]), ["", "b"]);
    assert_eq!(parts(&[END_THINK, THINK], &[0x61]), ["a", ""], "cut short");
    assert_eq!(parts(&[], &[0x62, THINK, 0x63]), ["", "b<think>c"]);
}
