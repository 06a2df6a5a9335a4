//! What the dialects share: the request to encode, and the shape of a decoder.

use serde_json::{Map, Value};

use crate::context::{Echo, Turn};
use crate::model::{Cause, Failure, Parameters, Reply, Request};
use crate::{config, text};

/// What a model has refused, and is not sent again.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Quirks {
    no_temperature: bool,
    pub no_stream_options: bool,
    pub says_max_completion_tokens: bool,
    no_reasoning_echo: bool,
}

impl Quirks {
    /// These quirks with the one that a refusal shows.
    pub fn after(mut self, refusal: &str) -> Self {
        let refusal = refusal.to_lowercase();
        let says = |words: &[&str]| words.iter().any(|word| refusal.contains(word));
        self.no_temperature |=
            says(&["temperature"]) && says(&["support", "deprecated", "not allowed", "not permitted", "cannot both"]);
        self.no_stream_options |= says(&["stream_options"]);
        self.says_max_completion_tokens |= says(&["max_completion_tokens"]);
        self.no_reasoning_echo |= says(&["thinking"]) && says(&["signature", "cannot be modified", "prefix"]);
        self
    }
}

/// A request and the settings that shape its encoding.
pub struct Outgoing<'a> {
    pub request: &'a Request,
    pub provider: &'a config::Provider,
    pub quirks: Quirks,
    pub cache_for_an_hour: bool,
}

impl Outgoing<'_> {
    pub fn temperature(&self) -> Option<f64> {
        self.request.temperature.filter(|_| !self.quirks.no_temperature)
    }

    /// The top level of a body: those of `settings` that have a value, and over them the stage's own parameters.
    pub fn with_parameters<const N: usize>(&self, settings: [(&str, Option<Value>); N]) -> Parameters {
        let settings = settings.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
        settings.chain(self.request.parameters.clone()).collect()
    }

    /// The reasoning that came with `turn`, if this model issued it.
    pub fn echo<'t>(&self, turn: &'t Turn) -> Option<&'t Echo> {
        turn.echo.as_ref().filter(|echo| !self.quirks.no_reasoning_echo && echo.issuer == self.request.model.route())
    }
}

/// Builds a reply from a dialect's bytes.
pub trait Decoder {
    /// One event of a stream.
    fn frame(&mut self, data: &str) -> Result<Progress, Failure>;
    /// A reply that was not streamed.
    fn whole(&mut self, body: &[u8]) -> Result<(), Failure>;
    /// Whether the server has said that the reply is whole.
    fn is_finished(&self) -> bool;
    fn reply(&mut self, issuer: String) -> Reply;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Output,
    /// A sign of life that is not from the model.
    Idle,
    End,
}

pub fn parse<'a, T: serde::Deserialize<'a>>(json: &'a [u8]) -> Result<T, Failure> {
    serde_json::from_slice(json).map_err(|error| {
        let sample = text::one_line(&String::from_utf8_lossy(&json[..json.len().min(400)]), 120);
        let cause = if error.is_eof() { Cause::Dropped } else { Cause::Rejected };
        Failure::new(cause, format!("malformed response ({error}): {sample}"))
    })
}

/// A count from a server, kept low enough that no sum overflows.
pub fn count(tokens: Option<u64>) -> u64 {
    tokens.unwrap_or(0).min(1 << 40)
}

/// Streamed usage is cumulative, so each count keeps the last value given for it.
pub fn update<const N: usize>(counts: [(&mut u64, Option<u64>); N]) {
    counts.into_iter().filter(|(_, given)| given.is_some()).for_each(|(known, given)| *known = count(given));
}

/// Adds `piece` to the text under `key`.
pub fn append(fields: &mut Map<String, Value>, key: &str, piece: &str) {
    match fields.get_mut(key) {
        Some(Value::String(text)) => text.push_str(piece),
        _ => drop(fields.insert(key.to_owned(), piece.into())),
    }
}

pub fn to_body(body: &impl serde::Serialize, request: &Request) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(request.tokens() * 5 + 200 * request.prompt.messages.len() + 1024);
    serde_json::to_writer(&mut bytes, body).expect("a request is JSON");
    bytes
}
