//! Tiny model files with known logits, for tests.
//!
//! `tools/tiny_checkpoints.py` describes each model under `models/` and records what transformers
//! makes of it. This crate draws the same weights again and writes them as either kind of file.
//! Since only tests use it, it panics on any failure.

mod convert;
pub mod gguf;
mod recipe;
pub mod safetensors;

use std::path::{Path, PathBuf};

use serde_json::Value;

pub use self::gguf::Gguf;
pub use self::recipe::{Tensor, listed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tiny {
    /// DeepSeek-V4 with FP8 matrices of several tiles and FP4 experts.
    Flash,
    /// DeepSeek-V4 that compresses from its first layer on, with F32 scales on FP8 experts.
    Pro,
    /// With Llama 3's rope and a tied head.
    Llama,
    /// With experts.
    Granite,
}

impl Tiny {
    pub const ALL: [Self; 4] = [Self::Flash, Self::Pro, Self::Llama, Self::Granite];

    fn file(self, name: &str) -> Vec<u8> {
        let folder = format!("{self:?}").to_lowercase();
        let path = PathBuf::from_iter([env!("CARGO_MANIFEST_DIR"), "models", &folder, name]);
        std::fs::read(path).unwrap()
    }

    pub fn config(self) -> Value {
        serde_json::from_slice(&self.file("config.json")).unwrap()
    }

    /// Under their official names.
    pub fn tensors(self) -> Vec<Tensor> {
        let list = String::from_utf8(self.file("tensors.tsv")).unwrap();
        recipe::draw(&list, self.config()["seed"].as_u64().unwrap())
    }

    /// Writes the config and three shards of safetensors. There is no tokenizer.
    pub fn write_folder(self, folder: &Path) {
        safetensors::write_folder(folder, &self.config(), &self.tensors(), 3);
    }

    /// The same model, with no loss, in the layout of llama.cpp's converter.
    pub fn gguf(self) -> Gguf {
        convert::to_gguf(&self.config(), &self.tensors())
    }

    pub fn tokens(self) -> Vec<u32> {
        serde_json::from_slice(&self.file("tokens.json")).unwrap()
    }

    /// What transformers gives in f32, a row for each token.
    pub fn logits(self) -> Vec<f32> {
        let bytes = self.file("logits.f32");
        let values = bytes.as_chunks().0.iter();
        values.map(|&value| f32::from_le_bytes(value)).collect()
    }

    /// The relative L2 error of each row of `logits`, which start at the first token.
    pub fn errors(self, logits: &[f32]) -> Vec<f32> {
        let vocabulary = self.config()["vocab_size"].as_u64().unwrap() as usize;
        let expected = self.logits();
        assert!(logits.len() <= expected.len() && logits.len().is_multiple_of(vocabulary));
        let error = |(found, expected): (&[f32], &[f32])| {
            let squares = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2));
            (squares.sum::<f32>() / expected.iter().map(|b| b * b).sum::<f32>()).sqrt()
        };
        let rows = logits.chunks(vocabulary).zip(expected.chunks(vocabulary));
        rows.map(error).collect()
    }

    /// Panics unless every row of every token is within 1e-4 of transformers'.
    #[track_caller]
    pub fn assert_matches(self, logits: &[f32]) {
        let errors = self.errors(logits);
        assert_eq!(errors.len(), self.tokens().len(), "rows of logits");
        for (position, error) in errors.iter().enumerate() {
            assert!(*error < 1e-4, "{self:?} is off by {error} at {position}");
        }
        let worst = errors.into_iter().fold(0.0, f32::max);
        println!("{self:?}: the largest relative error is {worst:.1e}");
    }
}
