//! The state machine of one run. Nothing here touches a clock, a disk or the network.
//!
//! A run's [`State`] is a fold over its [`Record`]s. A host asks [`next`] for a [`Step`], performs
//! it, gives the [`Outcome`] to [`decide`], and stores the records that come back before it asks again.

mod child;
mod decide;
pub mod event;
mod flags;
mod interaction;
mod ledger;
mod plan;
mod record;
mod request;
#[cfg(test)]
mod simulation;
mod state;
pub mod title;
pub mod view;

use std::time::Duration;

pub use child::*;
pub use decide::{Decision, SOURCES_INDEX, TREE_IS_FULL, begin, decide, note, runtime_info};
pub use flags::Flags;
pub use interaction::{Answer, Interaction, InteractionKind, Scope};
pub use ledger::StageLedger;
pub use plan::Plan;
pub use record::*;
pub use state::{State, time_covered};

use crate::model::{Failure, Reply, Request};
use crate::toolset::{Action, AgentCall, ArtifactRef, Effect, Tool};

/// Milliseconds since the Unix epoch.
pub type Millis = u64;

/// What `decide` may ask about the world outside.
pub trait Env {
    fn now(&self) -> Millis;
    fn workdir_exists(&self) -> bool;
    /// Whether a command that reads `path` stays where file tools may read.
    fn is_readable(&self, path: &str) -> bool;
    fn stamp(&self, path: &str) -> Stamp;
    fn new_run_id(&self, stem: &str) -> String;
}

#[derive(Debug)]
pub enum Step {
    Infer(Request),
    /// Get leave to run a command. Its start is recorded only then, so a crash in the queue leaves no doubt.
    Admit,
    Run(Job),
    /// Copy the files of a submission into the run.
    Collect(Vec<ArtifactRef>),
    /// Work out the seeds of these regions.
    Seed(Vec<String>),
    /// Nothing: queued messages are due.
    Deliver,
    Delegate(Delegation),
    /// Start those of these workers that do not exist, and wait until one has ended.
    Supervise(Vec<ChildSpec>),
    /// Wait until fewer than `outstanding` of the run's children have yet to end.
    Join {
        outstanding: usize,
    },
    Stopped,
}

/// A tool call that is cleared to run.
#[derive(Debug)]
pub struct Job {
    pub effect: Effect,
    /// Whether the whole text of the files that it touches is wanted, for file tracking.
    pub wants_files: bool,
    /// How its file looked when an earlier process began this write, which may or may not have landed.
    pub begun_at: Option<Stamp>,
}

