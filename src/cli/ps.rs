//! `lev ps`: the runs that processes hold, and with `--all` the rest of those on disk.

use std::collections::{BTreeSet, HashSet};

use serde::Serialize;
use serde_json::json;

use super::args::Args;
use super::table::{ALL, JSON};
use super::{daemon, out};
use crate::config::install::Paths;
use crate::control::Request;
use crate::error::{Error, Result};
use crate::model::Blocker;
use crate::run::Status;
use crate::run::view::{Clock, Headline, WaitingOn};
use crate::store::{self, Listed, Runs};
use crate::text;
use crate::world::{Health, Survey};

/// Of the runs that no process holds. The JSON has them all.
const ROWS_SHOWN: usize = 20;

#[derive(Serialize)]
struct Row<'a> {
    run_id: &'a str,
    title: Option<&'a str>,
    /// For a run that a process holds, this is spelled as the format spells it there; `state` is the same everywhere.
    status: serde_json::Value,
    state: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    wait_reason: Option<&'a WaitingOn>,
    stage: &'a str,
    stage_index: usize,
    num_stages: usize,
    iteration: u64,
    tool_calls: u64,
    started_at: u64,
    updated_at: u64,
    last_progress_at: u64,
    active: Clock,
    age_secs: u64,
    working_secs: u64,
    unattended: bool,
    empty_output: bool,
    splits_degraded: usize,
    broken_scripts: [&'a str; 0],
    has_final_output: bool,
    /// Its journal says that it is running, and no process has it.
    abandoned: bool,
}

impl<'a> Row<'a> {
    fn new(run: &'a Headline, is_held: bool, now: u64) -> Self {
        let worked_until = if is_held { now } else { run.updated_at };
        Self {
            run_id: &run.run_id,
            title: run.title.as_deref(),
            status: match run.status {
                status if !is_held => json!(status),
                Status::Running => json!("Active"),
                Status::WaitingInput => json!("Waiting"),
                Status::Paused => json!("Paused"),
                Status::Complete => json!("Complete"),
                Status::Cancelled => json!("Cancelled"),
                Status::Error => json!({ "Error": { "message": run.error } }),
            },
            state: run.status,
            error: run.error.as_deref(),
            wait_reason: run.waiting_on.as_ref(),
            stage: &run.current_stage,
            stage_index: run.stage_index,
            num_stages: run.num_stages,
            iteration: run.iteration,
            tool_calls: run.tool_calls,
            started_at: run.started_at,
            updated_at: run.updated_at,
            last_progress_at: run.last_progress_at,
            active: run.active,
            age_secs: now.saturating_sub(run.started_at),
            working_secs: run.active.banked_secs
                + run.active.since.map_or(0, |since| worked_until.saturating_sub(since)),
            unattended: run.yolo,
            empty_output: run.flags.empty_output,
            splits_degraded: run.flags.splits_degraded,
            broken_scripts: [],
            has_final_output: run.flags.produced_output,
            abandoned: run.status == Status::Running && !is_held,
        }
    }

    fn cells(&self, now: u64, with_title: bool) -> Vec<String> {
        let why = match (self.wait_reason, self.error) {
            (Some(WaitingOn::ToolApproval), _) => ": tool approval".to_owned(),
            (Some(WaitingOn::UserPrompt), _) => ": user prompt".to_owned(),
            (Some(WaitingOn::InteractionPoint), _) => ": checkpoint".to_owned(),
            (Some(WaitingOn::FanOutWorkers { outstanding }), _) => format!(": workers({outstanding})"),
            (Some(WaitingOn::Children { outstanding }), _) => format!(": children({outstanding})"),
            (Some(WaitingOn::NeedsSetup { blocker, .. }), _) => format!(": {}", lack(*blocker)),
            (Some(WaitingOn::Limit { limit }), _) => format!(": {limit}"),
            (None, Some(error)) => format!(": {}", text::one_line(error, 50)),
            (None, None) => String::new(),
        };
        let suffix = [
            (self.abandoned, " (abandoned)"),
            (self.empty_output, " (no output)"),
            (self.splits_degraded > 0, " (fan-out empty)"),
        ]
        .into_iter()
        .find(|(applies, _)| *applies);
        let state = match self.state {
            Status::Running if !self.abandoned => "active",
            Status::WaitingInput => "waiting",
            other => other.name(),
        };
        let position =
            if self.num_stages > 1 { format!(" {}/{}", self.stage_index + 1, self.num_stages) } else { String::new() };
        let title = with_title.then(|| text::one_line(self.title.unwrap_or_default(), 40));
        let words = [
            format!("{state}{why}{}", suffix.map_or("", |(_, suffix)| suffix)),
            text::one_line(self.stage, 40) + &position,
        ];
        let times = [self.age_secs, self.working_secs, now.saturating_sub(self.last_progress_at)].map(out::age);
        let counts = [self.iteration, self.tool_calls].map(|count| count.to_string());
        [self.run_id.to_owned()].into_iter().chain(title).chain(words).chain(counts).chain(times).collect()
    }
}

