//! `lev run` and `lev resume`: from a command line to a run in this process.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use super::args::Args;
use super::demo::Demo;
use super::foreground::{self, OnAsk, Started};
use super::table::*;
use crate::blueprint::source::Source;
use crate::config::install::{Paths, read_limited, read_text};
use crate::config::{Budget, Config};
use crate::error::{Error, ErrorKind, Result};
use crate::run::{OutputRequest, Terms};
use crate::text;
use crate::world::{AgentWorld, Handle, SpawnSpec};

pub fn run(args: &Args) -> Result<u8> {
    foreground::host(args, |args| {
        if let Some((name, _)) =
            args.inputs.iter().find(|(name, _)| !args.has(&WAIT) && args.nearest_flag(name) == Some(WAIT.long))
        {
            return Err(args.unknown_flag(&format!("--{name}")));
        }
        check_supported(args)?;
        let (paths, target) = (Paths::from_environment()?, args.operand(0).unwrap_or("."));
        let mut config = paths.load_config()?;
        let mut spec = SpawnSpec {
            source: Source::find(target, Some(&paths), Some(&config))?,
            inputs: inputs(args)?,
            workdir: args.value(&WORKDIR).unwrap_or(".").into(),
            model: args.value(&MODEL).map(str::to_owned),
            output: output_request(args)?,
            terms: terms(args, Terms::default())?,
            run_seed_commands: !args.has(&NO_SEED_COMMANDS),
            run_key: args.parsed(&RUN_KEY, "a key that is not blank", |key| {
                Some(key.to_owned()).filter(|key| !key.trim().is_empty())
            })?,
        };
        let demo = args.has(&DEMO).then(|| Demo::set_up(&mut spec, &mut config)).transpose()?;
        let mut started = start(args, paths, config, demo.as_ref(), |world| {
            world.spawn(&spec).map_err(|error| {
                match args.inputs.iter().find(|(name, _)| error.message.starts_with(&format!("`--{name}`"))) {
                    Some((name, _)) if args.nearest_flag(name).is_some() => args.unknown_flag(&format!("--{name}")),
                    _ => error,
                }
            })
        })?;
        started.demo = demo;
        Ok(started)
    })
}

pub fn resume(args: &Args) -> Result<u8> {
    foreground::host(args, |args| {
        check_supported(args)?;
        terms(args, Terms::default())?;
        let paths = Paths::from_environment()?;
        let config = paths.load_config()?;
        let amend = |stored: &mut Terms| *stored = terms(args, stored.clone()).unwrap_or_else(|_| stored.clone());
        start(args, paths, config, None, |world| world.resume(args.operand(0).unwrap_or_default(), amend))
    })
}

fn start(
    args: &Args,
    paths: Paths,
    config: Config,
    demo: Option<&Demo>,
    attempt: impl Fn(&AgentWorld) -> Result<Handle>,
) -> Result<Started> {
    let (patience, begun) = (args.duration(&LOCK_WAIT)?.unwrap_or_default(), Instant::now());
    let problems =
        config.warnings.iter().map(|problem| format!("{}; {}", problem.in_file(paths.config.display()), problem.fix));
    let warnings = problems
        .chain(
            args.has(&MAX_DEPTH)
                .then(|| "--max-depth has no effect: this version of lev starts no sub-agents".to_owned()),
        )
        .collect();
    let world = AgentWorld::open(paths, config, demo.map_or_else(HashMap::new, Demo::providers))?;
    let events = world.events();
    loop {
        match attempt(&world) {
            // The holder may be on another machine, so there is nothing to wait on but time.
            Err(error) if error.kind == ErrorKind::Busy && begun.elapsed() < patience => {
                std::thread::sleep(Duration::from_millis(100))
            }
            attempted => return attempted.map(|handle| Started { world, events, handle, warnings, demo: None }),
        }
    }
}

fn check_supported(args: &Args) -> Result<()> {
    let refusals = [
        (!args.has(&WAIT) && !args.has(&DEMO), "daemon to hand a run to", "add --wait to run it in this process"),
        (
            args.count::<usize>(&COUNT)?.is_some_and(|count| count != 1),
            "--count other than 1",
            "start one process for each run",
        ),
        (args.has(&ATTACH), "attachments", "give text files as inputs (--NAME @FILE), or put them in the workdir"),
        (
            args.value(&YOLO).is_some_and(|profile| !profile.is_empty()),
            "yolo profiles",
            "use plain --yolo, or --allow TOOL",
        ),
    ];
    args.count::<usize>(&MAX_DEPTH)?;
    let refusal = refusals.into_iter().find(|(applies, ..)| *applies);
    refusal.map_or(Ok(()), |(_, what, fix)| Err(Error::usage(format!("this version of lev has no {what}")).fix(fix)))
}

/// `stored` with what the command line changes.
fn terms(args: &Args, stored: Terms) -> Result<Terms> {
    let usd =
        |value: &str| value.trim_start_matches('$').parse().ok().filter(|usd: &f64| usd.is_finite() && *usd >= 0.0);
    let budget = Budget {
        max_cost_usd: args.parsed(&MAX_COST, "an amount in USD, such as 0.50", usd)?,
        max_tokens: args.count(&MAX_TOKENS)?,
        max_turns: args.count(&MAX_TURNS)?,
        max_time_ms: args.duration(&MAX_TIME)?.map(|time| time.as_millis() as u64),
    };
    let allowed = args.all(&ALLOW).flat_map(|names| names.split(',')).map(|name| name.trim().to_owned());
    Ok(Terms {
        budget: budget.or(stored.budget),
        yolo: stored.yolo || args.has(&YOLO),
        allow: stored.allow.into_iter().chain(allowed).collect::<std::collections::BTreeSet<_>>().into_iter().collect(),
        refuse_questions: OnAsk::given(args)?.map_or(stored.refuse_questions, |on_ask| on_ask == OnAsk::Deny),
        strict: stored.strict || args.has(&STRICT),
    })
}

fn inputs(args: &Args) -> Result<BTreeMap<String, String>> {
    let seed = |pair: &'_ str| {
        let refuse = || Error::usage(format!("--seed cannot be `{pair}`")).fix("write --seed NAME=VALUE");
        pair.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or_else(refuse)
    };
    let mut given: BTreeMap<String, String> =
        args.inputs.iter().cloned().map(Ok).chain(args.all(&SEED).map(seed)).collect::<Result<_>>()?;
    if let Some(task) = args.value(&TASK) {
        given.insert(crate::blueprint::TASK.to_owned(), task_source(task)?);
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

fn output_request(args: &Args) -> Result<OutputRequest> {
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
