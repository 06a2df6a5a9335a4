//! Watches a run in this process until it stops: its events, its questions, signals, and the exit code.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_channel::{Receiver, after, never, select, select_biased};
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::args::Args;
use super::demo::Demo;
use super::progress::Progress;
use super::table::{EVENTS, JSON, ON_ASK};
use super::{ask, out};
use crate::control;
use crate::error::{Error, Result};
use crate::run::event::Event;
use crate::run::{Answer, Interaction, Stop};
use crate::world::{AgentWorld, Handle, Reason, Report};

/// How long a signalled process may spend on its last words, should nobody be reading them.
const SIGNAL_GRACE: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnAsk {
    Prompt,
    Stop,
    Deny,
    Wait,
}

impl OnAsk {
    pub fn given(args: &Args) -> Result<Option<Self>> {
        args.word(&ON_ASK, &[Self::Prompt, Self::Stop, Self::Deny, Self::Wait])
    }

    fn chosen(args: &Args) -> Result<Self> {
        let has_terminal = ask::has_terminal();
        match Self::given(args)? {
            Some(Self::Prompt) if !has_terminal => {
                Err(Error::usage("--on-ask prompt needs a terminal").fix("use stop, deny or wait"))
            }
            given => Ok(given.unwrap_or(if has_terminal { Self::Prompt } else { Self::Stop })),
        }
    }
}

pub struct Started {
    pub world: AgentWorld,
    pub events: Receiver<Event>,
    pub handle: Handle,
    pub warnings: Vec<String>,
    pub demo: Option<Demo>,
}

/// The one place where an outcome becomes an exit code.
pub fn exit_code(reason: Reason) -> u8 {
    match reason {
        Reason::Complete => 0,
        Reason::Error => 1,
        Reason::Usage => 2,
        Reason::Limit(_) | Reason::Degraded => 3,
        Reason::NeedsPerson => 4,
        Reason::Cancelled => 5,
        Reason::ProviderUnavailable | Reason::Busy => 75,
        Reason::Setup => 78,
        Reason::Signal(signal) => 128 + signal as u8,
    }
}

/// Runs what `start` starts, and ends with a report whatever happens.
pub fn host(args: &Args, start: fn(&Args) -> Result<Started>) -> Result<u8> {
    let mut progress = Progress::new(args);
    let report = watch(args, start, &mut progress).unwrap_or_else(Report::from);
    progress.clear();
    let printed = print(args, &report);
    progress.finish(&report);
    printed.map(|()| exit_code(report.reason))
}

fn print(args: &Args, report: &Report) -> Result<()> {
    #[derive(Serialize)]
    struct Closing<'a> {
        #[serde(skip_serializing_if = "Option::is_none")]
        r#type: Option<&'static str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        at: Option<u64>,
        exit_code: u8,
        #[serde(flatten)]
        report: &'a Report,
    }
    if !args.has(&JSON) && !args.has(&EVENTS) {
        return report.answer().map_or(Ok(()), out::answer);
    }
    let (r#type, at) = args.has(&EVENTS).then(|| ("exit", crate::store::now() / 1000)).unzip();
    out::json(&Closing { r#type, at, exit_code: exit_code(report.reason), report })
}

fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<Receiver<T>> {
    let (sender, done) = crossbeam_channel::bounded(1);
    let spawned = std::thread::Builder::new().spawn(move || drop(sender.send(work())));
    spawned.map(|_| done).map_err(|cause| Error::failure(format!("cannot start a thread: {cause}")))
}

/// Stops the world's runs on the first signal, from a thread of its own: this one may be stuck on a full pipe.
fn catch_signals(world: Arc<OnceLock<AgentWorld>>) -> Result<Receiver<i32>> {
    let mut signals =
        signal_hook::iterator::Signals::new([SIGTERM, SIGINT].into_iter().chain((!is_under_nohup()).then_some(SIGHUP)))
            .map_err(|cause| Error::failure(format!("cannot catch signals: {cause}")))?;
    let (sender, caught) = crossbeam_channel::bounded(1);
    in_background(move || {
        let Some(signal) = signals.forever().next() else { return };
        world.get().into_iter().for_each(|world| world.stop_all(&Stop::Signal(signal)));
        let _ = sender.send(signal);
        std::thread::sleep(SIGNAL_GRACE);
        std::process::exit(exit_code(Reason::Signal(signal)).into());
    })?;
    Ok(caught)
}

fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & 1 << (SIGHUP - 1) != 0)
}

fn signalled(report: Report, signal: i32) -> Report {
    Report { reason: Reason::Signal(signal), error: Some(format!("stopped by signal {signal}")), ..report }
}

