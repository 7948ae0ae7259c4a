//! The map from tokens to the ids that are hashed. Tokens that differ only in case, accents or
//! the space around them share an id.

use std::collections::HashMap;
use std::path::Path;

use tokenizers::normalizers::{Lowercase, NFD, NFKC, StripAccents};
use tokenizers::pipeline::Normalize;
use tokenizers::{DecodeOptions, Tokenizer};

use crate::text::{ENGRAM_TOKEN_MAP, TOKENIZER};
use crate::{Error, Result, Source, files};

/// The map, and the id that pads the start of a sequence.
pub fn read(source: &Source, vocabulary: usize) -> Result<(Vec<u32>, u32)> {
    let keys = &source.keys;
    let map = match keys.is_gguf() {
        true => keys.list("engram.token_map", vocabulary)?,
        false => of_folder(source, vocabulary)?,
    };
    // ds4 stores the id, and the others the token.
    let key = ("engram_pad_token_id", "engram.pad_token_id");
    let pad = match keys.get("engram.pad_id")? {
        Some(id) => id,
        None => *map
            .get(keys.require::<usize>(key)?)
            .ok_or_else(|| keys.reject(key, format!("there are {vocabulary} tokens")))?,
    };
    Ok((map, pad))
}

fn of_folder(source: &Source, vocabulary: usize) -> Result<Vec<u32>> {
    let [stored, tokenizer] = [ENGRAM_TOKEN_MAP, TOKENIZER].map(|name| source.path.join(name));
    let (map, path): (Vec<u32>, _) = if stored.exists() {
        (files::read_json(&stored)?, stored)
    } else if tokenizer.exists() {
        (of_tokenizer(&tokenizer)?, tokenizer)
    } else {
        return Err(source.refuse(format!(
            "this folder has neither {TOKENIZER} nor {ENGRAM_TOKEN_MAP}, and Engram needs one. \
             Download it with the weights"
        )));
    };
    // A wrong map reads the wrong rows, and nothing else would show it.
    let ids = map.iter().max().map_or(0, |&last| last as usize + 1);
    let expected = source.keys.size("engram_compressed_vocab_size")?;
    if (map.len(), ids) != (vocabulary, expected) {
        let problem = format!(
            "it gives Engram {ids} ids for {} tokens, but the settings call for {expected} for \
             {vocabulary}. Use the file that came with these weights",
            map.len()
        );
        return Err(Error::refused(&path, problem));
    }
    Ok(map)
}

fn of_tokenizer(path: &Path) -> Result<Vec<u32>> {
    let damaged = |cause: tokenizers::Error| Error::damaged(path, cause.to_string());
    let tokenizer = tokenizers::from_str(&files::read_text(path)?).map_err(damaged)?;
    let (mut ids, accents) = (HashMap::new(), StripAccents::new());
    let id_of = |token| {
        let next = ids.len() as u32;
        Ok(*ids.entry(key(&tokenizer, &accents, token)?).or_insert(next))
    };
    // `get_vocab_size` counts some control tokens twice.
    let tokens = 0..tokenizer
        .get_vocab(true)
        .fold(0, |end, (_, id)| end.max(id + 1));
    let map: tokenizers::Result<_> = tokens.map(id_of).collect();
    map.map_err(damaged)
}

fn key(tokenizer: &Tokenizer, accents: &StripAccents, token: u32) -> tokenizers::Result<String> {
    let options = DecodeOptions::default().with_skip_special_tokens(false);
    let text = tokenizer.decode(&[token], &options)?;
    // Part of a character.
    if text.contains('\u{fffd}') {
        return Ok(tokenizer.id_to_token(token).unwrap_or(text));
    }
    let mut folded = text.clone();
    for step in [&NFKC as &dyn Normalize, &NFD, accents, &Lowercase] {
        folded = step.normalize(&folded)?.into_owned();
    }
    let words = folded.split([' ', '\t', '\r', '\n']);
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    Ok(match words.join(" ").trim() {
        "" if words.is_empty() && !folded.is_empty() => " ".into(),
        "" => text,
        key => key.into(),
    })
}
