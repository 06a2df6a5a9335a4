//! How a run stands when it stops, for whoever waited on it.

use std::sync::Arc;

use serde::Serialize;

use crate::error::{Error, ErrorKind};
use crate::model::Totals;
use crate::run::{Flags, Interaction, Limit, Millis, Output, State, Status, Stop};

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
}

impl Report {
    pub fn of(state: &State) -> Self {
        let degradations = state.flags.degradations();
        let (reason, error, fix) = match state.stop.clone() {
            Some(Stop::Complete) if state.terms.strict && !degradations.is_empty() => {
                (Reason::Degraded, Some(degradations.join("; ")), None)
            }
            Some(Stop::Complete) => (Reason::Complete, None, None),
            Some(Stop::Failed(why)) => (Reason::Error, Some(why), None),
            Some(Stop::Cancelled(why)) => (Reason::Cancelled, Some(why), None),
            Some(Stop::Limit(limit)) => {
                (Reason::Limit(limit), Some(format!("the run reached its `{limit}` limit")), None)
            }
            Some(Stop::NeedsPerson) => {
                (Reason::NeedsPerson, Some("the run needs an answer from a person".to_owned()), None)
            }
            Some(Stop::Blocked(outage)) => (
                if outage.transient { Reason::ProviderUnavailable } else { Reason::Setup },
                Some(outage.message),
                Some(outage.remedy),
            ),
            Some(Stop::Signal(signal)) => (Reason::Signal(signal), Some(format!("stopped by signal {signal}")), None),
            None => (Reason::Busy, Some("the run has not stopped".to_owned()), None),
        };
        let replies = state.status() == Status::Complete && state.output.is_none();
        Self {
            run_id: Some(state.id().to_owned()),
            status: Some(state.status()),
            reason,
            error,
            fix,
            output: state.output.clone(),
            reply: state.last_reply.as_ref().filter(|_| replies).map(|reply| reply.decode().into_owned()),
            interactions: Vec::from_iter(state.open_interaction().cloned()),
            usage: state.totals,
            flags: state.flags.clone(),
            turns: state.turns,
            working_ms: state.worked(state.updated_at),
        }
    }

    /// For a run whose latest decision could not be stored. Whatever that decision was does not count.
    pub(super) fn of_unstored(state: &State, error: Error) -> Self {
        Self {
            run_id: Some(state.id().to_owned()),
            status: Some(Status::Error),
            usage: state.totals,
            turns: state.turns,
            ..error.into()
        }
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
        }
    }
}
