//! The tool calls of one reply. Each is judged, run and stored before the next is looked at, so
//! effects follow call order and at most one is ever in doubt.

use serde_json::json;

use super::Draft;
use super::reply::MAX_BAD_REPLIES;
use crate::context::ToolCall;
use crate::policy::Permission;
use crate::run::record::*;
use crate::run::request::Window;
use crate::run::{Plan, State, ToolOutput};
use crate::toolset::{Action, Effect, Tool};

impl Draft<'_> {
    pub(super) fn current_call(&self) -> Option<ToolCall> {
        self.state.batch.as_ref()?.current().cloned()
    }

    /// Works through the calls until one has to wait for the machine or for a person.
    pub(super) fn run_batch(&mut self) {
        while let Some(call) = self.current_call() {
            let Some(output) = self.attempt(&call) else { return };
            self.finish_call(&call, output);
        }
        self.after_batch();
    }

    pub(super) fn tool_ran(&mut self, output: ToolOutput) {
        if let Some(call) = self.current_call() {
            self.finish_call(&call, output);
        }
        self.run_batch();
    }

    pub(super) fn resume_batch(&mut self) {
        let was_started = self.state.batch.as_ref().is_some_and(|batch| batch.in_doubt);
        match self.current_call().and_then(|call| Tool::named(&call.name)) {
            Some(Tool::Shell) if was_started => self.tool_ran(ToolOutput::interrupted()),
            // Its step is performed again: a read is harmless, and a write first looks at what its file shows.
            Some(tool) if was_started && !tool.asks_a_person() => {}
            _ => self.run_batch(),
        }
    }

    /// The call's result, or `None` if that has to come from outside.
    fn attempt(&mut self, call: &ToolCall) -> Option<ToolOutput> {
        let action = match self.understand(call) {
            Ok((tool, action)) => self.permit(tool, &action, call)?.map(|()| action),
            Err(refusal) => Err(refusal),
        };
        if !self.state.batch.as_ref()?.started && !matches!(action, Ok(Action::Effect(Effect::Shell { .. }))) {
            let written = match &action {
                Ok(Action::Effect(effect)) => effect.written_path(),
                _ => None,
            };
            self.record(Record::ToolStarted(written.map(|path| self.env.stamp(path))));
        }
        match action {
            Err(refusal) => Some(refusal),
            Ok(Action::Effect(_)) => None,
            Ok(Action::Memo(memo)) => Some(self.memo(memo)),
            Ok(Action::Question(question)) => self.question(question),
            Ok(Action::RuntimeInfo) => Some(ToolOutput::ok(runtime_info(self.state, self.plan))),
            Ok(Action::Submit(submission)) => self.submit(submission),
            Ok(Action::Agent(call)) => self.delegate(call),
            Ok(Action::Split(split)) => self.fan_out(split, call),
        }
    }

    fn understand(&self, call: &ToolCall) -> Result<(Tool, Action), ToolOutput> {
        let offered = &self.planned().tools;
        // An answer that was given is delivered, even if `--yolo` has withdrawn its tool since.
        let is_answered = self.state.question.as_ref().is_some_and(|question| question.answer.is_some());
        let Some(tool) = Tool::named(&call.name).filter(|tool| offered.contains(tool) || is_answered) else {
            let names: Vec<&str> = offered.iter().map(|tool| tool.name()).collect();
            let instead = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
            return Err(ToolOutput::refused(
                "unavailable",
                format!("`{}` is not a tool of this stage. Its tools: {instead}", call.name),
            ));
        };
        if self.is_cut_off(call) {
            let advice = if tool == Tool::WriteFile {
                "Write the file in parts, using append"
            } else {
                "Split it into smaller calls"
            };
            let received = call.parsed_arguments()["_raw"].as_str().map_or(0, str::len);
            return Err(ToolOutput::error(format!(
                "The output limit cut this call off after {received} bytes, so it was not run. {advice}."
            )));
        }
        if call.malformed {
            return Err(ToolOutput::error(format!("invalid arguments for '{tool}': they are not a JSON object")));
        }
        Action::parse(tool, call.parsed_arguments()).map(|action| (tool, action)).map_err(ToolOutput::error)
    }

    /// A reply's last call is where a cut falls. One cut before its first byte looks like a call without arguments.
    fn is_cut_off(&self, call: &ToolCall) -> bool {
        let is_last =
            |batch: &&crate::run::state::Batch| batch.turn.calls().last().is_some_and(|last| last.id == call.id);
        self.state.batch.as_ref().filter(is_last).is_some_and(|batch| batch.cut_off)
            && (call.malformed || call.arguments.escaped() == "{}")
    }

    /// `None` while a person is being asked.
    fn permit(&mut self, tool: Tool, action: &Action, call: &ToolCall) -> Option<Result<(), ToolOutput>> {
        if let Action::Effect(effect) = action
            && let Some(why) = self.plan.write_limits.refusal(effect.written_bytes(), self.state.bytes_written)
        {
            return Some(Err(ToolOutput::refused("denied", why)));
        }
        let safe = &self.plan.safe_commands;
        let (key, is_safe) = match action {
            Action::Effect(Effect::Shell { command }) => {
                (format!("shell:{command}"), safe.cover(command, &|path| self.env.is_readable(path)))
            }
            _ => (tool.name().to_owned(), false),
        };
        let state = &*self.state;
        let is_cleared = is_safe
            || safe.tools.iter().any(|name| Tool::named(name) == Some(tool))
            || state.batch.as_ref()?.approved
            || state.run_grants.contains(&key)
            || state.stage_grants.contains(&key);
        // A person's refusal stands, even if the terms have been loosened since.
        let is_answered = state.question.as_ref().is_some_and(|question| question.answer.is_some());
        let awaits_approval = state.question.as_ref().is_some_and(|question| question.interaction.tool_name.is_some());
        let verdict = match self.plan.permission(state.visit.stage, tool) {
            Permission::Deny => {
                Err(format!("`{tool}` is set to `deny` under `tool_permissions`, in config.toml or the blueprint"))
            }
            _ if awaits_approval && is_answered => return self.seek_approval(tool, call, key),
            Permission::Ask if !is_cleared => return self.seek_approval(tool, call, key),
            Permission::Ask | Permission::Allow => Ok(()),
        };
        if awaits_approval {
            self.record(Record::Settled);
        }
        Some(verdict.map_err(|why| ToolOutput::refused("denied", why)))
    }

    fn finish_call(&mut self, call: &ToolCall, output: ToolOutput) {
        let (ok, was_denied) = (!output.failed, output.failed && output.text.starts_with("[denied]"));
        let (tool, fell_short) = (Tool::named(&call.name), output.fell_short);
        if self.state.question.is_some() {
            self.record(Record::Settled);
        }
        self.store_result(call, output);
        self.record(Record::ToolFinished { ok, fell_short });

        let gates = self.stage().edges().iter().filter_map(|edge| edge.gate.as_ref());
        let counts_for_gate =
            gates.flat_map(|gate| &gate.tools).any(|name| tool.is_some() && Tool::named(name) == tool);
        let path = tool
            .filter(|tool| tool.modifies_files())
            .and_then(|_| Some(self.plain_path(call.parsed_arguments()["path"].as_str()?)));
        if let Some(path) = &path {
            self.note(Note::Edited(path.clone()));
        }
        // A refusal passes the gate too: the stage tried, and sending it back would not change the answer.
        if (path.is_some() || counts_for_gate) && (ok && !fell_short || was_denied) {
            self.note(Note::Modified(path.filter(|_| ok)));
        }
        if ok
            && self.plan.write_limits.per_run.is_some()
            && let Ok((_, Action::Effect(effect))) = self.understand(call)
            && effect.written_bytes() > 0
        {
            self.note(Note::Wrote(effect.written_bytes()));
        }
        self.notice_repetition(call, tool);
    }

    fn notice_repetition(&mut self, call: &ToolCall, tool: Option<Tool>) {
        let Some(limits) = self.plan.blueprint.repetition else { return };
        let signature = crc32fast::hash(format!("{} {}", call.name, call.parsed_arguments()).as_bytes());
        let changes_things =
            tool.is_some_and(|tool| (Tool::WriteFile..=Tool::ContextDelete).contains(&tool) && !tool.only_reads());
        let only_reads = tool.is_some_and(Tool::only_reads);
        self.note(Note::Repeated { signature, changes_things, only_reads });
        let (times, streak) = (self.state.repeats.get(&signature).copied().unwrap_or(0), self.state.read_streak);
        if times >= limits.max_repeat_calls.max(2) {
            self.tell(&format!(
                "You have made this same {} call {times} times. Use what it gave you, or try something else.",
                call.name
            ));
        } else if only_reads && streak.checked_rem(limits.max_readonly_streak) == Some(0) {
            self.tell(&format!("You have only read for {streak} calls. Act on what you have learned."));
        }
    }

    fn after_batch(&mut self) {
        let Some(batch) = &self.state.batch else { return };
        let was_cut = batch.turn.calls().last().is_some_and(|call| self.is_cut_off(call));
        if was_cut && self.state.visit.cut_offs_in_a_row > MAX_BAD_REPLIES {
            return self
                .fail_stage(format!("the output limit cut off a tool call {} times in a row", MAX_BAD_REPLIES + 1));
        }
        match self.state.visit.merged.clone().filter(|_| {
            self.stage().fan_out.is_some() && batch.turn.calls().iter().any(|call| call.name == Tool::FanOut.name())
        }) {
            Some(Err(why)) => return self.fail_stage(why),
            Some(Ok(())) if self.go_to_merge() => return,
            Some(Ok(())) => return self.end_stage(),
            None => {}
        }
        let Some(batch) = &self.state.batch else { return };
        // After a failure in the same reply the model may want to change its answer, so it gets its turn.
        if batch.submitted && !batch.any_failed && self.ends_at_submission() {
            return self.end_stage();
        }
        match self.refused_too_often() {
            Some(why) => self.fail_stage(why),
            None => self.prepare_turn(),
        }
    }
}

pub fn runtime_info(state: &State, plan: &Plan) -> String {
    let (planned, model, window) = (&plan.stages[state.visit.stage], plan.model(state), Window::of(state, plan));
    let unattended = state.terms.yolo || state.terms.refuse_questions;
    let info = json!({
        "leviath_version": env!("CARGO_PKG_VERSION"),
        "run_id": state.id(),
        "agent": state.start.agent_name,
        "working_directory": state.start.workdir,
        "stage": {
            "name": state.stage_name(),
            "index": state.visit.stage,
            "of": state.stages.len(),
            "iterations": state.visit.replies,
            "max_iterations": planned.max_iterations,
            "iterations_remaining": planned.max_iterations.map(|max| max.saturating_sub(state.visit.replies)),
        },
        "total_iterations": state.turns,
        "provider": model.provider,
        "model": model.id,
        "context": { "used_tokens": window.spent, "window_tokens": window.size, "remaining_tokens": window.size.saturating_sub(window.spent) },
        "available_tools": planned.tools,
        "unattended": unattended,
        "interaction": if unattended { "Nobody is there to answer questions." } else { "A question stops the run until a person answers." },
    });
    format!("{info:#}")
}
