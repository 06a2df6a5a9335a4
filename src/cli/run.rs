//! `lev run` and `lev resume`: from a command line to a run in the daemon, or in this process.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::args::Args;
use super::demo::Demo;
use super::follow::{self, OnAsk, Subject};
use super::steer::{self, HANDOVER};
use super::table::*;
use super::{ask, daemon, inputs, out, patiently};
use crate::blueprint::source::Source;
use crate::config::install::Paths;
use crate::config::{Budget, Config};
use crate::control::{Link, Request, Server};
use crate::error::{Error, ErrorKind, Result};
use crate::store::Runs;
use crate::world::{self, AgentWorld, Amendment, Role, SpawnSpec, Spawned};

pub fn run(args: &Args) -> Result<u8> {
    if args.has(&WAIT) || args.has(&DEMO) {
        return follow::to_the_end(args, run_here);
    }
    check_detached(args)?;
    let (terms, max_depth, count) = (amendment(args)?, args.count(&MAX_DEPTH)?, args.count(&COUNT)?.unwrap_or(1));
    // Scripts know a request that a blueprint refuses as exit 1.
    let as_failure = |error: Error| {
        if error.kind == ErrorKind::Usage && !args.has(&RUN_KEY) { error.of_kind(ErrorKind::Failure) } else { error }
    };
    hand_over(args, terms, max_depth, count).map_err(as_failure).map(|()| 0)
}

fn run_here(args: &Args) -> Result<Subject> {
    if args.count::<usize>(&COUNT)?.is_some_and(|count| count != 1) {
        return Err(Error::usage("--wait hosts one run, so --count can only be 1")
            .fix("leave --wait out, and follow each run with `lev watch`"));
    }
    let paths = Paths::from_environment()?;
    let mut config = paths.load_config()?;
    let mut spec = spec(args, &paths, Some(&config), amendment(args)?, args.count(&MAX_DEPTH)?)?;
    let demo = args.has(&DEMO).then(|| Demo::set_up(&mut spec, &mut config)).transpose()?;
    host(args, paths, config, demo, |world| {
        let spawn = || {
            world.spawn(&spec, 1).map(|mut spawned| spawned.run_ids.remove(0)).map_err(|error| as_typed(args, error))
        };
        take_over(world, spawn)
    })
}

fn hand_over(args: &Args, terms: Amendment, max_depth: Option<usize>, count: usize) -> Result<()> {
    #[derive(Serialize)]
    struct Started<'a> {
        run_id: &'a str,
        blueprint_path: String,
        workdir: &'a Path,
        yolo: bool,
    }
    if count == 0 || count > 1 && args.has(&RUN_KEY) {
        return Err(
            Error::usage(format!("--count cannot be {count}")).fix("give at least 1, and only 1 with --run-key")
        );
    }
    let paths = Paths::from_environment()?;
    // A daemon that is up has the last good one, and says so.
    let config = paths.load_config().ok();
    let spec = Box::new(spec(args, &paths, config.as_ref(), terms, max_depth)?);
    let request = Request::Spawn { spec: spec.clone(), count };
    let (spawned, differences): (Spawned, _) = patiently(args.duration(&LOCK_WAIT)?.unwrap_or(HANDOVER), || {
        let (link, differences) = daemon::ensure(&paths)?;
        Ok((link.ask(&request).map_err(|error| as_typed(args, error))?, differences))
    })?;
    let own = config
        .iter()
        .flat_map(|config| config.complaints(&paths.config))
        .filter(|own| !spawned.complaints.contains(own));
    warn(differences.into_iter().chain(own).chain(spawned.complaints.clone()).chain(spawned.warnings));

    let started =
        |run_id| Started { run_id, blueprint_path: spec.source.label(), workdir: &spec.workdir, yolo: spec.terms.yolo };
    let started: Vec<Started> = spawned.run_ids.iter().map(|run_id| started(run_id)).collect();
    match started.as_slice() {
        [only] if args.has(&JSON) && count == 1 => out::json(only),
        all if args.has(&JSON) => out::json(&all),
        all => out::line(&all.iter().map(|run| format!("spawned {}", run.run_id)).collect::<Vec<_>>().join("\n")),
    }?;
    spawned.error.map_or(Ok(()), |error| Err(error.of_kind(ErrorKind::Failure)))
}

