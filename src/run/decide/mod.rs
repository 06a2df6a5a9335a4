//! Turns the outcome of a step into records.
//!
//! Each record is applied as it is made, so every decision sees the ones before it. A decision goes
//! on until the run needs something from outside again, which it states as its [`Phase`], or stops.

mod batch;
mod children;
mod crossing;
mod ending;
mod memo;
mod people;
mod reply;
mod results;
mod room;
mod submit;

pub use batch::runtime_info;
pub use children::{SOURCES_INDEX, TREE_IS_FULL};

use super::event::{self, Event};
use super::plan::StagePlan;
use super::record::*;
use super::{Env, Millis, Outcome, Plan, State};
use crate::blueprint::Stage;
use crate::context::{CONVERSATION, Change, Entry, Region, Role};

/// Records that are stored together or not at all, and the events that they give rise to.
#[derive(Debug, Default)]
pub struct Decision {
    pub at: Millis,
    pub records: Vec<Record>,
    pub events: Vec<Event>,
}

impl Decision {
    fn push(&mut self, state: &mut State, plan: Option<&Plan>, record: Record) {
        state.apply(&record, self.at);
        self.events
            .extend(event::of(&record, state, plan).into_iter().map(|kind| Event::new(state.id(), self.at, kind)));
        self.records.push(record);
    }

    /// Makes `later` part of this decision. A frame has one time, and a reload gives it to every record.
    pub fn append(&mut self, later: Self) {
        self.at = if later.records.is_empty() { self.at } else { later.at };
        self.records.extend(later.records);
        self.events.extend(later.events);
    }
}

/// Starts a run in an empty `state`. Its first step is to seed its regions.
pub fn begin(state: &mut State, plan: &Plan, env: &dyn Env, start: Start, terms: Terms) -> Decision {
    let mut draft = Draft::new(state, plan, env);
    let entry = start.entry;
    draft.record(Record::Started(Box::new(start)));
    draft.record(Record::Terms(terms));
    draft.define(&plan.global_layout);
    draft.move_in(entry);
    let seeded = plan.blueprint.regions.iter().filter(|region| region.seed.is_some());
    draft.wait_for(Phase::Seeding(seeded.map(|region| region.name().to_owned()).collect()));
    draft.decision
}

pub fn decide(state: &mut State, plan: &Plan, env: &dyn Env, outcome: Outcome) -> Decision {
    let mut draft = Draft::new(state, plan, env);
    match outcome {
        Outcome::Inferred(inference) => draft.inferred(inference),
        Outcome::Ran(output) => draft.tool_ran(output),
        Outcome::Collected(artifacts) => draft.collected(artifacts),
        Outcome::Seeded(seeds) => draft.seeded(seeds),
        Outcome::Admitted => draft.record(Record::ToolStarted(None)),
        Outcome::Delivering => draft.deliver(),
        Outcome::Delegated(output) => draft.delegated(output),
        Outcome::WorkersEnded(ends) => draft.workers_ended(ends),
        Outcome::Joined(outstanding) => draft.joined(outstanding),
        Outcome::Resumed(terms) => draft.resume(terms),
    }
    draft.decision
}

/// Records what needs no deciding: an answer, a title, new terms, a stop from outside.
pub fn note(state: &mut State, plan: Option<&Plan>, at: Millis, records: impl IntoIterator<Item = Record>) -> Decision {
    let mut decision = Decision { at, ..Decision::default() };
    records.into_iter().for_each(|record| decision.push(state, plan, record));
    decision
}

/// A decision in the making.
struct Draft<'a> {
    state: &'a mut State,
    plan: &'a Plan,
    env: &'a dyn Env,
    decision: Decision,
}

impl<'a> Draft<'a> {
    fn new(state: &'a mut State, plan: &'a Plan, env: &'a dyn Env) -> Self {
        Self { state, plan, env, decision: Decision { at: env.now(), ..Decision::default() } }
    }

    fn stage(&self) -> &'a Stage {
        &self.plan.blueprint.stages[self.state.visit.stage]
    }

    fn planned(&self) -> &'a StagePlan {
        &self.plan.stages[self.state.visit.stage]
    }

    fn record(&mut self, record: Record) {
        self.decision.push(self.state, Some(self.plan), record);
    }

    fn note(&mut self, note: Note) {
        self.record(Record::Noted(note));
    }

    fn log(&mut self, line: impl Into<String>) {
        self.record(Record::Logged(line.into()));
    }

    fn stop(&mut self, stop: Stop) {
        self.record(Record::Stopped(stop));
    }

    fn wait_for(&mut self, phase: Phase) {
        if self.state.phase != phase {
            self.record(Record::Phase(phase));
        }
    }

    fn region(&self, name: &str) -> Option<&Region> {
        self.state.context.region(name)
    }

    fn is_empty(&self, name: &str) -> bool {
        self.region(name).is_none_or(Region::is_empty)
    }

    fn change(&mut self, changes: impl IntoIterator<Item = Change>) {
        changes.into_iter().for_each(|change| self.record(Record::Context(change)));
    }

    /// Makes the changes that `plan` works out for the region `name`, if there is one.
    fn edit<C: IntoIterator<Item = Change>>(&mut self, name: &str, plan: impl FnOnce(&Region) -> C) {
        let changes = self.region(name).map(plan);
        self.change(changes.into_iter().flatten());
    }

    fn converse(&mut self, entry: Entry) {
        let seen = self.state.seen;
        self.edit(CONVERSATION, |conversation| conversation.force(entry, seen));
    }

    fn tell(&mut self, message: &str) {
        self.converse(Entry::new(Role::User, &format!("[System] {message}")));
    }

    /// Counts one more try for `reason`, unless `max` have been had.
    fn may_retry(&mut self, reason: Retry, max: usize) -> bool {
        let allowed = self.state.visit.retries(reason) < max;
        if allowed {
            self.note(Note::Retried(reason));
        }
        allowed
    }

    /// Sends the stage back to work.
    fn remind(&mut self, message: &str) {
        self.tell(message);
        self.prepare_turn();
    }

    fn resume(&mut self, terms: Terms) {
        let was_cancelled = self.state.has_ended();
        self.record(Record::Resumed);
        if terms != self.state.terms {
            self.record(Record::Terms(terms));
        }
        match self.state.phase.clone() {
            Phase::Tools => self.resume_batch(),
            Phase::Opening => self.open_stage(),
            Phase::Reviewing { editing } => self.review(editing),
            Phase::Seeding(regions) => self.resume_seeding(regions),
            Phase::Held { finishing: true } => self.finish(),
            Phase::Held { finishing: false } => self.end_stage(),
            Phase::Delegating { .. } if was_cancelled => self.survive_own_kill(),
            Phase::Delegating { .. } | Phase::FanningOut | Phase::Joining { .. } => {}
            Phase::Working | Phase::Summarising(_) | Phase::Routing { .. } | Phase::Crossing(_) => {}
        }
    }
}
