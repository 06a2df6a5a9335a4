//! A run that this world holds: its state while that is in memory, and the thread that drives it while it has one.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::pool::Permit;
use super::settings::Kit;
use super::tree::Tree;
use super::{Role, Shared, Update, Watcher, driver};
use crate::error::{Error, Result};
use crate::interrupt::Interrupt;
use crate::lock;
use crate::run::view::Headline;
use crate::run::{self, Answer, Decision, Outcome, Record, State, Stop, Terms};
use crate::store::{self, Writer};

pub(super) struct Run {
    pub id: String,
    pub ancestors: Vec<String>,
    pub tree: Arc<Tree>,
    /// `None` while the run is put aside.
    pub core: Mutex<Option<Core>>,
    pub headline: Mutex<Headline>,
    /// Apart from the core, so that waking a run never waits for it.
    pub pulse: Mutex<Pulse>,
    on_pulse: Condvar,
}

pub(super) struct Core {
    pub state: State,
    pub writer: Writer,
    pub kit: Option<Arc<Kit>>,
    /// The step that the run's thread is performing with the core unlocked.
    pub flight: Option<Flight>,
    /// A title has been asked for and has not come.
    pub awaits_title: bool,
    /// Its process died while it was working. Its clock stands until it is resumed.
    pub is_left: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flight {
    Command,
    Other,
}

#[derive(Default)]
pub(super) struct Pulse {
    /// Of the thread that drives the run. A thread whose interrupt has fired is no longer that.
    pub driver: Option<Arc<Interrupt>>,
    /// Something has happened since the thread last looked.
    pub is_poked: bool,
    pub is_queued: bool,
    pub permit: Option<Permit>,
    /// Its last process ended while it was working, and it has not been resumed since.
    pub is_orphan: bool,
    /// It has ended, or been given to another process.
    pub is_released: bool,
    /// Why its journal is behind. It does nothing until it is resumed.
    pub failure: Option<Error>,
}

impl Core {
    pub fn new(state: State, writer: Writer) -> Self {
        Self { state, writer, kit: None, flight: None, awaits_title: false, is_left: false }
    }

    #[inline(never)]
    pub fn put_aside(slot: &mut Option<Self>) {
        slot.take().into_iter().for_each(|core| core.writer.close(&core.state));
    }

    pub fn note(&mut self, records: impl IntoIterator<Item = Record>) -> Decision {
        let at = if self.is_left { self.state.updated_at } else { store::now() };
        run::note(&mut self.state, self.kit.as_ref().map(|kit| &*kit.plan), at, records)
    }

    /// Sets a stopped run going on `terms`, under the config as it is now.
    pub fn resume(&mut self, shared: &Shared, terms: Terms) -> Result<Decision> {
        let kit = shared.settings.get().kit(&self.state.start, &terms)?;
        (self.kit, self.is_left) = (Some(kit.clone()), false);
        Ok(match self.flight {
            // The step that it was paused in has not ended, so nothing is in doubt.
            Some(_) => self.note([Record::Resumed, Record::Terms(terms)]),
            None => run::decide(&mut self.state, &kit.plan, &*kit, Outcome::Resumed(terms)),
        })
    }
}

impl Run {
    /// Enters a run into the registry. Its core is for the caller to fill, or to leave on the disk.
    pub fn hold(shared: &Shared, tree: &Arc<Tree>, state: &State) -> Arc<Self> {
        let run = Arc::new(Self {
            id: state.id().to_owned(),
            ancestors: state.start.ancestors.clone(),
            tree: tree.clone(),
            core: Mutex::default(),
            headline: Mutex::new(Headline::of(state)),
            pulse: Mutex::default(),
            on_pulse: Condvar::new(),
        });
        let mut registry = lock(&shared.registry);
        registry.held.insert(run.id.clone(), run.clone());
        registry.trees.insert(tree.root.clone(), tree.clone());
        tree.add(&run);
        run
    }

    /// Takes the run out of the registry, and wakes those that waited for it.
    pub fn release(&self, shared: &Arc<Shared>) {
        lock(&self.pulse).is_released = true;
        let mut registry = lock(&shared.registry);
        registry.held.remove(&self.id);
        if self.tree.remove(self) {
            registry.trees.remove(&self.tree.root);
        }
        let waiters = registry.waiters.remove(&self.id).unwrap_or_default();
        drop(registry);
        waiters.iter().filter_map(|waiter| waiter.upgrade()).for_each(|waiter| waiter.poke(shared));
    }

    /// Whether it is the run `id`, or below that.
    pub fn is_under(&self, id: &str) -> bool {
        self.id == id || self.ancestors.iter().any(|ancestor| ancestor == id)
    }

