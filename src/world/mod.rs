//! Hosts runs. One that is working has a thread; any other is a line in a table and its journal.
//!
//! The daemon, a foreground run and a command that edits a run nobody holds are the same world in
//! different roles. Waking a run, resuming it and recovering it all begin by folding its journal.
//!
//! Locks: a run's core, then its child's, and never the reverse. Every other lock is a leaf.

mod children;
mod driver;
mod handover;
mod held;
mod pool;
mod preflight;
mod report;
mod seed;
mod settings;
mod spawn;
mod steer;
mod survey;
mod timer;
mod tree;

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender};
use serde::{Deserialize, Serialize};

pub use preflight::{is_too_broad, unmet_dependency};
pub use report::{Reason, Report};
pub use spawn::{SpawnSpec, Spawned};
pub use steer::Amendment;
pub use survey::{Health, Survey};

use crate::config::Config;
use crate::config::install::Paths;
use crate::error::{Error, Result};
use crate::lock;
use crate::provider::Provider;
use crate::run::event::Event;
use crate::run::view::Headline;
use crate::store::{Address, Host, Runs};
use held::Run;
use tree::Tree;

#[derive(Clone)]
pub struct AgentWorld(Arc<Shared>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Its runs are taken up again by the next daemon.
    Daemon,
    Foreground,
    /// It writes to runs that nobody holds, and sets none to work.
    Visitor,
}

struct Shared {
    role: Role,
    paths: Paths,
    runs: Runs,
    host: Host,
    settings: settings::Current,
    pools: pool::Pools,
    timer: timer::Timer,
    registry: Mutex<Registry>,
    watchers: Mutex<Vec<Watcher>>,
    /// Held while runs are taken up from the disk or given away, so that none is held twice.
    claiming: Mutex<()>,
    /// Runs that have a thread.
    working: AtomicUsize,
    is_closing: AtomicBool,
    journal: Mutex<survey::JournalHealth>,
}

#[derive(Default)]
struct Registry {
    /// The runs that have not ended.
    held: HashMap<String, Arc<Run>>,
    /// By root, for as long as any member is held.
    trees: HashMap<String, Arc<Tree>>,
    /// By run, those that wait for its end.
    waiters: HashMap<String, Vec<Weak<Run>>>,
    finished: VecDeque<(Instant, Headline)>,
}

/// What a watcher hears of a run and those below it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Update {
    Event(Event),
    /// The run or one below it has stopped short of its end. The journals say how.
    Halted,
    /// One of them stopped because its journal could not be read or written.
    Broken(Error),
    /// Nothing has happened. Sending it shows which watchers have left.
    RollCall,
}

struct Watcher {
    /// `None` hears of every run.
    run_id: Option<String>,
    updates: Sender<Update>,
}

impl AgentWorld {
    /// `config` is `None` to read the install's own and follow its changes. `registered` providers
    /// answer in place of the configured ones of their names.
    pub fn open(
        role: Role,
        paths: Paths,
        config: Option<Config>,
        registered: HashMap<String, Arc<dyn Provider>>,
    ) -> Result<Self> {
        let (runs, settings) = (Runs::new(paths.runs.clone()), settings::Current::new(&paths, config, registered)?);
        crate::tool::raise_file_limit();
        Ok(Self(Arc::new(Shared {
            host: runs.register_host((role == Role::Daemon).then(|| paths.daemon_socket()).as_deref())?,
            role,
            paths,
            runs,
            settings,
            pools: pool::Pools::default(),
            timer: timer::Timer::default(),
            registry: Mutex::default(),
            watchers: Mutex::default(),
            claiming: Mutex::default(),
            working: AtomicUsize::new(0),
            is_closing: AtomicBool::new(false),
            journal: Mutex::default(),
        })))
    }

    pub fn role(&self) -> Role {
        self.0.role
    }

    pub fn paths(&self) -> &Paths {
        &self.0.paths
    }

    pub fn config(&self) -> Arc<Config> {
        self.0.settings.get().config.clone()
    }

    /// Where other processes expect this world to listen.
    pub fn address(&self) -> &Address {
        &self.0.host.address
    }

    /// All later updates of one run and those below it, or of every run. A slow reader never holds a run up.
    pub fn watch(&self, run_id: Option<&str>) -> Receiver<Update> {
        let (updates, received) = crossbeam_channel::unbounded();
        lock(&self.0.watchers).push(Watcher { run_id: run_id.map(str::to_owned), updates: updates.clone() });
        // The journals cannot tell a latecomer this.
        let members = run_id.and_then(|id| Some(self.0.held(id)?.tree.under(id))).unwrap_or_default();
        let _ = members
            .iter()
            .find_map(|run| lock(&run.pulse).failure.clone())
            .map(|error| updates.send(Update::Broken(error)).is_ok());
        received
    }

    /// Lets other processes have this world's runs, and ends its watchers' streams. None may be working.
    pub fn close(&self) {
        self.0.host.retire();
        lock(&self.0.watchers).clear();
    }
}

impl Shared {
    fn held(&self, id: &str) -> Option<Arc<Run>> {
        lock(&self.registry).held.get(id).cloned()
    }

    fn all_held(&self) -> Vec<Arc<Run>> {
        lock(&self.registry).held.values().cloned().collect()
    }

    fn all_trees(&self) -> Vec<Arc<Tree>> {
        lock(&self.registry).trees.values().cloned().collect()
    }
}
