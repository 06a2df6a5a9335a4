//! OpenAI-compatible chat completions, as OpenRouter, llama.cpp, LM Studio and vLLM speak them.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::cache::{CacheControl, CacheMarks, TextPart};
use super::classify;
use super::codec::{self, Outgoing, Progress, parse};
use crate::context::{Echo, Entry, Role, ToolCall, Turn};
use crate::json_text::JsonText;
use crate::model::{Cause, Failure, Finish, Parameters, Reply, ToolUse, Usage};

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    settings: Parameters,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Function<Definition<'a>>>,
    messages: Vec<Message<'a>>,
}

#[derive(Serialize)]
struct Function<T> {
    r#type: &'static str,
    function: T,
}

#[derive(Serialize)]
struct Definition<'a> {
    name: &'a str,
    description: &'a str,
    parameters: &'a RawValue,
}

#[derive(Serialize)]
struct Message<'a> {
    role: &'static str,
    content: Content<'a>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: Option<&'a str>,
    #[serde(flatten)]
    echo: Option<&'a Map<String, Value>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Content<'a> {
    Text(&'a JsonText),
    Parts(Vec<TextPart<'a>>),
}

#[derive(Serialize)]
struct Call<'a> {
    id: &'a str,
    r#type: &'static str,
    function: Invocation<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    extra_content: Option<&'a Value>,
}

#[derive(Serialize)]
struct Invocation<'a> {
    name: &'a str,
    arguments: &'a JsonText,
}

pub fn encode(outgoing: &Outgoing) -> Vec<u8> {
    let request = outgoing.request;
    // Only a gateway in front of a model that charges for cache writes needs to be told what to cache.
    let charges_for_writes = request.model.price.is_some_and(|price| price.rates.cache_write > price.rates.input);
    let marks = (outgoing.provider.is_openrouter() && charges_for_writes).then(|| CacheMarks::new(outgoing));

    // Chat templates insist on a single system message.
    let blocks = &request.prompt.system;
    let joined = JsonText::paragraphs("", blocks.iter().map(|block| &block.text).filter(|_| marks.is_none()));
    let system = match &marks {
        Some(marks) => Content::Parts(
            blocks.iter().enumerate().map(|(index, block)| TextPart::new(&block.text, marks.on_block(index))).collect(),
        ),
        None => Content::Text(&joined),
    };
    let system = (!blocks.is_empty()).then_some(Message {
        role: "system",
        content: system,
        tool_calls: Vec::new(),
        tool_call_id: None,
        echo: None,
    });
    let turns = request.prompt.messages.iter().enumerate();
    let turns =
        turns.map(|(index, entry)| message(outgoing, entry, marks.as_ref().and_then(|marks| marks.on_message(index))));
    let tools = request.tools.iter().map(|tool| Definition {
        name: tool.name,
        description: &tool.description,
        parameters: &tool.parameters,
    });
    let body = Body {
        settings: settings(outgoing, marks.is_some()),
        tools: tools.map(|function| Function { r#type: "function", function }).collect(),
        messages: system.into_iter().chain(turns).collect(),
    };
    codec::to_body(&body, request)
}

fn settings(outgoing: &Outgoing, has_marks: bool) -> Parameters {
    let (request, quirks) = (outgoing.request, outgoing.quirks);
    let renames_limit = quirks.says_max_completion_tokens || request.parameters.contains_key("max_completion_tokens");
    // `tool_choice` leaves an automatic cache alone, and empties a marked one.
    let forbids_tools = request.tool_use == ToolUse::Forbidden || request.tool_use == ToolUse::Unwanted && !has_marks;
    let settings = [
        ("model", Some(json!(request.model.id))),
        ("stream", Some(json!(request.stream))),
        (if renames_limit { "max_completion_tokens" } else { "max_tokens" }, Some(json!(request.max_output))),
        ("temperature", outgoing.temperature().map(Value::from)),
        ("stream_options", (request.stream && !quirks.no_stream_options).then(|| json!({ "include_usage": true }))),
        ("usage", outgoing.provider.is_openrouter().then(|| json!({ "include": true }))),
        ("tool_choice", (forbids_tools && !request.tools.is_empty()).then(|| json!("none"))),
    ];
    outgoing.with_parameters(settings)
}

fn message<'a>(outgoing: &Outgoing, entry: &'a Entry, mark: Option<CacheControl>) -> Message<'a> {
    let (role, tool_call_id, echo) = match &entry.role {
        Role::Assistant(turn) => ("assistant", None, outgoing.echo(turn)),
        Role::Result { call_id, .. } => ("tool", Some(call_id.as_str()), None),
        _ => ("user", None, None),
    };
    let call = |call: &'a ToolCall| Call {
        id: &call.id,
        r#type: "function",
        function: Invocation { name: &call.name, arguments: &call.arguments },
        extra_content: call.extra.as_ref().filter(|_| echo.is_some()),
    };
    Message {
        role,
        content: if mark.is_some() {
            Content::Parts(vec![TextPart::new(&entry.text, mark)])
        } else {
            Content::Text(&entry.text)
        },
        tool_calls: entry.calls().iter().map(call).collect(),
        tool_call_id,
        echo: echo.map(|echo| &echo.fields),
    }
}

