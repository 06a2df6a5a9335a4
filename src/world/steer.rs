//! What can be done to a run from outside: message, answer, pause, resume and cancel.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::held::{Core, Flight, Run};
use super::tree::Tree;
use super::{AgentWorld, Role, Shared};
use crate::config::Budget;
use crate::context::CONVERSATION;
use crate::error::{Error, ErrorKind, Result};
use crate::run::{Answer, Decision, Message, Record, State, Status, Stop, Terms};
use crate::{lock, text};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    /// The step in flight is ended.
    AtOnce,
    /// The step in flight finishes, and is recorded.
    AfterStep,
    /// A command finishes, since ending it leaves its effect in doubt. Anything else is ended.
    AfterCommand,
}

/// How a resume changes a run's terms.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Amendment {
    /// The stored terms are forgotten first.
    pub replaces: bool,
    pub budget: Budget,
    pub yolo: bool,
    pub allow: Vec<String>,
    pub refuse_questions: Option<bool>,
    pub strict: bool,
}

impl Amendment {
    pub(super) fn apply(&self, stored: &Terms, role: Role) -> Terms {
        let stored = if self.replaces { Terms::default() } else { stored.clone() };
        let allow: std::collections::BTreeSet<String> =
            stored.allow.into_iter().chain(self.allow.iter().cloned()).collect();
        Terms {
            budget: self.budget.or(stored.budget),
            yolo: stored.yolo || self.yolo,
            allow: allow.into_iter().collect(),
            refuse_questions: self.refuse_questions.unwrap_or(stored.refuse_questions),
            strict: stored.strict || self.strict,
            detached: role == Role::Daemon,
        }
    }
}

fn has_ended(id: &str, status: Status) -> Error {
    Error::failure(format!("run {id} has ended: it is {status}"))
}

impl AgentWorld {
    /// Queues `message` for the run's next model call.
    pub fn message(&self, id: &str, message: Message) -> Result<()> {
        self.0.reach(id)?.message(&self.0, message)
    }

    /// Records the answer to an open request. The run goes on, if this world sets runs to work.
    pub fn answer(&self, id: &str, request_id: &str, answer: Answer) -> Result<()> {
        self.0.reach(id)?.answer(&self.0, request_id, answer)
    }

    /// Pauses the run and those below it. The steps in flight finish.
    pub fn pause(&self, id: &str) -> Result<()> {
        let tree = self.0.reach(id)?.tree.clone();
        if !tree.under(id).iter().any(|run| run.is_working()) {
            return Err(Error::failure(format!("run {id} is not working, so there is nothing to pause")));
        }
        self.0.try_stop_tree(&tree, id, &Stop::Paused, Manner::AfterStep)
    }

    /// Cancels the run and those below it. One that has ended already is left as it is.
    pub fn cancel(&self, id: &str) -> Result<()> {
        let tree = match self.0.held(id) {
            Some(run) => run.tree.clone(),
            None => self.0.claim_tree(&self.0.runs.load(id)?)?,
        };
        self.0.try_stop_tree(&tree, id, &Stop::Cancelled("the run was cancelled".to_owned()), Manner::AtOnce)
    }

