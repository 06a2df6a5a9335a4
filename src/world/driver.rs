//! The thread of a working run: ask for a step, perform it, decide, store, and again.
//!
//! The core is locked only between steps. So another thread can record a stop at once, even while
//! this one is in a name lookup that nothing can interrupt; it then finds itself dismissed, and leaves.
//!
//! What is marked `inline(never)` has a large frame, which would otherwise lie under every model call.

use std::io::{Read, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;

use super::children::Parent;
use super::held::{Core, Flight, Run};
use super::pool::{Lane, Permit, Place};
use super::settings::Kit;
use super::steer::Manner;
use super::{Shared, Update, seed};
use crate::error::Result;
use crate::interrupt::Interrupt;
use crate::model::Request;
use crate::provider::{Connections, Retrying};
use crate::run::event::{Event, EventKind};
use crate::run::{self, Artifact, Call, Decision, Inference, Outcome, Phase, Purpose, Record, Step, Stop, title};
use crate::store;
use crate::toolset::{ArtifactRef, Effect};
use crate::{lock, mime};

/// How long a run that is about to rest waits for a title that is still on its way.
const TITLE_PATIENCE: Duration = Duration::from_millis(1500);

/// How long a run is served ahead of those that have no thread.
const TIME_SLICE: Duration = Duration::from_secs(10);

/// How long a run keeps its thread while it waits for a place, and for a child.
const QUEUE_PATIENCE: Duration = Duration::from_secs(2);
const CHILD_PATIENCE: Duration = Duration::from_millis(200);

type Slot<'a> = MutexGuard<'a, Option<Core>>;

struct Driver<'a> {
    run: &'a Arc<Run>,
    shared: &'a Arc<Shared>,
    interrupt: &'a Arc<Interrupt>,
    connections: Connections,
    /// When it was first served on this thread.
    served: Option<Instant>,
    title: Option<Receiver<Vec<Record>>>,
}

enum Next {
    Again,
    /// Nothing can be done now. The thread is kept this long in case that changes.
    Rest(Duration),
}

pub(super) fn drive(run: &Arc<Run>, shared: &Arc<Shared>, interrupt: &Arc<Interrupt>) {
    shared.working.fetch_add(1, Ordering::SeqCst);
    let mut driver = Driver { run, shared, interrupt, connections: Connections::default(), served: None, title: None };
    if catch_unwind(AssertUnwindSafe(move || driver.work())).is_err() {
        // Its state may be half way through a decision, so the journal's is taken instead.
        *lock(&run.core) = None;
        let _ = run.stop(
            shared,
            &Stop::Failed("lev hit a bug of its own; its message is in the log".to_owned()),
            Manner::AtOnce,
        );
        run.dismiss_driver();
    }
    if shared.working.fetch_sub(1, Ordering::SeqCst) == 1 {
        shared.trim_when_idle();
    }
}

impl<'a> Driver<'a> {
    fn work(&mut self) {
        let mut slot = lock(&self.run.core);
        while !self.interrupt.has_fired() {
            lock(&self.run.pulse).is_poked = false;
            let next;
            (slot, next) = match self.ready(&mut slot) {
                Some(kit) => self.step(slot, &kit),
                None => (slot, Next::Rest(Duration::ZERO)),
            };
            let Next::Rest(patience) = next else { continue };
            if !patience.is_zero() {
                drop(slot);
                self.run.wait(patience, |pulse| pulse.is_poked || pulse.driver.is_none());
                slot = lock(&self.run.core);
            }
            if self.interrupt.has_fired() {
                return;
            }
            if !lock(&self.run.pulse).is_poked && self.title.is_some() {
                let titled = slot.as_mut().map(|core| self.take_title(core, true)).unwrap_or_default();
                let _ = self.run.commit(self.shared, &mut slot, titled, false);
            }
            if self.run.retire_driver() {
                return Core::put_aside(&mut slot);
            }
        }
    }