#[derive(Deserialize)]
struct Chunk {
    choices: Option<Vec<Choice>>,
    usage: Option<WireUsage>,
    error: Option<Value>,
    /// vLLM's errors are the whole object.
    object: Option<String>,
}

#[derive(Deserialize)]
struct Choice {
    delta: Option<Delta>,
    message: Option<Delta>,
    finish_reason: Option<String>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Delta {
    /// A string, or a list of parts.
    content: Option<Value>,
    refusal: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    reasoning_details: Option<Vec<Map<String, Value>>>,
    tool_calls: Option<Vec<CallDelta>>,
}

#[derive(Deserialize)]
struct CallDelta {
    index: Option<usize>,
    id: Option<String>,
    function: Option<FunctionDelta>,
    extra_content: Option<Value>,
}

#[derive(Default, Deserialize)]
struct FunctionDelta {
    name: Option<String>,
    /// A piece of JSON text, or the object itself.
    arguments: Option<Value>,
}

#[derive(Deserialize)]
struct WireUsage {
    prompt_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    prompt_tokens_details: Option<CacheUsage>,
    cost: Option<Value>,
}

#[derive(Deserialize)]
struct CacheUsage {
    cached_tokens: Option<u64>,
    cache_write_tokens: Option<u64>,
}

#[derive(Default)]
struct PartialCall {
    id: String,
    name: String,
    arguments: String,
    extra: Option<Value>,
}

#[derive(Default)]
pub struct Decoder {
    text: String,
    calls: Vec<PartialCall>,
    /// From the server's index of a call to ours.
    slots: HashMap<usize, usize>,
    echo: Map<String, Value>,
    details: Vec<Map<String, Value>>,
    refused: bool,
    finish: Option<Finish>,
    /// `prompt` still includes the cached tokens.
    usage: Usage,
}

impl Decoder {
    fn chunk(&mut self, json: &[u8], is_whole: bool) -> Result<Progress, Failure> {
        let chunk: Chunk = parse(json)?;
        if chunk.object.as_deref() == Some("error") {
            return Err(classify::of_body(None, json, None));
        }
        let choice = chunk.choices.into_iter().flatten().next();
        if let Some(error) = chunk.error.as_ref().or(choice.as_ref().and_then(|choice| choice.error.as_ref())) {
            return Err(classify::in_band(error));
        }
        if let Some(usage) = chunk.usage {
            let cache = usage
                .prompt_tokens_details
                .map_or((None, None), |cache| (cache.cached_tokens, cache.cache_write_tokens));
            let known = &mut self.usage;
            codec::update([(&mut known.prompt, usage.prompt_tokens), (&mut known.completion, usage.completion_tokens)]);
            codec::update([(&mut known.cached, cache.0), (&mut known.cache_write, cache.1)]);
            known.cost =
                usage.cost.and_then(|cost| cost.as_f64()).filter(|usd| (0.0..1e9).contains(usd)).or(known.cost);
        }
        let choice = match choice {
            Some(choice) => choice,
            None if is_whole => {
                return Err(Failure::new(
                    Cause::Rejected,
                    "malformed response: it has no `choices`; check the base URL",
                ));
            }
            None => return Ok(Progress::Idle),
        };
        self.finish = match choice.finish_reason.as_deref() {
            None | Some("") => self.finish,
            Some("length" | "max_tokens" | "model_length") => Some(Finish::CutOff),
            Some("content_filter") => Some(Finish::Refused),
            Some(reason @ ("error" | "abort" | "network_error" | "insufficient_system_resource")) => {
                return Err(Failure::new(Cause::ServerError, format!("the reply ended in `{reason}`")));
            }
            Some(_) => Some(Finish::Done),
        };
        Ok(if choice.delta.or(choice.message).is_some_and(|delta| self.delta(delta)) {
            Progress::Output
        } else {
            Progress::Idle
        })
    }

