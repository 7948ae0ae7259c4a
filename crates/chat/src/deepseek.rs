//! DeepSeek-V4's prompts, which DeepSeek's own library writes.

use deepseek_recipe_core::conversation::{Conversation, ReasoningEffort};
use deepseek_recipe_core::messages::InputMessage;
use deepseek_recipe_core::prompt::Prompt;
use deepseek_recipe_encoding::dsv4::DeepseekV4Encoding;
use deepseek_recipe_encoding::{PromptEncoding, RenderedPrompt};
use rorqual_checkpoint::TextAssets;

use crate::{Effort, Error, Message, Release, Result, Role, Thinking, Tokenizer};

/// Which release the files look like. llama.cpp's converter gives 0731 a template of its own.
pub(crate) fn release(assets: &TextAssets) -> Release {
    let template = assets.chat_template.as_deref().unwrap_or_default();
    if assets.dspark || template.contains("Reasoning Effort: Beyond maximum") {
        Release::July
    } else {
        Release::April
    }
}

pub(crate) fn encode(
    tokenizer: &Tokenizer,
    messages: &[Message],
    thinking: Thinking,
    release: Release,
) -> Result<Vec<u32>> {
    let rendered = render(messages, thinking, release)?;
    let (mut ids, mut done) = (Vec::new(), 0);
    for range in rendered.special_ranges {
        ids.extend(tokenizer.encode_plain(&rendered.prompt[done..range.start])?);
        done = range.end;
        let spelling = &rendered.prompt[range];
        let missing = || Error::NoChat(format!("this model's tokenizer has no {spelling}"));
        ids.push(tokenizer.special(spelling).ok_or_else(missing)?);
    }
    ids.extend(tokenizer.encode_plain(&rendered.prompt[done..])?);
    Ok(ids)
}

fn render(messages: &[Message], thinking: Thinking, release: Release) -> Result<RenderedPrompt> {
    let conversation = Conversation {
        messages: messages.iter().map(input_message).collect(),
        thinking_mode: thinking != Thinking::Off,
        reasoning_effort: Some(library_effort(thinking, release)?),
        ..Conversation::default()
    };
    Ok(DeepseekV4Encoding::new().render_conversation(&conversation))
}

/// The library knows only 0731's efforts, in which `Low` adds no words. April's are each one lower.
fn library_effort(thinking: Thinking, release: Release) -> Result<ReasoningEffort> {
    let Thinking::Effort(effort) = thinking else {
        return Ok(ReasoningEffort::Low);
    };
    match (release, effort) {
        (Release::April, Effort::Low) => Err(Error::Thinking(
            "the April release of DeepSeek-V4 has no low effort; use --effort high or max, or \
             --release 0731 if this model is that release",
        )),
        (Release::April, Effort::High) | (Release::July, Effort::Low) => Ok(ReasoningEffort::Low),
        (Release::April, Effort::Max) | (Release::July, Effort::High) => Ok(ReasoningEffort::High),
        (Release::July, Effort::Max) => Ok(ReasoningEffort::Max),
    }
}

fn input_message(message: &Message) -> InputMessage {
    let content = message.content.clone();
    match message.role {
        Role::System => InputMessage::System {
            content: Prompt::plain(content),
            image_sources: Vec::new(),
            tools: None,
        },
        Role::User => InputMessage::User {
            content: Prompt::plain(content),
            image_sources: Vec::new(),
        },
        Role::Assistant => InputMessage::Assistant {
            content,
            reasoning_content: None,
            tool_calls: None,
            prefix: false,
        },
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use rorqual_ops::testing::data;

    use super::*;

    fn vector(name: &str) -> Option<String> {
        let path = data(&format!("models/data/chat/v4/{name}"))?;
        Some(std::fs::read_to_string(path).unwrap())
    }

    /// The other official vectors have tools or roles that a [`Message`] cannot hold.
    #[test]
    fn the_official_chat_matches_up_to_its_last_reply() {
        let (Some(input), Some(output)) =
            (vector("test_input_2.json"), vector("test_output_2.txt"))
        else {
            return;
        };
        let mut messages: Vec<Message> = serde_json::from_str(&input).unwrap();
        messages.pop();
        let reply = output.rfind("<think>").unwrap() + "<think>".len();
        for release in [Release::April, Release::July] {
            let rendered = render(&messages, Thinking::Auto, release).unwrap();
            assert_eq!(rendered.prompt, output[..reply]);
        }
    }

    #[test]
    fn each_release_has_its_own_efforts() {
        let Some(prefixes) = vector("effort-prefixes.json") else {
            return;
        };
        let prefixes: HashMap<String, String> = serde_json::from_str(&prefixes).unwrap();
        let (a, b) = (&*prefixes["A"], &*prefixes["B"]);
        let prompt = |effort, release| {
            render(&[Message::user("Hi")], Thinking::Effort(effort), release).map(|r| r.prompt)
        };
        for (release, effort, prefix) in [
            (Release::April, Effort::High, ""),
            (Release::April, Effort::Max, a),
            (Release::July, Effort::Low, ""),
            (Release::July, Effort::High, a),
            (Release::July, Effort::Max, b),
        ] {
            let expected =
                format!("<｜begin▁of▁sentence｜>{prefix}<｜User｜>Hi<｜Assistant｜><think>");
            assert_eq!(prompt(effort, release).unwrap(), expected);
        }
        assert!(prompt(Effort::Low, Release::April).is_err());
    }
}
