//! What a run is given: inputs from the command line, files, stdin or an editor, and the shape of its answer.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use super::args::Args;
use super::table::{OUTPUT_FORMAT, OUTPUT_INSTRUCTIONS, OUTPUT_SCHEMA, SEED, TASK};
use crate::blueprint::{self, Blueprint};
use crate::config::install::{read_limited, read_text};
use crate::error::{Error, Result};
use crate::run::OutputRequest;
use crate::{text, tool};

pub fn given(args: &Args) -> Result<BTreeMap<String, String>> {
    let seed = |pair: &'_ str| {
        let refuse = || Error::usage(format!("--seed cannot be `{pair}`")).fix("write --seed NAME=VALUE");
        pair.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or_else(refuse)
    };
    let mut given: BTreeMap<String, String> =
        args.inputs.iter().cloned().map(Ok).chain(args.all(&SEED).map(seed)).collect::<Result<_>>()?;
    if let Some(task) = args.value(&TASK) {
        given.insert(blueprint::TASK.to_owned(), task_source(task)?);
    }
    if given.values().filter(|value| *value == "@-").count() > 1 {
        return Err(Error::usage("only one input can come from stdin").fix("give the others as files"));
    }
    given.into_iter().map(|(name, value)| Ok((name.clone(), text_or_file(&name, &value)?))).collect()
}

/// `--task` names a file without the `@` that other inputs need.
fn task_source(task: &str) -> Result<String> {
    let looks_like_path = !task.contains(char::is_whitespace)
        && (task.contains(['/', '\\']) || task.starts_with('~'))
        && !task.contains("://");
    match task {
        _ if task == "-" || Path::new(task).metadata().is_ok_and(|file| !file.is_dir()) => Ok(format!("@{task}")),
        _ if task.starts_with('@') => Ok(format!("\\{task}")),
        _ if looks_like_path => Err(Error::usage(format!("--task names the file {task}, which does not exist"))
            .fix("correct the path, or write the task as a sentence")),
        _ => Ok(task.to_owned()),
    }
}

fn text_or_file(name: &str, value: &str) -> Result<String> {
    let read = match value.strip_prefix('@') {
        Some("-") => read_limited(io::stdin().lock()),
        Some(path) => read_text(Path::new(path)),
        None => return Ok(value.strip_prefix("\\@").map_or(value.to_owned(), |rest| format!("@{rest}"))),
    };
    let content = read.map_err(|cause| Error::usage(format!("cannot read --{name} from {}: {cause}", &value[1..])))?;
    Ok(text::as_edited(&content).trim_matches('\n').trim_end().to_owned())
}

pub fn output_request(args: &Args) -> Result<OutputRequest> {
    let schema = |value| {
        let source = text_or_file(OUTPUT_SCHEMA.long, value)?;
        serde_json::from_str(&source).map_err(|cause| {
            Error::usage(format!("--output-schema is not JSON: {cause}")).fix("give the schema itself, or @FILE")
        })
    };
    Ok(OutputRequest {
        format: args.value(&OUTPUT_FORMAT).map(str::to_owned),
        instructions: args.value(&OUTPUT_INSTRUCTIONS).map(str::to_owned),
        schema: args.value(&OUTPUT_SCHEMA).map(schema).transpose()?,
    })
}

/// Has the person write the task in their editor, if the run cannot start without one.
pub fn complete(inputs: &mut BTreeMap<String, String>, agent: &Blueprint) -> Result<()> {
    let is_needed =
        agent.inputs().any(|(key, region)| key == blueprint::TASK && (region.required || inputs.is_empty()));
    if !is_needed || inputs.contains_key(blueprint::TASK) {
        return Ok(());
    }
    let chosen = ["VISUAL", "EDITOR"]
        .into_iter()
        .filter_map(|name| std::env::var(name).ok())
        .find(|editor| !editor.trim().is_empty());
    let installed = || {
        ["vim", "nano", "vi"].into_iter().find(|name| tool::which(Path::new("."), name).is_some()).map(str::to_owned)
    };
    let editor = chosen
        .or_else(installed)
        .ok_or_else(|| Error::usage("there is no editor to write the task in").fix("set EDITOR, or give --task"))?;
    let edit = || {
        let mut file = tempfile::Builder::new().prefix("lev-task-").suffix(".md").tempfile()?;
        writeln!(
            file,
            "\n# Write the task for {} above, and save.\n# Lines that begin with # are left out. An empty task starts nothing.",
            text::one_line(&agent.name, 80)
        )?;
        let mut words = editor.split_whitespace();
        let status =
            std::process::Command::new(words.next().unwrap_or_default()).args(words).arg(file.path()).status()?;
        if status.success() { read_text(file.path()) } else { Err(io::Error::other(format!("it ended with {status}"))) }
    };
    let edited = edit().map_err(|cause| {
        Error::failure(format!("cannot get the task from `{editor}`: {cause}")).fix("give it with --task")
    })?;
    let task = text::as_edited(&edited).lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n");
    if task.trim().is_empty() {
        return Err(Error::failure("cancelled: the task is empty"));
    }
    inputs.insert(blueprint::TASK.to_owned(), task.trim().to_owned());
    Ok(())
}
