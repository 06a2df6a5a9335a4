//! Findings: what a valid blueprint gets wrong, leaves unsaid, or will do unasked.

mod context;
mod flow;
mod models;
mod tools;

use serde::Serialize;

pub(super) use tools::check_read_path;

use super::{Blueprint, Extensions, Stage};
use crate::config::Config;
use crate::document::Remark;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Error,
    Warning,
    Note,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub code: &'static str,
    pub stage: Option<String>,
    pub line: Option<usize>,
    pub message: String,
    pub fix: Option<String>,
}

/// The machine that a blueprint is judged for.
pub struct Surroundings<'a> {
    /// `None` if it does not load; the findings that need it are then left out.
    pub config: Option<&'a Config>,
    pub extensions: &'a Extensions,
    /// Input names that the command line has other uses for.
    pub reserved_inputs: &'a [&'a str],
}

/// Errors first, then warnings, then notes.
pub fn findings(blueprint: &Blueprint, surroundings: &Surroundings) -> Vec<Finding> {
    let mut linter = Linter { blueprint, surroundings, stage: None, findings: Vec::new() };
    linter.remarks();
    linter.access();
    linter.seeds();
    linter.agent_output();
    linter.mime_types();
    let reached = blueprint.reachable(blueprint.entry_index(), |_| true);
    for (stage, reached) in blueprint.stages.iter().zip(reached) {
        linter.stage = Some(stage);
        linter.omissions(stage);
        linter.flow(stage, reached);
        linter.output(stage);
        linter.grants(stage);
        linter.permissions(stage);
        linter.people(stage);
        linter.layout(stage);
        linter.models(stage);
    }
    linter.stage = None;
    linter.required_regions();
    for needed in blueprint.unsupported(surroundings.extensions) {
        linter.stage = needed.stage;
        linter.error("unsupported-feature", needed.message(), "remove it to run the blueprint with this version");
    }
    linter.findings.sort_by_key(|finding| finding.severity);
    linter.findings
}

struct Linter<'a> {
    blueprint: &'a Blueprint,
    surroundings: &'a Surroundings<'a>,
    /// The stage that findings are filed under.
    stage: Option<&'a Stage>,
    findings: Vec<Finding>,
}

impl Linter<'_> {
    fn report(&mut self, severity: Severity, code: &'static str, message: String, fix: Option<String>) {
        let (stage, line) = self.stage.map(|stage| (stage.name.clone(), stage.line)).unzip();
        self.findings.push(Finding { severity, code, stage, line, message, fix });
    }

    fn error(&mut self, code: &'static str, message: impl Into<String>, fix: impl Into<String>) {
        self.report(Severity::Error, code, message.into(), Some(fix.into()));
    }

    fn warn(&mut self, code: &'static str, message: impl Into<String>, fix: impl Into<String>) {
        self.report(Severity::Warning, code, message.into(), Some(fix.into()));
    }

    fn note(&mut self, code: &'static str, message: impl Into<String>) {
        self.report(Severity::Note, code, message.into(), None);
    }

    fn remarks(&mut self) {
        for (remark, problem) in &self.blueprint.remarks {
            let (severity, code) = match remark {
                Remark::NoEffect => (Severity::Warning, "key-has-no-effect"),
                Remark::Renamed => (Severity::Note, "renamed-key"),
                Remark::Superseded => (Severity::Warning, "renamed-key-superseded"),
                Remark::SeedNotUnderstood => (Severity::Warning, "region-seed-not-understood"),
                Remark::AgentModelIgnored => (Severity::Warning, "agent-model-block-ignored"),
            };
            let name = problem.key.strip_prefix("stages.").and_then(|rest| rest.split('.').next());
            self.findings.push(Finding {
                severity,
                code,
                stage: name.and_then(|name| self.blueprint.stage(name)).map(|stage| stage.name.clone()),
                line: Some(problem.line),
                message: format!("`{}`: {}", problem.key, problem.message),
                fix: Some(problem.fix.clone()),
            });
        }
    }
}