    /// The kit, if the run has work to do and can do it.
    #[inline(never)]
    fn ready(&self, slot: &mut Slot) -> Option<Arc<Kit>> {
        let (run, shared) = (self.run, self.shared);
        let is_over = |pulse: &super::held::Pulse| pulse.is_released || pulse.failure.is_some();
        if is_over(&lock(&run.pulse)) || !shared.sets_runs_to_work() {
            return None;
        }
        let core = run.load(shared, slot).ok()?;
        let is_orphan = std::mem::take(&mut lock(&run.pulse).is_orphan);
        let terms = core.state.terms.clone();
        let readied = match &core.kit {
            _ if is_orphan && core.state.awaits_a_host() => core.resume(shared, terms),
            None if core.state.stop.is_none() => shared.settings.get().kit(&core.state.start, &terms).map(|kit| {
                core.kit = Some(kit);
                Decision::default()
            }),
            _ => Ok(Decision::default()),
        };
        let decision = readied.unwrap_or_else(|error| core.note([Record::Stopped(error.into())]));
        run.commit(shared, slot, decision, false).ok()?;
        slot.as_ref().filter(|core| core.state.stop.is_none())?.kit.clone()
    }

    fn step(&mut self, mut slot: Slot<'a>, kit: &Arc<Kit>) -> (Slot<'a>, Next) {
        let (run, shared) = (self.run, self.shared);
        let Some(core) = slot.as_mut() else { return (slot, Next::Rest(Duration::ZERO)) };
        let mut step = run::next(&core.state, &kit.plan);
        let lane = match &step {
            Step::Infer(request) => {
                Some(Lane::Model { provider: request.model.provider.clone(), id: request.model.id.clone() })
            }
            Step::Admit => Some(Lane::Commands),
            _ => None,
        };
        let permit = match lane.map(|lane| self.permit(&lane)).transpose() {
            Ok(permit) => permit,
            Err(patience) => return (slot, Next::Rest(patience)),
        };
        let admitted = match step {
            Step::Infer(_) => run.tree.admit_call(core.state.phase == Phase::Working).map(Some),
            // The deadline would end it at once, and leave its effect in doubt.
            Step::Admit if run.tree.is_out_of_time() => Err(run::Limit::Time),
            _ => Ok(None),
        };
        let turn = match admitted {
            Ok(turn) => turn,
            Err(limit) => {
                drop((slot, permit));
                shared.stop_tree(&run.tree, &run.tree.root, &Stop::Limit(limit), Manner::AfterStep);
                return (lock(&run.core), Next::Again);
            }
        };
        if matches!(step, Step::Admit) {
            let admitted = run::decide(&mut core.state, &kit.plan, &**kit, Outcome::Admitted);
            step = run::next(&core.state, &kit.plan);
            let _ = run.commit(shared, &mut slot, admitted, false);
        }
        let Some(core) = slot.as_mut() else { return (slot, Next::Again) };
        if let Err(error) = if step.has_side_effect() { core.writer.sync() } else { Ok(()) } {
            run.break_down(shared, &mut slot, error);
            return (slot, Next::Again);
        }

        let mut notes = Vec::new();
        let outcome = match step {
            Step::Deliver => Some(Outcome::Delivering),
            // Under the lock, so that a run is never handed on with a write half done.
            Step::Run(job) if job.effect.written_path().is_some() => {
                Some(Outcome::Ran(kit.toolbox.run(&job, self.interrupt)))
            }
            step => {
                let is_command = matches!(&step, Step::Run(job) if matches!(job.effect, Effect::Shell { .. }));
                core.flight = Some(if is_command { Flight::Command } else { Flight::Other });
                let perform = self.prepare(step, core, kit, permit.as_ref());
                drop(slot);
                let outcome = perform(self, &mut notes);
                drop(permit);
                slot = lock(&run.core);
                outcome
            }
        };
        let Some(core) = slot.as_mut().filter(|_| !self.interrupt.has_fired()) else { return (slot, Next::Again) };
        core.flight = None;
        let Some(outcome) = outcome else { return (slot, Next::Rest(CHILD_PATIENCE)) };
        let decision = self.decide(core, kit, notes, outcome);
        let _ = run.commit(shared, &mut slot, decision, false);
        // Only now, when the turn has been counted.
        drop(turn);
        (slot, Next::Again)
    }

