//! A run's state, and the fold that builds it from records.
//!
//! [`State::apply`] reads neither the blueprint nor the config, so a stored run looks the same to
//! every later version, whatever that version would have decided.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::record::*;
use super::{Answer, FanOut, Flags, Interaction, Message, Millis, StageLedger};
use crate::context::{CONVERSATION, Context, Entry, Moment, ToolCall, Volatility};
use crate::json_text::JsonText;
use crate::model::Totals;

const MODIFIED_FILES_LISTED: usize = 200;

#[derive(Clone, Debug, Default)]
pub struct State {
    pub start: Arc<Start>,
    pub terms: Terms,
    /// `None` while the run is working, or its process has died.
    pub stop: Option<Stop>,
    pub phase: Phase,
    pub context: Context,
    pub visit: Visit,
    pub batch: Option<Batch>,
    pub question: Option<Question>,
    /// Messages that no model has been shown yet.
    pub inbox: VecDeque<Message>,
    pub message_ids: BTreeSet<String>,
    pub children: Vec<String>,
    pub fan: Option<Fan>,
    pub output: Option<Arc<Output>>,
    /// The newest text that a stage's model wrote.
    pub last_reply: Option<JsonText>,
    pub title: Option<Result<String, String>>,

    pub stages: Vec<StageLedger>,
    pub totals: Totals,
    pub flags: Flags,
    pub turns: u64,
    pub tool_calls: u64,
    pub started_at: Millis,
    pub updated_at: Millis,
    pub progressed_at: Millis,
    /// Working time up to `working_since`.
    pub banked: Millis,
    pub working_since: Option<Millis>,
    /// From when to when it was itself at work, rather than waiting for others.
    pub spells: Vec<(Millis, Millis)>,

    /// The context as of the stage's latest call. The model has not read what is newer.
    pub(super) seen: Moment,
    /// Our count and the provider's of the latest prompt.
    pub(super) calibration: (usize, usize),
    /// By model, where a server has shown its window to be smaller than we knew.
    pub(super) windows: BTreeMap<usize, usize>,
    pub(super) questions_asked: usize,
    pub(super) run_grants: BTreeSet<String>,
    pub(super) stage_grants: BTreeSet<String>,
    pub(super) repeats: BTreeMap<u32, usize>,
    pub(super) read_streak: usize,
    /// The stages entered since the output was last submitted.
    pub(super) entered_since_output: BTreeSet<usize>,
    /// By file tools, where a limit on it is set.
    pub(super) bytes_written: usize,
    /// The item ids of the latest fan-out.
    pub(super) last_round: Vec<String>,
    pub(super) wants_summary: BTreeSet<String>,
    /// Stage errors since a model last replied.
    pub(super) failures_in_a_row: usize,
}

/// One stay in a stage.
#[derive(Clone, Debug, Default)]
pub struct Visit {
    pub stage: usize,
    /// The stage that the run was in before.
    pub came_from: Option<usize>,
    pub(super) replies: usize,
    pub(super) tool_calls: usize,
    pub(super) retries: BTreeMap<Retry, usize>,
    /// One for each candidate model that has been given up.
    pub(super) outages: Vec<Outage>,
    pub(super) cut_offs_in_a_row: usize,
    pub(super) output_cap_raised: bool,
    /// Calls in a row whose system prompt differed from the one before.
    pub(super) churn: usize,
    /// The text that checkpoints show: the model's newest, or a person's edit of it.
    pub(super) document: Option<JsonText>,
    /// The model has ended a turn with text, or submitted an output.
    pub(super) answered: bool,
    pub(super) submitted: bool,
    pub(super) modified: bool,
    pub(super) capped: bool,
    pub(super) stuck: bool,
    /// How its fan-out went, once that is over.
    pub(super) merged: Option<Result<(), String>>,
    pub(super) joined: bool,
    pub(super) touched: BTreeSet<String>,
    pub(super) edits: BTreeMap<String, usize>,
    /// Regions not to summarise again: for this turn if it went well, for the visit if not.
    pub(super) summarised: BTreeMap<String, bool>,
    pub(super) points_passed: usize,
    worked_before: Millis,
    grown_before: usize,
}

