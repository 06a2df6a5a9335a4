//! Hosts runs: a thread for each one that is working, and nothing at all for one that is not.
//!
//! A run that stops, for whatever reason, leaves only its journal. Resuming it, answering it and
//! recovering it after a crash all begin by folding that journal.

mod driver;
mod report;
mod seed;
mod spawn;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crossbeam_channel::{Receiver, Sender};

pub use report::{Reason, Report};
pub use spawn::{SpawnSpec, unmet_dependency};

use crate::blueprint::Blueprint;
use crate::config::Config;
use crate::config::install::Paths;
use crate::error::{Error, Result};
use crate::lock;
use crate::provider::{Provider, Providers};
use crate::run::event::Event;
use crate::run::{self, Answer, Outcome, Plan, Record, Stop, Terms};
use crate::store::{self, Host, Runs};
use crate::tool::{Toolbox, Workdir};
use driver::Live;

#[derive(Clone)]
pub struct AgentWorld(Arc<Shared>);

struct Shared {
    paths: Paths,
    config: Arc<Config>,
    runs: Runs,
    host: Host,
    providers: Providers,
    subscribers: Mutex<Vec<Sender<Event>>>,
    /// Held while a run is taken up, so that this process too has one writer for it.
    claiming: Mutex<()>,
    working: Mutex<HashMap<String, Arc<Live>>>,
}

/// A run that has been started or resumed.
pub struct Handle {
    pub run_id: String,
    /// Gives one report, when the run next stops. Its events have all been sent by then.
    pub stopped: Receiver<Report>,
}

impl Handle {
    fn of_stopped(report: Report, run_id: &str) -> Self {
        let (sender, stopped) = crossbeam_channel::bounded(1);
        let _ = sender.send(report);
        Self { run_id: run_id.to_owned(), stopped }
    }
}

impl AgentWorld {
    /// `registered` providers answer in place of the configured ones of their names.
    pub fn open(paths: Paths, config: Config, registered: HashMap<String, Arc<dyn Provider>>) -> Result<Self> {
        let (runs, config) = (Runs::new(paths.runs.clone()), Arc::new(config));
        Ok(Self(Arc::new(Shared {
            host: runs.register_host()?,
            providers: Providers::new(config.clone(), registered),
            paths,
            config,
            runs,
            subscribers: Mutex::default(),
            claiming: Mutex::default(),
            working: Mutex::default(),
        })))
    }

    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// Where this world can be reached by other processes, once it listens.
    pub fn socket(&self) -> std::path::PathBuf {
        self.0.runs.socket_of(&self.0.host.id)
    }

    /// All later events of all runs. A slow reader never holds a run up.
    pub fn events(&self) -> Receiver<Event> {
        let (sender, events) = crossbeam_channel::unbounded();
        lock(&self.0.subscribers).push(sender);
        events
    }

    /// Goes on with a run that stopped or whose process died, on terms that `amend` may change.
    /// One that has ended reports how it did.
    pub fn resume(&self, id: &str, amend: impl FnOnce(&mut Terms)) -> Result<Handle> {
        let shared = &self.0;
        // Only reading, so that any number of callers can have a finished run's answer at once.
        if let Some(state) = shared.runs.load_if_finished(id)? {
            return Ok(Handle::of_stopped(Report::of(&state), id));
        }
        let _claiming = shared.claim_turn(id)?;
        let (mut state, writer) = shared.runs.claim(&shared.host, id)?;
        if state.stop.as_ref().is_some_and(Stop::is_final) {
            return Ok(Handle::of_stopped(Report::of(&state), id));
        }
        shared.check_safeguards()?;
        let blueprint = Blueprint::parse(&state.start.blueprint)
            .map_err(|invalid| invalid.into_error(&format!("the blueprint of run {id}")))?;
        let mut terms = state.terms.clone();
        amend(&mut terms);
        let plan = Plan::new(blueprint, &state.start, &terms, &shared.config)?;
        let toolbox = shared.toolbox(state.start.workdir.as_ref())?;

        let resumed = run::decide(&mut state, &plan, &toolbox, Outcome::Resumed(terms));
        driver::launch(shared, state, plan, toolbox, writer, Some(resumed), Vec::new())
    }

    /// Records `answer` to the open request `request_id` of run `id`. The run stays stopped until it is resumed.
    pub fn answer(&self, id: &str, request_id: &str, answer: Answer) -> Result<()> {
        let shared = &self.0;
        let _claiming = shared.claim_turn(id)?;
        let (mut state, mut writer) = shared.runs.claim(&shared.host, id)?;
        let open = state.open_interaction().filter(|open| open.id == request_id);
        let open = open.ok_or_else(|| Error::failure(format!("request {request_id} is no longer open")))?;
        let answer = open.accept(answer).map_err(Error::failure)?;
        let decision = run::note(&mut state, None, store::now(), [Record::Answered(answer)]);
        writer.commit(&state, &decision)
    }

    /// Stops every working run. Their tools are ended and the stops are on disk when this returns.
    pub fn stop_all(&self, stop: &Stop) {
        let working: Vec<Arc<Live>> = lock(&self.0.working).values().cloned().collect();
        working.iter().for_each(|live| live.stop(&self.0, stop.clone()));
    }

    /// Lets other processes have this world's runs. None may be working.
    pub fn close(&self) {
        self.0.host.retire();
    }
}

impl Shared {
    fn claim_turn(&self, id: &str) -> Result<std::sync::MutexGuard<'_, ()>> {
        let turn = lock(&self.claiming);
        if lock(&self.working).contains_key(id) {
            return Err(Error::new(crate::error::ErrorKind::Busy, format!("run {id} is working")));
        }
        Ok(turn)
    }

    fn publish(&self, events: impl IntoIterator<Item = Event>) {
        let mut subscribers = lock(&self.subscribers);
        events.into_iter().for_each(|event| subscribers.retain(|subscriber| subscriber.send(event.clone()).is_ok()));
    }

    fn check_safeguards(&self) -> Result<()> {
        self.config.unsupported_safeguard().map_or(Ok(()), |key| {
            Err(Error::setup(format!(
                "{} sets `{key}`, which this version of lev cannot enforce",
                self.paths.config.display()
            ))
            .fix("remove it to run without that safeguard"))
        })
    }

    fn toolbox(&self, workdir: &std::path::Path) -> Result<Toolbox> {
        let root = workdir
            .canonicalize()
            .and_then(|root| if root.is_dir() { Ok(root) } else { Err(std::io::ErrorKind::NotADirectory.into()) });
        let root = root.map_err(|cause| {
            Error::setup(format!("cannot work in {}: {cause}", workdir.display()))
                .fix("the workdir must be a directory that exists")
        })?;
        Ok(Toolbox::new(Workdir::new(root, self.paths.protected()), self.config.clone()))
    }
}

impl run::Env for Toolbox {
    fn now(&self) -> run::Millis {
        store::now()
    }

    fn workdir_exists(&self) -> bool {
        self.workdir.root().is_dir()
    }

    fn is_readable(&self, path: &str) -> bool {
        self.workdir.is_readable(path)
    }

    fn stamp(&self, path: &str) -> run::Stamp {
        self.workdir.stamp(path)
    }
}
