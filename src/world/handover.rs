//! How runs come to a process and leave it: recovery, release and shutting down.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::held::{Core, Flight, Run};
use super::steer::Manner;
use super::{AgentWorld, Role, Shared};
use crate::error::{Error, ErrorKind, Result};
use crate::lock;
use crate::run::{Limit, Record, Status, Stop};

impl AgentWorld {
    /// Takes up every unfinished run that belongs to a daemon. One that cannot be read is logged, and hides no other.
    pub fn recover(&self) {
        self.0.runs.unfinished().into_iter().for_each(|id| self.0.recover(id));
        self.0.keep_house();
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

    /// Stops every run, as a process that is leaving must. All is on disk when this returns.
    pub fn stop_all(&self, stop: &Stop) {
        let manner = match stop {
            Stop::Limit(Limit::Cost | Limit::Tokens | Limit::Turns) => Manner::AfterStep,
            Stop::NeedsPerson | Stop::Blocked(_) | Stop::Paused => Manner::AfterCommand,
            _ => Manner::AtOnce,
        };
        self.0.is_closing.store(true, Ordering::SeqCst);
        self.0.all_trees().iter().for_each(|tree| self.0.stop_tree(tree, &tree.root, stop, manner));
        // Each step that is left has a timeout of its own.
        self.0.all_held().iter().for_each(|run| run.wait_for_rest(Instant::now() + Duration::from_secs(86_400)));
    }

    /// Stops all else, now that the run `id` has stopped for `cause`. If that is its end, those below it are cancelled.
    /// True if there was nothing else.
    pub fn wind_up(&self, id: &str, cause: &Stop) -> bool {
        let trees = self.0.all_trees();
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
