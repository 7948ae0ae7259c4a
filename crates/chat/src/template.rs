//! A model's own Jinja chat template, rendered as `transformers` renders it.

use std::fmt::Write;

use deepseek_recipe_core::json::stringify_python_style as python;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind, context};
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};
use serde_json::{Value, json};

use crate::calls::{CALL_END, CALL_LIST, CALL_START, Syntax};
use crate::shield::Shield;
use crate::{Chat, Message, Result, Role, Thinking, Tokenizer, Tool, ToolCall};

const NAME: &str = "chat template";

pub(crate) struct Template {
    source: String,
    bos: Option<String>,
    eos: Option<String>,
    shield: Shield,
    pub syntax: Syntax,
    /// Whether the template declares tools in that syntax. If not, they are written for it.
    declares_tools: bool,
}

impl Template {
    pub fn new(source: String, [bos, eos]: [Option<String>; 2], tokenizer: &Tokenizer) -> Self {
        let own = match [CALL_START, "<function=", CALL_LIST].map(|tag| source.contains(tag)) {
            [true, true, _] => Some(Syntax::Xml),
            [true, false, _] => Some(Syntax::Json),
            [false, _, true] => Some(Syntax::List),
            [false, _, false] => None,
        };
        Self {
            source,
            bos,
            eos,
            shield: Shield::new(tokenizer),
            syntax: own.unwrap_or(Syntax::Json),
            declares_tools: own.is_some(),
        }
    }

    /// Cuts a prompt before each end of a turn, which changes none of its tokens.
    pub fn turns<'a>(&self, prompt: &'a str, tokenizer: &Tokenizer) -> Vec<&'a str> {
        let end = self.eos.as_deref().and_then(|eos| tokenizer.special(eos));
        let end = end.and_then(|id| tokenizer.added(id));
        let end = end.filter(|token| !(token.lstrip || token.single_word));
        let cuts = end
            .iter()
            .flat_map(|end| prompt.match_indices(&end.content));
        let mut done = 0;
        let turn = |cut| &prompt[std::mem::replace(&mut done, cut)..cut];
        let cuts = cuts.map(|(at, _)| at).chain([prompt.len()]);
        cuts.map(turn).collect()
    }

    /// The prompt, in which the chat's own text is covered by the shield.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()?,
        );
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        environment.add_filter("tojson", tojson);
        environment.add_test("iterable", |value: &minijinja::Value| {
            !value.is_none() && value.try_iter().is_ok()
        });

        let (messages, begun) = chat.turns();
        let begun = begun.map_or("", |message| &message.content);
        let enable_thinking = match chat.thinking {
            _ if !begun.is_empty() => Some(false),
            Thinking::Auto => None,
            chosen => Some(chosen != Thinking::Off),
        };
        let tool = |tool: &Tool| json!({"type": "function", "function": self.shield.cover_json(&tool.definition())});
        let tools: Vec<Value> = chat.declared_tools().into_iter().map(tool).collect();
        let variables = context! {
            messages => Serde(self.messages(chat, messages)),
            add_generation_prompt => true,
            tools => Serde((self.declares_tools && !tools.is_empty()).then_some(tools)),
            documents => (),
            bos_token => or_undefined(self.bos.as_deref()),
            eos_token => or_undefined(self.eos.as_deref()),
            enable_thinking => or_undefined(enable_thinking),
        };
        let prompt = environment.render_named_str(NAME, &self.source, variables)?;
        Ok(prompt + &self.shield.cover(begun))
    }

    fn messages(&self, chat: &Chat, messages: &[Message]) -> Vec<Value> {
        let leading = messages.iter().take_while(|it| it.role == Role::System);
        let systems: Vec<&str> = leading.map(|message| &*message.content).collect();
        let mut head = self.shield.cover(&systems.join("\n\n"));
        let tools = Tool::lines(chat.declared_tools());
        if !self.declares_tools && !tools.is_empty() {
            head += &tool_section(&self.shield.cover(&tools));
        }
        head += &self
            .shield
            .cover(&chat.format.section().unwrap_or_default());
        let mut turns = Vec::new();
        if !systems.is_empty() {
            turns.push(json!({"role": "system", "content": head}));
        } else if !head.is_empty() {
            turns.push(json!({"role": "system", "content": head.trim_start()}));
        }
        let rest = &messages[systems.len()..];
        for run in rest.chunk_by(|a, b| a.role == Role::Tool && b.role == Role::Tool) {
            if run[0].role == Role::Tool && !self.declares_tools {
                let covered = run.iter().map(|result| self.shield.cover(&result.content));
                let tagged = covered.map(|it| format!("<tool_response>\n{it}\n</tool_response>"));
                turns.push(json!({"role": "user", "content": Vec::from_iter(tagged).join("\n")}));
            } else {
                turns.extend(run.iter().map(|message| self.message(message)));
            }
        }
        turns
    }

    fn message(&self, message: &Message) -> Value {
        let role = match message.role {
            Role::System | Role::Reminder => "system",
            Role::User | Role::Developer => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let mut content = self.shield.cover(&message.content);
        let mut turn = json!({"role": role});
        if !message.reasoning.is_empty() {
            turn["reasoning_content"] = self.shield.cover(&message.reasoning).into();
        }
        let function = |call: &ToolCall| {
            (self.shield).cover_json(&json!({"name": call.name, "arguments": call.members()}))
        };
        let functions = message.calls.iter().map(function);
        match self.syntax {
            _ if message.calls.is_empty() => {}
            // Granite 3's template declares tools, but leaves past calls to the content.
            Syntax::List => content += &format!("{CALL_LIST}{}", python(&functions.collect())),
            _ if self.declares_tools => {
                let call = |function| json!({"type": "function", "function": function});
                turn["tool_calls"] = functions.map(call).collect();
            }
            _ => {
                let calls =
                    functions.map(|it| format!("{CALL_START}\n{}\n{CALL_END}", python(&it)));
                let text = (!content.is_empty()).then_some(content);
                content = Vec::from_iter(text.into_iter().chain(calls)).join("\n");
            }
        }
        turn["content"] = content.into();
        turn
    }
}

/// For a template that knows no tools, or knows them in a syntax that is not read here.
fn tool_section(definitions: &str) -> String {
    format!(
        "\n\n# Tools\n\nYou can call these functions:\n<tools>\n{definitions}\n</tools>\n\nWrite \
         each call like this:\n{CALL_START}\n{{\"name\": NAME, \"arguments\": {{...}}}}\n{CALL_END}"
    )
}

fn or_undefined(value: Option<impl Into<minijinja::Value>>) -> minijinja::Value {
    value.map_or(minijinja::Value::UNDEFINED, Into::into)
}

fn invalid(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn raise_exception(message: String) -> Result<String, minijinja::Error> {
    Err(invalid(message))
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    let mut text = String::new();
    let written = write!(text, "{}", chrono::Local::now().format(format));
    written.map_err(|_| invalid(format!("{format:?} is not a date format")))?;
    Ok(text)
}

/// Python's `json.dumps`. Jinja's own filter escapes `<` and `&` for web pages.
fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let value = serde_json::to_value(value).map_err(invalid)?;
    let Some(indent) = options.get::<Option<u8>>("indent")? else {
        return Ok(python(&value));
    };
    let (indent, mut json) = (vec![b' '; indent.into()], Vec::new());
    let mut serializer =
        Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(&indent));
    value.serialize(&mut serializer).map_err(invalid)?;
    String::from_utf8(json).map_err(invalid)
}
