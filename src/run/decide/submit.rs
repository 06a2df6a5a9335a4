//! `submit_output`: the checks that an answer passes before it becomes the run's.

use super::Draft;
use crate::blueprint::{Condition, Mode};
use crate::context::{FINAL_OUTPUT, Role};
use crate::run::ToolOutput;
use crate::run::record::*;
use crate::toolset::{Action, Submission, Tool};

const MAX_BYTES: usize = 256 << 10;

/// Repairs that one visit may be asked for.
const MAX_REPAIRS: usize = 5;

impl Draft<'_> {
    /// `None` while its files are being collected.
    pub(super) fn submit(&mut self, submission: Submission) -> Option<ToolOutput> {
        let verdict = self.check_content(&submission.content);
        if verdict.is_ok() && submission.artifacts.is_some_and(|artifacts| !artifacts.is_empty()) {
            return None;
        }
        Some(self.conclude(submission.content, verdict.map(|()| Vec::new())))
    }

    pub(super) fn collected(&mut self, artifacts: Result<Vec<Artifact>, String>) {
        let arguments = self.state.batch.as_ref().and_then(|batch| batch.current()).map(|call| call.parsed_arguments());
        if let Some(Ok(Action::Submit(submission))) =
            arguments.map(|arguments| Action::parse(Tool::SubmitOutput, arguments))
        {
            let output = self.conclude(submission.content, artifacts);
            self.tool_ran(output);
        }
    }

    fn check_content(&self, content: &str) -> Result<(), String> {
        if content.trim().is_empty() {
            return Err("the content is blank".to_owned());
        }
        if self.plan.blueprint.stages.iter().any(|stage| stage.name.eq_ignore_ascii_case(content.trim())) {
            return Err("the content is only the name of a stage; submit the answer itself".to_owned());
        }
        if content.len() > MAX_BYTES {
            return Err(format!(
                "the content is {} bytes, and the limit is {MAX_BYTES}; hand the bulk back as an artifact",
                content.len()
            ));
        }
        self.planned().output.check(content)
    }

    /// An earlier stage's output stands in for one that a later stage owed only if it has that stage's shape.
    pub(super) fn stale_output(&self) -> Option<String> {
        let output = self.state.output.as_ref()?;
        let mut owing =
            self.state.entered_since_output.iter().filter(|&&index| self.plan.blueprint.stages[index].require_output);
        owing.find_map(|&index| {
            let why = self.plan.stages[index]
                .output
                .check(&output.content)
                .and_then(|()| self.check_artifacts(index, &output.artifacts))
                .err()?;
            Some(format!(
                "stage `{}` submitted no output, and that of `{}` does not fit it: {why}",
                self.plan.blueprint.stages[index].name, output.stage
            ))
        })
    }

    fn check_artifacts(&self, stage: usize, artifacts: &[Artifact]) -> Result<(), String> {
        self.plan.stages[stage].output.artifacts.iter().flatten().try_for_each(|declared| {
            let (name, wanted) = (&declared.name, &declared.mime_type);
            match artifacts.iter().find(|artifact| artifact.name == *name) {
                Some(given) if !wanted.overlaps(&given.mime_type) => {
                    Err(format!("artifact `{name}` must be {wanted}, not {}", given.mime_type))
                }
                None if declared.required => Err(format!("the required artifact `{name}` ({wanted}) is missing")),
                _ => Ok(()),
            }
        })
    }

    fn conclude(&mut self, content: String, artifacts: Result<Vec<Artifact>, String>) -> ToolOutput {
        let artifacts = match artifacts
            .and_then(|artifacts| self.check_artifacts(self.state.visit.stage, &artifacts).map(|()| artifacts))
        {
            Ok(artifacts) => artifacts,
            Err(why) => {
                self.note(Note::Retried(Retry::RefusedOutput));
                return ToolOutput::error(format!("The output was not accepted: {why}"));
            }
        };
        let listed: String =
            artifacts.iter().map(|artifact| format!("\n[artifact {}: {}]", artifact.name, artifact.path)).collect();
        self.edit(FINAL_OUTPUT, |region| region.rewrite_cut(&format!("{content}{listed}")));
        self.touch(FINAL_OUTPUT);
        self.record(Record::Submitted(Box::new(Output {
            content,
            format: self.planned().output.format.clone(),
            stage: self.stage().name.clone(),
            submitted_at: self.decision.at / 1000,
            truncated: false,
            artifacts,
        })));
        ToolOutput::ok("[ok] the output is recorded")
    }

    /// Whether the answer is all that the stage is for, so that another call would only hear "done".
    pub(super) fn ends_at_submission(&self) -> bool {
        let stage = self.stage();
        let edges = stage.edges_on(Condition::Normal).count();
        stage.mode() == Mode::Output && (edges == 0 || edges == 1 && !stage.allow_complete)
    }

    pub(super) fn refused_too_often(&self) -> Option<String> {
        let refusals = self.state.visit.retries(Retry::RefusedOutput);
        (refusals > MAX_REPAIRS && !self.state.visit.submitted).then(|| {
            let last =
                self.state.newest_message().filter(|entry| matches!(entry.role, Role::Result { is_error: true, .. }));
            let why =
                last.map_or(String::new(), |entry| format!(": {}", entry.text.decode().trim_start_matches("[error] ")));
            format!("its output was refused {refusals} times{why}")
        })
    }
}