impl Step {
    /// Whether the journal must be on disk before this is performed.
    pub fn has_side_effect(&self) -> bool {
        match self {
            Self::Run(job) => job.effect.written_path().is_some() || matches!(job.effect, Effect::Shell { .. }),
            Self::Seed(_) | Self::Delegate(_) | Self::Supervise(_) => true,
            Self::Infer(_) | Self::Admit | Self::Collect(_) | Self::Deliver | Self::Join { .. } | Self::Stopped => {
                false
            }
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolOutput {
    pub text: String,
    /// The call had no effect, or its effect is unknown.
    pub failed: bool,
    /// A command ran, and did not exit with 0.
    pub fell_short: bool,
    /// Path and text, where the job wanted them.
    pub files: Vec<(String, String)>,
}

impl ToolOutput {
    pub fn ok(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub fn error(why: impl std::fmt::Display) -> Self {
        Self::refused("error", why)
    }

    pub fn refused(label: &str, why: impl std::fmt::Display) -> Self {
        Self { text: format!("[{label}] {why}"), failed: true, ..Self::default() }
    }

    pub fn interrupted() -> Self {
        Self::error("This call was interrupted, and it is unknown whether it took effect. Check before you repeat it.")
    }
}

impl From<Result<String, String>> for ToolOutput {
    fn from(result: Result<String, String>) -> Self {
        result.map_or_else(Self::error, Self::ok)
    }
}

/// A model call as it went, retries included.
#[derive(Debug)]
pub struct Inference {
    pub result: Result<Reply, Failure>,
    pub elapsed: Duration,
    /// [`Request::tokens`].
    pub estimate: usize,
}

#[derive(Debug)]
pub enum Outcome {
    Inferred(Inference),
    Ran(ToolOutput),
    Collected(Result<Vec<Artifact>, String>),
    /// A region that is left out stays as it is.
    Seeded(Vec<Seeded>),
    Admitted,
    Delivering,
    Delegated(ToolOutput),
    WorkersEnded(Vec<WorkerEnd>),
    /// How many children have yet to end.
    Joined(usize),
    /// A process has taken up a run that had stopped, or whose process died. Its plan is made for these terms.
    Resumed(Terms),
}

pub fn next(state: &State, plan: &Plan) -> Step {
    if state.stop.is_some() {
        return Step::Stopped;
    }
    match &state.phase {
        Phase::Working if state.has_mail() => Step::Deliver,
        Phase::Working => Step::Infer(request::for_stage(state, plan)),
        Phase::Routing { insistent } => Step::Infer(request::for_routing(state, plan, *insistent)),
        Phase::Summarising(summary) => Step::Infer(request::for_summary(state, plan, summary)),
        Phase::Crossing(crossing) => crossing
            .summaries
            .first()
            .map_or(Step::Stopped, |summary| Step::Infer(request::for_summary(state, plan, summary))),
        Phase::Seeding(regions) => Step::Seed(regions.clone()),
        Phase::Tools | Phase::Delegating { .. } => tool_step(state, plan).unwrap_or(Step::Stopped),
        Phase::FanningOut => Step::Supervise(workers(state)),
        Phase::Joining { outstanding } => Step::Join { outstanding: *outstanding },
        Phase::Opening | Phase::Reviewing { .. } | Phase::Held { .. } => Step::Stopped,
    }
}

fn tool_step(state: &State, plan: &Plan) -> Option<Step> {
    let batch = state.batch.as_ref()?;
    let call = batch.current()?;
    Some(match Action::parse(Tool::named(&call.name)?, call.parsed_arguments()).ok()? {
        Action::Effect(_) if !batch.started => Step::Admit,
        Action::Agent(call) => Step::Delegate(delegation(state, call)?),
        Action::Effect(effect) => {
            let tracking = plan.blueprint.file_tracking.as_ref();
            // A write is followed whenever a read is, or the copy that the read left would go stale.
            let wants_files = tracking.is_some_and(|tracking| tracking.reads || effect.written_path().is_some());
            Step::Run(Job { effect, wants_files, begun_at: batch.stamp.filter(|_| batch.in_doubt) })
        }
        Action::Submit(submission) => Step::Collect(submission.artifacts?),
        Action::Memo(_) | Action::Question(_) | Action::RuntimeInfo | Action::Split(_) => return None,
    })
}

fn delegation(state: &State, call: AgentCall) -> Option<Delegation> {
    Some(match call {
        AgentCall::SpawnAgent {
            blueprint,
            task,
            wait,
            seed_context,
            max_child_depth,
            output_format,
            output_instructions,
            ..
        } => {
            let child = ChildSpec {
                run_id: state.children.last()?.clone(),
                agent: Agent::Chosen(blueprint),
                task: task + &seed_context.map_or(String::new(), |context| format!("\n\nContext:\n{context}")),
                output: OutputRequest { format: output_format, instructions: output_instructions, schema: None },
                max_depth: max_child_depth,
                is_worker: false,
            };
            Delegation::Spawn { child, wait: wait == Some(true) }
        }
        AgentCall::CheckAgent { agent_id } => Delegation::Check(agent_id),
        AgentCall::WaitForAgent { agent_id } => Delegation::Wait(agent_id),
        AgentCall::KillAgent { agent_id } => Delegation::Kill(agent_id),
        AgentCall::SendToAgent { agent_id, message, target_region } => {
            let id = event::call_at(state, 0).map(|(_, execution_id)| execution_id);
            Delegation::Send { to: agent_id, message: Message { text: message, region: target_region, id } }
        }
    })
}

/// The workers that have been planned and have not ended, in item order.
fn workers(state: &State) -> Vec<ChildSpec> {
    let Some(fan) = &state.fan else { return Vec::new() };
    let mut running: Vec<(&String, &usize)> = fan.running.iter().collect();
    running.sort_by_key(|(_, item)| **item);
    let spec = |(run_id, &item): (&String, &usize)| ChildSpec {
        run_id: run_id.clone(),
        agent: fan.plan.agent.clone(),
        task: format!("Work item id: {}\nContext: {}", fan.plan.items[item].id, fan.plan.items[item].context),
        output: state.start.output_request.clone(),
        max_depth: None,
        is_worker: true,
    };
    running.into_iter().map(spec).collect()
}