fn watch(args: &Args, start: fn(&Args) -> Result<Started>, progress: &mut Progress) -> Result<Report> {
    args.check()?;
    Progress::check(args)?;
    let on_ask = OnAsk::chosen(args)?;
    let stoppable = Arc::new(OnceLock::new());
    let signals = catch_signals(stoppable.clone())?;
    // Starting may read stdin, run seeds or wait for a lock, and a signal must end any of those too.
    let own_args = args.clone();
    let starting = in_background(move || start(&own_args))?;
    let Started { world, events, handle, warnings, demo } = select! {
        recv(starting) -> started => started.map_err(|_| Error::failure("lev hit a bug of its own while starting the run"))??,
        recv(signals) -> signal => return Ok(signalled(Error::failure("").into(), signal.unwrap_or(SIGTERM))),
    };
    let _ = stoppable.set(world.clone());
    progress.begin(&handle.run_id, demo.is_some(), &warnings);
    let mut watcher =
        Watcher { world: &world, events, signals, progress, prints_events: args.has(&EVENTS), on_ask, answered: None };
    let run_id = handle.run_id.clone();
    let report = watcher.see_through(handle).unwrap_or_else(|error| Report { run_id: Some(run_id), ..error.into() });
    world.close();
    Ok(report)
}

struct Watcher<'a> {
    world: &'a AgentWorld,
    events: Receiver<Event>,
    signals: Receiver<i32>,
    progress: &'a mut Progress,
    prints_events: bool,
    on_ask: OnAsk,
    /// Tells of answers given by `lev respond`, once this process listens for them.
    answered: Option<Receiver<String>>,
}

impl Watcher<'_> {
    fn see_through(&mut self, mut handle: Handle) -> Result<Report> {
        loop {
            let report = self.until_stopped(&handle)?;
            let waits = report.reason == Reason::NeedsPerson
                && (self.on_ask == OnAsk::Wait || self.on_ask == OnAsk::Prompt && ask::has_terminal());
            let Some(request) = report.interactions.first().filter(|_| waits) else { return Ok(report) };
            if let Some(unanswered) = self.until_answered(&handle.run_id, request)? {
                return Ok(if let Reason::Signal(signal) = unanswered { signalled(report, signal) } else { report });
            }
            handle = self.world.resume(&handle.run_id, |_| {})?;
        }
    }

    fn until_stopped(&mut self, handle: &Handle) -> Result<Report> {
        loop {
            let tick = self.progress.tick().map_or_else(never, after);
            select_biased! {
                recv(self.events) -> event => event.iter().for_each(|event| self.show(event)),
                recv(handle.stopped) -> report => {
                    self.events.clone().try_iter().for_each(|event| self.show(&event));
                    return report.map_err(|_| Error::failure("the run ended without a report"));
                }
                // For a run that was taken up just after the signal's own thread had looked.
                recv(self.signals) -> signal => self.world.stop_all(&Stop::Signal(signal.unwrap_or(SIGTERM))),
                recv(tick) -> _ => self.progress.redraw(),
            }
        }
    }

    fn show(&mut self, event: &Event) {
        if self.prints_events {
            self.progress.clear();
            // The run matters more than its commentary, and the closing line reports a stdout that stays broken.
            let _ = out::json(event);
        }
        self.progress.show(event);
    }

    /// `None` once the answer is in the journal; otherwise why none will come.
    fn until_answered(&mut self, run_id: &str, request: &Interaction) -> Result<Option<Reason>> {
        self.progress.clear();
        let answered = match &self.answered {
            Some(answered) => answered.clone(),
            None => self.answered.insert(control::listen(self.world)?).clone(),
        };
        let expiry = self.world.config().limits.interaction_timeout.map_or_else(never, after);
        let mut dialogue = (self.on_ask == OnAsk::Prompt).then(|| ask::Dialogue::open(request));
        if dialogue.is_none() {
            self.progress.waiting(request);
        }
        let typed = dialogue.as_ref().map_or_else(never, |_| ask::typed_lines());
        let answer = loop {
            select! {
                recv(answered) -> _ => return Ok(None),
                recv(self.signals) -> signal => return Ok(Some(Reason::Signal(signal.unwrap_or(SIGTERM)))),
                recv(expiry) -> _ => break Answer::Absent,
                recv(typed) -> line => match (line, &mut dialogue) {
                    (Ok(line), Some(dialogue)) => if let Some(answer) = dialogue.hear(&line) { break answer },
                    _ => return Ok(Some(Reason::NeedsPerson)),
                },
            }
        };
        // If `lev respond` was a moment faster, its answer stands.
        self.world
            .answer(run_id, &request.id, answer)
            .or_else(|error| answered.recv_timeout(SIGNAL_GRACE).map(drop).map_err(|_| error))?;
        Ok(None)
    }
}
