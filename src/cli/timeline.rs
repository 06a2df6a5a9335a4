//! `lev timeline`: where a run's time went, from the times in its journal.

use serde::Serialize;

use super::args::Args;
use super::table::{CALLS, JSON, TREE};
use super::{out, runs};
use crate::error::Result;
use crate::run::{Millis, Purpose, Record, State};
use crate::store::Runs;
use crate::text;

/// Milliseconds, which JSON gives as seconds.
#[derive(Clone, Copy, Default)]
struct Time(Millis);

impl Serialize for Time {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.0 as f64 / 1000.0)
    }
}

#[derive(Serialize)]
struct Timeline {
    run_id: String,
    agent_name: String,
    status: String,
    depth: usize,
    children: Vec<String>,
    totals: Split,
    stages: Vec<StageTime>,
    calls: Vec<CallTime>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Split {
    wall: Time,
    inference: Time,
    tools: Time,
    waiting: Time,
    other: Time,
}

#[derive(Default, Serialize)]
struct StageTime {
    name: String,
    secs: Time,
    calls: usize,
    output_tokens: u64,
    largest_reply: u64,
}

#[derive(Serialize)]
struct CallTime {
    stage: String,
    iteration: u64,
    kind: Purpose,
    model: String,
    started_at: u64,
    ended_at: u64,
    secs: Time,
    prompt_tokens: u64,
    cached_tokens: u64,
    completion_tokens: u64,
}

#[derive(Default)]
struct Observer {
    calls: Vec<CallTime>,
    stage: usize,
    turns: u64,
    tool_started: Option<Millis>,
    tools: Millis,
}

impl Observer {
    fn observe(&mut self, state: &State, at: Millis, record: &Record) {
        match record {
            Record::Entered { stage } => self.stage = *stage,
            Record::Replied { .. } => self.turns += 1,
            Record::ToolStarted(_) => self.tool_started = Some(at),
            Record::ToolFinished { .. } | Record::Stopped(_) => {
                self.tools += self.tool_started.take().map_or(0, |started| at.saturating_sub(started))
            }
            Record::Resumed => self.tool_started = None,
            Record::Called(call) => self.calls.push(CallTime {
                stage: state.start.stages.get(self.stage).map(|stage| stage.name.clone()).unwrap_or_default(),
                iteration: self.turns + u64::from(call.purpose == Purpose::Stage),
                kind: call.purpose,
                model: state.start.models.get(call.model).map(|model| model.route()).unwrap_or_default(),
                started_at: at.saturating_sub(call.ms) / 1000,
                ended_at: at / 1000,
                secs: Time(call.ms),
                prompt_tokens: call.usage.prompt,
                cached_tokens: call.usage.cached,
                completion_tokens: call.usage.completion,
            }),
            _ => {}
        }
    }
}

pub fn timeline(args: &Args) -> Result<u8> {
    let runs = runs()?;
    let mut timelines = vec![of_run(&runs, args.operand(0).unwrap_or_default())?];
    let mut next = 0;
    while let Some(parent) = timelines.get(next).filter(|_| args.has(&TREE)) {
        let read = |child: &String| {
            of_run(&runs, child).inspect_err(|error| out::note(&format!("warning: {}", error.message))).ok()
        };
        let children: Vec<Timeline> = parent.children.iter().filter_map(read).collect();
        timelines.extend(children);
        next += 1;
    }
    let described =
        || timelines.iter().map(|timeline| describe(timeline, args.has(&CALLS))).collect::<Vec<_>>().join("\n\n");
    if args.has(&JSON) { out::json(&timelines) } else { out::line(&described()) }.map(|()| 0)
}

fn of_run(runs: &Runs, id: &str) -> Result<Timeline> {
    let mut seen = Observer::default();
    let state =
        runs.replay(id, |state, at, records| records.iter().for_each(|record| seen.observe(state, at, record)))?;
    let (wall, worked) = (state.updated_at.saturating_sub(state.started_at), state.worked(state.updated_at));
    // The title is asked for beside the run, and takes none of its time.
    let inference = seen.calls.iter().filter(|call| call.kind != Purpose::Title).map(|call| call.secs.0).sum();
    Ok(Timeline {
        run_id: id.to_owned(),
        agent_name: state.start.agent_name.clone(),
        status: state.status().name().replace('_', ""),
        depth: state.start.ancestors.len(),
        children: state.children.clone(),
        totals: Split {
            wall: Time(wall),
            inference: Time(inference),
            tools: Time(seen.tools),
            waiting: Time(wall.saturating_sub(worked)),
            other: Time(worked.saturating_sub(inference + seen.tools)),
        },
        stages: by_stage(&seen.calls),
        warnings: repeated_cut_offs(&seen.calls),
        calls: seen.calls,
    })
}

fn by_stage(calls: &[CallTime]) -> Vec<StageTime> {
    let mut stages: Vec<StageTime> = Vec::new();
    for call in calls {
        let name = if matches!(call.kind, Purpose::Title | Purpose::Compaction) {
            format!("({})", call.kind)
        } else {
            call.stage.clone()
        };
        let index = stages.iter().position(|stage| stage.name == name).unwrap_or_else(|| {
            stages.push(StageTime { name, ..StageTime::default() });
            stages.len() - 1
        });
        let stage = &mut stages[index];
        stage.secs.0 += call.secs.0;
        stage.calls += 1;
        stage.output_tokens += call.completion_tokens;
        stage.largest_reply = stage.largest_reply.max(call.completion_tokens);
    }
    stages
}

/// Long replies of one size in a row are one reply that keeps hitting the output limit.
fn repeated_cut_offs(calls: &[CallTime]) -> Vec<String> {
    let alike = calls.chunk_by(|a, b| {
        a.stage == b.stage && a.completion_tokens.abs_diff(b.completion_tokens) <= a.completion_tokens / 100
    });
    let warning = |run: &[CallTime]| {
        format!(
            "stage `{}` gave {} replies of about {} tokens in a row; its output limit may be cutting them off",
            run[0].stage,
            run.len(),
            run[0].completion_tokens
        )
    };
    alike.filter(|run| run.len() >= 3 && run[0].completion_tokens >= 2000).map(warning).collect()
}

fn describe(timeline: &Timeline, with_calls: bool) -> String {
    let Split { wall, inference, tools, waiting, other } = timeline.totals;
    let [wall, inference, tools, waiting, other] =
        [wall, inference, tools, waiting, other].map(|time| out::elapsed(time.0));
    let Timeline { run_id, agent_name, status, .. } = timeline;
    let mut sections = vec![format!(
        "{run_id} ({agent_name}, {status})\nwall {wall} = model calls {inference} + tools {tools} + stopped {waiting} + other {other}"
    )];
    let stages = timeline.stages.iter().map(|stage| {
        vec![
            text::one_line(&stage.name, 80),
            out::elapsed(stage.secs.0),
            stage.calls.to_string(),
            stage.output_tokens.to_string(),
            stage.largest_reply.to_string(),
        ]
    });
    sections.push(out::columns([out::header("STAGE,MODEL TIME,CALLS,OUTPUT,LARGEST")].into_iter().chain(stages), 1));
    let calls = timeline.calls.iter().map(|call| {
        let counts = [call.iteration, call.prompt_tokens, call.cached_tokens, call.completion_tokens]
            .map(|count| count.to_string());
        [text::one_line(&call.stage, 80), call.kind.to_string(), call.model.clone(), out::elapsed(call.secs.0)]
            .into_iter()
            .chain(counts)
            .collect()
    });
    sections.extend(with_calls.then(|| {
        out::columns([out::header("STAGE,KIND,MODEL,TIME,TURN,PROMPT,CACHED,OUTPUT")].into_iter().chain(calls), 3)
    }));
    sections.extend(timeline.warnings.iter().map(|warning| format!("warning: {warning}")));
    sections.join("\n\n")
}