    /// Whether it held anything.
    fn delta(&mut self, delta: Delta) -> bool {
        let before = self.text.len();
        match &delta.content {
            Some(Value::Array(parts)) => self.text.extend(parts.iter().filter_map(|part| part["text"].as_str())),
            content => self.text.extend(content.as_ref().and_then(Value::as_str)),
        }
        self.refused |= delta.refusal.is_some_and(|refusal| !refusal.is_empty());
        let mut held = self.text.len() > before;
        for (field, piece) in [("reasoning_content", delta.reasoning_content), ("reasoning", delta.reasoning)] {
            if let Some(piece) = piece.filter(|piece| !piece.is_empty()) {
                held = true;
                codec::append(&mut self.echo, field, &piece);
            }
        }
        for detail in delta.reasoning_details.into_iter().flatten() {
            held = true;
            self.detail(detail);
        }
        delta.tool_calls.into_iter().flatten().fold(held, |held, call| self.call(call) | held)
    }

    /// Joins the pieces of one block of reasoning, since its signature covers the whole.
    fn detail(&mut self, detail: Map<String, Value>) {
        let is_text = detail.get("type").is_some_and(|kind| kind == "reasoning.text" || kind == "reasoning.summary");
        let continues = |last: &&mut Map<String, Value>| {
            is_text && ["type", "index"].iter().all(|key| last.get(*key) == detail.get(*key))
        };
        let Some(last) = self.details.last_mut().filter(continues) else { return self.details.push(detail) };
        for (key, value) in detail.into_iter().filter(|(_, value)| !value.is_null() && value != "") {
            match value.as_str().filter(|_| key == "text" || key == "summary") {
                Some(piece) => codec::append(last, &key, piece),
                None => drop(last.insert(key, value)),
            }
        }
    }

    fn call(&mut self, delta: CallDelta) -> bool {
        let function = delta.function.unwrap_or_default();
        let (id, name) = (delta.id.unwrap_or_default(), function.name.unwrap_or_default());
        let slot = delta.index.map_or(self.calls.len().checked_sub(1), |index| self.slots.get(&index).copied());
        // Some servers give no index, and some give every call the same one.
        let is_another = |known: &PartialCall| {
            !name.is_empty()
                && !known.name.is_empty()
                && if id.is_empty() { delta.index.is_none() } else { id != known.id }
        };
        let slot = slot.filter(|&slot| !is_another(&self.calls[slot])).unwrap_or_else(|| {
            self.calls.push(PartialCall::default());
            self.calls.len() - 1
        });
        self.slots.extend(delta.index.map(|index| (index, slot)));
        let call = &mut self.calls[slot];
        let before = call.name.len() + call.arguments.len();
        for (known, given) in
            [(&mut call.id, id), (&mut call.name, name)].into_iter().filter(|(known, _)| known.is_empty())
        {
            *known = given;
        }
        match function.arguments {
            Some(Value::String(piece)) => call.arguments += &piece,
            Some(whole) => call.arguments = whole.to_string(),
            None => {}
        }
        call.extra = delta.extra_content.or(call.extra.take());
        call.name.len() + call.arguments.len() > before
    }
}

impl codec::Decoder for Decoder {
    fn frame(&mut self, data: &str) -> Result<Progress, Failure> {
        if data.trim() == "[DONE]" { Ok(Progress::End) } else { self.chunk(data.as_bytes(), false) }
    }

