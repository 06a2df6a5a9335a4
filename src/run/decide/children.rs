//! Sub-agent calls, fan-out and its merge, and the messages that a run is sent.

use std::collections::HashSet;

use super::Draft;
use crate::blueprint::{Edge, Workers};
use crate::context::{CONVERSATION, Entry, Role, ToolCall};
use crate::run::record::*;
use crate::run::{Agent, FanOut, ToolOutput, WorkItem, WorkerEnd};
use crate::text;
use crate::toolset::{AgentCall, Split, Tool};

pub const SOURCES_INDEX: &str = "sources_index";

/// Outside a fan-out stage.
const DEFAULT_WIDTH: usize = 30;

/// Of a worker's answer, however many share the report.
const SMALLEST_SHARE: usize = 30;

const LONGEST_ID: usize = 200;

/// Why a child does not start. It is no failure of its own.
pub const TREE_IS_FULL: &str = "this tree of runs has as many agents as `max_agents_per_run` allows";

impl Draft<'_> {
    /// A refusal, or `None` when the host has to carry the call out.
    pub(super) fn delegate(&mut self, call: AgentCall) -> Option<ToolOutput> {
        let waits = match call {
            AgentCall::SpawnAgent { parts: Some(parts), .. } if !parts.is_empty() => {
                return Some(ToolOutput::error(
                    "This version of lev has no stored parts to hand on. Name the files in the task.",
                ));
            }
            AgentCall::SpawnAgent { blueprint, wait, .. } => {
                if let Some(refusal) = self.too_deep() {
                    return Some(refusal);
                }
                self.plan_child(&Agent::Chosen(blueprint));
                wait == Some(true)
            }
            call => matches!(call, AgentCall::WaitForAgent { .. }),
        };
        self.wait_for(Phase::Delegating { waits });
        None
    }

    pub(super) fn delegated(&mut self, output: ToolOutput) {
        let was_spawn = self.current_call().is_some_and(|call| call.name == Tool::SpawnAgent.name());
        if let Some(run_id) = self.state.children.last().filter(|_| was_spawn && output.failed).cloned() {
            self.record(Record::ChildDropped(run_id));
        }
        self.wait_for(Phase::Tools);
        self.tool_ran(output);
    }

    /// A run that is resumed after it cancelled itself would only do so again.
    pub(super) fn survive_own_kill(&mut self) {
        let is_own_kill = |call: &ToolCall| {
            call.name == Tool::KillAgent.name() && call.parsed_arguments()["agent_id"] == self.state.id()
        };
        if self.current_call().is_some_and(|call| is_own_kill(&call)) {
            self.delegated(ToolOutput::ok("This run was cancelled, and has since been resumed."));
        }
    }

    pub(super) fn too_deep(&self) -> Option<ToolOutput> {
        let (depth, max) = (self.state.start.ancestors.len(), self.state.start.max_child_depth);
        (depth >= max).then(|| {
            ToolOutput::error(format!(
                "This run is at depth {depth} of at most {max}, and cannot start another. Do the work yourself."
            ))
        })
    }

    fn plan_child(&mut self, agent: &Agent) {
        let stem = match agent {
            Agent::Stage(_) => self.state.id().rsplitn(3, '-').last().unwrap_or_default(),
            Agent::Declared(name) | Agent::Chosen(name) => {
                name.rsplit('/').find(|part| !part.is_empty() && !part.ends_with(".leviath")).unwrap_or_default()
            }
            Agent::Query(_) => "worker",
        };
        self.record(Record::ChildPlanned(self.env.new_run_id(stem)));
    }

    /// A refusal, the report of no items, or `None` while the workers run.
    pub(super) fn fan_out(&mut self, split: Split, call: &ToolCall) -> Option<ToolOutput> {
        let calls = self.state.batch.as_ref()?.turn.calls();
        let is_external = |other: &ToolCall| {
            Tool::named(&other.name).is_some_and(|tool| !tool.stays_in_run() && tool != Tool::FanOut)
        };
        if calls.iter().any(is_external)
            || calls.iter().find(|other| other.name == call.name).is_some_and(|first| first.id != call.id)
        {
            return Some(ToolOutput::error(
                "Call fan_out once, in a reply with no other tools than the context tools.",
            ));
        }
        let declared = self.stage().fan_out.as_ref();
        let agent = match (declared.and_then(|fan_out| fan_out.workers.first()), split.agent) {
            (Some(Workers::Stage(name)), _) => Agent::Stage(name.clone()),
            (Some(Workers::Agent(name)), _) => Agent::Declared(name.clone()),
            (Some(Workers::Query(text)), _) => Agent::Query(text.clone()),
            (None, Some(name)) => Agent::Chosen(name),
            (None, None) => return Some(ToolOutput::error("Name the installed agent that does the work in `agent`.")),
        };
        if let Some(refusal) = self.too_deep() {
            return Some(refusal);
        }
        let work_item = |item: crate::toolset::SplitItem| WorkItem {
            id: item.id,
            context: serde_json::Value::Object(item.context.unwrap_or_default()).to_string(),
        };
        let mut items: Vec<WorkItem> = split.items.into_iter().map(work_item).collect();
        let kept = declared.and_then(|fan_out| fan_out.max_items).unwrap_or(usize::MAX).min(items.len());
        let dropped = items.drain(kept..).map(|item| item.id).collect();
        // The call can only narrow what the blueprint allows.
        let widest = declared.map_or(Some(DEFAULT_WIDTH), |fan_out| fan_out.max_workers);
        let width = widest.into_iter().chain(split.max_workers.filter(|&width| width > 0)).min().unwrap_or(items.len());
        self.record(Record::FannedOut(Box::new(FanOut { agent, items, width, dropped })));
        self.top_up()
    }

    /// Plans workers up to the width, or gives the report once all have ended.
    fn top_up(&mut self) -> Option<ToolOutput> {
        loop {
            let fan = self.state.fan.as_ref()?;
            if fan.ended.len() == fan.plan.items.len() {
                return Some(self.merge());
            }
            if fan.planned == fan.plan.items.len() || fan.running.len() >= fan.plan.width {
                self.wait_for(Phase::FanningOut);
                return None;
            }
            self.plan_child(&fan.plan.agent.clone());
        }
    }

    /// The region that takes the report.
    fn results_region(&self) -> &str {
        let named = self.stage().fan_out.as_ref().and_then(|fan_out| fan_out.results_region.as_deref());
        named.filter(|name| self.region(name).is_some()).unwrap_or(CONVERSATION)
    }

    fn report_room(&self) -> usize {
        self.region(self.results_region()).map_or(0, |region| {
            if region.name() == CONVERSATION { region.room(self.state.seen) } else { region.spec.budget }
        })
    }

    pub(super) fn workers_ended(&mut self, ends: Vec<WorkerEnd>) {
        let items = self.state.fan.as_ref().map_or(&[][..], |fan| &fan.plan.items);
        let headings: usize = items.iter().map(|item| text::tokens(&item.id).min(LONGEST_ID) + 8).sum();
        // Each is cut as it comes, so the parent's journal stays as small as its report.
        let share = ((self.report_room() / 10 * 9).saturating_sub(headings) / items.len().max(1)).max(SMALLEST_SHARE);
        for WorkerEnd { run_id, result, exists, sources } in ends {
            let fitted = |text: String| text::cut(&text, share).into_owned();
            self.record(Record::WorkerEnded {
                run_id: run_id.clone(),
                result: result.map(fitted).map_err(|why| if exists { fitted(why) } else { text::one_line(&why, 300) }),
            });
            if !exists {
                self.record(Record::ChildDropped(run_id));
            }
            self.index_sources(sources);
        }
        if let Some(report) = self.top_up() {
            self.wait_for(Phase::Tools);
            self.tool_ran(report);
        }
    }

    /// Adds the lines of a worker's index whose addresses the parent's lacks.
    fn index_sources(&mut self, mut lines: Vec<String>) {
        let Some(index) = self.region(SOURCES_INDEX).filter(|_| !lines.is_empty()) else { return };
        let addresses = |text: &str| -> Vec<String> {
            let starts = text
                .match_indices("http")
                .map(|(at, _)| &text[at..])
                .filter(|rest| rest.starts_with("http://") || rest.starts_with("https://"));
            starts
                .filter_map(|rest| {
                    Some(
                        rest.split(|c: char| c.is_whitespace() || "<>\"')]".contains(c))
                            .next()?
                            .trim_end_matches(['.', ','])
                            .to_owned(),
                    )
                })
                .collect()
        };
        let mut known: HashSet<String> = index.entries().flat_map(|entry| addresses(&entry.text.decode())).collect();
        lines.retain(|line| addresses(line).into_iter().fold(false, |is_new, address| known.insert(address) | is_new));
        match (!lines.is_empty()).then(|| index.add(Entry::text(&lines.join("\n")), self.state.seen)) {
            Some(Ok(changes)) => self.change(changes),
            Some(Err(refusal)) => self.log(format!("a worker's sources were not kept: {refusal}")),
            None => {}
        }
    }

    fn merge(&mut self) -> ToolOutput {
        let Some(fan) = &self.state.fan else { return ToolOutput::default() };
        let id = |item: &usize| text::one_line(&fan.plan.items[*item].id, LONGEST_ID);
        let (mut answers, mut failures, mut unstarted) = (Vec::new(), Vec::new(), Vec::new());
        for (item, result) in &fan.ended {
            match result {
                Ok(answer) => answers.push(format!("## worker {}\n{answer}", id(item))),
                Err(why) if why.ends_with(TREE_IS_FULL) => unstarted.push(id(item)),
                Err(why) => failures.push(format!("## worker {} FAILED\n{why}", id(item))),
            }
        }
        let limits = [("max_items", &fan.plan.dropped), ("max_agents_per_run", &unstarted)];
        let left_out: Vec<String> = limits
            .iter()
            .filter(|(_, ids)| !ids.is_empty())
            .map(|(limit, ids)| format!("Not run, for `{limit}`: {}", text::one_line(&ids.join(", "), 2000)))
            .collect();
        let heading = [
            vec![format!("[fan_out results: {} succeeded, {} failed]", answers.len(), failures.len())],
            left_out.clone(),
        ]
        .concat()
        .join("\n");
        if let Some(first) = failures.first() {
            let why = format!(
                "{} of {} workers failed; {}",
                failures.len(),
                answers.len() + failures.len(),
                text::one_line(first.trim_start_matches("## "), 400)
            );
            if self.stage().fan_out.as_ref().is_some_and(|fan_out| fan_out.fails_together) {
                self.note(Note::Merged { failure: Some(why.clone()) });
                return ToolOutput::error(why);
            }
            self.log(why);
        }
        left_out.into_iter().for_each(|line| self.log(line));
        let (name, has_answers) = (self.results_region().to_owned(), !answers.is_empty());
        let report = [vec![heading.clone()], answers, failures].concat().join("\n\n");
        let (size, room) = (text::tokens(&report), self.report_room());
        if size > room {
            self.log(format!(
                "the workers' report is {size} tokens at its shortest, and region `{name}` has room for {room}"
            ));
        }
        if !has_answers || size > room {
            self.note(Note::SplitDegraded);
        }
        self.note(Note::Merged { failure: None });
        if name == CONVERSATION {
            return ToolOutput::ok(report);
        }
        self.edit(&name, |region| region.push_out(&Entry::text(&report)));
        self.touch(&name);
        ToolOutput::ok(format!("{heading}\nThe report is in region `{name}`."))
    }

    /// Leaves a fan-out stage whose workers are done, or which never split its work. False if it has no merge stage.
    pub(super) fn go_to_merge(&mut self) -> bool {
        let target = self.stage().fan_out.as_ref().and_then(|fan_out| fan_out.merge_stage.as_ref());
        target.inspect(|name| self.cross(&Edge::plain(name), None)).is_some()
    }

    pub(super) fn recall_last_round(&mut self) {
        let ids: Vec<&str> = self.state.last_round.iter().take(12).map(String::as_str).collect();
        if self.stage().fan_out.is_some()
            && !ids.is_empty()
            && self.state.stages[self.state.visit.stage].visit_count > 1
        {
            self.tell(&format!("The last round already covered: {}.", ids.join(", ")));
        }
    }

    /// Whether the stage has begun to wait for its children before it ends.
    pub(super) fn must_join(&mut self) -> bool {
        let must = self.stage().requires_children && !self.state.visit.joined && !self.state.children.is_empty();
        if must {
            self.wait_for(Phase::Joining { outstanding: self.state.children.len() });
        }
        must
    }

    pub(super) fn joined(&mut self, outstanding: usize) {
        if outstanding > 0 {
            return self.wait_for(Phase::Joining { outstanding });
        }
        self.note(Note::Joined);
        // It was ending either by its own word or for want of iterations.
        let visit = &self.state.visit;
        let is_capped = self.planned().max_iterations.is_some_and(|max| visit.replies >= max);
        if is_capped && !visit.answered { self.out_of_iterations() } else { self.end_stage() }
    }

    pub(super) fn deliver(&mut self) {
        while let Some(message) = self.state.inbox.front().cloned() {
            self.record(Record::Delivered);
            let entry = Entry::new(Role::User, &message.text);
            let region = message.region.as_ref().and_then(|name| self.region(name)).filter(|region| !region.hidden);
            // A region that has filled since the message was taken does not get to lose it.
            match region.and_then(|region| region.add(entry.clone(), self.state.seen).ok()) {
                Some(changes) => self.change(changes),
                None => self.converse(entry),
            }
        }
        self.prepare_turn();
    }
}
