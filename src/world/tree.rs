//! A root run and all below it: what they have used together, and taking them up from the disk.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::Shared;
use super::held::{Core, Run};
use super::steer::Manner;
use crate::config::Budget;
use crate::error::{ErrorKind, Result};
use crate::model::Totals;
use crate::run::{self, Limit, Millis, Record, State, Status, Stop};
use crate::{lock, store};

pub(super) struct Tree {
    pub root: String,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    /// By depth and id, so that parents come first.
    held: BTreeMap<(usize, String), Arc<Run>>,
    /// Every run that it has had.
    size: usize,
    budget: Budget,
    totals: Totals,
    turns: u64,
    turns_in_flight: u64,
    /// The members that are themselves at work. The tree's clock runs while there is one.
    running: HashSet<String>,
    /// Working time up to `working_since`.
    banked: Millis,
    working_since: Option<Millis>,
    is_armed: bool,
}

/// A turn that has been allowed and not yet counted.
pub(super) struct Turn(Option<Arc<Tree>>);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.iter().for_each(|tree| lock(&tree.inner).turns_in_flight -= 1);
    }
}

impl Inner {
    fn worked(&self) -> Millis {
        self.banked + self.working_since.map_or(0, |since| store::now().saturating_sub(since))
    }

    fn time_left(&self) -> Option<Millis> {
        self.budget.max_time_ms.map(|max| max.saturating_sub(self.worked()))
    }

    fn reached(&self, is_turn: bool) -> Option<Limit> {
        let budget = self.budget;
        let limits = [
            (Limit::Cost, budget.max_cost_usd.is_some_and(|max| self.totals.cost_priced_usd >= max)),
            (Limit::Tokens, budget.max_tokens.is_some_and(|max| self.totals.tokens() >= max)),
            (Limit::Turns, is_turn && budget.max_turns.is_some_and(|max| self.turns + self.turns_in_flight >= max)),
            (Limit::Time, self.time_left() == Some(0)),
        ];
        limits.into_iter().find(|(_, reached)| *reached).map(|(limit, _)| limit)
    }

    fn set_running(&mut self, id: &str, is_running: bool) {
        let has_changed = if is_running {
            !self.running.contains(id) && self.running.insert(id.to_owned())
        } else {
            self.running.remove(id)
        };
        if has_changed {
            (self.banked, self.working_since) = (self.worked(), (!self.running.is_empty()).then(store::now));
        }
    }
}

impl Tree {
    pub fn new(root: &str) -> Arc<Self> {
        Arc::new(Self { root: root.to_owned(), inner: Mutex::default() })
    }

    pub fn add(&self, run: &Arc<Run>) {
        lock(&self.inner).held.insert((run.ancestors.len(), run.id.clone()), run.clone());
    }

    /// Whether that was the last one held.
    pub fn remove(&self, run: &Run) -> bool {
        let mut inner = lock(&self.inner);
        inner.held.remove(&(run.ancestors.len(), run.id.clone()));
        inner.set_running(&run.id, false);
        inner.held.is_empty()
    }

    /// The run `id` and those below it that have not ended, parents first.
    pub fn under(&self, id: &str) -> Vec<Arc<Run>> {
        lock(&self.inner).held.values().filter(|run| run.is_under(id)).cloned().collect()
    }

    /// Counts one more run, unless there are `max` already.
    pub fn grow(&self, max: Option<usize>) -> bool {
        let mut inner = lock(&self.inner);
        let has_room = max.is_none_or(|max| inner.size < max);
        inner.size += usize::from(has_room);
        has_room
    }

    pub fn shrink(&self) {
        lock(&self.inner).size -= 1;
    }

    pub fn set_running(self: &Arc<Self>, shared: &Arc<Shared>, id: &str, is_running: bool) {
        lock(&self.inner).set_running(id, is_running);
        self.arm(shared);
    }

    /// The limit that leaves no room for another turn.
    pub fn limit_reached(&self) -> Option<Limit> {
        lock(&self.inner).reached(true)
    }

    pub fn is_out_of_time(&self) -> bool {
        lock(&self.inner).time_left() == Some(0)
    }

    pub fn count(self: &Arc<Self>, shared: &Arc<Shared>, state: &State, records: &[Record]) {
        let mut inner = lock(&self.inner);
        for record in records {
            match record {
                Record::Called(call) => inner.totals.add(&call.usage),
                Record::Replied { .. } => inner.turns += 1,
                _ => {}
            }
        }
        drop(inner);
        self.set_running(shared, state.id(), state.status() == Status::Running);
    }

    /// Whether another model call may be made. Turns under way count, so that limit is never passed.
    pub fn admit_call(self: &Arc<Self>, is_turn: bool) -> Result<Turn, Limit> {
        let mut inner = lock(&self.inner);
        inner.reached(is_turn).map_or(Ok(()), Err)?;
        inner.turns_in_flight += u64::from(is_turn);
        Ok(Turn(is_turn.then(|| self.clone())))
    }

    pub fn set_budget(self: &Arc<Self>, shared: &Arc<Shared>, budget: Budget) {
        let mut inner = lock(&self.inner);
        // A timer that is set for a later deadline would come too late for this one.
        inner.is_armed &= inner.budget.max_time_ms == budget.max_time_ms;
        inner.budget = budget;
        drop(inner);
        self.arm(shared);
    }

