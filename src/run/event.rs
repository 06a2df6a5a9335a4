//! What a run tells those who watch it. Every front door renders these same events.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::view::WaitingOn;
use super::{Interaction, Millis, Output, Plan, Record, State, Status, Stop, request};
use crate::context::{Entry, ToolCall};
use crate::text;

const SUMMARY_CHARS: usize = 200;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    #[serde(flatten)]
    pub kind: EventKind,
    pub run_id: String,
    pub agent_id: String,
    /// Unix seconds.
    pub at: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum EventKind {
    AgentSpawned {
        parent_id: Option<String>,
        blueprint: String,
    },
    AgentStatus {
        status: Status,
        stage: String,
        iteration: u64,
        tool_calls: u64,
        accepts_messages: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        wait_reason: Option<WaitingOn>,
        #[serde(skip_serializing_if = "Option::is_none")]
        title: Option<String>,
    },
    RunRenamed {
        title: String,
    },
    /// `iteration` counts the visits to `to`, this one included.
    StageTransition {
        from: String,
        to: String,
        iteration: usize,
    },
    /// `summary` is the call's main argument.
    ToolCallStarted {
        call_id: String,
        execution_id: String,
        tool: String,
        summary: String,
    },
    ToolCallFinished {
        call_id: String,
        execution_id: String,
        tool: String,
        ok: bool,
        summary: String,
    },
    /// The run's totals.
    Tokens {
        prompt_tokens: u64,
        completion_tokens: u64,
        cached_tokens: u64,
        cache_write_tokens: u64,
        cost_usd: Option<f64>,
    },
    ContextUpdate {
        total_tokens: usize,
        max_tokens: usize,
    },
    AgentSpend {
        threshold_usd: f64,
        total_usd: f64,
        complete: bool,
        stage: String,
    },
    Log {
        line: String,
    },
    InteractionNeeded {
        request: Interaction,
    },
    /// A model call failed and is tried again after `delay_ms`.
    Retry {
        model: String,
        attempt: usize,
        delay_ms: u64,
        error: String,
    },
    /// `result` is the error, if there is one.
    AgentCompleted {
        status: Status,
        result: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        final_output: Option<Arc<Output>>,
    },
}

impl Event {
    pub fn new(run_id: &str, at: Millis, kind: EventKind) -> Self {
        Self { kind, run_id: run_id.to_owned(), agent_id: run_id.to_owned(), at: at / 1000 }
    }
}

/// The events that `record` gives rise to. `state` has it applied.
pub fn of(record: &Record, state: &State, plan: Option<&Plan>) -> Vec<EventKind> {
    let status = || EventKind::AgentStatus {
        status: state.status(),
        stage: state.stage_name().to_owned(),
        iteration: state.turns,
        tool_calls: state.tool_calls,
        accepts_messages: state.accepts_messages(),
        wait_reason: WaitingOn::of(state),
        title: state.title.clone().and_then(Result::ok),
    };
    match record {
        Record::Started(start) => {
            vec![EventKind::AgentSpawned {
                parent_id: start.ancestors.last().cloned(),
                blueprint: start.agent_name.clone(),
            }]
        }
        Record::Entered { stage } => {
            let from = state.visit.came_from.and_then(|from| state.start.stages.get(from));
            let iteration = state.stages.get(*stage).map_or(0, |ledger| ledger.visit_count);
            let transition = from.map(|from| EventKind::StageTransition {
                from: from.name.clone(),
                to: state.stage_name().into(),
                iteration,
            });
            transition.into_iter().chain([status()]).collect()
        }
        Record::Resumed => vec![status()],
        Record::Phase(_) if state.waits_for_children() => vec![status()],
        Record::Replied { .. } => {
            let window = plan.map(|plan| request::Window::of(state, plan));
            let context =
                window.map(|window| EventKind::ContextUpdate { total_tokens: window.spent, max_tokens: window.size });
            [status()].into_iter().chain(context).collect()
        }
        Record::Stopped(stop) => {
            let request = state.open_interaction().filter(|_| *stop == Stop::NeedsPerson).cloned();
            let completed = stop.is_end().then(|| EventKind::AgentCompleted {
                status: state.status(),
                result: super::view::error(state),
                final_output: state.output.clone(),
            });
            [status()]
                .into_iter()
                .chain(request.map(|request| EventKind::InteractionNeeded { request }))
                .chain(completed)
                .collect()
        }
        Record::Called(call) => {
            let totals = &state.totals;
            let tokens = EventKind::Tokens {
                prompt_tokens: totals.prompt_tokens,
                completion_tokens: totals.completion_tokens,
                cached_tokens: totals.cached_tokens,
                cache_write_tokens: totals.cache_write_tokens,
                cost_usd: totals.cost_usd,
            };
            let (total_usd, before) = (totals.cost_priced_usd, totals.cost_priced_usd - call.usage.cost.unwrap_or(0.0));
            let passed = plan
                .iter()
                .flat_map(|plan| &plan.notify_spend_usd)
                .filter(|usd| before + 1e-9 < **usd && **usd <= total_usd);
            let (complete, stage) = (totals.cost_usd.is_some(), state.stage_name());
            let spend = passed.map(|&threshold_usd| EventKind::AgentSpend {
                threshold_usd,
                total_usd,
                complete,
                stage: stage.into(),
            });
            [tokens].into_iter().chain(spend).collect()
        }
        Record::ToolStarted(_) => {
            Vec::from_iter(call_at(state, 0).map(|(call, execution_id)| EventKind::ToolCallStarted {
                call_id: call.id.clone(),
                execution_id,
                tool: call.name.clone(),
                summary: main_argument(call),
            }))
        }
        Record::ToolFinished { ok, .. } => {
            Vec::from_iter(call_at(state, 1).map(|(call, execution_id)| EventKind::ToolCallFinished {
                call_id: call.id.clone(),
                execution_id,
                tool: call.name.clone(),
                ok: *ok,
                summary: state.newest_message().map(|result| opening(result)).unwrap_or_default(),
            }))
        }
        Record::Titled(Ok(title)) => vec![EventKind::RunRenamed { title: title.clone() }],
        Record::Logged(line) => vec![EventKind::Log { line: line.clone() }],
        _ => Vec::new(),
    }
}

/// The call `back` places before the current one, with an id that no other call of any run has.
pub(super) fn call_at(state: &State, back: usize) -> Option<(&ToolCall, String)> {
    let batch = state.batch.as_ref()?;
    let (calls, index) = (batch.turn.calls(), batch.finished.checked_sub(back)?);
    let ordinal = state.tool_calls as usize - calls.len() + index + 1;
    Some((calls.get(index)?, format!("{}-call-{ordinal}", state.id())))
}

fn opening(result: &Entry) -> String {
    text::one_line(&result.text.decode(), SUMMARY_CHARS)
}

fn main_argument(call: &ToolCall) -> String {
    let arguments = call.parsed_arguments();
    let named = ["command", "path", "paths", "region", "pattern", "item", "prompt", "title", "blueprint", "agent_id"]
        .map(|name| &arguments[name]);
    let words = named.iter().flat_map(|value| value.as_array().map_or(std::slice::from_ref(*value), Vec::as_slice));
    text::one_line(&words.filter_map(|word| word.as_str()).collect::<Vec<_>>().join(" "), SUMMARY_CHARS)
}