    /// Goes on with a run that stopped or whose process died, and with those below it. False if none
    /// needed that.
    pub fn resume(&self, id: &str, amendment: &Amendment) -> Result<bool> {
        let shared = &self.0;
        let _claiming = lock(&shared.claiming);
        let state = shared.runs.load(id)?;
        // Only reading, so that any number of callers can have a finished run's answer at once.
        let is_final = state.stop.as_ref().is_some_and(Stop::is_final);
        if is_final
            && shared.role == Role::Foreground
            && !shared.runs.is_marked(id)
            && state.children.iter().all(|child| !shared.runs.is_marked(child))
        {
            return Ok(false);
        }
        shared.refresh();
        let mut stored = state.terms.clone();
        if let Some(root) = state.start.ancestors.first().filter(|_| state.has_ended()) {
            // The tree's limits may have changed since this run was cancelled.
            let members = shared.runs.load_tree(root).unwrap_or_default();
            stored.budget =
                members.iter().find(|member| !member.has_ended()).or(members.first()).unwrap_or(&state).terms.budget;
        }
        let (settings, terms) = (shared.settings.get(), amendment.apply(&stored, shared.role));
        // Before anything is changed, so that a resume that cannot work leaves the run as it was.
        let budget = if is_final { None } else { Some(settings.kit(&state.start, &terms)?.plan.budget) };
        let is_new_here = shared.held(id).is_none();
        let tree = shared.adopt_around(&state)?;
        let Some(budget) = budget else {
            tree.under(&tree.root).iter().for_each(|run| run.poke(shared));
            return Ok(false);
        };
        settings.providers.forgive();
        shared.revive(&tree, &state)?;
        tree.set_budget(shared, budget);
        if let (Role::Daemon, Some(Stop::Limit(_)), Some(limit)) = (shared.role, &state.stop, tree.limit_reached()) {
            let fix = format!("raise it: lev resume {id} --{} ...", limit.name().replace('_', "-"));
            return Err(Error::failure(format!("run {id} is still at its `{limit}` limit")).fix(fix));
        }
        // The rest of the tree is this host's now, and counts against the same limits.
        for run in tree.under(&tree.root).iter().filter(|run| !run.is_under(id)) {
            run.change(shared, |core| {
                let own = Terms { budget: terms.budget, detached: terms.detached, ..core.state.terms.clone() };
                Ok(core.note((own != core.state.terms).then_some(Record::Terms(own))))
            })
            .unwrap_or_else(|error| log::warn!("{}", error.message));
        }

        let mut acted = is_new_here || terms != state.terms;
        // From the bottom, so that no parent finds a child still cancelled.
        for run in tree.under(id).iter().rev() {
            acted |= run.resume(shared, &terms, run.id == id)?;
        }
        tree.under(&tree.root).iter().filter(|run| lock(&run.pulse).is_orphan).for_each(|run| run.poke(shared));
        Ok(acted)
    }
}

impl Shared {
    fn claim_tree(self: &Arc<Self>, state: &State) -> Result<Arc<Tree>> {
        let _claiming = lock(&self.claiming);
        self.adopt_around(state)
    }

    /// The run `id`, taken up from the disk if this world is a visitor.
    pub(super) fn reach(self: &Arc<Self>, id: &str) -> Result<Arc<Run>> {
        if let Some(run) = self.held(id) {
            return Ok(run);
        }
        let state = self.runs.load(id)?;
        if self.role == Role::Visitor && !state.has_ended() {
            self.claim_tree(&state)?;
        }
        self.held(id).ok_or_else(|| match state.has_ended() {
            true => has_ended(id, state.status()),
            false => Error::new(ErrorKind::Busy, format!("this process does not hold run {id}")).about(id),
        })
    }

    /// A member whose journal fails has said so itself.
    pub(super) fn stop_tree(self: &Arc<Self>, tree: &Tree, id: &str, stop: &Stop, manner: Manner) {
        let _ = self.try_stop_tree(tree, id, stop, manner);
    }

    /// From the top, and again for any child that was started meanwhile.
    fn try_stop_tree(self: &Arc<Self>, tree: &Tree, id: &str, stop: &Stop, manner: Manner) -> Result<()> {
        let (mut reached, mut result) = (HashSet::new(), Ok(()));
        loop {
            let mut members = tree.under(id);
            members.retain(|run| reached.insert(run.id.clone()));
            if members.is_empty() {
                return result;
            }
            for run in members {
                let stop = if stop.is_end() && run.id != id { &Stop::CancelledFromAbove } else { stop };
                result = result.and(run.stop(self, stop, manner));
            }
        }
    }

    /// Holds a cancelled run again, with those that were cancelled along with it.
    fn revive(self: &Arc<Self>, tree: &Arc<Tree>, state: &State) -> Result<()> {
        if !state.has_ended() {
            return Ok(());
        }
        // Parents come first. What was cancelled by name stays so, with all that it took along.
        let (mut reached, mut ids) = (HashSet::from([state.id().to_owned()]), vec![state.id().to_owned()]);
        for below in self.runs.load_tree(state.id())?.into_iter().skip(1) {
            if below.start.ancestors.last().is_some_and(|parent| reached.contains(parent))
                && !matches!(below.stop, Some(Stop::Cancelled(_)))
            {
                reached.insert(below.id().to_owned());
                ids.extend((below.stop == Some(Stop::CancelledFromAbove)).then(|| below.id().to_owned()));
            }
        }
        for id in ids {
            if let Some((state, writer)) = self.runs.claim(&self.host, &id)? {
                // Loaded until it is resumed: putting an ended run aside would let go of it.
                let run = Run::hold(self, tree, &state);
                *lock(&run.core) = Some(Core::new(state, writer));
            }
        }
        Ok(())
    }
}

