//! What a followed run shows on stderr: a live line on a terminal, plain lines elsewhere, and a summary.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use super::args::Args;
use super::table::PROGRESS;
use super::{ask, out};
use crate::error::{Error, Result};
use crate::run::event::{Event, EventKind};
use crate::run::{Interaction, Limit, Status};
use crate::text;
use crate::world::{Reason, Report};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Style {
    Live,
    Plain,
    Quiet,
}

const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

pub struct Progress {
    style: Style,
    has_colour: bool,
    /// When the live line that is on the screen was drawn.
    drawn: Option<Instant>,
    begun: Instant,
    stage: Option<Visit>,
    turn: u64,
    tool: String,
    run_id: String,
    /// Tokens and cost, by run of the tree.
    used: HashMap<String, (u64, Option<f64>)>,
    is_paused: bool,
}

struct Visit {
    name: String,
    entered: Instant,
    first_turn: u64,
}

fn style(args: &Args) -> Result<Style> {
    let is_live = io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|terminal| terminal != "dumb");
    let auto = if is_live { Style::Live } else { Style::Plain };
    Ok(args.word(&PROGRESS, &[auto, Style::Plain, Style::Quiet])?.unwrap_or(auto))
}

impl Progress {
    pub fn check(args: &Args) -> Result<()> {
        style(args).map(drop)
    }

    pub fn new(args: &Args) -> Self {
        let style = style(args).unwrap_or(Style::Plain);
        let has_colour = style == Style::Live && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Self {
            style,
            has_colour,
            drawn: None,
            begun: Instant::now(),
            stage: None,
            turn: 0,
            tool: String::new(),
            run_id: String::new(),
            used: HashMap::new(),
            is_paused: false,
        }
    }

    pub fn begin(&mut self, run_id: &str, is_demo: bool, warnings: &[String]) {
        run_id.clone_into(&mut self.run_id);
        self.say("", run_id);
        if is_demo {
            out::note("demo: the model's replies are scripted; the tools, gates, journal and output are real");
        }
        warnings.iter().for_each(|warning| self.warn(warning));
    }

    /// How long the live line may go without an event before its clock is redrawn.
    pub fn tick(&self) -> Option<Duration> {
        (self.style == Style::Live).then_some(REDRAW_INTERVAL)
    }

    /// For a run that is under way already.
    pub fn join(&mut self, report: &Report) {
        self.turn = self.turn.max(report.turns);
    }

    pub fn paused(&mut self) {
        if !std::mem::replace(&mut self.is_paused, true) {
            self.say("", &format!("paused; waiting for: lev resume {}", self.run_id));
        }
    }

    pub fn show(&mut self, event: &Event) {
        match &event.kind {
            EventKind::Tokens { prompt_tokens, completion_tokens, cached_tokens, cache_write_tokens, cost_usd } => {
                self.used.insert(
                    event.run_id.clone(),
                    (prompt_tokens + completion_tokens + cached_tokens + cache_write_tokens, *cost_usd),
                );
            }
            EventKind::Retry { model, delay_ms, error, .. } => {
                self.warn(&format!("{model}: {error}; trying again in {}", out::elapsed(*delay_ms)))
            }
            EventKind::AgentSpend { threshold_usd, .. } => self.warn(&format!("the run has passed ${threshold_usd}")),
            own if event.run_id == self.run_id => self.show_own(own),
            EventKind::AgentSpawned { .. } => self.say("", &format!("  + {}", event.run_id)),
            EventKind::AgentCompleted { status, result, .. } => {
                let why = result.as_ref().map_or(String::new(), |error| format!(": {}", text::one_line(error, 200)));
                self.say("", &format!("  - {} {status}{why}", event.run_id));
            }
            EventKind::Log { line } => self.warn(&format!("{}: {line}", event.run_id)),
            _ => {}
        }
        if self.drawn.is_none_or(|drawn| drawn.elapsed() >= REDRAW_INTERVAL) {
            self.redraw();
        }
    }

    fn show_own(&mut self, event: &EventKind) {
        match event {
            EventKind::AgentStatus { status, stage, iteration, .. } => {
                self.turn = *iteration;
                self.is_paused &= *status == Status::Paused;
                if self.stage.is_none() && *status == Status::Running {
                    self.enter(stage);
                }
            }
            EventKind::StageTransition { to, .. } => self.enter(to),
            EventKind::AgentCompleted { status: Status::Complete, .. } => self.leave(),
            EventKind::ToolCallStarted { tool, summary, .. } => {
                self.tool = text::one_line(&format!("{tool} {summary}"), 160);
                if self.style == Style::Plain {
                    self.say("", &format!("  {}", self.tool));
                }
            }
            EventKind::ToolCallFinished { ok, summary, .. } => {
                self.tool.clear();
                if self.style == Style::Plain && !ok {
                    self.say("", &format!("    {summary}"));
                }
            }
            EventKind::Log { line } => self.warn(line),
            _ => {}
        }
    }

