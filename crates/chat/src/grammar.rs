//! Holds a reply to a JSON schema, or to well-formed calls of the tools that it has.
//!
//! Reasoning and free text need no mask and never reach the parser, which starts at the tag that
//! opens the calls.

mod compiler;
mod lark;

use llguidance::Matcher;
use llguidance::toktrie::TokEnv;
use memchr::memmem::find;

pub(crate) use self::compiler::Compiler;
use self::compiler::brief;
use crate::calls::Markup;
use crate::codec::Opening;
use crate::{AnswerFormat, Chat, Error, Result, ToolChoice};

/// Where a reply stands.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Before the first token, which may open the reasoning.
    Start,
    /// With this many tokens of reasoning.
    Reasoning(usize),
    FreeText,
    Parsing,
}

/// What follows the reasoning.
enum Answer {
    Free,
    /// Free text without this token, which would open a call.
    Without(u32),
    /// Free text, and calls from any of these marked openers on.
    CallsAfter(Vec<Vec<u8>>, Matcher),
    Parsed(Matcher),
}

/// The tokens that one reply may go on with.
pub struct Grammar {
    vocabulary: TokEnv,
    think_markers: Option<[u32; 2]>,
    may_open_reasoning: bool,
    budget: usize,
    answer: Answer,
    phase: Phase,
    /// The marked bytes of the free text.
    text: Vec<u8>,
    /// The phase and the length of `text` before each token.
    history: Vec<(Phase, usize)>,
}

impl Grammar {
    /// Whether `chat` asks anything of its reply that a grammar must see to.
    pub(crate) fn is_needed(chat: &Chat, opening: Opening) -> bool {
        let limits_reasoning = chat.thinking_budget.is_some() && opening != Opening::Answer;
        let is_free = chat.tool_choice == ToolChoice::Auto || chat.tool_choice == ToolChoice::None;
        limits_reasoning || !is_free || !chat.tools.is_empty() || chat.format != AnswerFormat::Text
    }

    pub(crate) fn new(
        chat: &Chat,
        opening: Opening,
        markup: &Markup,
        think_markers: Option<[u32; 2]>,
        compiler: &Compiler,
    ) -> Result<Self> {
        let (tools, schema) = (chat.callable_tools(), chat.format.schema());
        let must_call = matches!(
            chat.tool_choice,
            ToolChoice::Required | ToolChoice::Named(_)
        );
        let calls = lark::Calls {
            markup,
            tools: &tools,
            single: chat.single_call,
        };
        let answer = if must_call && tools.is_empty() {
            let message = "tool_choice asks for a tool that is not declared; add it to the tools";
            return Err(Error::Setting(message.into()));
        } else if must_call || schema.is_some() {
            if chat
                .turns()
                .1
                .is_some_and(|begun| !begun.content.is_empty())
            {
                let message = "a reply that is already begun cannot be held to a format or a call; \
                               leave out the last message";
                return Err(Error::Setting(message.into()));
            }
            let schema = schema.filter(|_| !must_call);
            Answer::Parsed(compiler.compile(lark::whole_answer(&calls, schema)?)?)
        } else if !tools.is_empty() {
            let matcher = compiler.compile(lark::after_opener(&calls)?)?;
            Answer::CallsAfter(markup.marked_openers(), matcher)
        } else if let (Some(&(_, tag)), false) = (markup.tokens.first(), chat.tools.is_empty()) {
            Answer::Without(tag)
        } else {
            Answer::Free
        };
        Ok(Self {
            vocabulary: compiler.vocabulary(),
            think_markers,
            may_open_reasoning: opening == Opening::Either,
            budget: chat.thinking_budget.unwrap_or(usize::MAX),
            answer,
            phase: match opening {
                Opening::Reasoning => Phase::Reasoning(0),
                Opening::Either | Opening::Answer => Phase::Start,
            },
            text: Vec::new(),
            history: Vec::new(),
        })
    }

