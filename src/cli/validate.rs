//! `lev validate`.

use serde::Serialize;

use super::args::{Args, find_command};
use super::table::{DENY_WARNINGS, GLOBAL, GRAPH, JSON, WIDTH};
use super::{graph, out};
use crate::blueprint::Blueprint;
use crate::blueprint::lint::{self, Finding, Severity, Surroundings};
use crate::blueprint::source::Source;
use crate::config::install::Paths;
use crate::error::{Error, Result};
use crate::{text, world};

#[derive(Default, Serialize)]
struct Verdict<'a> {
    valid: bool,
    blueprint: Option<Summary<'a>>,
    error: Option<String>,
    findings: &'a [Finding],
    errors: usize,
    warnings: usize,
    notes: usize,
}

#[derive(Serialize)]
struct Summary<'a> {
    name: &'a str,
    version: &'a str,
    description: &'a str,
    entry_stage: Option<&'a str>,
    stages: Vec<&'a str>,
    accepts_task: bool,
    inputs: Vec<Input<'a>>,
}

#[derive(Serialize)]
struct Input<'a> {
    key: &'a str,
    region: &'a str,
    required: bool,
}

pub fn validate(args: &Args) -> Result<u8> {
    let width = args.count(&WIDTH)?;
    if width.is_some() && !args.has(&GRAPH) {
        return Err(Error::usage("--width needs --graph"));
    }
    let paths = Paths::from_environment().ok();
    let config = paths.as_ref().and_then(|paths| {
        let config = paths
            .load_config()
            .inspect_err(|error| out::note(&format!("warning: the checks that need the config are left out: {error}")))
            .ok()?;
        config.complaints(&paths.config).for_each(|complaint| out::note(&format!("warning: {complaint}")));
        Some(config)
    });
    let found = Source::find(args.operand(0).unwrap_or("."), Some("".as_ref()), paths.as_ref(), config.as_ref());
    let (blueprint, source) = match found.and_then(|source| Ok((source.load()?, source))) {
        Err(error) if args.has(&JSON) => {
            out::json(&Verdict { error: Some(error.to_string()), errors: 1, ..Verdict::default() })?;
            return Err(error);
        }
        loaded => loaded?,
    };
    let reserved: Vec<&str> =
        find_command("run")?.flags().chain(GLOBAL.iter().copied()).map(|flag| flag.long).collect();
    let extensions = source.extensions(paths.as_ref(), config.as_ref());
    let findings = lint::findings(
        &blueprint,
        &Surroundings { config: config.as_ref(), extensions: &extensions, reserved_inputs: &reserved },
    );
    let [errors, warnings, notes] = [Severity::Error, Severity::Warning, Severity::Note]
        .map(|severity| findings.iter().filter(|finding| finding.severity == severity).count());
    let valid = errors == 0 && (warnings == 0 || !args.has(&DENY_WARNINGS));
    let verdict = Verdict {
        valid,
        blueprint: Some(summary(&blueprint)),
        error: None,
        findings: &findings,
        errors,
        warnings,
        notes,
    };
    if args.has(&JSON) {
        out::json(&verdict)?;
    } else {
        let drawing = args.has(&GRAPH).then(|| graph::draw(&blueprint, width.unwrap_or(120)));
        out::line(&describe(&blueprint, &source, drawing, &verdict))?;
    }
    if valid { Ok(0) } else { Err(Error::failure(format!("{} did not pass validation", source.label()))) }
}

fn summary(blueprint: &Blueprint) -> Summary<'_> {
    Summary {
        name: &blueprint.name,
        version: &blueprint.version,
        description: &blueprint.description,
        entry_stage: blueprint.entry_stage.as_deref(),
        stages: blueprint.stages.iter().map(|stage| stage.name.as_str()).collect(),
        accepts_task: blueprint.accepts_task(),
        inputs: blueprint
            .inputs()
            .map(|(key, region)| Input { key, region: region.name(), required: region.required })
            .collect(),
    }
}

fn describe(blueprint: &Blueprint, source: &Source, drawing: Option<String>, verdict: &Verdict) -> String {
    let (stages, regions) =
        (text::count(blueprint.stages.len(), "stage"), text::count(blueprint.regions.len(), "region"));
    let mut lines = vec![format!("{} {}: {stages}, {regions} ({})", blueprint.name, blueprint.version, source.label())];
    lines.extend(
        blueprint
            .inputs()
            .map(|(key, region)| format!("  input --{key}{}", if region.required { " (required)" } else { "" })),
    );
    for dependency in &blueprint.dependencies {
        let state = world::unmet_dependency(dependency, ".".as_ref())
            .map_or("met".to_owned(), |remedy| format!("unmet: {remedy}"));
        lines.push(format!("  needs {}: {state}", dependency.name));
    }
    lines.extend(drawing.map(|drawing| format!("\n{drawing}\n")));
    for finding in verdict.findings {
        let level = match finding.severity {
            Severity::Error => "ERR ",
            Severity::Warning => "WARN",
            Severity::Note => "NOTE",
        };
        let stage = finding.stage.as_ref().map_or(String::new(), |stage| format!("stage '{stage}': "));
        let line = finding.line.map_or(String::new(), |line| format!(" (line {line})"));
        lines.push(format!("{level} {stage}{}{line} [{}]", finding.message, finding.code));
        lines.extend(finding.fix.iter().map(|fix| format!("     fix: {fix}")));
    }
    let counts = [(verdict.errors, "error"), (verdict.warnings, "warning"), (verdict.notes, "note")]
        .map(|(count, noun)| text::count(count, noun));
    lines.push(format!("{}: {}", if verdict.valid { "valid" } else { "not valid" }, counts.join(", ")));
    lines.join("\n")
}