pub fn resume(args: &Args) -> Result<u8> {
    if args.has(&WAIT) {
        return follow::to_the_end(args, resume_here);
    }
    check_detached(args)?;
    let (paths, run_id) = (Paths::from_environment()?, args.operand(0).unwrap_or_default());
    let request = Request::Resume { run_id: run_id.to_owned(), amendment: amendment(args)? };
    let stored = || Runs::new(paths.runs.clone()).load(run_id);
    if daemon::running(&paths).is_none() {
        stored()?;
    }
    let acted = patiently(args.duration(&LOCK_WAIT)?.unwrap_or(HANDOVER), || match steer::holder(&paths, run_id) {
        Some(address) => Link::There(address).ask(&request),
        None => {
            // A daemon that starts takes its own runs up before it is asked to.
            let was_left = daemon::running(&paths).is_none() && stored()?.awaits_a_host();
            let (link, differences) = daemon::ensure(&paths)?;
            link.ask(&request).map(|acted: bool| acted || was_left).inspect(|_| warn(differences))
        }
    })?;
    if !acted {
        let state = stored()?;
        let error = Error::failure(format!("run {run_id} is not paused: it is {}", state.status()));
        return Err(state
            .open_interaction()
            .into_iter()
            .fold(error, |error, open| error.fix(format!("lev respond {} {}", open.id, open.answered_by()))));
    }
    if args.has(&JSON) {
        out::json(&serde_json::json!({ "resumed": true, "run_id": run_id }))
    } else {
        out::line("resumed")
    }
    .map(|()| 0)
}

fn resume_here(args: &Args) -> Result<Subject> {
    let (amendment, run_id, paths) =
        (amendment(args)?, args.operand(0).unwrap_or_default(), Paths::from_environment()?);
    let config = paths.load_config()?;
    host(args, paths, config, None, |world| {
        take_over(world, || world.resume(run_id, &amendment).map(|_| run_id.to_owned()))
    })
}

/// Makes `attempt` again if the run is only resting in the daemon, which then gives it up.
fn take_over(world: &AgentWorld, attempt: impl Fn() -> Result<String>) -> Result<String> {
    attempt().or_else(|error| {
        let run_id = error.run_id.clone().filter(|_| error.kind == ErrorKind::Busy);
        let released = run_id.and_then(|run_id| {
            Link::There(steer::holder(world.paths(), &run_id)?).ask::<()>(&Request::Release { run_id }).ok()
        });
        released.ok_or(error).and_then(|()| attempt())
    })
}

/// `attempt` gives the id of the run that it has set going.
fn host(
    args: &Args,
    paths: Paths,
    config: Config,
    demo: Option<Demo>,
    attempt: impl Fn(&AgentWorld) -> Result<String>,
) -> Result<Subject> {
    let (patience, warnings) =
        (args.duration(&LOCK_WAIT)?.unwrap_or_default(), Vec::from_iter(config.complaints(&paths.config)));
    let world = AgentWorld::open(
        Role::Foreground,
        paths.clone(),
        Some(config),
        demo.as_ref().map_or_else(HashMap::new, Demo::providers),
    )?;
    let updates = world.watch(None);
    let server = Server::bind(&world, &world.address().socket).and_then(|server| server.serve().map(|()| server));
    let run_id = patiently(patience, || attempt(&world)).inspect_err(|_| world.close())?;
    // Some network filesystems hold no sockets. The run works without.
    let unreachable =
        server.as_ref().err().map(|error| format!("{}; other commands cannot reach this run", error.message));
    let warnings = warnings.into_iter().chain(unreachable).collect();
    Ok(Subject { paths, run_id, updates, world: Some(world), server: server.ok(), warnings, demo })
}

