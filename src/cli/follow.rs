//! Follows a run until it stops, here or in another process: its events, its questions, signals, and the exit code.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_channel::{Receiver, after, never, select, select_biased};
use serde::Serialize;
use signal_hook::consts::SIGTERM;

use super::args::Args;
use super::demo::Demo;
use super::progress::Progress;
use super::steer::{self, HANDOVER};
use super::table::{EVENTS, JSON, ON_ASK};
use super::{ask, out, patiently, signals};
use crate::config::install::Paths;
use crate::control::{Link, Request, Server};
use crate::error::{Error, ErrorKind, Result};
use crate::run::event::{Event, EventKind};
use crate::run::{Interaction, Status, Stop};
use crate::store::Runs;
use crate::world::{AgentWorld, Reason, Report, Update};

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

pub struct Subject {
    pub paths: Paths,
    pub run_id: String,
    pub updates: Receiver<Update>,
    /// Set if the run is in this process.
    pub world: Option<AgentWorld>,
    pub server: Option<Server>,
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
        Reason::ProviderUnavailable | Reason::Busy | Reason::Paused => 75,
        Reason::Setup => 78,
        Reason::Signal(signal) => 128 + signal as u8,
    }
}

/// Follows what `start` gives, and ends with a report whatever happens.
pub fn to_the_end(args: &Args, start: fn(&Args) -> Result<Subject>) -> Result<u8> {
    let mut progress = Progress::new(args);
    let report = follow(args, start, &mut progress).unwrap_or_else(Report::from);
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

/// `lev watch`.
pub fn watch(args: &Args) -> Result<u8> {
    to_the_end(args, |args| {
        let (paths, run_id) = (Paths::from_environment()?, args.operand(0).unwrap_or_default().to_owned());
        if OnAsk::given(args)? == Some(OnAsk::Deny) {
            return Err(Error::usage("a watcher changes nothing of a run, so --on-ask cannot be `deny`")
                .fix(format!("lev resume {run_id} --on-ask deny")));
        }
        // A channel that has ended, so that the run's host is looked for.
        let updates = crossbeam_channel::bounded(0).1;
        Ok(Subject { paths, run_id, updates, world: None, server: None, warnings: Vec::new(), demo: None })
    })
}

fn signalled(report: Report, signal: i32) -> Report {
    Report { reason: Reason::Signal(signal), error: Some(format!("stopped by signal {signal}")), ..report }
}

fn follow(args: &Args, start: fn(&Args) -> Result<Subject>, progress: &mut Progress) -> Result<Report> {
    args.check()?;
    Progress::check(args)?;
    let on_ask = OnAsk::chosen(args)?;
    let (stoppable, (sender, signals)) = (Arc::new(OnceLock::<AgentWorld>::new()), crossbeam_channel::bounded(1));
    let own_world = stoppable.clone();
    signals::catch::<()>(move |signal| {
        own_world.get().into_iter().for_each(|world| world.stop_all(&Stop::Signal(signal)));
        let _ = sender.send(signal);
        std::thread::sleep(SIGNAL_GRACE);
        std::process::exit(exit_code(Reason::Signal(signal)).into());
    })?;
    // Starting may read stdin, run seeds or wait for a lock, and a signal must end any of those too.
    let own_args = args.clone();
    let starting = signals::in_background(move || start(&own_args))?;
    let subject = select! {
        recv(starting) -> started => started.map_err(|_| Error::failure("lev hit a bug of its own while starting the run"))??,
        recv(signals) -> signal => return Ok(signalled(Error::failure("").into(), signal.unwrap_or(SIGTERM))),
    };
    let _ = subject.world.clone().map(|world| stoppable.set(world));
    progress.begin(&subject.run_id, subject.demo.is_some(), &subject.warnings);
    let runs = Runs::new(subject.paths.runs.clone());
    let _pin = runs.pin(&subject.run_id);
    let mut follower = Follower {
        subject,
        runs,
        signals,
        progress,
        prints_events: args.has(&EVENTS),
        on_ask,
        has_seen_end: false,
        announced: Vec::new(),
        dialogue: None,
        postponed: Vec::new(),
    };
    let stopped = follower.until_stopped();
    let run_id = Some(follower.subject.run_id.clone());
    Ok(follower.wind_up(stopped).unwrap_or_else(|error| Report { run_id, ..error.into() }))
}

struct Follower<'a> {
    subject: Subject,
    runs: Runs,
    signals: Receiver<i32>,
    progress: &'a mut Progress,
    prints_events: bool,
    on_ask: OnAsk,
    has_seen_end: bool,
    /// The ids of the open requests that have been shown.
    announced: Vec<String>,
    dialogue: Option<ask::Dialogue>,
    /// Events that came while a question was on the screen, which they must not write over.
    postponed: Vec<Event>,
}

