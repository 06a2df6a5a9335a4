//! Findings about how a run moves through its stages and reaches an answer.

use super::Linter;
use crate::blueprint::{Condition, Edge, Mode, Stage};

impl Linter<'_> {
    pub(super) fn omissions(&mut self, stage: &Stage) {
        if stage.declared_mode.is_none() {
            self.warn("stage-missing-mode", "no `mode` is set, so it is `autonomous`", "add `mode = \"autonomous\"`");
        }
        if stage.model.models.is_empty() {
            let fix = "add `model = { models = [\"claude-sonnet-5\"] }`";
            self.warn("stage-missing-model", "no model is named, so it runs on the user's default", fix);
        }
        if stage.max_iterations.is_none() && stage.mode() != Mode::FanOut {
            let message = "no `max_iterations` is set, so the user's default (50) bounds its cost";
            self.warn("stage-missing-max-iterations", message, "add `max_iterations`");
        }
    }

    pub(super) fn flow(&mut self, stage: &Stage, reached: bool) {
        let blueprint = self.blueprint;
        if !reached {
            if stage.mode() == Mode::Output {
                self.error("output-unreachable", "no run can get to this output stage", "add an edge to it");
            }
            self.warn(
                "unreachable-stage",
                "nothing leads here from the entry stage",
                "add an edge to it, or remove it",
            );
        }
        let target = |edge: &Edge| blueprint.stage(&edge.target);
        let leads_back =
            |other: &&Stage| other.name != stage.name && other.edges().iter().any(|edge| edge.target == stage.name);
        if stage.max_revisits.is_none()
            && let Some(other) = stage.edges().iter().filter_map(target).find(leads_back)
        {
            let message = format!("it and `{}` lead to each other, and it can be entered without limit", other.name);
            self.warn("cycle-without-max-revisits", message, "set `max_revisits`");
        }
        let can_close = |edge: &Edge| target(edge).is_some_and(|target| target.max_revisits.is_some());
        let mut escapes = stage.edges_on(Condition::DeadEnd).chain(stage.edges_on(Condition::Error));
        let mut normal = stage.edges_on(Condition::Normal).peekable();
        if normal.peek().is_some() && normal.all(can_close) && escapes.clone().all(can_close) {
            let message = "every stage it leads to has `max_revisits`; once they are spent the run fails here";
            self.warn("dead-end-possible", message, "add a `condition = \"dead_end\"` edge to a stage without a limit");
        }
        let Some(fan_out) = &stage.fan_out else { return };
        if fan_out.fails_together && escapes.next().is_none() {
            self.warn(
                "fanout-no-escape",
                "one failed worker fails the whole run",
                "add a `condition = \"error\"` edge",
            );
        }
        if fan_out.worker_stage().is_some() && !blueprint.accepts_task() {
            let fix = "add a region with `seed = \"task\"`";
            self.error(
                "fanout-worker-task-unheld",
                "a worker gets its item as its task, and no region takes a task",
                fix,
            );
        }
    }

    pub(super) fn agent_output(&mut self) {
        if self.blueprint.output.is_some() && !self.blueprint.stages.iter().any(|stage| stage.require_output) {
            self.warn(
                "output-shape-not-required",
                "`[agent]` describes an output, and no stage has to submit one",
                "give the last stage `mode = \"output\"`",
            );
        }
    }

    pub(super) fn output(&mut self, stage: &Stage) {
        if stage.output.is_some() && !stage.require_output {
            let message = "it describes an output and may end without one";
            self.warn("output-shape-not-required", message, "set `require_output = true`");
        }
        if stage.mode() == Mode::Output && stage.can_modify_files() {
            let message = "an output stage that can edit files may keep working instead of answering";
            self.warn("output-stage-can-modify", message, "move `write_file` and `edit_file` to an earlier stage");
        }
        let has_output_stage = || self.blueprint.stages.iter().any(|other| other.mode() == Mode::Output);
        if stage.allow_complete && stage.mode() != Mode::Output && has_output_stage() {
            let message = "answering DONE here skips the output stage, and a run without its output fails";
            self.warn(
                "allow-complete-skips-output",
                message,
                "remove `allow_complete` and add an edge to the output stage",
            );
        }
    }
}