impl Run {
    /// Whether it is running, or waits only for other runs.
    pub(super) fn is_working(&self) -> bool {
        use crate::run::view::WaitingOn::{Children, FanOutWorkers};
        let headline = lock(&self.headline);
        headline.status == Status::Running
            || matches!(headline.waiting_on, Some(Children { .. } | FanOutWorkers { .. }))
    }

    /// A run that has stopped already keeps its reason, unless this is its end, or a pause that an answer must not undo.
    pub(super) fn stop(self: &Arc<Self>, shared: &Arc<Shared>, stop: &Stop, manner: Manner) -> Result<()> {
        let mut slot = lock(&self.core);
        let overrides = stop.is_end() || *stop == Stop::Paused && lock(&self.headline).status == Status::WaitingInput;
        let is_idle = slot.is_none() && !self.is_working() && !overrides;
        if is_idle || lock(&self.pulse).is_released {
            return Ok(());
        }
        if stop.is_end() {
            // Cancelling is worth another try at the journal.
            lock(&self.pulse).failure = None;
        }
        if stop.is_end() && slot.is_none() {
            // One whose journal cannot be read is let go of, so that those who wait for it go on.
            shared.runs.load(&self.id).inspect_err(|_| self.release(shared))?;
        }
        let core = self.load(shared, &mut slot)?;
        // The tools end before the journal says that the run has.
        if manner == Manner::AtOnce || manner == Manner::AfterCommand && core.flight != Some(Flight::Command) {
            self.dismiss_driver();
            core.flight = None;
        }
        let decision = if core.state.stop.is_none() || overrides {
            core.note([Record::Stopped(stop.clone())])
        } else {
            Decision::default()
        };
        let stored = self.commit(shared, &mut slot, decision, true);
        self.settle(shared, &mut slot);
        stored
    }

    /// Whether there was anything to do. `terms` are those of the run that was named; only that one gets their `allow`.
    fn resume(self: &Arc<Self>, shared: &Arc<Shared>, terms: &Terms, is_named: bool) -> Result<bool> {
        let was_broken = lock(&self.pulse).failure.take().is_some();
        let mut acted = false;
        let changed = self.change(shared, |core| {
            let terms = Terms {
                allow: if is_named { terms.allow.clone() } else { core.state.terms.allow.clone() },
                ..terms.clone()
            };
            let was_left = std::mem::take(&mut lock(&self.pulse).is_orphan) || was_broken;
            let waits_for_person =
                core.state.stop == Some(Stop::NeedsPerson) && core.state.open_interaction().is_some();
            acted = was_left || core.state.stop.is_some() && !waits_for_person;
            match core.state.stop {
                None if !was_left && terms == core.state.terms => Ok(Decision::default()),
                None if !was_left => {
                    core.kit = None;
                    Ok(core.note([Record::Terms(terms)]))
                }
                _ => Ok(core.resume(shared, terms).unwrap_or_else(|error| core.note([Record::Stopped(error.into())]))),
            }
        });
        // It may have ended by itself meanwhile.
        changed.or_else(|error| if lock(&self.pulse).is_released { Ok(()) } else { Err(error) }).map(|()| acted)
    }

    pub(super) fn message(self: &Arc<Self>, shared: &Arc<Shared>, message: Message) -> Result<()> {
        self.change(shared, |core| {
            let (state, name) = (&core.state, message.region.as_deref().unwrap_or(CONVERSATION));
            if message.id.as_ref().is_some_and(|id| state.message_ids.contains(id)) {
                return Ok(Decision::default());
            }
            let names = || state.context.regions().iter().map(|region| region.name());
            let region = state.context.region(name).ok_or_else(|| {
                Error::failure(format!("run {} has no region `{name}`", self.id)).fix(text::suggest(name, names()))
            })?;
            let queued: usize = state
                .inbox
                .iter()
                .filter(|other| other.region == message.region)
                .map(|other| text::tokens(&other.text))
                .sum();
            let (tokens, room) = (text::tokens(&message.text), region.room(u64::MAX).saturating_sub(queued));
            if message.text.trim().is_empty() {
                return Err(Error::failure("the message is blank"));
            } else if tokens > room {
                return Err(Error::failure(format!(
                    "the message is {tokens} tokens, and region `{name}` has room for {room}"
                ))
                .fix("send less"));
            } else if !state.start.stages.iter().any(|stage| stage.accepts_messages) {
                return Err(Error::failure(format!("no stage of run {} accepts messages", self.id)));
            }
            Ok(core.note([Record::Messaged(message)]))
        })
    }
}