    /// Sets bit `t % 32` of word `t / 32` for each token `t` that may come next, in words that
    /// come as zeros. Returns `false` instead if every token may.
    pub fn mask(&mut self, allowed: &mut [u32]) -> Result<bool, String> {
        let [open, close] = self.think_markers.unwrap_or([u32::MAX; 2]);
        match (self.phase, &mut self.answer) {
            (Phase::Reasoning(tokens), _) if tokens >= self.budget => set(allowed, close, true),
            // To stop here would be to leave out what was asked for.
            (Phase::Reasoning(_), Answer::Parsed(_)) => {
                allow_all_but(allowed, self.vocabulary.tok_trie().eos_tokens());
            }
            (Phase::Start | Phase::FreeText, Answer::Without(tag)) => {
                allow_all_but(allowed, &[*tag]);
            }
            (Phase::Parsing, Answer::CallsAfter(_, matcher)) | (_, Answer::Parsed(matcher)) => {
                let mask = matcher.compute_mask_or_eos().map_err(brief)?;
                (allowed.iter_mut().zip(mask.as_slice())).for_each(|(word, bits)| *word = *bits);
                if self.phase == Phase::Start && self.may_open_reasoning {
                    set(allowed, open, true);
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Takes the reply's next token, which the mask allowed and which does not end the reply.
    pub fn advance(&mut self, token: u32) -> Result<(), String> {
        let [open, close] = self.think_markers.unwrap_or([u32::MAX; 2]);
        self.history.push((self.phase, self.text.len()));
        self.phase = match (self.phase, &mut self.answer) {
            (Phase::Start, _) if token == open => Phase::Reasoning(0),
            (Phase::Reasoning(_), _) if token == close => Phase::FreeText,
            (Phase::Reasoning(tokens), _) => Phase::Reasoning(tokens + 1),
            (Phase::Parsing, Answer::CallsAfter(_, matcher)) | (_, Answer::Parsed(matcher)) => {
                matcher.consume_token(token).map_err(brief)?;
                Phase::Parsing
            }
            (_, Answer::CallsAfter(openers, matcher)) => {
                let (trie, searched) = (self.vocabulary.tok_trie(), self.text.len());
                self.text.extend(trie.token(token));
                // An opener that is no special token may end inside a token.
                let rest = openers.iter().find_map(|opener| {
                    let tail = &self.text[searched.saturating_sub(opener.len() - 1)..];
                    Some(trie.greedy_tokenize(&tail[find(tail, opener)? + opener.len()..]))
                });
                match rest {
                    Some(rest) if matcher.validate_tokens(&rest).map_err(brief)? == rest.len() => {
                        matcher.consume_tokens(&rest).map_err(brief)?;
                        Phase::Parsing
                    }
                    _ => Phase::FreeText,
                }
            }
            (_, Answer::Free | Answer::Without(_)) => Phase::FreeText,
        };
        Ok(())
    }

    /// Undoes the last `tokens` advances.
    pub fn roll_back(&mut self, tokens: usize) -> Result<(), String> {
        let kept = self.history.len().saturating_sub(tokens);
        let Some(&(phase, length)) = self.history.get(kept) else {
            return Ok(());
        };
        self.history.truncate(kept);
        self.text.truncate(length);
        let was = std::mem::replace(&mut self.phase, phase);
        match (&mut self.answer, was) {
            (Answer::CallsAfter(_, matcher) | Answer::Parsed(matcher), Phase::Parsing) => {
                // llguidance keeps its last mask, by a key that other tokens can also arrive at.
                matcher.invalidate_bias_cache();
                match phase {
                    Phase::Parsing => matcher.rollback(tokens).map_err(brief),
                    _ => matcher.reset().map_err(brief),
                }
            }
            _ => Ok(()),
        }
    }
}

fn set(allowed: &mut [u32], token: u32, is_allowed: bool) {
    if let Some(word) = allowed.get_mut(token as usize / 32) {
        *word = *word & !(1 << (token % 32)) | u32::from(is_allowed) << (token % 32);
    }
}

fn allow_all_but(allowed: &mut [u32], tokens: &[u32]) {
    allowed.fill(u32::MAX);
    tokens.iter().for_each(|&token| set(allowed, token, false));
}
