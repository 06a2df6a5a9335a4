//! How a run stands when it stops, for whoever waited on it.

use std::sync::Arc;

use serde::Serialize;

use crate::error::{Error, ErrorKind, Result};
use crate::model::Totals;
use crate::run::{Flags, Interaction, Limit, Millis, Output, Status, Stop};
use crate::store::Runs;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Complete,
    Error,
    Usage,
    Limit(Limit),
    /// It finished by giving something up, and the caller asked to be strict.
    Degraded,
    NeedsPerson,
    Cancelled,
    ProviderUnavailable,
    Busy,
    /// By `lev pause`, or answered with no process there to go on.
    Paused,
    Setup,
    Signal(i32),
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Complete => "complete",
            Self::Error => "error",
            Self::Usage => "usage",
            Self::Limit(limit) => limit.name(),
            Self::Degraded => "degraded",
            Self::NeedsPerson => "needs_person",
            Self::Cancelled => "cancelled",
            Self::ProviderUnavailable => "provider_unavailable",
            Self::Busy => "busy",
            Self::Paused => "paused",
            Self::Setup => "setup",
            Self::Signal(_) => "signal",
        }
    }
}

impl Serialize for Reason {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// `None`, like `status`, if no run came to be.
    pub run_id: Option<String>,
    pub status: Option<Status>,
    pub reason: Reason,
    /// Why it did not complete.
    pub error: Option<String>,
    pub fix: Option<String>,
    pub output: Option<Arc<Output>>,
    /// The answer of a completed run that submitted no output: its last reply.
    pub reply: Option<String>,
    pub interactions: Vec<Interaction>,
    pub usage: Totals,
    pub flags: Flags,
    pub turns: u64,
    pub working_ms: Millis,
    /// The stop that the reason is of.
    #[serde(skip)]
    pub cause: Option<Stop>,
    /// It belongs to the daemon.
    #[serde(skip)]
    pub is_detached: bool,
}

impl Report {
    /// How the run `id` stands together with those below it, by their journals. The reason is `Busy` while they work.
    pub fn of_tree(runs: &Runs, id: &str) -> Result<Self> {
        let tree = runs.load_tree(id)?;
        let (state, mut usage, mut flags) = (&tree[0], Totals::default(), tree[0].flags.clone());
        tree.iter().for_each(|member| usage.merge(&member.totals));
        tree[1..].iter().for_each(|member| flags.absorb(&member.flags));
        let open = tree.iter().filter_map(|member| member.open_interaction());
        let interactions: Vec<Interaction> = open.filter(|_| !state.has_ended()).cloned().collect();
        let stops = tree.iter().filter_map(|member| member.stop.as_ref()).filter(|stop| !stop.is_end());
        let stop = state.stop.as_ref().filter(|stop| stop.is_end()).or(stops.min_by_key(|stop| match stop {
            Stop::Limit(_) | Stop::Blocked(_) | Stop::Signal(_) => 0,
            Stop::NeedsPerson if !interactions.is_empty() => 1,
            _ => 2,
        }));

        let degradations = flags.degradations();
        let (reason, error) = match stop.cloned() {
            Some(Stop::Complete) if state.terms.strict && !degradations.is_empty() => {
                (Reason::Degraded, degradations.join("; "))
            }
            Some(Stop::Complete) => (Reason::Complete, String::new()),
            Some(Stop::Failed(why)) => (Reason::Error, why),
            Some(Stop::Cancelled(why)) => (Reason::Cancelled, why),
            Some(Stop::CancelledFromAbove) => {
                (Reason::Cancelled, "a run above it was cancelled, or has ended".to_owned())
            }
            Some(Stop::Limit(limit)) => (Reason::Limit(limit), format!("the run reached its `{limit}` limit")),
            Some(Stop::NeedsPerson) if !interactions.is_empty() => {
                (Reason::NeedsPerson, "the run needs an answer from a person".to_owned())
            }
            Some(Stop::NeedsPerson | Stop::Paused) => (Reason::Paused, "the run is paused".to_owned()),
            Some(Stop::Blocked(outage)) => {
                (if outage.transient { Reason::ProviderUnavailable } else { Reason::Setup }, outage.message)
            }
            Some(Stop::Signal(signal)) => (Reason::Signal(signal), format!("stopped by signal {signal}")),
            None => (Reason::Busy, "the run has not stopped".to_owned()),
        };
        Ok(Self {
            run_id: Some(id.to_owned()),
            status: Some(state.status()),
            reason,
            error: (reason != Reason::Complete).then_some(error),
            fix: if let Some(Stop::Blocked(outage)) = stop { Some(outage.remedy.clone()) } else { None },
            output: state.output.clone(),
            reply: state.answer().filter(|_| state.status() == Status::Complete && state.output.is_none()),
            interactions,
            usage,
            flags,
            turns: tree.iter().map(|member| member.turns).sum(),
            working_ms: crate::run::time_covered(tree.iter().flat_map(|member| member.spells.clone()).collect()),
            cause: stop.cloned(),
            is_detached: state.terms.detached,
        })
    }

    pub fn answer(&self) -> Option<&str> {
        let submitted = self.output.as_ref().map(|output| output.content.as_str());
        submitted.or(self.reply.as_deref()).filter(|_| self.status == Some(Status::Complete))
    }
}

impl From<Error> for Report {
    fn from(error: Error) -> Self {
        Self {
            run_id: error.run_id,
            status: None,
            reason: match error.kind {
                ErrorKind::Failure => Reason::Error,
                ErrorKind::Usage => Reason::Usage,
                ErrorKind::Setup => Reason::Setup,
                ErrorKind::Busy => Reason::Busy,
            },
            error: Some(error.message),
            fix: error.fix,
            output: None,
            reply: None,
            interactions: Vec::new(),
            usage: Totals::default(),
            flags: Flags::default(),
            turns: 0,
            working_ms: 0,
            cause: None,
            is_detached: false,
        }
    }
}
