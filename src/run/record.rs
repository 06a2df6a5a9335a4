//! What the journal holds: decisions already made.
//!
//! These types are a stored format. A later version must read all that an earlier one wrote, so a
//! name here never changes and a new field needs a default.

use serde::{Deserialize, Serialize};

use super::{Answer, FanOut, Interaction, Message};
use crate::config::Budget;
use crate::context::Change;
use crate::document::words;
use crate::is_default;
use crate::model::{Blocker, Model, Usage};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    /// The first record, and only there.
    Started(Box<Start>),
    Terms(Terms),
    Resumed,
    Stopped(Stop),
    Entered {
        stage: usize,
    },
    Phase(Phase),
    Context(Change),
    /// A model answered and was paid.
    Called(Call),
    /// The newest entry of the conversation is a turn of the stage, and its tool calls are asked for.
    Replied {
        #[serde(default, skip_serializing_if = "is_default")]
        cut_off: bool,
    },
    ToolApproved,
    /// The current call begins. For a write, with how its file looks before.
    ToolStarted(Option<Stamp>),
    /// The current call's result is the newest entry of the conversation.
    ToolFinished {
        ok: bool,
        /// It ran, and reported a failure of its own.
        #[serde(default, skip_serializing_if = "is_default")]
        fell_short: bool,
    },
    Asked(Box<Interaction>),
    Answered(Answer),
    /// The answer has been acted on.
    Settled,
    Messaged(Message),
    /// The oldest queued message is put into the context.
    Delivered,
    /// A child's id, before the child exists. During a fan-out it is the next item's worker.
    ChildPlanned(String),
    /// That child could not start.
    ChildDropped(String),
    FannedOut(Box<FanOut>),
    /// With as much of the worker's answer as the report has room for.
    WorkerEnded {
        run_id: String,
        result: Result<String, String>,
    },
    Submitted(Box<Output>),
    Titled(Result<String, String>),
    Noted(Note),
    /// Something that whoever reads the log should know.
    Logged(String),
}

/// All that is fixed when a run starts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Start {
    pub run_id: String,
    pub agent_name: String,
    pub agent_path: String,
    /// The manifest's text, which the run keeps to whatever happens to the file.
    pub blueprint: String,
    pub blueprint_digest: String,
    pub task: String,
    pub workdir: String,
    pub stages: Vec<StageStart>,
    pub entry: usize,
    pub models: Vec<Model>,
    /// Indexes into `models`, as are the others here.
    pub summariser: Option<usize>,
    pub titlers: Vec<usize>,
    pub model_override: Option<String>,
    pub output_request: OutputRequest,
    /// The runs above this one, the root first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ancestors: Vec<String>,
    pub max_child_depth: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub skips_seed_commands: bool,
    pub can_modify_files: bool,
    /// A digest of what the caller asked for, to notice a run key that is reused for something else.
    pub fingerprint: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StageStart {
    pub name: String,
    /// Best first, and never empty.
    pub models: Vec<usize>,
    pub accepts_messages: bool,
}

/// The shape that the caller wants the answer in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OutputRequest {
    #[serde(skip_serializing_if = "is_default")]
    pub format: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub instructions: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub schema: Option<serde_json::Value>,
}

/// What the caller lets the run do. A resume may change it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    pub budget: Budget,
    pub yolo: bool,
    pub allow: Vec<String>,
    /// Whatever would wait for a person is refused, and the run goes on.
    pub refuse_questions: bool,
    /// A run that finishes with a degradation counts as stopped short.
    pub strict: bool,
    /// It belongs to the daemon, which takes it up again after a restart.
    pub detached: bool,
}

words! {
    pub enum Limit {
        Cost = "max_cost",
        Tokens = "max_tokens",
        Turns = "max_turns",
        Time = "max_time",
    }
}

/// Why a run is not working.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    Complete,
    Failed(String),
    Cancelled(String),
    /// A run above it was cancelled. Resuming that one resumes this one too.
    CancelledFromAbove,
    Paused,
    Limit(Limit),
    NeedsPerson,
    /// No candidate model can be called.
    Blocked(Outage),
    Signal(i32),
}

impl Stop {
    /// Whether the run is over, as far as a parent or a listing is concerned. A cancelled one can still be resumed.
    pub fn is_end(&self) -> bool {
        self.is_final() || matches!(self, Self::Cancelled(_) | Self::CancelledFromAbove)
    }