    /// A place in `lane`, or else how long to keep the thread while in its queue.
    fn permit(&mut self, lane: &Lane) -> Result<Permit, Duration> {
        let (granted, is_queued) = {
            let mut pulse = lock(&self.run.pulse);
            let granted = pulse.permit.take();
            (granted, std::mem::replace(&mut pulse.is_queued, true))
        };
        let place =
            if self.served.is_some_and(|served| served.elapsed() < TIME_SLICE) { Place::Front } else { Place::Back };
        let permit = granted
            .filter(|permit| permit.lane == *lane)
            .or_else(|| self.shared.acquire(lane, (!is_queued).then_some((self.run, place))));
        let permit = permit.ok_or(if place == Place::Front && !is_queued { QUEUE_PATIENCE } else { Duration::ZERO })?;
        if !is_queued {
            lock(&self.run.pulse).is_queued = false;
        }
        self.served.get_or_insert_with(Instant::now);
        Ok(permit)
    }

    /// Takes from the core all that `step` needs, so that it can be performed without the lock.
    /// Its outcome is `None` if it has to wait for a child.
    #[inline(never)]
    fn prepare(&mut self, step: Step, core: &mut Core, kit: &'_ Arc<Kit>, permit: Option<&Permit>) -> Perform<'a> {
        let kit = kit.clone();
        match step {
            Step::Infer(request) => {
                let titles = permit.map(|permit| self.ask_for_title(core, &kit, &permit.lane)).unwrap_or_default();
                Box::new(move |driver, notes| {
                    notes.extend(name_run(&kit, driver.interrupt, titles));
                    Some(Outcome::Inferred(driver.infer(&kit, &request)))
                })
            }
            Step::Run(job) => Box::new(move |driver, _| Some(Outcome::Ran(kit.toolbox.run(&job, driver.interrupt)))),
            Step::Collect(files) => Box::new(move |driver, _| {
                Some(Outcome::Collected(files.iter().map(|file| driver.collect(&kit, file)).collect()))
            }),
            Step::Seed(regions) => {
                let moment = seed::Moment::of(&core.state, &kit.plan);
                Box::new(move |driver, notes| {
                    let mut warnings = Vec::new();
                    let seeds = seed::Seeder::new(moment, &kit, driver.interrupt).refresh(&regions, &mut warnings);
                    notes.extend(warnings.into_iter().map(Record::Logged));
                    Some(Outcome::Seeded(seeds))
                })
            }
            step => {
                let parent = Parent::new(self.run, self.shared, self.interrupt, &core.state, kit);
                Box::new(move |_, _| parent.perform(step))
            }
        }
    }

    #[inline(never)]
    fn decide(&mut self, core: &mut Core, kit: &Arc<Kit>, notes: Vec<Record>, outcome: Outcome) -> Decision {
        // A resume during the step may have brought other terms.
        let kit = core.kit.clone().unwrap_or_else(|| kit.clone());
        let paused = core.state.stop.clone();
        let mut decision = core.note(notes);
        decision.append(run::decide(&mut core.state, &kit.plan, &*kit, outcome));
        // A run that was paused during the step stays so, whatever it has now come to wait for.
        if let Some(paused) =
            paused.filter(|paused| !core.state.has_ended() && core.state.stop.as_ref() != Some(paused))
        {
            decision.append(core.note([Record::Stopped(paused)]));
        }
        let must_come = core.state.stop.is_some();
        decision.append(self.take_title(core, must_come));
        decision
    }

    fn infer(&mut self, kit: &Kit, request: &Request) -> Inference {
        let (run, shared) = (self.run, self.shared);
        let on_retry = |Retrying { attempt, delay, failure }: Retrying| {
            let (model, error) = (request.model.route(), failure.message.clone());
            let kind = EventKind::Retry { model, attempt, delay_ms: delay.as_millis() as u64, error };
            run.publish(shared, [Update::Event(Event::new(&run.id, store::now(), kind))]);
        };
        let begun = Instant::now();
        let result = kit.settings.providers.session(self.interrupt, &mut self.connections).infer(request, &on_retry);
        Inference { result, elapsed: begun.elapsed(), estimate: request.tokens() }
    }

    /// Asks beside the run if the lane has a second place. Otherwise returns the calls, to be made first.
    fn ask_for_title(&mut self, core: &mut Core, kit: &Arc<Kit>, lane: &Lane) -> Vec<(usize, Request)> {
        if core.state.title.is_some() || core.awaits_title || core.state.start.titlers.is_empty() {
            return Vec::new();
        }
        let requests = title::requests(&core.state, &kit.plan);
        let Some(permit) = self.shared.acquire(lane, None) else { return requests };
        let ((sender, title), kit, interrupt) = (crossbeam_channel::bounded(1), kit.clone(), self.interrupt.clone());
        let ask = move || drop((sender.send(name_run(&kit, &interrupt, requests)), permit));
        core.awaits_title = std::thread::Builder::new().name("title".into()).spawn(ask).is_ok();
        self.title = core.awaits_title.then_some(title);
        Vec::new()
    }

    /// Records the title if it has come. With `must_come`, it is waited for briefly and then given up.
    fn take_title(&mut self, core: &mut Core, must_come: bool) -> Decision {
        let came = self
            .title
            .as_ref()
            .and_then(|title| title.recv_timeout(if must_come { TITLE_PATIENCE } else { Duration::ZERO }).ok());
        if self.title.take_if(|_| came.is_some() || must_come).is_none() || !std::mem::take(&mut core.awaits_title) {
            return Decision::default();
        }
        core.note(came.unwrap_or_else(|| vec![Record::Titled(Err(title::TOO_LATE.to_owned()))]))
    }

    fn collect(&self, kit: &Kit, artifact: &ArtifactRef) -> Result<Artifact, String> {
        let (path, name, declared_type) = match artifact {
            ArtifactRef::Path(path) => (path, &None, &None),
            ArtifactRef::Described { path, name, mime_type } => (path, name, mime_type),
        };
        let store = || -> Result<Artifact, crate::tool::PathError> {
            let (mut file, mut start) = (kit.toolbox.workdir.open(path)?, Vec::new());
            file.by_ref().take(4096).read_to_end(&mut start)?;
            file.rewind()?;
            let keep = file.metadata()?.len() <= kit.settings.config.max_part_bytes as u64;
            let (sha256, size) = self.shared.runs.add_blob(&self.run.id, file, keep)?;
            let declared_type = declared_type.as_deref().and_then(mime::Pattern::parse).filter(mime::Pattern::is_exact);
            Ok(Artifact {
                name: name
                    .clone()
                    .unwrap_or_else(|| Path::new(path).file_name().unwrap_or_default().to_string_lossy().into_owned()),
                path: path.clone(),
                mime_type: declared_type
                    .map_or_else(|| mime::detect(Path::new(path), &start).to_owned(), |given| given.to_string()),
                size,
                sha256,
            })
        };
        store().map_err(|why| format!("artifact {path}: {why}"))
    }
}

/// It may add records of its own to those of the outcome.
type Perform<'a> = Box<dyn FnOnce(&mut Driver<'a>, &mut Vec<Record>) -> Option<Outcome> + 'a>;

fn name_run(kit: &Kit, interrupt: &Interrupt, requests: Vec<(usize, Request)>) -> Vec<Record> {
    let (mut connections, mut failed) = (Connections::default(), Vec::new());
    for (model, request) in requests {
        let begun = Instant::now();
        match kit.settings.providers.session(interrupt, &mut connections).infer_once(&request) {
            Ok(reply) => {
                let (ms, estimate) = (begun.elapsed().as_millis() as u64, request.tokens());
                let call = Call { purpose: Purpose::Title, model, usage: reply.usage, ms, estimate };
                return vec![Record::Called(call), Record::Titled(title::extract(&reply.text))];
            }
            Err(failure) => failed = vec![Record::Titled(Err(failure.message))],
        }
    }
    failed
}