impl Visit {
    pub(super) fn retries(&self, reason: Retry) -> usize {
        self.retries.get(&reason).copied().unwrap_or(0)
    }
}

/// The tool calls of one reply. They run one at a time, in order.
#[derive(Clone, Debug)]
pub struct Batch {
    pub turn: Arc<Entry>,
    pub finished: usize,
    pub(super) cut_off: bool,
    pub(super) any_failed: bool,
    pub(super) submitted: bool,
    pub(super) approved: bool,
    pub(super) started: bool,
    pub(super) stamp: Option<Stamp>,
    /// The current call was started by a process that never recorded its end.
    pub(super) in_doubt: bool,
}

impl Batch {
    pub fn current(&self) -> Option<&ToolCall> {
        self.turn.calls().get(self.finished)
    }
}

/// A fan-out under way.
#[derive(Clone, Debug)]
pub struct Fan {
    pub plan: FanOut,
    /// How many items have been given a worker.
    pub planned: usize,
    /// From a worker's run id to its item.
    pub running: BTreeMap<String, usize>,
    /// By item.
    pub ended: BTreeMap<usize, Result<String, String>>,
}

#[derive(Clone, Debug)]
pub struct Question {
    pub interaction: Interaction,
    pub answer: Option<Answer>,
}

impl State {
    pub fn id(&self) -> &str {
        &self.start.run_id
    }

    /// Of the top run of its tree, which may be this one.
    pub fn root_id(&self) -> &str {
        self.start.ancestors.first().unwrap_or(&self.start.run_id)
    }

    pub fn stage_name(&self) -> &str {
        self.start.stages.get(self.visit.stage).map_or("", |stage| &stage.name)
    }

    pub fn status(&self) -> Status {
        match &self.stop {
            None | Some(Stop::NeedsPerson) if self.waits_for_children() => Status::WaitingInput,
            None => Status::Running,
            Some(Stop::Complete) => Status::Complete,
            Some(Stop::Failed(_)) => Status::Error,
            Some(Stop::Cancelled(_) | Stop::CancelledFromAbove) => Status::Cancelled,
            Some(Stop::NeedsPerson) if self.open_interaction().is_some() => Status::WaitingInput,
            Some(Stop::NeedsPerson | Stop::Limit(_) | Stop::Blocked(_) | Stop::Signal(_) | Stop::Paused) => {
                Status::Paused
            }
        }
    }

    pub fn waits_for_children(&self) -> bool {
        matches!(self.phase, Phase::Delegating { waits: true } | Phase::FanningOut | Phase::Joining { .. })
    }

