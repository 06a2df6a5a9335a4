//! What can be done to a run from outside: message, answer, pause, resume, cancel, and recovery.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::held::{Core, Flight, Run};
use super::tree::Tree;
use super::{AgentWorld, Role, Shared};
use crate::config::Budget;
use crate::context::CONVERSATION;
use crate::error::{Error, ErrorKind, Result};
use crate::run::{Answer, Decision, Limit, Message, Record, State, Status, Stop, Terms};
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
        for run in
            tree.under(&tree.root).iter().filter(|run| run.id != id && !run.ancestors.iter().any(|above| above == id))
        {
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

    /// Gives up the tree of `id` if none of it is working, so that another process can resume it.
    pub fn release(&self, id: &str) -> Result<()> {
        let _claiming = lock(&self.0.claiming);
        let members = self.0.held(id).map(|run| run.tree.under(&run.tree.root)).unwrap_or_default();
        // A parent that only waits for a stopped child is not at work either.
        let is_busy = |run: &Arc<Run>| {
            let is_in_a_step = lock(&run.core).as_ref().is_some_and(|core| core.flight.is_some());
            is_in_a_step || lock(&run.pulse).failure.is_none() && lock(&run.headline).status == Status::Running
        };
        let is_stopped = |run: &Arc<Run>| !run.is_working() || lock(&run.pulse).failure.is_some();
        if self.0.role != Role::Daemon || members.iter().any(is_busy) || !members.iter().any(is_stopped) {
            return Err(Error::new(ErrorKind::Busy, format!("another process is at work on run {id}"))
                .fix(format!("follow it with `lev watch {id}`"))
                .about(id));
        }
        members.iter().for_each(|run| run.give_away(&self.0));
        Ok(())
    }

    /// Takes up every unfinished run that belongs to a daemon. One that cannot be read is logged, and hides no other.
    pub fn recover(&self) {
        self.0.runs.unfinished().into_iter().for_each(|id| self.0.recover(id));
        self.0.keep_house();
    }

    /// Stops every run, as a process that is leaving must. All is on disk when this returns.
    pub fn stop_all(&self, stop: &Stop) {
        let manner = match stop {
            Stop::Limit(Limit::Cost | Limit::Tokens | Limit::Turns) => Manner::AfterStep,
            Stop::NeedsPerson | Stop::Blocked(_) | Stop::Paused => Manner::AfterCommand,
            _ => Manner::AtOnce,
        };
        self.0.is_closing.store(true, Ordering::SeqCst);
        let trees: Vec<Arc<Tree>> = lock(&self.0.registry).trees.values().cloned().collect();
        trees.iter().for_each(|tree| self.0.stop_tree(tree, &tree.root, stop, manner));
        // Each step that is left has a timeout of its own.
        self.0.all_held().iter().for_each(|run| run.wait_for_rest(Instant::now() + Duration::from_secs(86_400)));
    }

    /// Stops all else, now that the run `id` has stopped for `cause`. If that is its end, those below it are cancelled.
    /// True if there was nothing else.
    pub fn wind_up(&self, id: &str, cause: &Stop) -> bool {
        let trees: Vec<Arc<Tree>> = lock(&self.0.registry).trees.values().cloned().collect();
        if cause.is_end() {
            trees.iter().for_each(|tree| self.0.stop_tree(tree, id, &Stop::CancelledFromAbove, Manner::AtOnce));
        }
        self.stop_all(if cause.is_end() { &Stop::Paused } else { cause });
        trees.is_empty() && cause.is_end()
    }

    /// Puts every run aside as it stands, for the next daemon to go on with. Commands get `grace` to finish.
    pub fn shut_down(&self, grace: Duration) {
        self.0.is_closing.store(true, Ordering::SeqCst);
        let (deadline, mut runs) = (Instant::now() + grace, self.0.all_held());
        runs.retain(|run| !run.abandon(&self.0, |flight| flight != Some(Flight::Command)));
        for run in runs {
            run.wait_for_rest(deadline);
            run.abandon(&self.0, |_| true);
        }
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

    fn recover(self: &Arc<Self>, id: String) {
        let take_up = || -> Result<()> {
            let _claiming = lock(&self.claiming);
            let Some(state) = self.held(&id).is_none().then(|| self.runs.load_if_any(&id)).transpose()?.flatten()
            else {
                return Ok(());
            };
            if !state.terms.detached {
                return Ok(());
            }
            let tree = self.adopt_around(&state)?;
            for run in tree.under(&tree.root) {
                if lock(&run.pulse).is_orphan {
                    run.poke(self);
                } else if self.settings.get().config.limits.interaction_timeout.is_some() {
                    run.await_answer(self, &self.runs.load(&run.id)?);
                }
            }
            Ok(())
        };
        match take_up() {
            // Most likely a command that is writing an answer to it.
            Err(error) if error.kind == ErrorKind::Busy => {
                self.after(Duration::from_secs(2), |shared| shared.recover(id))
            }
            Err(error) => log::warn!("run {id} is not taken up: {}", error.message),
            Ok(()) => {}
        }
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

    /// Drops the run's thread and memory without stopping it, as a crash would, if `may` allows for its step in flight.
    fn abandon(self: &Arc<Self>, shared: &Arc<Shared>, may: impl Fn(Option<Flight>) -> bool) -> bool {
        let mut slot = lock(&self.core);
        let allowed = may(slot.as_ref().and_then(|core| core.flight));
        if allowed {
            self.dismiss_driver();
            // Any record makes the time that the step has taken count.
            if let Some(core) =
                slot.as_mut().filter(|core| core.flight.is_some() && core.state.status() == Status::Running)
            {
                let decision = core.note([Record::Logged("its step was cut short, as the daemon stopped".to_owned())]);
                let _ = self.commit(shared, &mut slot, decision, false);
            }
            Core::put_aside(&mut slot);
        }
        allowed
    }

    /// Leaves the run for another process to take.
    pub(super) fn give_away(self: &Arc<Self>, shared: &Arc<Shared>) {
        lock(&self.pulse).is_released = true;
        self.abandon(shared, |_| true);
        self.release(shared);
        if let Err(error) = shared.runs.disown(&self.id) {
            log::warn!("{}", error.message);
        }
    }
}