    fn whole(&mut self, body: &[u8]) -> Result<(), Failure> {
        self.chunk(body, true).map(drop)
    }

    fn is_finished(&self) -> bool {
        self.finish.is_some()
    }

    fn reply(&mut self, issuer: String) -> Reply {
        let Self { text, calls, mut echo, details, refused, finish, usage, .. } = std::mem::take(self);
        if !details.is_empty() {
            echo.insert("reasoning_details".into(), details.into_iter().map(Value::Object).collect());
        }
        let echo = (!echo.is_empty() || calls.iter().any(|call| call.extra.is_some()))
            .then_some(Echo { issuer, fields: echo });
        let calls = calls
            .into_iter()
            .map(|call| ToolCall { extra: call.extra, ..ToolCall::new(call.id, call.name, &call.arguments) });
        Reply {
            text,
            // Without its spare room, since it stays in the context.
            turn: Turn { calls: calls.collect::<Box<[_]>>().into_vec(), echo },
            finish: if refused { Finish::Refused } else { finish.unwrap_or_default() },
            usage: Usage { prompt: usage.prompt.saturating_sub(usage.cached + usage.cache_write), ..usage },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::codec::Decoder as _;
    use super::*;

    fn decode(deltas: impl IntoIterator<Item = Value>) -> Reply {
        let mut decoder = Decoder::default();
        for delta in deltas {
            decoder.frame(&json!({ "choices": [{ "delta": delta }] }).to_string()).unwrap();
        }
        decoder.reply("p/m".into())
    }

    fn calls(reply: &Reply) -> Vec<String> {
        reply.turn.calls.iter().map(|call| format!("{} {} {}", call.id, call.name, call.arguments.decode())).collect()
    }

    #[test]
    fn interleaved_fragments_join_by_index() {
        let arguments = [r#"{"path":"日本語.txt"}"#, r#"{"command":"ls \"a b\""}"#];
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut rests = arguments.map(str::chars);
            let mut deltas = Vec::from([0, 1].map(
                |n| json!({ "tool_calls": [{ "index": n, "id": format!("c{n}"), "function": { "name": "t" } }] }),
            ));
            while rests.iter().any(|rest| !rest.as_str().is_empty()) {
                let index = random.usize(..2);
                let piece: String = rests[index].by_ref().take(random.usize(..5)).collect();
                deltas.push(json!({ "tool_calls": [{ "index": index, "id": "", "function": { "name": "", "arguments": piece } }] }));
            }
            assert_eq!(
                calls(&decode(deltas)),
                [format!("c0 t {}", arguments[0]), format!("c1 t {}", arguments[1])],
                "seed {seed}"
            );
        }
    }

    #[test]
    fn calls_without_a_useful_index_stay_apart() {
        let call = |index: Value, id: &str, name: &str, arguments: &str| json!({ "tool_calls": [{ "index": index, "id": id, "function": { "name": name, "arguments": arguments } }] });
        let unindexed =
            [call(Value::Null, "", "a", "{"), call(Value::Null, "", "", "}"), call(Value::Null, "", "b", "")];
        assert_eq!(calls(&decode(unindexed)), [" a {}", " b {}"]);
        assert_eq!(
            calls(&decode([call(json!(0), "x", "a", "{}"), call(json!(0), "y", "a", "{oops")])),
            ["x a {}", r#"y a {"_raw":"{oops"}"#]
        );
    }

    #[test]
    fn signed_reasoning_is_put_back_together() {
        let piece = |text: &str, signature: Value| json!({ "reasoning_details": [{ "type": "reasoning.text", "index": 0, "text": text, "signature": signature }] });
        let reply = decode([piece("one ", Value::Null), piece("two", Value::Null), piece("", json!("sig"))]);
        let whole = json!([{ "type": "reasoning.text", "index": 0, "text": "one two", "signature": "sig" }]);
        assert_eq!((reply.text.as_str(), &reply.turn.echo.unwrap().fields["reasoning_details"]), ("", &whole));
    }
}
