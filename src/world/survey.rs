//! What a world holds and how it is doing, and the housekeeping that keeps that small.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::pool::Lane;
use super::{AgentWorld, Role, Shared, Update};
use crate::error::Error;
use crate::provider::Down;
use crate::run::Status;
use crate::run::view::Headline;
use crate::{lock, store};

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    pub runs: Vec<Headline>,
    /// Those that ended within `finished_retention_secs`, oldest first.
    pub finished: Vec<Headline>,
    pub health: Health,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Health {
    pub agents: Agents,
    pub inference: Vec<ModelLoad>,
    pub inference_providers: Vec<ProviderLoad>,
    pub tools_busy: usize,
    pub tools_queued: usize,
    pub tools_workers: usize,
    pub providers_down: Vec<Down>,
    pub journal: JournalHealth,
    /// Why the config file as it is now is not in force.
    pub config_error: Option<String>,
    #[serde(flatten)]
    unused: Unused,
}

/// Fields of the format that describe Leviath's own scheduler.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Unused {
    tools_parked: usize,
    dead_cycles: usize,
    relief_granted: usize,
    redrive_secs: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Agents {
    pub active: usize,
    pub waiting: usize,
    pub paused: usize,
    pub idle: usize,
    pub terminal: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelLoad {
    pub model: String,
    pub in_use: usize,
    pub queued: usize,
    pub cap: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProviderLoad {
    pub provider: String,
    pub in_use: usize,
    pub cap: Option<usize>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JournalHealth {
    pub appends_attempted: u64,
    pub appends_failed: u64,
    snapshots_failed: u64,
    queue_depth: u64,
    pub last_error: Option<JournalError>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JournalError {
    pub run_id: Option<String>,
    pub message: String,
    pub at: u64,
}

impl JournalHealth {
    pub(super) fn failed(&mut self, error: &Error) {
        self.appends_failed += 1;
        self.last_error = Some(JournalError {
            run_id: error.run_id.clone(),
            message: error.message.clone(),
            at: store::now() / 1000,
        });
    }
}

impl AgentWorld {
    pub fn survey(&self) -> Survey {
        let shared = &self.0;
        let config_error = shared.refresh();
        shared.forget_old();
        let settings = shared.settings.get();
        let caps = &settings.config.limits.caps;
        let (held, finished): (Vec<_>, Vec<Headline>) = {
            let registry = lock(&shared.registry);
            // One that was cancelled and then resumed is held again.
            let finished =
                registry.finished.iter().map(|(_, run)| run).filter(|run| !registry.held.contains_key(&run.run_id));
            (registry.held.values().cloned().collect(), finished.cloned().collect())
        };
        let runs: Vec<Headline> = held.iter().map(|run| lock(&run.headline).clone()).collect();
        let count = |status| runs.iter().filter(|run| run.status == status).count();
        let agents = Agents {
            active: count(Status::Running),
            waiting: count(Status::WaitingInput),
            paused: count(Status::Paused),
            idle: 0,
            terminal: finished.len(),
        };
        let mut health = Health {
            agents,
            tools_workers: caps.commands.0,
            providers_down: settings.providers.down(),
            journal: lock(&shared.journal).clone(),
            config_error,
            ..Health::default()
        };
        let mut by_provider = BTreeMap::<String, usize>::new();
        for (lane, in_use, queued) in shared.pools.load() {
            match &lane {
                Lane::Commands => (health.tools_busy, health.tools_queued) = (in_use, queued),
                Lane::Model { provider, id } => {
                    *by_provider.entry(provider.clone()).or_default() += in_use;
                    health.inference.push(ModelLoad { model: id.clone(), in_use, queued, cap: lane.cap(caps) });
                }
            }
        }
        let load = |(provider, in_use): (String, usize)| ProviderLoad {
            cap: caps.by_provider.get(&provider).map(|cap| cap.0),
            provider,
            in_use,
        };
        health.inference_providers = by_provider.into_iter().map(load).collect();
        Survey { runs, finished, health }
    }
}

impl Shared {
    /// Follows the config file, and gives the reason if it cannot.
    pub(super) fn refresh(self: &Arc<Self>) -> Option<String> {
        let problem = self.settings.refresh(&self.paths);
        // A cap may have been raised.
        self.serve_queues();
        problem
    }

    pub(super) fn remember(&self, ended: Headline) {
        let mut registry = lock(&self.registry);
        // Only a cancelled run can end twice.
        registry.finished.retain(|(_, run)| run.status != Status::Cancelled || run.run_id != ended.run_id);
        registry.finished.push_back((Instant::now(), ended));
    }

    fn forget_old(&self) {
        let retention = self.settings.get().config.limits.finished_retention;
        let finished = &mut lock(&self.registry).finished;
        finished.drain(..finished.partition_point(|(ended, _)| ended.elapsed() >= retention));
    }

    /// The one wake-up of an idle daemon.
    pub(super) fn keep_house(self: &Arc<Self>) {
        self.after(HOUSEKEEPING_INTERVAL, |shared| {
            shared.refresh();
            shared.forget_old();
            lock(&shared.watchers).retain(|watcher| watcher.updates.send(Update::RollCall).is_ok());
            shared.keep_house();
        });
    }

    /// Gives the memory that finished threads left behind back to the system.
    pub(super) fn trim_when_idle(self: &Arc<Self>) {
        if self.role == Role::Daemon {
            self.after(Duration::from_millis(500), |shared| {
                if shared.working.load(Ordering::SeqCst) == 0 {
                    trim_heap();
                }
            });
        }
    }
}

#[allow(unsafe_code)]
fn trim_heap() {
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            // SAFETY: it takes no pointer, and glibc allows it on any thread at any time.
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}