fn lack(blocker: Blocker) -> &'static str {
    match blocker {
        Blocker::ProviderMissing => "needs provider",
        Blocker::CreditsExhausted => "needs credits",
        Blocker::AuthFailed => "needs key",
        Blocker::Forbidden => "needs access",
        Blocker::ProvidersUnavailable => "needs providers",
        Blocker::ProviderUnreachable => "provider unreachable",
        Blocker::ProviderTimedOut => "provider timed out",
        Blocker::ProviderFailed => "provider failed",
    }
}

#[derive(Serialize)]
struct Listing<'a> {
    runs: Vec<Row<'a>>,
    finished: Vec<Row<'a>>,
    health: Option<Health>,
    #[serde(flatten)]
    disk: Option<Disk<'a>>,
}

#[derive(Serialize)]
struct Disk<'a> {
    daemon_reachable: bool,
    not_running: Vec<Row<'a>>,
    unreadable: Vec<Unreadable<'a>>,
    /// Runs that were not read, since the table has no room for them.
    #[serde(skip)]
    older: usize,
}

#[derive(Serialize)]
struct Unreadable<'a> {
    run_id: &'a str,
    error: &'a str,
}

pub fn ps(args: &Args) -> Result<u8> {
    let (paths, now) = (Paths::from_environment()?, store::now() / 1000);
    let (runs, survey) = (Runs::new(paths.runs.clone()), daemon::link(&paths).ask::<Survey>(&Request::Survey));
    let silence = survey.as_ref().err().filter(|_| daemon::running(&paths).is_some()).cloned();
    let (mut held, finished, health) =
        survey.map_or((Vec::new(), Vec::new(), None), |survey| (survey.runs, survey.finished, Some(survey.health)));

    // Those of other processes are read from the disk, so that one that is suspended delays nothing.
    let mut known: HashSet<&str> = held.iter().chain(&finished).map(|run| run.run_id.as_str()).collect();
    let elsewhere =
        runs.unfinished().into_iter().filter(|id| !known.contains(id.as_str()) && runs.holder(id).is_some());
    let elsewhere: Vec<Headline> = elsewhere.filter_map(|id| runs.listed(&id)?.headline.ok()).collect();
    known.extend(elsewhere.iter().map(|run| run.run_id.as_str()));
    match silence {
        Some(error) if !args.has(&ALL) => return Err(error.of_kind(crate::error::ErrorKind::Failure)),
        Some(error) => out::note(&format!("warning: {}", error.message)),
        None if health.is_none() && !args.has(&ALL) && !has_foreground(&runs, &elsewhere) => {
            return Err(Error::failure("the daemon is not running")
                .fix("`lev ps --all` lists the runs on disk, and `lev daemon start` starts it"));
        }
        None => {}
    }
    let mut ids = if args.has(&ALL) { runs.ids() } else { Vec::new() };
    ids.retain(|id| !known.contains(id.as_str()));
    let older = if args.has(&JSON) { 0 } else { ids.len().saturating_sub(ROWS_SHOWN) };
    let listed: Vec<Listed> = ids[..ids.len() - older].iter().filter_map(|id| runs.listed(id)).collect();
    held.extend(elsewhere);
    held.sort_by(|a, b| (a.started_at, &a.run_id).cmp(&(b.started_at, &b.run_id)));

    let disk = args.has(&ALL).then(|| Disk {
        daemon_reachable: health.is_some(),
        not_running: listed.iter().filter_map(|run| Some(Row::new(run.headline.as_ref().ok()?, false, now))).collect(),
        unreadable: listed
            .iter()
            .filter_map(|run| Some(Unreadable { run_id: &run.id, error: &run.headline.as_ref().err()?.message }))
            .collect(),
        older,
    });
    let [runs, finished] = [&held, &finished].map(|runs| runs.iter().map(|run| Row::new(run, true, now)).collect());
    let listing = Listing { runs, finished, health: health.or(disk.is_none().then(Health::default)), disk };
    if args.has(&JSON) { out::json(&listing) } else { out::line(&listing.describe(now)) }.map(|()| 0)
}

