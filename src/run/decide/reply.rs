//! One turn of a stage: whether to call the model, and what its reply or its failure leads to.

use std::collections::HashSet;

use super::Draft;
use crate::blueprint::{Condition, Edge};
use crate::context::{CONVERSATION, Entry, Role, ToolCall};
use crate::model::{Cause, Failure, Finish, Reply};
use crate::run::record::*;
use crate::run::{Inference, request};
use crate::toolset;

/// How often in a row a reply may be empty, or cut off, before the stage gives up on it.
pub(super) const MAX_BAD_REPLIES: usize = 3;

impl Draft<'_> {
    /// Readies the stage's next call, or ends the stage.
    pub(super) fn prepare_turn(&mut self) {
        let replies = self.state.visit.replies;
        if self.planned().max_iterations.is_some_and(|max| replies >= max) {
            return self.out_of_iterations();
        }
        if let Some((edge, why)) = self
            .plan
            .open_edges(self.state, Condition::Stuck)
            .into_iter()
            .find_map(|edge| Some((edge, self.stuck(edge)?)))
        {
            self.note(Note::Stuck);
            let text = format!("Stage `{}` was stuck: {why}.", self.stage().name);
            self.log(&text);
            return self.cross(edge, Some(Report { region: "stuck_report".into(), text }));
        }
        if replies % 5 == 4 && !self.env.workdir_exists() {
            self.note(Note::WorkspaceLost);
            return self.fail_stage(format!("the working directory {} is gone", self.state.start.workdir));
        }
        if let Some(summary) = self.summary_due() {
            return self.wait_for(Phase::Summarising(summary));
        }
        match self.fit_window() {
            Ok(()) => self.wait_for(Phase::Working),
            Err(why) => self.fail_stage(why),
        }
    }

    fn stuck(&self, edge: &Edge) -> Option<String> {
        let visit = &self.state.visit;
        let (path, edits) =
            visit.edits.iter().max_by_key(|(_, edits)| **edits).map_or(("", 0), |(path, edits)| (path, *edits));
        let minutes = (self.state.worked_in_visit(self.decision.at) / 60_000) as usize;
        let measures = [
            (edge.stuck.same_file_edits, edits, format!("edits of {path}")),
            (edge.stuck.iterations, visit.replies, "replies".to_owned()),
            (edge.stuck.tool_calls, visit.tool_calls, "tool calls".to_owned()),
            (edge.stuck.minutes, minutes, "minutes".to_owned()),
        ];
        let reached = measures.into_iter().find(|(max, count, _)| !visit.stuck && max.is_some_and(|max| *count >= max));
        reached.map(|(_, count, what)| format!("{count} {what} without finishing"))
    }

    pub(super) fn inferred(&mut self, Inference { result, elapsed, estimate }: Inference) {
        let phase = self.state.phase.clone();
        let (purpose, model) = match phase {
            Phase::Summarising(_) | Phase::Crossing(_) => (Purpose::Compaction, request::summariser(self.state)),
            Phase::Routing { .. } => (Purpose::Routing, self.state.model_index()),
            _ => (Purpose::Stage, self.state.model_index()),
        };
        if let Ok(reply) = &result {
            let was_runaway = self.state.stages[self.state.visit.stage].runaway;
            self.record(Record::Called(Call {
                purpose,
                model,
                usage: reply.usage,
                ms: elapsed.as_millis() as u64,
                estimate,
            }));
            if !was_runaway && self.state.stages[self.state.visit.stage].runaway {
                self.log(format!(
                    "the prompt of stage `{}` has grown to over four times its first size",
                    self.stage().name
                ));
            }
        }
        match (phase, result) {
            (Phase::Summarising(summary), result) => {
                self.summarised(&summary, self.state.visit.stage, result);
                self.prepare_turn();
            }
            (Phase::Crossing(mut crossing), result) => {
                self.summarised(&crossing.summaries.remove(0), crossing.to, result);
                self.go_on_crossing(crossing);
            }
            (_, Err(failure)) => self.call_failed(failure, estimate),
            (Phase::Routing { insistent }, Ok(reply)) => self.routed(&reply.text, insistent),
            (_, Ok(reply)) => self.replied(reply),
        }
    }

    fn replied(&mut self, Reply { text, mut turn, finish, .. }: Reply) {
        let cut_off = finish == Finish::CutOff;
        if finish == Finish::Refused {
            let route = self.plan.model(self.state).route();
            return self.fail_stage(format!("{route} refused to answer, or its provider's filter stopped the reply"));
        }
        if turn.calls.is_empty() && text.trim().is_empty() {
            return self.said_nothing(cut_off);
        }
        self.identify(&mut turn.calls);
        let has_calls = !turn.calls.is_empty();
        self.converse(Entry::new(Role::Assistant(turn), &text));
        self.record(Record::Replied { cut_off });
        if has_calls {
            return self.run_batch();
        }
        if cut_off && self.state.visit.cut_offs_in_a_row <= MAX_BAD_REPLIES {
            return self.remind(
                "Your reply hit the output limit. Give it again, whole and shorter, or split the work into steps.",
            );
        } else if cut_off {
            self.note(Note::ReplyTruncated);
        }
        let (nudge, max_nudges) = &self.planned().nudge;
        if self.state.visit.tool_calls == 0 && !cut_off && self.may_retry(Retry::Nudge, *max_nudges) {
            return self.remind(nudge);
        }
        self.end_stage();
    }

    fn said_nothing(&mut self, cut_off: bool) {
        if cut_off {
            self.note(Note::OutputCapRaised);
        } else if self.state.visit.answered {
            return self.end_stage();
        }
        if self.may_retry(Retry::EmptyReply, MAX_BAD_REPLIES) {
            return self.remind("Your reply was empty. Go on with the task, or say what you have found.");
        }
        let why = if cut_off { "reached its output limit before saying anything" } else { "gave an empty reply" };
        self.fail_stage(format!(
            "{} {why} {} times in a row",
            self.plan.model(self.state).route(),
            MAX_BAD_REPLIES + 1
        ));
    }

    /// Gives each call its tool's own name, and an id that no other call in view has.
    fn identify(&self, calls: &mut [ToolCall]) {
        let earlier =
            self.region(CONVERSATION).into_iter().flat_map(|region| region.entries()).flat_map(|entry| entry.calls());
        let mut in_reply = HashSet::new();
        let wanted: HashSet<&str> = calls.iter().map(|call| call.id.as_str()).collect();
        let taken: HashSet<&str> = earlier.map(|call| call.id.as_str()).filter(|id| wanted.contains(id)).collect();
        for (ordinal, call) in (self.state.tool_calls + 1..).zip(calls) {
            call.name = sendable(toolset::canonical(&call.name));
            if call.id.is_empty() || taken.contains(call.id.as_str()) || !in_reply.insert(call.id.clone()) {
                // Nine letters and digits is the one form that every server takes.
                call.id = format!("lev{ordinal:06}");
            }
        }
    }

    fn call_failed(&mut self, failure: Failure, estimate: usize) {
        let message = format!("{}: {}", self.plan.model(self.state).route(), failure.message);
        if let Cause::Overflow { window, prompt } = failure.cause {
            return match self.shrink_window(window, prompt, estimate) {
                Ok(()) => (),
                Err(why) => self.fail_stage(format!("{why} ({message})")),
            };
        }
        let Some((blocker, remedy)) = failure.cause.blocker() else { return self.fail_stage(message) };
        let outage = Outage { blocker, transient: failure.cause.is_transient(), message, remedy: remedy.to_owned() };
        let (earlier, candidates) =
            (&self.state.visit.outages, &self.state.start.stages[self.state.visit.stage].models);
        if earlier.len() + 1 >= candidates.len() {
            let all: Vec<&Outage> = earlier.iter().chain([&outage]).collect();
            let message = all.iter().map(|outage| outage.message.as_str()).collect::<Vec<_>>().join("; ");
            // If any one of them may come back by itself, trying later is worth it.
            let hopeful = all.iter().find(|outage| outage.transient).unwrap_or(&all[0]);
            return self.stop(Stop::Blocked(Outage { message, ..(*hopeful).clone() }));
        }
        self.note(Note::FailedOver(outage.clone()));
        self.log(format!("{}; going on with {}", outage.message, self.plan.model(self.state).route()));
        if let Err(why) = self.fit_window() {
            self.fail_stage(why);
        }
    }
}

/// A name that a model made up goes back in the history, where strict servers take only some characters.
fn sendable(name: &str) -> String {
    let name: String =
        name.chars().take(64).map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect();
    if name.is_empty() { "unnamed".to_owned() } else { name }
}
