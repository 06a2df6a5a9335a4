//! Models as data: what one can do and costs, what it is asked, and what comes back.
//!
//! Nothing here knows a wire format; `provider` does.

pub mod catalog;
mod failure;
mod usage;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use failure::{Blocker, Cause, Failure};
pub use usage::{Price, Rates, Totals, Usage};

use crate::context::Turn;
use crate::context::prompt::Prompt;
use crate::toolset::ToolDef;

/// One model at one provider.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub provider: String,
    pub id: String,
    pub window: usize,
    pub max_output: usize,
    pub price: Option<Price>,
    pub takes_temperature: bool,
    pub takes_tools: bool,
    pub takes_system_prompt: bool,
    pub streams: bool,
}

impl Model {
    /// `provider/model`.
    pub fn route(&self) -> String {
        format!("{}/{}", self.provider, self.id)
    }
}

/// Parameters of a stage that go to the provider as they are.
pub type Parameters = serde_json::Map<String, serde_json::Value>;

/// Whether the model may call the tools that it is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolUse {
    Allowed,
    /// Text is wanted, but not at the price of the provider's cache.
    Unwanted,
    Forbidden,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub model: Arc<Model>,
    pub prompt: Prompt,
    pub tools: Arc<[ToolDef]>,
    pub tool_use: ToolUse,
    pub max_output: usize,
    pub temperature: Option<f64>,
    pub parameters: Parameters,
    pub stream: bool,
    /// Whether a later request is likely to begin with these messages.
    pub cache_messages: bool,
    pub timeout_secs: Option<usize>,
    /// If this fails the run pauses, so a provider that is about to come back is worth waiting for.
    pub is_last_resort: bool,
}

impl Request {
    /// A question with no tools and no history.
    pub fn aside(model: Arc<Model>, instructions: &str, question: &str, max_output: usize, temperature: f64) -> Self {
        let mut prompt = Prompt::single(instructions, question);
        if !model.takes_system_prompt {
            prompt.fold_system_into_messages();
        }
        Self {
            prompt,
            tools: Arc::default(),
            tool_use: ToolUse::Allowed,
            max_output: max_output.clamp(1, model.max_output.max(1)),
            temperature: model.takes_temperature.then_some(temperature),
            parameters: Parameters::new(),
            stream: false,
            cache_messages: false,
            timeout_secs: None,
            is_last_resort: false,
            model,
        }
    }

    /// The estimated size of the prompt.
    pub fn tokens(&self) -> usize {
        self.prompt.system.iter().map(|block| block.tokens).sum::<usize>()
            + self.prompt.messages.iter().map(|message| message.tokens).sum::<usize>()
            + self.tools.iter().map(ToolDef::tokens).sum::<usize>()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Finish {
    #[default]
    Done,
    /// The output limit ended the reply.
    CutOff,
    /// The provider's filter or the model itself declined.
    Refused,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    pub text: String,
    pub turn: Turn,
    pub finish: Finish,
    pub usage: Usage,
}