    /// Whether nothing but the lack of a process keeps it from working.
    pub fn awaits_a_host(&self) -> bool {
        match self.stop {
            None | Some(Stop::Signal(_)) => true,
            Some(Stop::NeedsPerson) => self.open_interaction().is_none(),
            Some(_) => false,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.stop.as_ref().is_some_and(Stop::is_end)
    }

    pub fn accepts_messages(&self) -> bool {
        self.start.stages.get(self.visit.stage).is_some_and(|stage| stage.accepts_messages)
    }

    pub(super) fn has_mail(&self) -> bool {
        !self.inbox.is_empty() && self.accepts_messages()
    }

    /// The submitted output, or else the last reply.
    pub fn answer(&self) -> Option<String> {
        let submitted = self.output.as_ref().map(|output| output.content.clone());
        submitted.or_else(|| self.last_reply.as_ref().map(|reply| reply.decode().into_owned()))
    }

    /// A cancelled run's request is withdrawn, and comes back if the run is resumed.
    pub fn open_interaction(&self) -> Option<&Interaction> {
        self.question
            .as_ref()
            .filter(|question| question.answer.is_none() && !self.has_ended())
            .map(|question| &question.interaction)
    }

    pub fn worked(&self, now: Millis) -> Millis {
        self.banked + self.working_since.map_or(0, |since| now.saturating_sub(since))
    }

    pub fn worked_in_visit(&self, now: Millis) -> Millis {
        self.worked(now).saturating_sub(self.visit.worked_before)
    }

    pub fn newest_message(&self) -> Option<&Arc<Entry>> {
        self.context.region(CONVERSATION)?.entries().next_back()
    }

    /// The index of the model that the stage is using.
    pub fn model_index(&self) -> usize {
        let candidates = self.start.stages.get(self.visit.stage).map_or(&[][..], |stage| &stage.models);
        candidates.get(self.visit.outages.len()).or(candidates.last()).copied().unwrap_or(0)
    }

    pub fn apply(&mut self, record: &Record, at: Millis) {
        if self.status() == Status::Running && !matches!(record, Record::Started(_) | Record::Resumed) {
            let begun =
                self.spells.pop_if(|(_, end)| *end == self.updated_at).map_or(self.updated_at, |(begun, _)| begun);
            self.spells.push((begun, at));
        }
        match record {
            Record::Started(start) => {
                self.stages = vec![StageLedger::default(); start.stages.len()];
                self.flags.no_output_tools = !start.can_modify_files;
                self.start = Arc::new((**start).clone());
                (self.started_at, self.working_since) = (at, Some(at));
            }
            Record::Terms(terms) => self.terms = terms.clone(),
            Record::Resumed => self.resume(at),
            Record::Stopped(stop) => self.halt(stop, at),
            Record::Entered { stage } => self.enter(*stage, at),
            Record::Phase(phase) => self.phase = phase.clone(),
            Record::Context(change) => self.context.apply(change),
            Record::Called(call) => self.bill(call),
            Record::Replied { cut_off } => self.reply(*cut_off),
            Record::ToolApproved => self.batch.iter_mut().for_each(|batch| batch.approved = true),
            Record::ToolStarted(stamp) => {
                self.batch.iter_mut().for_each(|batch| (batch.started, batch.stamp) = (true, *stamp))
            }
            Record::ToolFinished { ok, fell_short } => self.finish_call(*ok && !fell_short),
            Record::Asked(interaction) => {
                self.questions_asked += 1;
                self.question = Some(Question { interaction: (**interaction).clone(), answer: None });
            }
            Record::Answered(answer) => {
                self.question.iter_mut().for_each(|question| question.answer = Some(answer.clone()))
            }
            Record::Settled => self.question = None,
            Record::Messaged(message) => {
                self.message_ids.extend(message.id.clone());
                self.inbox.push_back(message.clone());
            }
            Record::Delivered => drop(self.inbox.pop_front()),
            Record::ChildPlanned(run_id) => {
                self.children.push(run_id.clone());
                self.visit.joined = false;
                if let Some(fan) = self.fan.as_mut().filter(|fan| fan.planned < fan.plan.items.len()) {
                    fan.running.insert(run_id.clone(), fan.planned);
                    fan.planned += 1;
                }
            }
            Record::ChildDropped(run_id) => self.children.retain(|child| child != run_id),
            Record::FannedOut(plan) => {
                self.last_round = plan.items.iter().map(|item| item.id.clone()).collect();
                self.fan =
                    Some(Fan { plan: (**plan).clone(), planned: 0, running: BTreeMap::new(), ended: BTreeMap::new() });
            }
            Record::WorkerEnded { run_id, result } => {
                self.fan
                    .iter_mut()
                    .for_each(|fan| fan.ended.extend(fan.running.remove(run_id).map(|item| (item, result.clone()))));
            }
            Record::Submitted(output) => {
                self.output = Some(Arc::new((**output).clone()));
                self.entered_since_output.clear();
                (self.flags.produced_output, self.visit.submitted, self.visit.answered) = (true, true, true);
                self.batch.iter_mut().for_each(|batch| batch.submitted = true);
            }
            Record::Titled(title) => self.title = Some(title.clone()),
            Record::Noted(note) => self.note(note),
            Record::Logged(_) => {}
        }
        if matches!(record, Record::Resumed | Record::Stopped(_) | Record::Entered { .. } | Record::Replied { .. }) {
            self.progressed_at = at;
        }
        self.updated_at = at;
    }

    fn resume(&mut self, at: Millis) {
        // A process that died worked until its last record, for all that is known.
        self.banked = self.worked(self.updated_at);
        self.working_since = Some(at);
        self.stop = None;
        self.batch.iter_mut().for_each(|batch| batch.in_doubt = batch.started);
    }

    fn halt(&mut self, stop: &Stop, at: Millis) {
        self.banked = self.worked(at);
        self.working_since = None;
        self.stop = Some(stop.clone());
        if matches!(stop, Stop::Blocked(_)) {
            self.visit.outages.clear();
        }
        if stop.is_final() {
            self.leave(at);
            self.question = None;
        }
        self.flags.empty_output = stop.is_end()
            && self.start.can_modify_files
            && self.output.is_none()
            && self.flags.modified_file_count == 0;
    }

    fn grown(&self) -> usize {
        let growing = self.context.regions().iter().filter(|region| region.spec.volatility == Volatility::Grows);
        growing.filter(|region| !region.spec.is_dialogue()).map(|region| region.tokens()).sum()
    }

    fn ledger(&mut self) -> Option<&mut StageLedger> {
        self.stages.get_mut(self.visit.stage).filter(|ledger| ledger.visit_count > 0)
    }

    fn leave(&mut self, at: Millis) {
        let (worked, gained) = (self.worked_in_visit(at), self.grown().saturating_sub(self.visit.grown_before));
        self.ledger().into_iter().for_each(|ledger| ledger.leave(at, worked, gained));
    }

    fn enter(&mut self, stage: usize, at: Millis) {
        let came_from = self.ledger().is_some().then_some(self.visit.stage);
        self.leave(at);
        if came_from != Some(stage) {
            self.stage_grants.clear();
        }
        self.visit =
            Visit { stage, came_from, worked_before: self.worked(at), grown_before: self.grown(), ..Visit::default() };
        self.batch = None;
        self.entered_since_output.insert(stage);
        self.stages.get_mut(stage).into_iter().for_each(|ledger| ledger.enter(at));
    }

    fn bill(&mut self, call: &Call) {
        self.totals.add(&call.usage);
        if let Some(ledger) = self.stages.get_mut(self.visit.stage).filter(|_| call.purpose != Purpose::Title) {
            ledger.bill(call, &self.context);
        }
        if call.purpose != Purpose::Stage {
            return;
        }
        if !call.usage.estimated {
            self.calibration = (call.estimate, call.usage.input() as usize);
        }
        let rewritten = self.visit.replies > 0 && self.context.prefix_changed_since(self.seen);
        self.visit.churn = if rewritten { self.visit.churn + 1 } else { 0 };
        self.visit.retries.remove(&Retry::Overflow);
        self.visit.summarised.retain(|_, ok| !*ok);
        self.seen = self.context.now();
    }

    fn reply(&mut self, cut_off: bool) {
        let Some(turn) = self.newest_message().cloned() else { return };
        let calls = turn.calls().len();
        self.turns += 1;
        self.tool_calls += calls as u64;
        self.failures_in_a_row = 0;
        if !turn.text.is_blank() {
            self.last_reply = Some(turn.text.clone());
            self.visit.document = Some(turn.text.clone());
        }
        if cut_off {
            self.note(&Note::OutputCapRaised);
        }
        let visit = &mut self.visit;
        visit.replies += 1;
        visit.tool_calls += calls;
        visit.answered |= calls == 0 && !cut_off;
        visit.cut_offs_in_a_row = if cut_off { visit.cut_offs_in_a_row + 1 } else { 0 };
        visit.retries.remove(&Retry::EmptyReply);
        if calls > 0 {
            self.phase = Phase::Tools;
            self.batch = Some(Batch {
                turn,
                finished: 0,
                cut_off,
                any_failed: false,
                submitted: false,
                approved: false,
                started: false,
                stamp: None,
                in_doubt: false,
            });
        }
    }

    fn finish_call(&mut self, ok: bool) {
        let Some(batch) = &mut self.batch else { return };
        batch.finished += 1;
        batch.any_failed |= !ok;
        (batch.approved, batch.started, batch.in_doubt, batch.stamp) = (false, false, false, None);
    }

    fn note(&mut self, note: &Note) {
        let (visit, flags) = (&mut self.visit, &mut self.flags);
        match note {
            Note::Retried(reason) => {
                *visit.retries.entry(*reason).or_default() += 1;
                // What was approved is about to change.
                visit.points_passed = 0;
            }
            Note::Wrote(bytes) => self.bytes_written += bytes,
            Note::FailedOver(outage) => visit.outages.push(outage.clone()),
            Note::Window { model, tokens } => drop(self.windows.insert(*model, *tokens)),
            Note::Measured { estimate, reported } => self.calibration = (*estimate, *reported),
            Note::OutputCapRaised => {
                visit.output_cap_raised = true;
                self.ledger().into_iter().for_each(|ledger| ledger.output_cap_raised = true);
            }
            Note::WantsSummary(region) => drop(self.wants_summary.insert(region.clone())),
            Note::Summarised { region, ok } => {
                self.wants_summary.remove(region);
                visit.summarised.insert(region.clone(), *ok);
            }
            Note::Merged { failure } => (self.fan, visit.merged) = (None, Some(failure.clone().map_or(Ok(()), Err))),
            Note::SplitDegraded => flags.splits_degraded += 1,
            Note::MessagesLost => flags.messages_lost += self.inbox.len(),
            Note::Joined => visit.joined = true,
            Note::Touched(region) => drop(visit.touched.insert(region.clone())),
            Note::Edited(path) => *visit.edits.entry(path.clone()).or_default() += 1,
            Note::Modified(path) => {
                visit.modified = true;
                flags.modified_file_count += usize::from(path.is_some());
                let is_new = |path: &&String| !flags.modified_files.contains(path);
                let listed =
                    path.as_ref().filter(is_new).filter(|_| flags.modified_files.len() < MODIFIED_FILES_LISTED);
                flags.modified_files.extend(listed.cloned());
            }
            Note::Repeated { signature, changes_things, only_reads } => {
                if *changes_things {
                    self.repeats.retain(|other, _| other == signature);
                    self.read_streak = 0;
                }
                *self.repeats.entry(*signature).or_default() += 1;
                self.read_streak += usize::from(*only_reads);
            }
            Note::Granted { key, whole_run: true } => drop(self.run_grants.insert(key.clone())),
            Note::Granted { key, whole_run: false } => drop(self.stage_grants.insert(key.clone())),
            Note::PointPassed => visit.points_passed += 1,
            Note::Redirected => (visit.replies, visit.capped) = (0, false),
            Note::Revised(document) => visit.document = Some(JsonText::new(document)),
            Note::Stuck => visit.stuck = true,
            Note::StageFailed => {
                self.failures_in_a_row += 1;
                self.ledger().into_iter().for_each(|ledger| ledger.failed = true);
            }
            Note::IterationCapHit => {
                visit.capped = true;
                flags.max_iterations_hit += 1;
            }
            Note::GateForced => flags.gates_forced += 1,
            Note::OutputForced => flags.output_forced += 1,
            Note::RegionAbandoned(name) if flags.required_regions_abandoned.contains(name) => {}
            Note::RegionAbandoned(name) => flags.required_regions_abandoned.push(name.clone()),
            Note::ReplyTruncated => flags.replies_truncated += 1,
            Note::WorkspaceLost => flags.workspace_lost = true,
        }
    }
}

/// How long at least one of `spells` lasted: the working time of a tree of runs.
pub fn time_covered(mut spells: Vec<(Millis, Millis)>) -> Millis {
    spells.sort();
    let mut reached = 0;
    spells
        .into_iter()
        .map(|(begun, ended)| {
            let new = ended.saturating_sub(begun.max(reached));
            reached = reached.max(ended);
            new
        })
        .sum()
}
