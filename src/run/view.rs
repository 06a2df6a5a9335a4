//! A run's state in the JSON shapes that scripts read: `meta.json`, `stages.json` and `context.json`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Artifact, Flags, InteractionKind, Limit, Millis, OutputRequest, Phase, StageLedger, State, Status, Stop};
use crate::context::{Entry, Kind, Region, Role};
use crate::is_default;
use crate::json_text::JsonText;
use crate::model::{Blocker, Totals};

fn seconds(millis: Millis) -> u64 {
    millis / 1000
}

/// Working time is `banked_secs`, plus the time since `since` if that is set.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Clock {
    pub banked_secs: u64,
    pub since: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "reason", rename_all = "snake_case")]
pub enum WaitingOn {
    ToolApproval,
    UserPrompt,
    InteractionPoint,
    FanOutWorkers { outstanding: usize },
    Children { outstanding: usize },
    NeedsSetup { blocker: Blocker, remedy: String },
    Limit { limit: Limit },
}

impl WaitingOn {
    pub fn of(state: &State) -> Option<Self> {
        match (&state.fan, &state.phase) {
            _ if state.status() != Status::WaitingInput => {}
            (Some(fan), Phase::FanningOut) => {
                return Some(Self::FanOutWorkers { outstanding: fan.plan.items.len() - fan.ended.len() });
            }
            (_, Phase::Joining { outstanding }) => return Some(Self::Children { outstanding: *outstanding }),
            (_, Phase::Delegating { .. }) => return Some(Self::Children { outstanding: 1 }),
            _ => {}
        }
        match state.stop.as_ref()? {
            Stop::Blocked(outage) => Some(Self::NeedsSetup { blocker: outage.blocker, remedy: outage.remedy.clone() }),
            Stop::Limit(limit) => Some(Self::Limit { limit: *limit }),
            Stop::NeedsPerson => state.open_interaction().map(|interaction| match interaction.kind {
                _ if matches!(state.phase, Phase::Reviewing { .. }) => Self::InteractionPoint,
                InteractionKind::ToolApproval => Self::ToolApproval,
                _ => Self::UserPrompt,
            }),
            _ => None,
        }
    }
}