/// The runs of a daemon that has only just come up must not pass for an answer from it.
fn has_foreground(runs: &Runs, held: &[Headline]) -> bool {
    held.iter().any(|run| runs.holder(&run.run_id).is_some_and(|host| !store::is_daemon(&host)))
}

fn table<'a>(rows: impl Iterator<Item = &'a Row<'a>> + Clone, now: u64) -> Option<String> {
    rows.clone().next()?;
    let with_title = rows.clone().any(|row| row.title.is_some());
    let header =
        out::header(&format!("RUN,{}STATUS,STAGE,ITER,TOOLS,AGE,WORK,MOVED", if with_title { "TITLE," } else { "" }));
    Some(out::columns(
        [header].into_iter().chain(rows.map(|row| row.cells(now, with_title))),
        3 + usize::from(with_title),
    ))
}

impl Listing<'_> {
    fn describe(&self, now: u64) -> String {
        let mut blocks = vec![
            table(self.runs.iter().chain(&self.finished), now).unwrap_or_else(|| "no agent runs active".to_owned()),
        ];
        if let Some((disk, table)) =
            self.disk.as_ref().and_then(|disk| Some((disk, table(disk.not_running.iter(), now)?)))
        {
            blocks.push(format!(
                "NOT RUNNING\n{table}{}",
                if disk.older > 0 { format!("\n+{} older", disk.older) } else { String::new() }
            ));
        }
        blocks.extend(Some(self.footers().join("\n")).filter(|footers| !footers.is_empty()));
        blocks.join("\n\n")
    }

    fn footers(&self) -> Vec<String> {
        let rows = || self.runs.iter().chain(self.disk.iter().flat_map(|disk| &disk.not_running));
        let asking = rows()
            .filter(|row| {
                matches!(
                    row.wait_reason,
                    Some(WaitingOn::ToolApproval | WaitingOn::UserPrompt | WaitingOn::InteractionPoint)
                )
            })
            .count();
        let mut footers = Vec::from_iter(
            (asking > 0).then(|| format!("{} waiting for an answer: lev respond", text::count(asking, "run"))),
        );
        let remedy = |row: &Row<'_>| {
            if let Some(WaitingOn::NeedsSetup { remedy, .. }) = row.wait_reason { Some(remedy.clone()) } else { None }
        };
        for shared in rows().filter_map(remedy).collect::<BTreeSet<_>>() {
            let mut blocked = rows().filter(|row| remedy(row).as_ref() == Some(&shared));
            let (first, others) = (blocked.next().map_or("", |row| row.run_id), blocked.count());
            let others = if others > 0 { format!(" and {others} more") } else { String::new() };
            footers.push(format!("{first}{others}: {}", text::one_line(&shared, 300)));
        }
        if let Some(health) = &self.health {
            footers.extend(health.providers_down.iter().map(|down| {
                format!(
                    "provider {} is out of service ({}); it is tried again in {}",
                    down.provider,
                    down.reason.replace('_', " "),
                    out::age(down.retry_in_secs)
                )
            }));
            footers.extend((health.tools_queued > 0).then(|| {
                format!(
                    "{} queued: all {} places are busy (`[limits] max_concurrent_tools`)",
                    text::count(health.tools_queued, "command"),
                    health.tools_workers
                )
            }));
            footers.extend(health.journal.last_error.iter().map(|last| {
                format!(
                    "{} failed; the last: {}",
                    text::count(health.journal.appends_failed as usize, "journal write"),
                    last.message
                )
            }));
            footers.extend(health.config_error.iter().map(|error| format!("the config does not load: {error}")));
        }
        for disk in self.disk.iter() {
            footers.extend(disk.unreadable.iter().map(|run| format!("unreadable: {}", run.error)));
            footers.extend((!disk.daemon_reachable).then(|| "the daemon is not reachable".to_owned()));
        }
        footers
    }
}
