//! Anthropic Messages.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::cache::{CacheControl, CacheMarks, TextPart};
use super::classify;
use super::codec::{self, Outgoing, Progress, parse};
use crate::context::{Echo, Entry, Role, ToolCall, Turn};
use crate::json_text::JsonText;
use crate::model::{Cause, Failure, Finish, Parameters, Reply, ToolUse, Usage};

/// The field of an [`Echo`] that holds a turn's thinking blocks. Where other blocks came between
/// them it holds those too, in order, with null for each tool call.
const THINKING: &str = "thinking";

const SMALLEST_THINKING_BUDGET: usize = 1024;

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    settings: Parameters,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Definition<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    system: Vec<TextPart<'a>>,
    messages: Vec<Message<'a>>,
}

#[derive(Serialize)]
struct Definition<'a> {
    name: &'a str,
    description: &'a str,
    input_schema: &'a RawValue,
}

#[derive(Serialize)]
struct Message<'a> {
    role: &'static str,
    content: Vec<Block<'a>>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block<'a> {
    ToolUse {
        id: Cow<'a, str>,
        name: &'a str,
        input: Box<RawValue>,
    },
    ToolResult {
        tool_use_id: Cow<'a, str>,
        content: &'a JsonText,
        #[serde(skip_serializing_if = "crate::is_default")]
        is_error: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        cache_control: Option<CacheControl>,
    },
    #[serde(untagged)]
    Text(TextPart<'a>),
    #[serde(untagged)]
    Verbatim(&'a Value),
}

pub fn encode(outgoing: &Outgoing) -> Vec<u8> {
    let (request, marks) = (outgoing.request, CacheMarks::new(outgoing));
    let mut messages: Vec<Message> = Vec::new();
    for (index, entry) in request.prompt.messages.iter().enumerate() {
        let role = if matches!(entry.role, Role::Assistant(_)) { "assistant" } else { "user" };
        let content = blocks(outgoing, entry, marks.on_message(index));
        match messages.last_mut().filter(|last| last.role == role) {
            Some(last) => last.content.extend(content),
            None => messages.push(Message { role, content }),
        }
    }
    // Changing `tool_choice` empties the cache of messages, so it is set only when asking has failed.
    let forbids_tools = request.tool_use == ToolUse::Forbidden && !request.tools.is_empty();
    let mut body = Body {
        settings: outgoing.with_parameters([
            ("model", Some(json!(request.model.id))),
            ("stream", Some(json!(request.stream))),
            ("max_tokens", Some(json!(request.max_output))),
            ("temperature", outgoing.temperature().map(Value::from)),
            ("tool_choice", forbids_tools.then(|| json!({ "type": "none" }))),
        ]),
        tools: Vec::from_iter(request.tools.iter().map(|tool| Definition {
            name: tool.name,
            description: &tool.description,
            input_schema: &tool.parameters,
        })),
        system: request
            .prompt
            .system
            .iter()
            .enumerate()
            .map(|(index, block)| TextPart::new(&block.text, marks.on_block(index)))
            .collect(),
        messages,
    };
    // The budget for thinking must be below the reply's limit, which shrinks as the window fills.
    let budget = body.settings.get_mut(THINKING).and_then(|thinking| thinking.get_mut("budget_tokens"));
    match budget.filter(|budget| budget.as_u64() >= Some(request.max_output as u64)) {
        Some(budget) if request.max_output / 2 >= SMALLEST_THINKING_BUDGET => *budget = json!(request.max_output / 2),
        Some(_) => drop(body.settings.remove(THINKING)),
        None => {}
    }
    codec::to_body(&body, request)
}

fn blocks<'a>(outgoing: &Outgoing, entry: &'a Entry, cache_control: Option<CacheControl>) -> Vec<Block<'a>> {
    let text = (!entry.text.is_blank()).then(|| Block::Text(TextPart::new(&entry.text, cache_control)));
    match &entry.role {
        Role::Result { call_id, is_error, .. } => {
            vec![Block::ToolResult {
                tool_use_id: plain_id(call_id),
                content: &entry.text,
                is_error: *is_error,
                cache_control,
            }]
        }
        Role::Assistant(turn) => {
            let thinking = outgoing.echo(turn).and_then(|echo| echo.fields.get(THINKING)?.as_array());
            let mut calls = turn.calls.iter().map(|call| Block::ToolUse {
                id: plain_id(&call.id),
                name: &call.name,
                input: RawValue::from_string(call.arguments.decode().into_owned()).unwrap_or_default(),
            });
            let kept = thinking.into_iter().flatten();
            let text = text.filter(|_| kept.clone().all(|block| block["type"] != "text"));
            let kept: Vec<Block> = kept
                .filter_map(|block| if block.is_null() { calls.next() } else { Some(Block::Verbatim(block)) })
                .collect();
            kept.into_iter().chain(text).chain(calls).collect()
        }
        _ => Vec::from_iter(text),
    }
}

/// Ids from another provider's turns may hold characters that this one refuses.
fn plain_id(id: &str) -> Cow<'_, str> {
    let is_foreign = |c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '-';
    if id.contains(is_foreign) { id.replace(is_foreign, "_").into() } else { id.into() }
}

