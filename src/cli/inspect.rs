//! `lev result`, `lev stages` and `lev context`. Each reads the run's journal, never its views.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Serialize;

use super::args::Args;
use super::table::{ARTIFACT, FULL, JSON, RAW, REGIONS, VISITS};
use super::{out, runs};
use crate::context::prompt;
use crate::error::{Error, Result};
use crate::model::Totals;
use crate::run::view::{self, ContextView, Meta};
use crate::run::{Output, Record, State, Status};
use crate::text;

fn run_id(args: &Args) -> &str {
    args.operand(0).unwrap_or_default()
}

pub fn result(args: &Args) -> Result<u8> {
    let state = runs()?.load(run_id(args))?;
    let Some(output) = &state.output else {
        let why = view::error(&state).map_or(String::new(), |error| format!(": {error}"));
        let error =
            Error::failure(format!("run {} has submitted no output (it is {}{why})", state.id(), state.status()));
        return Err(if state.status() == Status::Complete {
            error.fix(format!("`lev resume {} --wait` prints its last reply", state.id()))
        } else {
            error
        });
    };
    if state.status() != Status::Complete {
        out::note(&format!("warning: the run is {}, so this may not be its final answer", state.status()));
    }
    if let Some(name) = args.value(&ARTIFACT) {
        print_artifact(&state, output, name)?;
    } else if args.has(&JSON) {
        out::json(output)?;
    } else if args.has(&RAW) {
        out::answer(&output.content)?;
    } else {
        let format = output.format.as_ref().map_or(String::new(), |format| format!(", {format}"));
        out::line(&format!("{} (stage {}{format})\n\n{}", state.id(), output.stage, output.content.trim_end()))?;
        for file in &output.artifacts {
            out::line(&format!(
                "artifact {}: {} ({}, {} bytes, sha256 {})",
                file.name, file.path, file.mime_type, file.size, file.sha256
            ))?;
        }
    }
    Ok(0)
}

fn print_artifact(state: &State, output: &Output, name: &str) -> Result<()> {
    let artifact = output.artifacts.iter().find(|artifact| artifact.name == name).ok_or_else(|| {
        Error::failure(format!("the output has no artifact `{name}`"))
            .fix(text::suggest(name, output.artifacts.iter().map(|artifact| artifact.name.as_str())))
    })?;
    let runs = runs()?;
    let mut path = runs.blob(state.id(), &artifact.sha256);
    // One too large to be copied into the run is still good if it has not changed.
    if !path.exists() {
        path = Path::new(&state.start.workdir).join(&artifact.path);
        let digest = File::open(&path)
            .and_then(|file| runs.add_blob(state.id(), file, false))
            .map_err(|cause| Error::file("read", &path, cause))?;
        if digest.0 != artifact.sha256 {
            return Err(Error::failure(format!(
                "{} has changed since it was submitted, and was too large to keep",
                path.display()
            )));
        }
    }
    let (mut file, mut buffer) =
        (File::open(&path).map_err(|cause| Error::file("read", &path, cause))?, vec![0; 64 << 10]);
    while let length @ 1.. = file.read(&mut buffer).map_err(|cause| Error::file("read", &path, cause))? {
        out::file(&buffer[..length])?;
    }
    Ok(())
}

pub fn stages(args: &Args) -> Result<u8> {
    let state = runs()?.load(run_id(args))?;
    let stages = view::stages(&state);
    if args.has(&JSON) {
        return out::json(&stages).map(|()| 0);
    }
    let row = |name: String, status: &str, totals: &Totals| {
        let counts = [totals.prompt_tokens, totals.completion_tokens, totals.cached_tokens, totals.cache_write_tokens];
        [name, status.to_owned()]
            .into_iter()
            .chain(counts.map(|count| count.to_string()))
            .chain([out::cost(totals)])
            .collect::<Vec<_>>()
    };
    let (mut rows, mut total) =
        (vec![out::header("STAGE,STATUS,PROMPT,OUTPUT,CACHE RD,CACHE WR,COST")], Totals::default());
    for stage in &stages {
        total.merge(stage.totals);
        rows.push(row(text::one_line(stage.name, 80), stage.status, stage.totals));
        if args.has(&VISITS) {
            rows.extend(
                stage.visits.iter().zip(1..).map(|(visit, number)| row(format!("  visit {number}"), "", visit.totals)),
            );
            rows.extend(
                (stage.visit_count > stage.visits.len())
                    .then(|| vec![format!("  +{} more", stage.visit_count - stage.visits.len())]),
            );
        }
        let peaks = stage.region_tokens.iter().filter(|(_, tokens)| args.has(&REGIONS) && **tokens > 0);
        rows.extend(peaks.map(|(name, tokens)| vec![format!("  {name}"), "peak".to_owned(), tokens.to_string()]));
    }
    rows.push(row("TOTAL".to_owned(), "", &total));
    out::line(&out::columns(rows, 2))?;
    if total.estimated_calls > 0 {
        out::line(&format!("Token counts are estimates for {}.", text::count(total.estimated_calls as usize, "call")))?;
    }
    Ok(0)
}

pub fn context(args: &Args) -> Result<u8> {
    #[derive(Serialize)]
    struct Snapshot<'a> {
        meta: Meta<'a>,
        context: ContextView<'a>,
        at: u64,
    }
    let (mut rows, mut printed) = (vec![out::header("STAGE,TURN,TOKENS")], Ok(()));
    // Printed as the journal is read: the whole history is many times its size.
    let mut separator = "[";
    let mut print = |state: &State| {
        let snapshot = Snapshot { meta: Meta::of(state), context: ContextView::of(state), at: state.updated_at / 1000 };
        if !args.has(&JSON) {
            rows.push(vec![
                text::one_line(snapshot.context.stage_name, 80),
                state.turns.to_string(),
                snapshot.context.total_tokens.to_string(),
            ]);
        } else if printed.is_ok() {
            printed = out::bytes(std::mem::replace(&mut separator, ",").as_bytes()).and_then(|()| out::json(&snapshot));
        }
    };
    let mut is_current = false;
    let state = runs()?.replay(run_id(args), |state, _, records| {
        is_current = records
            .iter()
            .any(|record| matches!(record, Record::Replied { .. } | Record::Entered { .. } | Record::Stopped(_)));
        if is_current {
            print(state);
        }
    })?;
    if !is_current {
        print(&state);
    }
    if args.has(&JSON) {
        return printed.and_then(|()| out::bytes(b"]\n")).map(|()| 0);
    }
    let regions = state.context.regions().iter().map(|region| {
        let kind = format!("{}{}", region.spec.kind, if region.hidden { ", hidden" } else { "" });
        vec![
            region.name().to_owned(),
            kind,
            region.len().to_string(),
            region.tokens().to_string(),
            region.spec.budget.to_string(),
        ]
    });
    let regions = out::columns([out::header("REGION,KIND,ENTRIES,TOKENS,BUDGET")].into_iter().chain(regions), 2);
    out::line(&format!("{}\n\n{regions}", out::columns(rows, 1)))?;
    for region in state.context.regions().iter().filter(|_| args.has(&FULL)) {
        for (index, entry) in region.entries().enumerate() {
            let key = entry.key.as_ref().map_or(String::new(), |key| format!(" [{key}]"));
            out::line(&format!(
                "\n--- {} {index}{key}, {} tokens ---\n{}",
                region.name(),
                entry.tokens,
                prompt::transcribe(entry)
            ))?;
        }
    }
    Ok(0)
}