    pub fn publish(&self, shared: &Shared, updates: impl IntoIterator<Item = Update>) {
        let mut watchers = lock(&shared.watchers);
        let hears = |watcher: &Watcher| watcher.run_id.as_ref().is_none_or(|watched| self.is_under(watched));
        if watchers.iter().any(hears) {
            for update in updates {
                watchers.retain(|watcher| !hears(watcher) || watcher.updates.send(update.clone()).is_ok());
            }
        }
    }

    /// The core, read from the journal if the run was put aside.
    pub fn load<'a>(&self, shared: &Arc<Shared>, slot: &'a mut Option<Core>) -> Result<&'a mut Core> {
        let pulse = lock(&self.pulse);
        if pulse.is_released {
            return Err(Error::failure(format!("run {} has ended", self.id)));
        }
        pulse.failure.clone().map_or(Ok(()), Err)?;
        let is_orphan = pulse.is_orphan;
        drop(pulse);
        match slot {
            Some(core) => Ok(core),
            None => match shared.runs.reopen(&self.id) {
                Ok((state, writer)) => {
                    Ok(slot.insert(Core { is_left: is_orphan && state.stop.is_none(), ..Core::new(state, writer) }))
                }
                Err(error) => Err(self.break_down(shared, slot, error)),
            },
        }
    }

    /// Makes a change from outside the run's own thread. It is on disk when this returns.
    pub fn change(
        self: &Arc<Self>,
        shared: &Arc<Shared>,
        change: impl FnOnce(&mut Core) -> Result<Decision>,
    ) -> Result<()> {
        let mut slot = lock(&self.core);
        let changed = self
            .load(shared, &mut slot)
            .and_then(change)
            .and_then(|decision| self.commit(shared, &mut slot, decision, true));
        self.settle(shared, &mut slot);
        changed
    }

    /// Sees to it that the run has a thread if it has work, and no memory if it has neither.
    pub fn settle(self: &Arc<Self>, shared: &Arc<Shared>, slot: &mut Option<Core>) {
        let pulse = lock(&self.pulse);
        // A thread that is waiting for something looks again too, and leaves if the run has stopped.
        if pulse.driver.is_some() || slot.as_ref().is_some_and(|core| core.state.stop.is_none()) {
            self.wake(shared, pulse);
        } else {
            drop(pulse);
        }
        if lock(&self.pulse).driver.is_none() {
            Core::put_aside(slot);
        }
    }

    /// Stores a decision that the core's state has applied, and tells of it.
    pub fn commit(
        self: &Arc<Self>,
        shared: &Arc<Shared>,
        slot: &mut Option<Core>,
        mut decision: Decision,
        sync: bool,
    ) -> Result<()> {
        let Some(core) = slot.as_mut().filter(|_| !decision.records.is_empty()) else { return Ok(()) };
        // Recorded, or every resume would pay for a title again.
        if core.state.stop.is_some() && core.flight.is_none() && std::mem::take(&mut core.awaits_title) {
            decision.append(core.note([Record::Titled(Err(run::title::TOO_LATE.to_owned()))]));
        }
        lock(&shared.journal).appends_attempted += 1;
        let stored =
            core.writer.commit(&core.state, &decision).and_then(|()| if sync { core.writer.sync() } else { Ok(()) });
        match stored {
            Ok(()) => self.announce(shared, &core.state, decision),
            Err(error) => return Err(self.break_down(shared, slot, error)),
        }
        Ok(())
    }

    /// Lets the world know of a decision that is stored.
    pub fn announce(self: &Arc<Self>, shared: &Arc<Shared>, state: &State, decision: Decision) {
        self.tree.count(shared, state, &decision.records);
        let headline = Headline::of(state);
        let stop =
            state.stop.as_ref().filter(|_| decision.records.iter().any(|record| matches!(record, Record::Stopped(_))));
        if stop.is_some() {
            log::info!("run {} is {}", self.id, headline.status);
        }
        if state.has_ended() {
            shared.remember(headline);
            self.release(shared);
        } else {
            *lock(&self.headline) = headline;
        }
        self.publish(shared, decision.events.into_iter().map(Update::Event));
        match stop {
            Some(stop) if !stop.is_end() => self.publish(shared, [Update::Halted]),
            _ => return,
        }
        self.await_answer(shared, state);
    }

    /// Has an open request expire when `interaction_timeout_secs` says.
    pub fn await_answer(self: &Arc<Self>, shared: &Arc<Shared>, state: &State) {
        let timeout = shared.settings.get().config.limits.interaction_timeout.filter(|_| shared.role != Role::Visitor);
        let Some((request, timeout)) = state.open_interaction().zip(timeout) else { return };
        let (run, request_id) = (Arc::downgrade(self), request.id.clone());
        let waited = Duration::from_millis(store::now().saturating_sub(state.updated_at));
        // It is refused if the request has been answered since.
        shared.after(timeout.saturating_sub(waited), move |shared| {
            drop(run.upgrade().map(|run| run.answer(shared, &request_id, Answer::Absent)))
        });
    }

    pub fn answer(self: &Arc<Self>, shared: &Arc<Shared>, request_id: &str, answer: Answer) -> Result<()> {
        self.change(shared, |core| {
            let open = core.state.open_interaction().filter(|open| open.id == request_id);
            let open = open.ok_or_else(|| Error::failure(format!("request {request_id} is no longer open")))?;
            let mut decision = core.note([Record::Answered(open.accept(answer).map_err(Error::failure)?)]);
            // A run that was paused as well stays so, and one whose process is leaving is the next one's to resume.
            if core.state.stop == Some(Stop::NeedsPerson) && shared.sets_runs_to_work() {
                let terms = core.state.terms.clone();
                decision.append(
                    core.resume(shared, terms).unwrap_or_else(|error| core.note([Record::Stopped(error.into())])),
                );
            }
            Ok(decision)
        })
    }

    /// Stops a run whose journal failed. What it had decided and not stored is forgotten.
    pub fn break_down(&self, shared: &Arc<Shared>, slot: &mut Option<Core>, error: Error) -> Error {
        let error = error.about(&self.id);
        log::error!("{}", error.message);
        *slot = None;
        self.dismiss_driver();
        self.tree.set_running(shared, &self.id, false);
        lock(&self.pulse).failure = Some(error.clone());
        lock(&shared.journal).failed(&error);
        if let Some(headline) = shared.runs.show_failure(&self.id, &error.message) {
            *lock(&self.headline) = headline;
        }
        self.publish(shared, [Update::Broken(error.clone())]);
        error
    }

    /// Ends the step in flight. The thread finds its interrupt fired, and leaves without touching anything.
    pub fn dismiss_driver(&self) {
        let (driver, permit) = {
            let mut pulse = lock(&self.pulse);
            (pulse.driver.take(), pulse.permit.take())
        };
        driver.into_iter().for_each(|driver| driver.fire());
        self.on_pulse.notify_all();
        drop(permit);
    }

    /// Has the run look for something to do, on a new thread if it has none.
    pub fn poke(self: &Arc<Self>, shared: &Arc<Shared>) {
        self.wake(shared, lock(&self.pulse));
    }

    pub fn grant(self: &Arc<Self>, shared: &Arc<Shared>, permit: Permit) {
        let mut pulse = lock(&self.pulse);
        pulse.is_queued = false;
        let unused = pulse.permit.replace(permit);
        self.wake(shared, pulse);
        drop(unused);
    }

    fn wake(self: &Arc<Self>, shared: &Arc<Shared>, mut pulse: MutexGuard<Pulse>) {
        pulse.is_poked = true;
        if pulse.driver.is_some() || !shared.sets_runs_to_work() {
            return self.on_pulse.notify_all();
        }
        let interrupt = Arc::<Interrupt>::default();
        pulse.driver = Some(interrupt.clone());
        drop(pulse);
        let (run, own_shared) = (self.clone(), shared.clone());
        if let Err(cause) = std::thread::Builder::new().spawn(move || driver::drive(&run, &own_shared, &interrupt)) {
            log::warn!("cannot start a thread for run {}, and will try again: {cause}", self.id);
            lock(&self.pulse).driver = None;
            let run = self.clone();
            shared.after(Duration::from_secs(1), move |shared| run.poke(shared));
        }
    }

    /// Waits until `is_over` holds, or for `patience`. It is the caller's part to look at what came of it.
    pub fn wait(&self, patience: Duration, is_over: impl Fn(&Pulse) -> bool) {
        drop(
            self.on_pulse
                .wait_timeout_while(lock(&self.pulse), patience, |pulse| !is_over(pulse))
                .unwrap_or_else(PoisonError::into_inner),
        );
    }

    /// Gives up the thread, unless the run was poked since it last looked. The core must be locked.
    pub fn retire_driver(&self) -> bool {
        let mut pulse = lock(&self.pulse);
        if pulse.is_poked {
            return false;
        }
        pulse.driver = None;
        let permit = pulse.permit.take();
        drop(pulse);
        self.on_pulse.notify_all();
        drop(permit);
        true
    }

    /// Waits for the thread to go and the views to be written, until `deadline`.
    pub fn wait_for_rest(&self, deadline: Instant) {
        self.wait(deadline.saturating_duration_since(Instant::now()), |pulse| pulse.driver.is_none());
        drop(lock(&self.core));
    }
}

impl Shared {
    pub(super) fn sets_runs_to_work(&self) -> bool {
        self.role != Role::Visitor && !self.is_closing.load(Ordering::SeqCst)
    }
}

/// A run that cannot be made ready waits for someone to mend that.
impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        let remedy = error.fix.unwrap_or_else(|| "mend that, and resume the run".to_owned());
        Self::Blocked(run::Outage {
            blocker: crate::model::Blocker::ProviderMissing,
            transient: false,
            message: error.message,
            remedy,
        })
    }
}
