//! A model's own Jinja chat template, rendered as `transformers` renders it.

use std::fmt::Write;

use minijinja::{Environment, ErrorKind, Value, context};

use crate::{Message, Result, Thinking, Tokenizer};

const NAME: &str = "chat template";

pub(crate) struct Template {
    pub source: String,
    pub bos: Option<String>,
    pub eos: Option<String>,
}

impl Template {
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        thinking: Thinking,
    ) -> Result<Vec<u32>> {
        let contents = messages.iter().map(|message| &*message.content);
        let shield = tokenizer.shield(contents.chain([&*self.source]))?;
        let cover = |message: &Message| Message::new(message.role, shield.cover(&message.content));
        let messages: Vec<Message> = messages.iter().map(cover).collect();
        shield.encode(&self.render(&messages, thinking)?)
    }

    fn render(&self, messages: &[Message], thinking: Thinking) -> Result<String> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        let enable_thinking = match thinking {
            Thinking::Auto => None,
            chosen => Some(chosen != Thinking::Off),
        };
        let variables = context! {
            messages,
            add_generation_prompt => true,
            tools => (),
            documents => (),
            bos_token => or_undefined(self.bos.as_deref()),
            eos_token => or_undefined(self.eos.as_deref()),
            enable_thinking => or_undefined(enable_thinking),
        };
        Ok(environment.render_named_str(NAME, &self.source, variables)?)
    }
}

fn or_undefined(value: Option<impl Into<Value>>) -> Value {
    value.map_or(Value::UNDEFINED, Into::into)
}

fn raise_exception(message: String) -> Result<String, minijinja::Error> {
    Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    let mut text = String::new();
    match write!(text, "{}", chrono::Local::now().format(format)) {
        Ok(()) => Ok(text),
        Err(_) => raise_exception(format!("{format:?} is not a date format")),
    }
}
