//! The `lev` command: parse, call, print. No run logic lives here.

mod args;
mod ask;
mod daemon;
mod demo;
mod follow;
mod graph;
mod help;
mod inputs;
mod inspect;
mod logging;
mod out;
mod progress;
mod prune;
mod ps;
mod respond;
mod run;
mod signals;
mod steer;
mod table;
mod timeline;
mod validate;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use crate::config::install::Paths;
use crate::error::{ErrorKind, Result};
use crate::store::Runs;

pub fn main() -> ExitCode {
    ExitCode::from(dispatch().unwrap_or_else(|error| {
        out::error(&error);
        match error.kind {
            ErrorKind::Usage => 2,
            ErrorKind::Busy => 75,
            ErrorKind::Failure | ErrorKind::Setup => 1,
        }
    }))
}

fn dispatch() -> Result<u8> {
    let args = args::parse(std::env::args_os().skip(1))?;
    logging::init(args.has(&table::VERBOSE));
    if args.has(&table::VERSION) {
        return out::line(concat!("lev ", env!("CARGO_PKG_VERSION"))).map(|()| 0);
    }
    match args.command {
        Some(command) if args.has(&table::HELP) => out::line(&help::of_command(command)).map(|()| 0),
        Some(command) if command.reports_own_errors() => (command.run)(&args),
        Some(command) => args.check().and_then(|()| (command.run)(&args)),
        None if args.has(&table::HELP) => out::line(&help::overview()).map(|()| 0),
        None => args.check().map(|()| {
            out::note(&help::overview());
            2
        }),
    }
}

fn runs() -> Result<Runs> {
    Ok(Runs::new(Paths::from_environment()?.runs))
}

/// Repeats `attempt` while it finds something busy. The other party may be on another machine, so there is nothing to wait on but time.
fn patiently<T>(patience: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let begun = Instant::now();
    loop {
        match attempt() {
            Err(error) if error.kind == ErrorKind::Busy && begun.elapsed() < patience => {
                std::thread::sleep((begun.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(100)));
            }
            attempted => return attempted,
        }
    }
}