pub fn error(state: &State) -> Option<String> {
    match &state.stop {
        Some(Stop::Failed(message)) => Some(message.clone()),
        _ => None,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelName {
    pub provider: String,
    pub model: String,
}

fn model_names(state: &State, indexes: impl IntoIterator<Item = usize>) -> Vec<ModelName> {
    let mut names = Vec::new();
    for model in indexes.into_iter().filter_map(|index| state.start.models.get(index)) {
        let name = ModelName { provider: model.provider.clone(), model: model.id.clone() };
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

#[derive(Clone, Debug, Serialize)]
pub struct OutputFacts {
    #[serde(skip_serializing_if = "is_default")]
    format: Option<String>,
    stage: String,
    submitted_at: u64,
    bytes: usize,
    truncated: bool,
    #[serde(skip_serializing_if = "is_default")]
    artifacts: Vec<Artifact>,
}

/// The flags that a listing of runs shows.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Marks {
    pub empty_output: bool,
    pub splits_degraded: usize,
    pub produced_output: bool,
}

/// The part of `meta.json` that a listing of runs needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Headline<F = Marks> {
    pub run_id: String,
    pub status: Status,
    pub error: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub waiting_on: Option<WaitingOn>,
    pub title: Option<String>,
    pub current_stage: String,
    pub stage_index: usize,
    pub num_stages: usize,
    pub iteration: u64,
    pub tool_calls: u64,
    pub started_at: u64,
    pub updated_at: u64,
    pub last_progress_at: u64,
    pub active: Clock,
    pub yolo: bool,
    pub flags: F,
}

impl Headline {
    pub fn of(state: &State) -> Self {
        let Flags { empty_output, splits_degraded, produced_output, .. } = state.flags;
        Self::with(state, Marks { empty_output, splits_degraded, produced_output })
    }
}

impl<F> Headline<F> {
    fn with(state: &State, flags: F) -> Self {
        Self {
            run_id: state.id().to_owned(),
            status: state.status(),
            error: error(state),
            waiting_on: WaitingOn::of(state),
            title: state.title.clone().and_then(Result::ok),
            current_stage: state.stage_name().to_owned(),
            stage_index: state.visit.stage,
            num_stages: state.stages.len(),
            iteration: state.turns,
            tool_calls: state.tool_calls,
            started_at: seconds(state.started_at),
            updated_at: seconds(state.updated_at),
            last_progress_at: seconds(state.progressed_at),
            active: Clock { banked_secs: seconds(state.banked), since: state.working_since.map(seconds) },
            yolo: state.terms.yolo,
            flags,
        }
    }
}

#[derive(Serialize)]
pub struct Meta<'a> {
    #[serde(flatten)]
    headline: Headline<&'a Flags>,
    agent_name: &'a str,
    agent_path: &'a str,
    task: &'a str,
    workdir: &'a str,
    model: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    model_override: Option<&'a str>,
    #[serde(skip_serializing_if = "is_default")]
    stage_models: Vec<ModelName>,
    #[serde(flatten)]
    totals: &'a Totals,
    title_error: Option<&'a String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    final_output: Option<OutputFacts>,
    #[serde(skip_serializing_if = "is_default")]
    output_request: Option<&'a OutputRequest>,
    blueprint_digest: &'a str,
    max_child_depth: usize,
    parent_run_id: Option<&'a String>,
    children: &'a [String],
    depth: usize,
    #[serde(flatten)]
    unused: Unused,
}

/// Fields of the format that belong to the HTTP API.
#[derive(Default, Serialize)]
struct Unused {
    metadata: BTreeMap<String, String>,
    callback_url: Option<String>,
    callback_secret: Option<String>,
    pid: u32,
}

impl<'a> Meta<'a> {
    pub fn of(state: &'a State) -> Self {
        let start = &*state.start;
        let entry_model = start.stages.get(start.entry).and_then(|stage| start.models.get(*stage.models.first()?));
        Self {
            headline: Headline::with(state, &state.flags),
            agent_name: &start.agent_name,
            agent_path: &start.agent_path,
            task: &start.task,
            workdir: &start.workdir,
            model: entry_model.map(|model| model.route()),
            model_override: start.model_override.as_deref(),
            stage_models: model_names(state, state.stages.iter().flat_map(|ledger| ledger.models.iter().copied())),
            totals: &state.totals,
            title_error: state.title.as_ref().and_then(|title| title.as_ref().err()),
            final_output: state.output.as_ref().map(|output| OutputFacts {
                format: output.format.clone(),
                stage: output.stage.clone(),
                submitted_at: output.submitted_at,
                bytes: output.content.len(),
                truncated: output.truncated,
                artifacts: output.artifacts.clone(),
            }),
            output_request: Some(&start.output_request).filter(|request| !is_default(*request)),
            blueprint_digest: &start.blueprint_digest,
            max_child_depth: start.max_child_depth,
            parent_run_id: start.ancestors.last(),
            children: &state.children,
            depth: start.ancestors.len(),
            unused: Unused::default(),
        }
    }
}

#[derive(Serialize)]
pub struct StageView<'a> {
    pub name: &'a str,
    index: usize,
    pub status: &'static str,
    entered: bool,
    #[serde(flatten)]
    pub totals: &'a Totals,
    #[serde(skip_serializing_if = "is_default")]
    models: Vec<ModelName>,
    pub visits: Vec<VisitView<'a>>,
    pub visit_count: usize,
    pub region_tokens: &'a BTreeMap<String, usize>,
    first_call_prompt_tokens: Option<u64>,
    runaway_warned: bool,
    output_cap_raised: bool,
    started_at: Option<u64>,
    ended_at: Option<u64>,
    active: Clock,
}

#[derive(Serialize)]
pub struct VisitView<'a> {
    entered_at: u64,
    left_at: Option<u64>,
    #[serde(flatten)]
    pub totals: &'a Totals,
    active: Clock,
}

