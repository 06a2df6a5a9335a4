//! The thread of a working run: ask for a step, perform it, decide, store, and again.
//!
//! The state is locked only between steps. So another thread can record a stop at once, even while
//! this one is in a name lookup that nothing can interrupt; it then finds the run closed, and leaves.

use std::io::{Read, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::{Handle, Report, Shared, seed};
use crate::error::{Error, Result};
use crate::interrupt::Interrupt;
use crate::model::Request;
use crate::provider::{Retrying, Session};
use crate::run::event::{Event, EventKind};
use crate::run::{
    self, Artifact, Call, Decision, Inference, Limit, Outcome, Plan, Purpose, Record, State, Step, Stop, title,
};
use crate::store::{self, Writer};
use crate::tool::Toolbox;
use crate::toolset::ArtifactRef;
use crate::{lock, mime};

/// How long a run that has stopped waits for a title that is still on its way.
const TITLE_PATIENCE: Duration = Duration::from_millis(1500);

pub(super) struct Live {
    id: String,
    plan: Plan,
    toolbox: Toolbox,
    interrupt: Interrupt,
    /// `None` once the run has stopped.
    core: Mutex<Option<Core>>,
}

struct Core {
    state: State,
    writer: Writer,
    stopped: Sender<Report>,
}

type Work = Box<dyn FnOnce(&Live, &Shared) + Send>;

/// Puts a run to work. `unstored` is a decision that `state` has applied and the journal lacks;
/// `announce` holds the events of those that it has.
pub(super) fn launch(
    shared: &Arc<Shared>,
    state: State,
    plan: Plan,
    toolbox: Toolbox,
    writer: Writer,
    unstored: Option<Decision>,
    announce: Vec<Event>,
) -> Result<Handle> {
    let (sender, stopped) = crossbeam_channel::bounded(1);
    let id = state.id().to_owned();
    let wants_title = state.title.is_none() && state.stop.is_none();
    let titles = if wants_title { title::requests(&state, &plan) } else { Vec::new() };
    let time_left =
        plan.budget.max_time_ms.map(|max| Duration::from_millis(max.saturating_sub(state.worked(store::now()))));
    let core = Mutex::new(Some(Core { state, writer, stopped: sender }));
    let live = Arc::new(Live { id: id.clone(), plan, toolbox, interrupt: Interrupt::default(), core });
    lock(&shared.working).insert(id.clone(), live.clone());
    shared.publish(announce);
    live.commit(shared, &mut lock(&live.core), unstored.unwrap_or_default());

    let start = |name: &str, work: Work| {
        let (live, shared) = (live.clone(), shared.clone());
        std::thread::Builder::new().name(name.to_owned()).spawn(move || work(&live, &shared)).map(drop)
    };
    let start_all = || -> std::io::Result<()> {
        let (titled, title) = crossbeam_channel::bounded(1);
        let title = (!titles.is_empty()).then_some(title);
        if title.is_some() {
            start("title", Box::new(move |live, shared| drop(titled.send(live.name_run(shared, titles)))))?;
        }
        if let Some(time_left) = time_left {
            start(
                "deadline",
                Box::new(move |live, shared| {
                    if live.interrupt.sleep(time_left) {
                        live.stop(shared, Stop::Limit(Limit::Time))
                    }
                }),
            )?;
        }
        start(
            "run",
            Box::new(move |live, shared| {
                if catch_unwind(AssertUnwindSafe(|| live.drive(shared, title))).is_err() {
                    live.stop(shared, Stop::Failed("lev hit a bug of its own; its message is on stderr".to_owned()));
                }
            }),
        )
    };
    start_all().map_err(|cause| {
        live.close(shared, &mut lock(&live.core), None);
        Error::failure(format!("cannot start a thread for run {id}: {cause}"))
    })?;
    Ok(Handle { run_id: id, stopped })
}

impl Live {
    pub(super) fn stop(&self, shared: &Shared, stop: Stop) {
        let mut guard = lock(&self.core);
        let Some(core) = guard.as_mut() else { return };
        // The tools end before the journal says that the run has.
        self.interrupt.fire();
        let decision = run::note(&mut core.state, Some(&self.plan), store::now(), [Record::Stopped(stop)]);
        self.commit(shared, &mut guard, decision);
    }

    fn drive(&self, shared: &Shared, mut title: Option<Receiver<Vec<Record>>>) {
        let mut session = shared.providers.session(&self.interrupt);
        let mut guard = lock(&self.core);
        while let Some(core) = guard.as_mut() {
            let step = run::next(&core.state, &self.plan);
            if let Err(error) = if step.has_side_effect() { core.writer.sync() } else { Ok(()) } {
                return self.close(shared, &mut guard, Some(error));
            }
            let mut warnings = Vec::new();
            let outcome = match step {
                // Under the lock, so that a run is never handed on with a write half done.
                Step::Run(job) if job.effect.written_path().is_some() => {
                    Outcome::Ran(self.toolbox.run(&job, &self.interrupt))
                }
                step => {
                    let seeder = matches!(step, Step::Seed(_))
                        .then(|| seed::Seeder::new(&core.state, &self.plan, &self.toolbox, &self.interrupt));
                    drop(guard);
                    let outcome = match (step, seeder) {
                        (Step::Infer(request), _) => Outcome::Inferred(self.infer(shared, &mut session, &request)),
                        (Step::Run(job), _) => Outcome::Ran(self.toolbox.run(&job, &self.interrupt)),
                        (Step::Collect(files), _) => {
                            Outcome::Collected(files.iter().map(|file| self.collect(shared, file)).collect())
                        }
                        (Step::Seed(regions), Some(seeder)) => Outcome::Seeded(seeder.refresh(&regions, &mut warnings)),
                        (Step::Seed(_) | Step::Stopped, _) => unreachable!("a run that has not stopped has a step"),
                    };
                    guard = lock(&self.core);
                    outcome
                }
            };
            let Some(core) = guard.as_mut() else { return };
            let mut decision =
                run::note(&mut core.state, Some(&self.plan), store::now(), warnings.into_iter().map(Record::Logged));
            decision.append(run::decide(&mut core.state, &self.plan, &self.toolbox, outcome));
            let patience = if core.state.stop.is_some() { TITLE_PATIENCE } else { Duration::ZERO };
            if let Some(records) = title.as_ref().and_then(|title| title.recv_timeout(patience).ok()) {
                decision.append(run::note(&mut core.state, Some(&self.plan), decision.at, records));
                title = None;
            }
            self.commit(shared, &mut guard, decision);
        }
    }

    /// Stores a decision, tells of it, and closes the run if it has stopped.
    fn commit(&self, shared: &Shared, slot: &mut Option<Core>, mut decision: Decision) {
        let Some(core) = slot else { return };
        let state = &mut core.state;
        // Recorded, or every resume would pay for a title again.
        if state.stop.is_some()
            && state.title.is_none()
            && !state.start.titlers.is_empty()
            && !decision.records.is_empty()
        {
            decision.append(run::note(
                state,
                None,
                decision.at,
                [Record::Titled(Err("the run stopped before its title came".to_owned()))],
            ));
        }
        if let Err(error) =
            if decision.records.is_empty() { Ok(()) } else { core.writer.commit(&core.state, &decision) }
        {
            return self.close(shared, slot, Some(error));
        }
        shared.publish(decision.events);
        if core.state.stop.is_some() {
            self.close(shared, slot, None);
        }
    }

    /// `unstored` is why the journal lags behind the state, if it does.
    fn close(&self, shared: &Shared, slot: &mut Option<Core>, unstored: Option<Error>) {
        let Some(Core { state, writer, stopped }) = slot.take() else { return };
        self.interrupt.fire();
        drop(writer);
        lock(&shared.working).remove(&self.id);
        let _ = stopped.send(unstored.map_or_else(|| Report::of(&state), |error| Report::of_unstored(&state, error)));
    }

    fn infer(&self, shared: &Shared, session: &mut Session, request: &Request) -> Inference {
        let on_retry = |Retrying { attempt, delay, failure }: Retrying| {
            let kind = EventKind::Retry {
                model: request.model.route(),
                attempt,
                delay_ms: delay.as_millis() as u64,
                error: failure.message.clone(),
            };
            shared.publish([Event::new(&self.id, store::now(), kind)]);
        };
        let begun = Instant::now();
        Inference { result: session.infer(request, &on_retry), elapsed: begun.elapsed(), estimate: request.tokens() }
    }

    fn name_run(&self, shared: &Shared, requests: Vec<(usize, Request)>) -> Vec<Record> {
        let (mut session, mut why) = (shared.providers.session(&self.interrupt), String::new());
        for (model, request) in requests {
            let begun = Instant::now();
            match session.infer_once(&request) {
                Ok(reply) => {
                    let call = Call {
                        purpose: Purpose::Title,
                        model,
                        usage: reply.usage,
                        ms: begun.elapsed().as_millis() as u64,
                        estimate: request.tokens(),
                    };
                    return vec![Record::Called(call), Record::Titled(title::extract(&reply.text))];
                }
                Err(failure) => why = failure.message,
            }
        }
        vec![Record::Titled(Err(why))]
    }

    fn collect(&self, shared: &Shared, artifact: &ArtifactRef) -> Result<Artifact, String> {
        let (path, name, declared_type) = match artifact {
            ArtifactRef::Path(path) => (path, &None, &None),
            ArtifactRef::Described { path, name, mime_type } => (path, name, mime_type),
        };
        let store = || -> Result<Artifact, crate::tool::PathError> {
            let (mut file, mut start) = (self.toolbox.workdir.open(path)?, Vec::new());
            file.by_ref().take(4096).read_to_end(&mut start)?;
            file.rewind()?;
            let keep = file.metadata()?.len() <= shared.config.max_part_bytes as u64;
            let (sha256, size) = shared.runs.add_blob(&self.id, file, keep)?;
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