    fn enter(&mut self, name: &str) {
        self.leave();
        let name = text::one_line(name, 80);
        if self.style == Style::Plain {
            self.say("", &format!("stage {name}"));
        }
        self.stage = Some(Visit { name, entered: Instant::now(), first_turn: self.turn });
    }

    fn leave(&mut self) {
        if let Some(Visit { name, entered, first_turn }) = self.stage.take().filter(|_| self.style == Style::Live) {
            let turns = text::count(self.turn.saturating_sub(first_turn) as usize, "turn");
            self.say("32", &format!("✓ {name}  {turns}, {}", out::elapsed(entered.elapsed().as_millis() as u64)));
        }
    }

    pub fn redraw(&mut self) {
        let Some(stage) = self.stage.as_ref().filter(|_| self.style == Style::Live && !self.is_paused) else { return };
        let tokens: u64 = self.used.values().map(|(tokens, _)| tokens).sum();
        let cost = self
            .used
            .values()
            .map(|(_, usd)| *usd)
            .sum::<Option<f64>>()
            .filter(|_| tokens > 0)
            .map_or(String::new(), |usd| format!(" · ${usd:.4}"));
        let doing = if self.tool.is_empty() { "model" } else { &self.tool };
        let time = out::elapsed(self.begun.elapsed().as_millis() as u64);
        let line = format!(
            "▸ {} · turn {} · {tokens} tokens{cost} · {time} · {doing}",
            stage.name,
            self.turn + u64::from(self.tool.is_empty())
        );
        let columns = rustix::termios::tcgetwinsize(io::stderr())
            .ok()
            .map(|size| size.ws_col)
            .filter(|&columns| columns > 1)
            .unwrap_or(80);
        out::draw(&format!("\r{}\x1b[K", out::fit(&line, usize::from(columns) - 1)));
        self.drawn = Some(Instant::now());
    }

    /// Takes the live line off the screen, so that something else can be written.
    pub fn clear(&mut self) {
        if self.drawn.take().is_some() {
            out::draw("\r\x1b[K");
        }
    }

    fn say(&mut self, colour: &str, line: &str) {
        self.clear();
        match self.style {
            Style::Quiet => {}
            _ if self.has_colour && !colour.is_empty() => {
                out::draw(&format!("\x1b[{colour}m{}\x1b[0m\n", text::printable(line)))
            }
            _ => out::note(line),
        }
    }

    fn warn(&mut self, warning: &str) {
        self.say("33", &format!("warning: {}", text::one_line(warning, 1000)));
    }

    pub fn waiting(&mut self, request: &Interaction) {
        self.say(
            "",
            &format!("{}\n  waiting for: lev respond {} {}", ask::describe(request), request.id, request.answered_by()),
        );
    }

    pub fn finish(&mut self, report: &Report) {
        if report.reason == Reason::Complete {
            report.flags.degradations().iter().for_each(|degradation| self.warn(degradation));
        } else if self.style == Style::Quiet {
            self.style = Style::Plain;
            report.run_id.iter().for_each(|run_id| self.say("", run_id));
        }
        if let Some(message) = report.error.clone() {
            out::error(&Error { fix: report.fix.clone(), ..Error::failure(message) });
        }
        let (Some(run_id), Some(status)) = (&report.run_id, report.status) else { return };
        for request in &report.interactions {
            self.say(
                "",
                &format!("{}\n  answer: lev respond {} {}", ask::describe(request), request.id, request.answered_by()),
            );
        }
        let raise = match report.reason {
            Reason::Limit(Limit::Cost) => " --max-cost USD",
            Reason::Limit(Limit::Tokens) => " --max-tokens N",
            Reason::Limit(Limit::Turns) => " --max-turns N",
            Reason::Limit(Limit::Time) => " --max-time DURATION",
            _ => "",
        };
        // A detached run goes on by itself once it is answered, and a watcher that leaves has not stopped it.
        let goes_on = report.is_detached && matches!(report.reason, Reason::NeedsPerson | Reason::Signal(_));
        if !matches!(status, Status::Complete | Status::Error) && !goes_on {
            self.say(
                "",
                &format!("  resume: lev resume {run_id}{}{raise}", if report.is_detached { "" } else { " --wait" }),
            );
        }
        let usage = &report.usage;
        let estimated = if usage.estimated_calls > 0 { " (estimated)" } else { "" };
        let cost = if usage.cost_usd.is_some() { out::cost(usage) } else { "cost unknown".to_owned() };
        let turns = text::count(report.turns as usize, "turn");
        self.say(
            "",
            &format!(
                "{status}: {turns}, {} tokens{estimated}, {cost}, {}",
                usage.tokens(),
                out::elapsed(report.working_ms)
            ),
        );
    }
}