fn warn(warnings: impl IntoIterator<Item = String>) {
    warnings.into_iter().for_each(|warning| out::note(&format!("warning: {}", crate::text::one_line(&warning, 1000))));
}

/// An input that the blueprint does not know may be a mistyped flag.
fn as_typed(args: &Args, error: Error) -> Error {
    match args.inputs.iter().find(|(name, _)| error.message.starts_with(&format!("`--{name}`"))) {
        Some((name, _)) if args.nearest_flag(name).is_some() => args.unknown_flag(&format!("--{name}")),
        _ => error,
    }
}

fn check_detached(args: &Args) -> Result<()> {
    args.check()?;
    let waits_in_daemon = OnAsk::given(args)?.is_none_or(|on_ask| matches!(on_ask, OnAsk::Deny | OnAsk::Wait));
    let needs_watcher =
        [(args.has(&EVENTS), "--events"), (args.has(&PROGRESS), "--progress"), (!waits_in_daemon, "that --on-ask")];
    needs_watcher.into_iter().find(|(is_given, _)| *is_given).map_or(Ok(()), |(_, flag)| {
        Err(Error::usage(format!("{flag} needs --wait")).fix("add --wait, or give it to `lev watch`"))
    })
}

fn spec(
    args: &Args,
    paths: &Paths,
    config: Option<&Config>,
    terms: Amendment,
    max_depth: Option<usize>,
) -> Result<SpawnSpec> {
    if args.has(&ATTACH) {
        return Err(Error::usage("this version of lev has no attachments")
            .fix("give text files as inputs (--NAME @FILE), or put them in the workdir"));
    }
    let workdir = PathBuf::from(args.value(&WORKDIR).unwrap_or("."));
    let mut spec = SpawnSpec {
        source: Source::find(args.operand(0).unwrap_or("."), Some(Path::new("")), Some(paths), config)?,
        inputs: inputs::given(args)?,
        // One that is missing is refused by the host.
        workdir: workdir.canonicalize().or_else(|_| std::path::absolute(&workdir)).unwrap_or(workdir),
        model: args.value(&MODEL).map(str::to_owned),
        output: inputs::output_request(args)?,
        terms,
        max_depth,
        run_seed_commands: !args.has(&NO_SEED_COMMANDS),
        run_key: args.parsed(&RUN_KEY, "a key that is not blank", |key| {
            Some(key.to_owned()).filter(|key| !key.trim().is_empty())
        })?,
    };
    if ask::has_terminal() && !args.has(&DEMO) {
        let is_broad = config.is_some_and(|config| world::is_too_broad(config, &spec.workdir));
        if is_broad
            && !spec.terms.yolo
            && !ask::confirm(&format!("The agent would work in all of {}. Go on?", spec.workdir.display()))
        {
            return Err(Error::failure("cancelled").fix("give a narrower --workdir"));
        }
        inputs::complete(&mut spec.inputs, &spec.source.load()?)?;
    }
    Ok(spec)
}

fn amendment(args: &Args) -> Result<Amendment> {
    if args.value(&YOLO).is_some_and(|profile| !profile.is_empty()) {
        return Err(Error::usage("this version of lev has no yolo profiles").fix("use plain --yolo, or --allow TOOL"));
    }
    let usd =
        |value: &str| value.trim_start_matches('$').parse().ok().filter(|usd: &f64| usd.is_finite() && *usd >= 0.0);
    Ok(Amendment {
        replaces: false,
        budget: Budget {
            max_cost_usd: args.parsed(&MAX_COST, "an amount in USD, such as 0.50", usd)?,
            max_tokens: args.count(&MAX_TOKENS)?,
            max_turns: args.count(&MAX_TURNS)?,
            max_time_ms: args.duration(&MAX_TIME)?.map(|time| time.as_millis() as u64),
        },
        yolo: args.has(&YOLO),
        allow: args.all(&ALLOW).flat_map(|names| names.split(',')).map(|name| name.trim().to_owned()).collect(),
        refuse_questions: OnAsk::given(args)?.map(|on_ask| on_ask == OnAsk::Deny),
        strict: args.has(&STRICT),
    })
}
