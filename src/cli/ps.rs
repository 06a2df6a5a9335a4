//! `lev ps --all`: the runs on disk.

use serde::Serialize;
use serde_json::json;

use super::args::Args;
use super::table::{ALL, JSON};
use super::{out, runs};
use crate::error::{Error, Result};
use crate::run::Status;
use crate::run::view::{Clock, Headline, WaitingOn};
use crate::store::{self, Listed};
use crate::text;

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
            (Some(WaitingOn::NeedsSetup { blocker, .. }), _) => format!(": {}", blocker.name().replace('_', " ")),
            (Some(WaitingOn::Limit { limit }), _) => format!(": {limit}"),
            (None, Some(error)) => format!(": {}", text::one_line(error, 50)),
            (None, None) => String::new(),
        };
        let suffix = [(self.abandoned, " (abandoned)"), (self.empty_output, " (no output)")]
            .into_iter()
            .find(|(applies, _)| *applies);
        let state = if self.state == Status::WaitingInput { "waiting" } else { self.state.name() };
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

pub fn ps(args: &Args) -> Result<u8> {
    if !args.has(&ALL) {
        return Err(Error::failure("no daemon is running, and this version of lev has none")
            .fix("`lev ps --all` lists the runs on disk"));
    }
    let (listed, now) = (runs()?.list(), store::now() / 1000);
    let rows = |held: bool| -> Vec<Row> {
        let wanted = listed.iter().filter(|run| run.is_held == held);
        wanted.filter_map(|run| Some(Row::new(run.headline.as_ref().ok()?, held, now))).collect()
    };
    let (held, rest) = (rows(true), rows(false));
    let damaged = listed.iter().filter_map(|Listed { id, headline, .. }| Some((id, &headline.as_ref().err()?.message)));
    if args.has(&JSON) {
        #[derive(Serialize)]
        struct Listing<'a> {
            runs: Vec<Row<'a>>,
            finished: [Row<'a>; 0],
            health: Option<()>,
            daemon_reachable: bool,
            not_running: Vec<Row<'a>>,
            unreadable: Vec<serde_json::Value>,
        }
        let unreadable = damaged.map(|(id, error)| json!({ "run_id": id, "error": error })).collect();
        return out::json(&Listing {
            runs: held,
            finished: [],
            health: None,
            daemon_reachable: false,
            not_running: rest,
            unreadable,
        })
        .map(|()| 0);
    }
    let shown: Vec<&Row> = held.iter().chain(rest.iter().take(ROWS_SHOWN)).collect();
    let with_title = shown.iter().any(|row| row.title.is_some());
    let header =
        out::header(&format!("RUN,{}STATUS,STAGE,ITER,TOOLS,AGE,WORK,MOVED", if with_title { "TITLE," } else { "" }));
    let table = out::columns(
        [header].into_iter().chain(shown.iter().map(|row| row.cells(now, with_title))),
        3 + usize::from(with_title),
    );
    let mut lines = vec![if shown.is_empty() { "no runs".to_owned() } else { table }];
    lines.extend((rest.len() > ROWS_SHOWN).then(|| format!("+{} older", rest.len() - ROWS_SHOWN)));
    let waiting = held.iter().chain(&rest).filter(|row| row.state == Status::WaitingInput).count();
    lines
        .extend((waiting > 0).then(|| format!("\n{} waiting for an answer: lev respond", text::count(waiting, "run"))));
    lines.extend(damaged.map(|(_, error)| format!("unreadable: {error}")));
    out::line(&lines.join("\n")).map(|()| 0)
}
