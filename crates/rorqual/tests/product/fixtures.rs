//! Tiny models on disk, and a way to run the binary on them.

use std::io::{Seek, Write};
use std::process::{Command, Output};

use rorqual_gpu::{Api, Gpu};
use rorqual_ops::testing;
use rorqual_tiny::Tiny;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

const SPECIAL: [&str; 6] = [
    "<｜begin▁of▁sentence｜>",
    "<｜end▁of▁sentence｜>",
    "<｜User｜>",
    "<｜Assistant｜>",
    "<think>",
    "</think>",
];
const CHARACTERS: &str = "abcdefghijklmnopqrstuvwxyz \n\r.,?!:;-'\"()0123456789+*/=_\
                          ABCDEFGHIJKLMNOPQRSTUVWXYZ#$%&@[]{}";

/// A folder that holds a tiny model, with a tokenizer of V4's special tokens and single characters.
pub struct Folder(TempDir);

impl Folder {
    pub fn new(tiny: Tiny) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        tiny.write_folder(folder.0.path());
        let characters = CHARACTERS.chars().map(String::from);
        let tokens = SPECIAL.map(String::from).into_iter().chain(characters);
        let vocabulary: Map<_, _> = tokens.zip((0..).map(Value::from)).collect();
        let added = SPECIAL.map(|token| {
            json!({"id": vocabulary[token], "content": token, "special": false, "normalized": false,
                   "single_word": false, "lstrip": false, "rstrip": false})
        });
        let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
        let tokenizer = json!({"added_tokens": added, "model": model});
        folder.write("tokenizer.json", tokenizer.to_string());
        folder
    }

    pub fn model(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.model())
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }
}

pub fn vulkan() -> Option<Gpu> {
    let adapters = rorqual_gpu::adapters(Api::Vulkan).unwrap_or_default();
    if adapters.is_empty() {
        testing::skip("there is no Vulkan device");
    }
    Some(Gpu::open(adapters.first()?).unwrap())
}

/// The text of some ids under a [`Folder`]'s tokenizer.
pub fn text_of(ids: &[u32]) -> String {
    let token = |&id: &u32| match (id as usize).checked_sub(SPECIAL.len()) {
        Some(index) => &CHARACTERS[index..=index],
        None => SPECIAL[id as usize],
    };
    ids.iter().map(token).collect()
}

/// The binary, with `flags` split at spaces and `input` as its standard input.
pub fn command(name: &str, model: &str, flags: &str, input: impl AsRef<[u8]>) -> Command {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input.as_ref()).unwrap();
    stdin.rewind().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_rorqual"));
    command.args([name, model]).args(flags.split_whitespace());
    if name != "tokenize" && !flags.contains("--device") {
        command.args(["--device", "cpu"]);
    }
    command.stdin(stdin);
    command
}

pub struct Ran {
    pub status: Option<i32>,
    pub out: String,
    pub log: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        Self {
            status: output.status.code(),
            out: String::from_utf8(output.stdout).unwrap(),
            log: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

pub fn rorqual(name: &str, model: &str, flags: &str, input: impl AsRef<[u8]>) -> Ran {
    command(name, model, flags, input).output().unwrap().into()
}

impl Ran {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.log);
        self
    }

    /// Asserts a refusal with `words` in it, and nothing else: so no weights were loaded first.
    #[track_caller]
    pub fn refused(self, words: &[&str]) {
        let log = &self.log;
        assert_eq!((self.status, &*self.out), (Some(1), ""), "{log}");
        assert_eq!(log.lines().count(), 1, "{log}");
        for word in words {
            assert!(log.contains(word), "no {word:?} in {log}");
        }
    }
}