impl Follower<'_> {
    fn report(&self) -> Result<Report> {
        Report::of_tree(&self.runs, &self.subject.run_id)
    }

    fn until_stopped(&mut self) -> Result<Report> {
        // It may have stopped before anyone listened.
        if self.subject.world.is_some() {
            let report = self.report()?;
            // A run that had ended before gives no event of it.
            self.has_seen_end = report.cause.as_ref().is_some_and(Stop::is_end);
            if let Some(report) = if report.cause.is_some() { self.take(Update::Halted)? } else { None } {
                return Ok(report);
            }
        }
        loop {
            let tick = self.progress.tick().filter(|_| self.dialogue.is_none()).map_or_else(never, after);
            let typed = self.dialogue.as_ref().map_or_else(never, |_| ask::typed_lines());
            let stopped = select_biased! {
                recv(self.signals) -> signal => {
                    let (signal, report) = (signal.unwrap_or(SIGTERM), self.report()?);
                    let has_ended = report.cause.as_ref().is_some_and(Stop::is_end);
                    Some(if has_ended { report } else { signalled(Report { cause: Some(Stop::Signal(signal)), ..report }, signal) })
                }
                recv(self.subject.updates) -> update => match update {
                    Ok(update) => self.take(update)?,
                    Err(_) => self.find_host()?,
                },
                recv(typed) -> line => match line {
                    Ok(line) => self.hear(&line)?,
                    Err(_) => Some(self.report()?),
                },
                recv(tick) -> _ => {
                    self.progress.redraw();
                    None
                }
            };
            if let Some(report) = stopped {
                return Ok(report);
            }
        }
    }

    /// `first`, and all that has come since: a hundred workers that stop together cost one look at the journals.
    fn take(&mut self, first: Update) -> Result<Option<Report>> {
        let (mut has_halted, updates) = (false, self.subject.updates.clone());
        for update in [first].into_iter().chain(updates.try_iter().take(updates.len())) {
            match update {
                Update::Event(event) => {
                    // Any change of status may have closed the request that is on the screen.
                    has_halted |= self.dialogue.is_some() && matches!(event.kind, EventKind::AgentStatus { .. });
                    self.show(&event);
                }
                Update::Halted => has_halted = true,
                Update::RollCall => {}
                Update::Broken(error) => {
                    let run_id = Some(self.subject.run_id.clone());
                    return Ok(Some(Report { run_id, status: Some(Status::Error), ..error.into() }));
                }
            }
        }
        let Some(report) = (has_halted || self.has_seen_end).then(|| self.report()).transpose()? else {
            return Ok(None);
        };
        // The journal is ahead of the events, whose last ones are still to come.
        let is_early = report.cause.as_ref().is_some_and(Stop::is_end) && !self.has_seen_end;
        Ok(if is_early { None } else { self.consider(report) })
    }

    /// Listens to the process that holds the run now. A daemon that is restarting gets a moment to come back.
    fn find_host(&mut self) -> Result<Option<Report>> {
        let Subject { paths, run_id, .. } = &self.subject;
        let listen =
            || steer::holder(paths, run_id).map(|address| Link::There(address).watch(Some(run_id))).transpose();
        let found = patiently(HANDOVER, || {
            let updates = listen().map_err(|error| error.of_kind(ErrorKind::Busy))?;
            // Only now, so that nothing falls between what is read and what is heard.
            let report = self.report()?;
            let comes_back = report.is_detached
                && (report.cause.is_none() || self.on_ask != OnAsk::Stop && report.reason == Reason::NeedsPerson);
            if updates.is_none() && comes_back && self.signals.is_empty() {
                Err(Error::new(ErrorKind::Busy, ""))
            } else {
                Ok((updates, report))
            }
        });
        match found {
            Ok((Some(updates), report)) => {
                self.subject.updates = updates;
                self.progress.join(&report);
                Ok(self.consider(report))
            }
            Err(error) if error.kind != ErrorKind::Busy || !error.message.is_empty() => Err(error),
            _ => self.report().map(|report| match report.cause {
                None => Some(Report { error: Some("no process is at work on the run".to_owned()), ..report }),
                Some(_) => Some(report),
            }),
        }
    }

    /// The report, if it is the last.
    fn consider(&mut self, report: Report) -> Option<Report> {
        self.announced.retain(|id| report.interactions.iter().any(|open| open.id == *id));
        self.dialogue.take_if(|dialogue| !report.interactions.contains(&dialogue.request));
        match (&report.cause, self.on_ask) {
            (None, _) => {}
            (Some(Stop::Paused), _) => self.progress.paused(),
            (Some(Stop::NeedsPerson), OnAsk::Wait) if report.reason == Reason::NeedsPerson => {
                self.announce(&report.interactions)
            }
            (Some(Stop::NeedsPerson), OnAsk::Prompt) if report.reason == Reason::NeedsPerson && ask::has_terminal() => {
                self.progress.clear();
                self.dialogue.get_or_insert_with(|| ask::Dialogue::open(report.interactions[0].clone()));
            }
            _ => return Some(report),
        }
        None
    }

    fn announce(&mut self, open: &[Interaction]) {
        for request in open {
            if !self.announced.contains(&request.id) {
                self.announced.push(request.id.clone());
                self.progress.waiting(request);
            }
        }
    }

    fn hear(&mut self, line: &str) -> Result<Option<Report>> {
        let Some(answer) = self.dialogue.as_mut().and_then(|dialogue| dialogue.hear(line)) else { return Ok(None) };
        let request_id = self.dialogue.take().map(|dialogue| dialogue.request.id).unwrap_or_default();
        let tree = self.runs.load_tree(&self.subject.run_id)?;
        // If `lev respond` was a moment faster, its answer stands.
        if let Some(asker) = tree.iter().find(|run| run.open_interaction().is_some_and(|open| open.id == request_id)) {
            let request = Request::Answer { run_id: asker.id().to_owned(), request_id, answer };
            let answered = match &self.subject.world {
                Some(world) => Link::Here(world.clone()).ask(&request),
                None => steer::deliver(&self.subject.paths, asker.id(), &request).map(drop),
            };
            answered.err().iter().for_each(out::error);
        }
        self.take(Update::Halted)
    }

    fn show(&mut self, event: &Event) {
        self.has_seen_end |=
            event.run_id == self.subject.run_id && matches!(event.kind, EventKind::AgentCompleted { .. });
        if self.prints_events {
            self.progress.clear();
            // The run matters more than its commentary, and the closing line reports a stdout that stays broken.
            let _ = out::json(event);
        }
        self.postponed.push(event.clone());
        if self.dialogue.is_none() {
            self.postponed.drain(..).for_each(|event| self.progress.show(&event));
        }
    }

    /// Stops all else that this process hosts, and says how things stand then.
    fn wind_up(&mut self, stopped: Result<Report>) -> Result<Report> {
        let Some(world) = self.subject.world.take() else { return stopped };
        self.dialogue = None;
        let cause = stopped.as_ref().ok().and_then(|report| report.cause.clone());
        let was_alone = world.wind_up(&self.subject.run_id, &cause.unwrap_or(Stop::Paused));
        let report = stopped.and_then(|early| match early.reason {
            _ if was_alone || early.cause.is_none() => Ok(early),
            Reason::Signal(signal) => self.report().map(|report| signalled(report, signal)),
            _ => self.report(),
        });
        world.close();
        self.subject.server.iter().for_each(Server::finish);
        for update in self.subject.updates.clone().try_iter() {
            if let Update::Event(event) = update {
                self.show(&event);
            }
        }
        report
    }
}