    pub fn is_final(&self) -> bool {
        matches!(self, Self::Complete | Self::Failed(_))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outage {
    pub blocker: Blocker,
    /// Waiting may be enough.
    pub transient: bool,
    pub message: String,
    pub remedy: String,
}

words! {
    pub enum Status {
        Running = "running",
        WaitingInput = "waiting_input",
        Paused = "paused",
        Complete = "complete",
        Error = "error",
        Cancelled = "cancelled",
    }
}

/// What the run is waiting on the outside for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Seeding(Vec<String>),
    /// An interactive stage's first input.
    Opening,
    /// The stage's next reply.
    #[default]
    Working,
    Tools,
    /// A sub-agent call, which may be one that waits for a child's end.
    Delegating {
        waits: bool,
    },
    FanningOut,
    /// The end of all children, before the stage ends.
    Joining {
        outstanding: usize,
    },
    /// A pause has caught it as its stage, or with `finishing` the whole run, was about to end.
    Held {
        finishing: bool,
    },
    Summarising(Summary),
    /// The stage's checkpoints.
    Reviewing {
        editing: bool,
    },
    /// The choice of an edge; `insistent` after an answer that named none.
    Routing {
        insistent: bool,
    },
    Crossing(Crossing),
}

/// `count` entries of a region from `index` on, to be replaced by a summary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub region: String,
    pub index: usize,
    pub count: usize,
    pub instructions: Option<String>,
}

/// An edge that is taken once its summaries are made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Crossing {
    pub to: usize,
    pub summaries: Vec<Summary>,
    pub report: Option<Report>,
}

/// Why a stage ended as it did, for the next one to read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub region: String,
    pub text: String,
}

words! {
    pub enum Purpose {
        Stage = "stage",
        Routing = "routing",
        Compaction = "compaction",
        Title = "title",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub purpose: Purpose,
    pub model: usize,
    pub usage: Usage,
    pub ms: u64,
    /// The prompt's size by our own count.
    pub estimate: usize,
}

/// Enough of a file's state to tell whether it has been written since. All zero for no file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    pub inode: u64,
    pub modified_ns: i64,
}

/// A run's answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub content: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub format: Option<String>,
    pub stage: String,
    pub submitted_at: u64,
    /// Always false: an answer that is too long is refused, not cut.
    pub truncated: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub artifacts: Vec<Artifact>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Artifact {
    pub name: String,
    pub path: String,
    pub mime_type: String,
    pub size: u64,
    pub sha256: String,
}

/// A reason to call the model again that may be given only so often in one visit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Retry {
    Nudge,
    EmptyReply,
    Overflow,
    RequiredRegions,
    MissingOutput,
    RefusedOutput,
    Gate,
    Split,
}

/// A fact that later decisions, or the run's flags, depend on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    Retried(Retry),
    /// The visit moves on to its next candidate model.
    FailedOver(Outage),
    /// The server has shown that this model's window is no larger.
    Window {
        model: usize,
        tokens: usize,
    },
    /// The server counted `reported` tokens in a prompt that it refused.
    Measured {
        estimate: usize,
        reported: usize,
    },
    /// A reply was cut off before it said anything.
    OutputCapRaised,
    Summarised {
        region: String,
        ok: bool,
    },
    /// The model wrote to this region, by a tool or by routing.
    Touched(String),
    /// A call tried to write this file.
    Edited(String),
    /// A call counts for `require_modifications`, with the file that it changed.
    Modified(Option<String>),
    /// Bytes that count against `max_run_write_bytes`.
    Wrote(usize),
    /// For repetition detection.
    Repeated {
        signature: u32,
        changes_things: bool,
        only_reads: bool,
    },
    Granted {
        key: String,
        whole_run: bool,
    },
    /// The current checkpoint is approved.
    PointPassed,
    /// A checkpoint's answer sent the stage back to work, with its turns renewed.
    Redirected,
    /// A person's edit replaces the text under review.
    Revised(String),
    /// Content from the parent is to be summarised before the first call.
    WantsSummary(String),
    /// The workers are done, and with `fail_all` the stage may have failed by them.
    Merged {
        failure: Option<String>,
    },
    SplitDegraded,
    MessagesLost,
    /// All children have ended.
    Joined,
    Stuck,
    StageFailed,
    IterationCapHit,
    GateForced,
    OutputForced,
    RegionAbandoned(String),
    ReplyTruncated,
    WorkspaceLost,
}