/// Any event of a stream, or a whole message.
#[derive(Deserialize)]
struct Event {
    r#type: Option<String>,
    #[serde(default)]
    index: usize,
    message: Option<Box<Event>>,
    content: Option<Vec<Map<String, Value>>>,
    content_block: Option<Map<String, Value>>,
    delta: Option<Delta>,
    stop_reason: Option<String>,
    usage: Option<WireUsage>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Delta {
    text: Option<String>,
    thinking: Option<String>,
    signature: Option<String>,
    partial_json: Option<String>,
    stop_reason: Option<String>,
}

#[derive(Deserialize)]
struct WireUsage {
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    cache_creation: Option<CacheCreation>,
}

#[derive(Deserialize)]
struct CacheCreation {
    ephemeral_1h_input_tokens: Option<u64>,
}

#[derive(Default)]
pub struct Decoder {
    blocks: BTreeMap<usize, Map<String, Value>>,
    finish: Option<Finish>,
    usage: Usage,
}

impl Decoder {
    fn event(&mut self, event: Event) -> Result<Progress, Failure> {
        if let Some(error) = &event.error {
            return Err(classify::in_band(error));
        }
        if let Some(message) = event.message {
            return self.event(*message);
        }
        if let Some(usage) = event.usage {
            let known = &mut self.usage;
            codec::update([
                (&mut known.prompt, usage.input_tokens),
                (&mut known.completion, usage.output_tokens),
                (&mut known.cached, usage.cache_read_input_tokens),
                (&mut known.cache_write, usage.cache_creation_input_tokens),
                (&mut known.cache_write_hour, usage.cache_creation.and_then(|cache| cache.ephemeral_1h_input_tokens)),
            ]);
        }
        self.finish = match event
            .delta
            .as_ref()
            .and_then(|delta| delta.stop_reason.as_deref())
            .or(event.stop_reason.as_deref())
        {
            None => self.finish,
            Some("max_tokens" | "model_context_window_exceeded") => Some(Finish::CutOff),
            Some("refusal") => Some(Finish::Refused),
            Some(_) => Some(Finish::Done),
        };
        let mut progress = if event.content_block.is_some() { Progress::Output } else { Progress::Idle };
        self.blocks.extend(
            event
                .content
                .into_iter()
                .flatten()
                .enumerate()
                .chain(event.content_block.map(|block| (event.index, block))),
        );
        if let Some((delta, block)) = event.delta.zip(self.blocks.get_mut(&event.index)) {
            let pieces = [
                ("text", delta.text),
                ("thinking", delta.thinking),
                ("signature", delta.signature),
                ("partial_json", delta.partial_json),
            ];
            for (key, piece) in
                pieces.into_iter().filter_map(|(key, piece)| Some((key, piece.filter(|piece| !piece.is_empty())?)))
            {
                codec::append(block, key, &piece);
                progress = Progress::Output;
            }
        }
        Ok(if event.r#type.as_deref() == Some("message_stop") { Progress::End } else { progress })
    }
}

impl codec::Decoder for Decoder {
    fn frame(&mut self, data: &str) -> Result<Progress, Failure> {
        if data.trim() == "[DONE]" { Ok(Progress::End) } else { self.event(parse(data.as_bytes())?) }
    }

    fn whole(&mut self, body: &[u8]) -> Result<(), Failure> {
        let message: Event = parse(body)?;
        if message.error.is_none() && message.content.is_none() {
            return Err(Failure::new(Cause::Rejected, "malformed response: it has no `content`; check the base URL"));
        }
        self.event(message).map(drop)
    }

    fn is_finished(&self) -> bool {
        self.finish.is_some()
    }

    fn reply(&mut self, issuer: String) -> Reply {
        let (mut text, mut calls, mut thinking) = (String::new(), Vec::new(), Vec::new());
        for block in std::mem::take(&mut self.blocks).into_values().map(Value::Object) {
            let string = |key: &str| block[key].as_str().unwrap_or_default().to_owned();
            match block["type"].as_str() {
                Some("text") if string("text").is_empty() => {}
                Some("text") => {
                    text += &string("text");
                    thinking.push(block);
                }
                Some("tool_use") => {
                    let arguments = block
                        .get("partial_json")
                        .map_or_else(|| block["input"].to_string(), |_| string("partial_json"));
                    calls.push(ToolCall::new(string("id"), string("name"), &arguments));
                    thinking.push(Value::Null);
                }
                Some("thinking" | "redacted_thinking") => thinking.push(block),
                _ => {}
            }
        }
        let is_thought = |block: &Value| !block.is_null() && block["type"] != "text";
        let leading = thinking.iter().take_while(|block| is_thought(block)).count();
        if !thinking[leading..].iter().any(is_thought) {
            thinking.truncate(leading);
        }
        let echo = (!thinking.is_empty())
            .then(|| Echo { issuer, fields: Map::from_iter([(THINKING.to_owned(), thinking.into())]) });
        Reply { text, turn: Turn { calls, echo }, finish: self.finish.unwrap_or_default(), usage: self.usage }
    }
}
