//! Compiles grammars for one vocabulary.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::calls::MARK;
use crate::{Error, Result, Tokenizer};

/// An agent sends the same tools with every turn, and its helpers have a few sets more.
const REMEMBERED: usize = 8;

pub(crate) struct Compiler {
    factory: ParserFactory,
    /// Sources and their unused matchers, the last used first.
    recent: Mutex<VecDeque<(String, Matcher)>>,
}

impl Compiler {
    pub fn new(tokenizer: &Tokenizer, stops: &[u32]) -> Result<Self, String> {
        let spell = |id| {
            let bytes = tokenizer.bytes(id);
            match tokenizer.added(id) {
                Some(_) if !bytes.trim_ascii().is_empty() => [&[MARK], &*bytes].concat(),
                _ if bytes.contains(&MARK) => Vec::new(),
                _ => bytes,
            }
        };
        let size = tokenizer.size();
        let words: Vec<Vec<u8>> = (0..size).map(spell).collect();
        let stops = Vec::from_iter(stops.iter().copied().filter(|&id| id < size));
        let &eos = stops
            .first()
            .ok_or("the model has no token that ends a reply")?;
        let trie = TokTrie::from(&TokRxInfo::new(size, eos), &words);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&stops)));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(brief)?;
        // Its logs and long errors would quote the request and the reply.
        factory.quiet().limits_mut().verbose_errors = false;
        let recent = Mutex::default();
        Ok(Self { factory, recent })
    }

    pub fn vocabulary(&self) -> TokEnv {
        self.factory.tok_env().clone()
    }

    pub fn compile(&self, source: String) -> Result<Matcher> {
        let lock = || self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        let known = {
            let mut recent = lock();
            let place = recent.iter().position(|(known, _)| *known == source);
            place.and_then(|place| recent.remove(place))
        };
        let matcher = match known {
            Some((_, matcher)) => matcher,
            None => {
                let grammar = TopLevelGrammar::from_lark(source.clone());
                let mut matcher = Matcher::new(self.factory.create_parser(grammar));
                (matcher.compute_mask()).map_err(|cause| Error::Schema(brief(cause)))?;
                matcher
            }
        };
        // A shallow clone would share a lexer whose states have a limit.
        let (own, mut recent) = (matcher.deep_clone(), lock());
        recent.push_front((source, matcher));
        recent.truncate(REMEMBERED);
        Ok(own)
    }
}

/// llguidance's later lines quote the grammar.
pub(super) fn brief(cause: impl ToString) -> String {
    let cause = cause.to_string();
    let line = cause.lines().next().unwrap_or_default();
    let reason = line.rsplit("failed to compile JSON schema: ").next();
    reason.unwrap_or(line).into()
}
