//! How a stage ends, and which edge it leaves by.

use super::Draft;
use crate::blueprint::{Condition, Edge, Gate};
use crate::context::{CONVERSATION, Entry, Role, Turn, prompt};
use crate::run::record::*;
use crate::run::{request, title};
use crate::toolset::Tool;

const MAX_REMINDERS: usize = 3;

/// Error edges can form a circle in which no model ever replies.
const MAX_FAILURES_IN_A_ROW: usize = 8;

const SUBMIT: &str = "This stage ends only with a call to submit_output. Call it with your final answer.";

const ERROR_REPORT: &str = "error_report";

impl<'a> Draft<'a> {
    /// The model has said that it is done.
    pub(super) fn end_stage(&mut self) {
        let stage = self.stage();
        if self.state.stop == Some(Stop::Paused) {
            return self.wait_for(Phase::Held { finishing: false });
        }
        // A message that came during the last reply gets an answer too.
        if self.state.has_mail() && self.planned().max_iterations.is_none_or(|max| self.state.visit.replies < max) {
            return self.prepare_turn();
        }
        if self.must_join() {
            return;
        }
        let is_input = |name: &str| self.plan.blueprint.inputs().any(|(_, input)| input.name() == name);
        let layout =
            self.plan.blueprint.layout_of(stage).iter().filter(|region| region.required && stage.can_write_context());
        let unfilled: Vec<_> =
            layout.filter(|region| self.is_empty(region.name()) && !is_input(region.name())).collect();
        if !unfilled.is_empty() && self.may_retry(Retry::RequiredRegions, stage.max_revisits.unwrap_or(MAX_REMINDERS)) {
            for region in unfilled {
                let message = region
                    .required_message
                    .as_deref()
                    .unwrap_or("Region `{region}` is still empty. Write to it before you finish.");
                self.tell(&message.replace("{region}", region.name()));
            }
            return self.prepare_turn();
        }
        if stage.require_output && !self.state.visit.submitted {
            if self.may_retry(Retry::MissingOutput, MAX_REMINDERS) {
                return self.remind(SUBMIT);
            }
            self.note(Note::OutputForced);
        }
        unfilled.iter().for_each(|region| self.note(Note::RegionAbandoned(region.name().to_owned())));
        if let Some(fan_out) = stage.fan_out.as_ref().filter(|_| self.state.visit.merged.is_none()) {
            if self.too_deep().is_none() && self.may_retry(Retry::Split, fan_out.max_attempts) {
                return self
                    .remind("This stage ends with a call to fan_out. Call it with the work items, or with none.");
            }
            self.note(Note::SplitDegraded);
            self.file_report(&Report {
                region: ERROR_REPORT.into(),
                text: format!("Stage `{}` never split its work, so no worker ran.", stage.name),
            });
            if self.go_to_merge() {
                return;
            }
        }
        self.review(false);
    }

    pub(super) fn out_of_iterations(&mut self) {
        if self.must_join() {
            return;
        }
        self.note(Note::IterationCapHit);
        let text = format!(
            "Stage `{}` used all its {} iterations before it finished.",
            self.stage().name,
            self.state.visit.replies
        );
        self.log(&text);
        let report = Report { region: ERROR_REPORT.into(), text };
        match self.first_open(&[Condition::MaxIterations]) {
            Some(edge) => self.cross(edge, Some(report)),
            None => {
                self.file_report(&report);
                if !self.go_to_merge() {
                    self.review(false);
                }
            }
        }
    }

    pub(super) fn fail_stage(&mut self, why: String) {
        self.note(Note::StageFailed);
        self.escape([Condition::Error, Condition::DeadEnd], format!("stage `{}` failed: {why}", self.stage().name));
    }

    fn escape(&mut self, conditions: [Condition; 2], text: String) {
        match self.first_open(&conditions).filter(|_| self.state.failures_in_a_row <= MAX_FAILURES_IN_A_ROW) {
            Some(edge) => {
                self.log(&text);
                self.cross(edge, Some(Report { region: ERROR_REPORT.into(), text }));
            }
            None => self.stop(Stop::Failed(text)),
        }
    }