pub fn stages(state: &State) -> Vec<StageView<'_>> {
    let clock = |worked: Millis, is_open: bool| Clock {
        banked_secs: seconds(worked + if is_open { state.worked_in_visit(state.updated_at) } else { 0 }),
        since: state.working_since.filter(|_| is_open).map(|_| seconds(state.updated_at)),
    };
    let is_open = |ledger: &StageLedger| ledger.visit_count > 0 && ledger.left_at.is_none();
    let status = |index: usize, ledger: &StageLedger| match state.status() {
        Status::Complete | Status::Error | Status::Cancelled if ledger.visit_count == 0 => "skipped",
        _ if ledger.visit_count == 0 => "pending",
        Status::Error if index == state.visit.stage => "error",
        Status::WaitingInput if is_open(ledger) => "waiting_input",
        _ if is_open(ledger) => "active",
        _ if ledger.failed => "error",
        _ => "complete",
    };
    let stages = state.start.stages.iter().zip(&state.stages).enumerate();
    let views = stages.map(|(index, (stage, ledger))| StageView {
        name: &stage.name,
        index,
        status: status(index, ledger),
        entered: ledger.visit_count > 0,
        totals: &ledger.totals,
        models: model_names(state, ledger.models.iter().copied()),
        visits: Vec::from_iter(ledger.visits.iter().map(|visit| VisitView {
            entered_at: seconds(visit.entered_at),
            left_at: visit.left_at.map(seconds),
            totals: &visit.totals,
            active: clock(visit.worked, visit.left_at.is_none()),
        })),
        visit_count: ledger.visit_count,
        region_tokens: &ledger.region_tokens,
        first_call_prompt_tokens: ledger.first_call_prompt_tokens,
        runaway_warned: ledger.runaway,
        output_cap_raised: ledger.output_cap_raised,
        started_at: ledger.visits.first().map(|visit| seconds(visit.entered_at)),
        ended_at: ledger.left_at.map(seconds),
        active: clock(ledger.worked, is_open(ledger)),
    });
    views.collect()
}

#[derive(Serialize)]
pub struct ContextView<'a> {
    pub stage_name: &'a str,
    pub total_tokens: usize,
    pub max_tokens: usize,
    regions: Vec<RegionView<'a>>,
}

#[derive(Serialize)]
struct RegionView<'a> {
    name: &'a str,
    kind: Kind,
    current_tokens: usize,
    max_tokens: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    entries: Vec<EntryView<'a>>,
    #[serde(skip_serializing_if = "is_default")]
    description: Option<&'a str>,
}

#[derive(Serialize)]
struct EntryView<'a> {
    content: &'a JsonText,
    tokens: usize,
    kind: serde_json::Value,
    #[serde(skip_serializing_if = "is_default")]
    metadata: Option<serde_json::Value>,
    #[serde(skip_serializing_if = "is_default")]
    key: Option<&'a str>,
    taint: &'static str,
    #[serde(skip_serializing_if = "is_default")]
    reasoning: Option<&'a serde_json::Map<String, serde_json::Value>>,
}

impl<'a> ContextView<'a> {
    pub fn of(state: &'a State) -> Self {
        let region = |region: &'a Region| RegionView {
            name: region.name(),
            kind: region.spec.kind,
            current_tokens: region.tokens(),
            max_tokens: region.spec.budget,
            entries: region.entries().map(|entry| EntryView::of(entry)).collect(),
            description: region.spec.description.as_deref(),
        };
        Self {
            stage_name: state.stage_name(),
            total_tokens: state.context.regions().iter().map(Region::tokens).sum(),
            max_tokens: state.start.models.get(state.model_index()).map_or(0, |model| model.window),
            regions: state.context.regions().iter().map(region).collect(),
        }
    }
}

impl<'a> EntryView<'a> {
    fn of(entry: &'a Entry) -> Self {
        let calls = entry
            .calls()
            .iter()
            .map(|call| json!({ "id": call.id, "name": call.name, "arguments": call.parsed_arguments() }));
        let (mut metadata, mut reasoning) = (None, None);
        let kind = match &entry.role {
            Role::Text | Role::Input | Role::Summary => json!({ "type": "Text" }),
            Role::User => json!({ "type": "UserMessage" }),
            Role::Assistant(turn) => {
                reasoning = turn.echo.as_ref().map(|echo| &echo.fields).filter(|fields| !fields.is_empty());
                json!({ "type": "AssistantTurn", "tool_calls": calls.collect::<Vec<_>>() })
            }
            Role::Result { call_id, tool, is_error } => {
                json!({ "type": "ToolResult", "tool_call_id": call_id, "tool_name": tool, "is_error": is_error })
            }
            Role::Item { id, done, note } => {
                metadata = Some(json!({ "id": id, "done": done, "note": note }));
                json!({ "type": "Text" })
            }
        };
        Self {
            content: &entry.text,
            tokens: entry.tokens,
            kind,
            metadata,
            key: entry.key.as_deref(),
            taint: "Public",
            reasoning,
        }
    }
}
