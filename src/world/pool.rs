//! Bounds how many model calls and commands are under way, and queues the rest fairly.
//!
//! Runs take turns in time slices. Within its slice a run is served first and waits with its thread;
//! after that it goes to the back of the queue, where it has none. So the threads stay near the
//! caps however many runs there are, and a long run starves no other.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, Weak};

use super::Shared;
use super::held::Run;
use crate::config::Caps;
use crate::lock;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Lane {
    Model { provider: String, id: String },
    Commands,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    Front,
    Back,
}

#[derive(Default)]
pub(super) struct Pools(Mutex<Lanes>);

#[derive(Default)]
struct Lanes {
    queues: BTreeMap<Lane, Queue>,
    tickets: u64,
}

#[derive(Default)]
struct Queue {
    in_use: usize,
    /// By [`Place`].
    waiting: [VecDeque<(u64, Weak<Run>)>; 2],
}

/// One place in a lane, which goes to the next run when this is dropped.
pub(super) struct Permit {
    pub lane: Lane,
    shared: Weak<Shared>,
}

impl Lane {
    pub fn cap(&self, caps: &Caps) -> usize {
        match self {
            Self::Model { id, .. } => caps.by_model.get(id).unwrap_or(&caps.per_model).0,
            Self::Commands => caps.commands.0,
        }
    }

    pub fn provider(&self) -> Option<&str> {
        match self {
            Self::Model { provider, .. } => Some(provider),
            Self::Commands => None,
        }
    }
}

impl Lanes {
    fn has_room(&self, lane: &Lane, caps: &Caps) -> bool {
        let at_provider = || {
            self.queues
                .iter()
                .filter(|(other, _)| other.provider() == lane.provider())
                .map(|(_, queue)| queue.in_use)
                .sum::<usize>()
        };
        let provider_cap = lane.provider().and_then(|provider| caps.by_provider.get(provider));
        self.queues.get(lane).map_or(0, |queue| queue.in_use) < lane.cap(caps)
            && provider_cap.is_none_or(|cap| at_provider() < cap.0)
    }

    /// Takes a place for the run that has the best claim to one that is free.
    fn next_served(&mut self, caps: &Caps) -> Option<(Lane, Arc<Run>)> {
        loop {
            let heads = self.queues.iter().filter(|(lane, _)| self.has_room(lane, caps)).filter_map(|(lane, queue)| {
                queue.waiting.iter().enumerate().find_map(|(place, waiting)| Some((place, waiting.front()?.0, lane)))
            });
            let (place, _, lane) = heads.min()?;
            let lane = lane.clone();
            let queue = self.queues.get_mut(&lane)?;
            if let Some(run) = queue.waiting[place].pop_front()?.1.upgrade() {
                queue.in_use += 1;
                return Some((lane, run));
            }
        }
    }
}

impl Pools {
    /// For each lane, how many are in it and how many wait for it.
    pub fn load(&self) -> Vec<(Lane, usize, usize)> {
        lock(&self.0)
            .queues
            .iter()
            .map(|(lane, queue)| (lane.clone(), queue.in_use, queue.waiting.iter().map(VecDeque::len).sum()))
            .collect()
    }
}

impl Shared {
    /// A permit, or else `None`, with `waiter` put in the queue; it is then granted one later.
    pub(super) fn acquire(self: &Arc<Self>, lane: &Lane, waiter: Option<(&Arc<Run>, Place)>) -> Option<Permit> {
        let (config, mut lanes) = (self.settings.get().config.clone(), lock(&self.pools.0));
        let has_room = lanes.has_room(lane, &config.limits.caps);
        lanes.tickets += 1;
        let (ticket, queue) = (lanes.tickets, lanes.queues.entry(lane.clone()).or_default());
        if has_room && queue.waiting.iter().all(VecDeque::is_empty) {
            queue.in_use += 1;
            return Some(Permit { lane: lane.clone(), shared: Arc::downgrade(self) });
        }
        let (run, place) = waiter?;
        queue.waiting[place as usize].push_back((ticket, Arc::downgrade(run)));
        drop(lanes);
        // There is room only if the config has just raised a cap.
        self.serve_queues();
        None
    }

    pub(super) fn serve_queues(self: &Arc<Self>) {
        let config = self.settings.get().config.clone();
        let next = || lock(&self.pools.0).next_served(&config.limits.caps);
        while let Some((lane, run)) = next() {
            run.grant(self, Permit { lane, shared: Arc::downgrade(self) });
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let Some(shared) = self.shared.upgrade() else { return };
        lock(&shared.pools.0).queues.entry(self.lane.clone()).and_modify(|queue| queue.in_use -= 1);
        shared.serve_queues();
    }
}