    fn first_open(&self, conditions: &[Condition]) -> Option<&'a Edge> {
        conditions.iter().find_map(|condition| self.plan.open_edges(self.state, *condition).first().copied())
    }

    pub(super) fn choose_next(&mut self) {
        let stage = self.stage();
        if stage.transitions.is_none() {
            return match self.plan.blueprint.stages.get(self.state.visit.stage + 1) {
                Some(next) => self.cross(&Edge::plain(&next.name), None),
                None => self.finish(),
            };
        }
        match self.plan.open_edges(self.state, Condition::Normal)[..] {
            [] if stage.edges_on(Condition::Normal).next().is_none() => self.finish(),
            [] => {
                let text = format!(
                    "stage `{}` is at a dead end: every stage it leads to has used its `max_revisits`",
                    stage.name
                );
                self.escape([Condition::DeadEnd, Condition::Error], text);
            }
            [only] if !stage.allow_complete && self.state.visit.capped => self.cross(only, None),
            [only] if !stage.allow_complete => self.pass_gate(only),
            _ => match self.fit_window() {
                Ok(()) => self.wait_for(Phase::Routing { insistent: false }),
                Err(why) => self.fail_stage(why),
            },
        }
    }

    pub(super) fn routed(&mut self, reply: &str, insistent: bool) {
        let (stage, edges) = (self.stage(), self.plan.open_edges(self.state, Condition::Normal));
        let mut names: Vec<&str> = edges.iter().map(|edge| edge.target.as_str()).collect();
        names.extend(stage.allow_complete.then_some("DONE"));
        let chosen = match choice_in(reply, &names) {
            Some(index) => index,
            None if !insistent => return self.wait_for(Phase::Routing { insistent: true }),
            None => {
                let fallback = if stage.allow_complete { names.len() - 1 } else { 0 };
                self.log(format!(
                    "stage `{}` named no next stage when asked twice; taking {}",
                    stage.name, names[fallback]
                ));
                fallback
            }
        };
        self.converse(Entry::new(Role::User, &request::routing_question(self.state, self.plan, insistent)));
        self.converse(Entry::new(Role::Assistant(Turn::default()), names[chosen]));
        match edges.get(chosen) {
            Some(edge) => self.pass_gate(edge),
            None => self.finish(),
        }
    }

    fn pass_gate(&mut self, edge: &Edge) {
        if let Some((gate, unmet)) = edge.gate.as_ref().and_then(|gate| Some((gate, self.unmet(gate)?))) {
            if !self.state.visit.capped && self.may_retry(Retry::Gate, gate.max_attempts) {
                return self.remind(
                    &gate
                        .message
                        .clone()
                        .unwrap_or_else(|| format!("You cannot move on to `{}` yet: {unmet}.", edge.target)),
                );
            }
            self.note(Note::GateForced);
            self.log(format!("the gate to `{}` gave way although {unmet}", edge.target));
        }
        self.cross(edge, None);
    }

    fn unmet(&self, gate: &Gate) -> Option<String> {
        let visit = &self.state.visit;
        let entries = |name: &str| self.region(name).map_or(0, |region| region.len());
        if let Some(name) =
            gate.region_updated.as_ref().filter(|name| *name != CONVERSATION && !visit.touched.contains(*name))
        {
            return Some(format!("region `{name}` has not been updated in this stage"));
        }
        if let Some((name, at_least)) =
            gate.region_entries.as_ref().filter(|(name, at_least)| entries(name) < *at_least)
        {
            return Some(format!("region `{name}` has {} of the {at_least} entries it needs", entries(name)));
        }
        let checklist = gate.no_open_items.as_ref().and_then(|name| self.region(name));
        let open: Vec<String> =
            checklist.iter().flat_map(|region| region.open_items()).map(|item| prompt::transcribe(item)).collect();
        if !open.is_empty() {
            return Some(format!("these items are open: {}", open.join("; ")));
        }
        if let Some(name) = gate.regions.iter().find(|name| self.is_empty(name)) {
            return Some(format!("region `{name}` is empty"));
        }
        let is_modified = visit.modified || gate.region.as_ref().is_some_and(|name| !self.is_empty(name));
        (gate.modifications && !is_modified).then(|| "no file has been changed with write_file or edit_file".to_owned())
    }

    pub(super) fn finish(&mut self) {
        if self.state.stop == Some(Stop::Paused) {
            return self.wait_for(Phase::Held { finishing: true });
        }
        if self.plan.owes_output && self.state.output.is_none() {
            let can_submit = self.planned().tools.contains(&Tool::SubmitOutput) && !self.state.visit.capped;
            if can_submit && self.may_retry(Retry::MissingOutput, MAX_REMINDERS) {
                return self.remind(SUBMIT);
            }
            let why = if self.state.visit.capped { "ran out of iterations" } else { "ended the run" };
            return self.stop(Stop::Failed(format!(
                "stage `{}` {why} without the required output being submitted",
                self.stage().name
            )));
        }
        if !self.state.inbox.is_empty() {
            self.note(Note::MessagesLost);
        }
        self.stop(self.stale_output().map_or(Stop::Complete, Stop::Failed));
    }
}

/// The first of `names` on the reply's first line, or on its last if that is short.
fn choice_in(reply: &str, names: &[&str]) -> Option<usize> {
    let lines: Vec<&str> =
        title::without_reasoning(reply).lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let words = |line: &str| -> Vec<String> {
        let words =
            line.split(|c: char| !c.is_alphanumeric() && c != '_' && c != '-').map(|word| word.trim_matches('-'));
        words.filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
    };
    let (first, last) = (words(lines.first()?), words(lines.last()?));
    // A stage's name may itself be several words.
    let spelled: Vec<Vec<String>> = names.iter().map(|name| words(name)).collect();
    let find = |line: &[String]| {
        let starts = |at: usize| {
            (0..names.len())
                .filter(|&index| !spelled[index].is_empty() && line[at..].starts_with(&spelled[index]))
                .min_by_key(|&index| std::cmp::Reverse(spelled[index].len()))
        };
        (0..line.len()).find_map(starts)
    };
    find(&first).or_else(|| find(&last).filter(|_| last.len() <= 3))
}

#[cfg(test)]
mod tests {
    use super::choice_in;

    #[test]
    fn the_route_is_read_from_the_first_line_or_a_short_last_one() {
        let check = |reply| choice_in(reply, &["fix", "deep_review", "fix up", "DONE"]);
        assert_eq!(check("**Deep_Review**, then fix"), Some(1));
        assert_eq!(check("- fix up"), Some(2));
        assert_eq!(check("Let me think.\nWe could fix it.\n\nAnswer: done."), Some(3));
        assert_eq!(check("<think>fix?</think>deep_review"), Some(1));
        assert_eq!(check("Hm.\nI would not say that we are done"), None);
        assert_eq!(check("prefix fixed"), None);
        assert_eq!(check(""), None);
    }
}