    /// Sets the timer for the deadline, if the clock is running.
    fn arm(self: &Arc<Self>, shared: &Arc<Shared>) {
        let mut inner = lock(&self.inner);
        let Some(left) = inner
            .time_left()
            .filter(|_| !inner.is_armed && inner.working_since.is_some() && shared.sets_runs_to_work())
        else {
            return;
        };
        inner.is_armed = true;
        drop(inner);
        let tree = Arc::downgrade(self);
        shared.after(Duration::from_millis(left), move |shared| {
            let Some(tree) = tree.upgrade() else { return };
            let mut inner = lock(&tree.inner);
            inner.is_armed = false;
            let (left, is_running) = (inner.time_left(), inner.working_since.is_some());
            drop(inner);
            match left {
                Some(0) if is_running => shared.stop_tree(&tree, &tree.root, &Stop::Limit(Limit::Time), Manner::AtOnce),
                _ if is_running => tree.arm(shared),
                _ => {}
            }
        });
    }
}

impl Shared {
    /// The tree that `state` is in. Below a journal that cannot be read, a run is a tree of its own.
    pub(super) fn adopt_around(self: &Arc<Self>, state: &State) -> Result<Arc<Tree>> {
        for root in &state.start.ancestors {
            match self.adopt(root) {
                Ok(tree) if state.has_ended() || self.held(state.id()).is_some() => {
                    return Ok(self.held(state.id()).map_or(tree, |run| run.tree.clone()));
                }
                Err(error) if error.kind == ErrorKind::Busy => return Err(error),
                _ => {}
            }
        }
        self.adopt(state.id())
    }

    /// The tree of `root`, with every member that has not ended held. The `claiming` lock must be.
    ///
    /// Nothing is set to work. A member that was working is marked an orphan, and its core is left loaded.
    fn adopt(self: &Arc<Self>, root: &str) -> Result<Arc<Tree>> {
        if let Some(tree) = lock(&self.registry).trees.get(root) {
            return Ok(tree.clone());
        }
        let tree = Tree::new(root);
        let (mut pending, mut spells) = (vec![(root.to_owned(), false)], Vec::new());
        while let Some((id, is_under_cancelled)) = pending.pop() {
            let state = match self.adopt_member(&tree, &id) {
                Ok(Some(state)) => state,
                Ok(None) => continue,
                Err(error) if id == root || error.kind == ErrorKind::Busy => {
                    tree.under(root).iter().for_each(|run| run.give_away(self));
                    return Err(error);
                }
                // Its parent will find it failed.
                Err(error) => {
                    log::warn!("{}", error.message);
                    continue;
                }
            };
            let is_cancelled = state.has_ended && !state.is_final;
            // A cancellation that a crash cut short is carried through.
            if let Some(run) = self.held(&id).filter(|_| is_under_cancelled && state.was_working) {
                run.stop(self, &Stop::CancelledFromAbove, Manner::AtOnce)?;
            }
            spells.extend(state.spells);
            pending.extend(state.children.into_iter().map(|child| (child, is_cancelled || is_under_cancelled)));
        }
        lock(&tree.inner).banked = run::time_covered(spells);
        Ok(tree)
    }

    fn adopt_member(self: &Arc<Self>, tree: &Arc<Tree>, id: &str) -> Result<Option<Member>> {
        // Only an unfinished run is marked, but a copy of the runs directory may have lost its markers.
        let ended = if self.runs.is_marked(id) { None } else { self.runs.load_if_any(id)?.filter(State::has_ended) };
        let (state, writer) = match ended {
            Some(state) => (state, None),
            None => match self.runs.claim(&self.host, id)? {
                Some((state, writer)) => (state, Some(writer)),
                None => return Ok(None),
            },
        };
        let member = Member {
            children: state.children.clone(),
            spells: state.spells.clone(),
            has_ended: state.has_ended(),
            is_final: state.stop.as_ref().is_some_and(Stop::is_final),
            was_working: state.stop.is_none(),
        };
        let mut inner = lock(&tree.inner);
        inner.size += 1;
        inner.turns += state.turns;
        inner.totals.merge(&state.totals);
        // Every member that can go on has the same, and one that has ended keeps what it had.
        if id == tree.root || !member.has_ended && inner.held.is_empty() {
            inner.budget = state.terms.budget.or(self.settings.get().config.limits.budget);
        }
        drop(inner);
        match writer {
            Some(writer) if member.has_ended => writer.close(&state),
            Some(writer) => self.hold_claimed(tree, Core { is_left: member.was_working, ..Core::new(state, writer) }),
            None => {}
        }
        Ok(Some(member))
    }

    fn hold_claimed(self: &Arc<Self>, tree: &Arc<Tree>, core: Core) {
        let run = Run::hold(self, tree, &core.state);
        let mut slot = lock(&run.core);
        let is_orphan = core.state.awaits_a_host();
        lock(&run.pulse).is_orphan = is_orphan;
        *slot = Some(core);
        if !is_orphan {
            Core::put_aside(&mut slot);
        }
    }
}

/// What the walk of a tree needs to know of a run.
struct Member {
    children: Vec<String>,
    spells: Vec<(Millis, Millis)>,
    has_ended: bool,
    is_final: bool,
    was_working: bool,
}
