//! What a run asks of other runs: sub-agents, workers and messages. The host carries these out.

use serde::{Deserialize, Serialize};

use super::OutputRequest;
use crate::is_default;

/// Which blueprint a child runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Agent {
    /// The parent's own, from this stage.
    Stage(String),
    /// A name or path that the parent's blueprint gives.
    Declared(String),
    /// The first installed agent whose name or description holds this text.
    Query(String),
    /// A name or path that the model gives.
    Chosen(String),
}

/// A child that may or may not exist yet. Its id is in the parent's journal either way.
#[derive(Clone, Debug)]
pub struct ChildSpec {
    pub run_id: String,
    pub agent: Agent,
    pub task: String,
    pub output: OutputRequest,
    pub max_depth: Option<usize>,
    pub is_worker: bool,
}

/// A sub-agent tool call. Each can be carried out again after a crash without doing anything twice.
#[derive(Debug)]
pub enum Delegation {
    Spawn { child: ChildSpec, wait: bool },
    Check(String),
    Wait(String),
    Send { to: String, message: Message },
    Kill(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub text: String,
    /// The conversation, if unset.
    #[serde(default, skip_serializing_if = "is_default")]
    pub region: Option<String>,
    /// A message is taken only once under one id.
    #[serde(default, skip_serializing_if = "is_default")]
    pub id: Option<String>,
}

/// One call of `fan_out`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FanOut {
    pub agent: Agent,
    pub items: Vec<WorkItem>,
    /// The most workers at once.
    pub width: usize,
    /// The ids of the items past `max_items`.
    pub dropped: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkItem {
    pub id: String,
    /// JSON.
    pub context: String,
}

#[derive(Clone, Debug)]
pub struct WorkerEnd {
    pub run_id: String,
    /// Its answer, or why it has none.
    pub result: Result<String, String>,
    /// False if it could not start.
    pub exists: bool,
    /// The lines of its `sources_index` region.
    pub sources: Vec<String>,
}

/// What a region starts with.
#[derive(Clone, Debug)]
pub struct Seeded {
    pub region: String,
    pub text: String,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The region's own seed.
    Own,
    /// A region of the parent, added to what is there.
    Parent { summarise: bool },
}
