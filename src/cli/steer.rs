//! `lev msg`, `pause` and `cancel`, and the way to a run wherever it is held.

use std::collections::HashMap;
use std::time::Duration;

use rustix::process::{Signal, kill_process};

use super::args::Args;
use super::table::{ATTACH, FORCE};
use super::{daemon, out, patiently};
use crate::config::Config;
use crate::config::install::Paths;
use crate::control::{Link, Request, listener_of};
use crate::error::{Error, Result};
use crate::run::Message;
use crate::store::{Address, Runs};
use crate::world::{AgentWorld, Role};

/// A run that is changing hands is held for a moment by a process that takes no requests.
pub const HANDOVER: Duration = Duration::from_secs(10);

/// The process that holds the run, or any other of its tree.
pub fn holder(paths: &Paths, run_id: &str) -> Option<Address> {
    let runs = Runs::new(paths.runs.clone());
    let of_tree = || {
        let state = runs.load(run_id).ok()?;
        runs.load_tree(state.root_id()).ok()?.iter().find_map(|run| runs.holder(run.id()))
    };
    runs.address_of(&runs.holder(run_id).or_else(of_tree)?)
}

/// Through the process that holds the run, or else straight to its journal. True if there is such a process.
pub fn deliver(paths: &Paths, run_id: &str, request: &Request) -> Result<bool> {
    patiently(HANDOVER, || {
        if let Some(address) = holder(paths, run_id) {
            return Link::There(address).ask(request).map(|()| true);
        }
        // The daemon may keep its runs elsewhere.
        if daemon::running(paths).is_some() && Runs::new(paths.runs.clone()).load_if_any(run_id)?.is_none() {
            return daemon::link(paths).ask(request).map(|()| true);
        }
        // None of these depends on a setting, so a config that is being mended does not stand in the way.
        let visitor = AgentWorld::open(Role::Visitor, paths.clone(), Some(Config::default()), HashMap::new())?;
        let written = Link::Here(visitor.clone()).ask(request);
        visitor.close();
        written.map(|()| false)
    })
}

pub fn note_no_host(run_id: &str) {
    out::note(&format!("no process is at work on the run; it goes on with: lev resume {run_id} [--wait]"));
}

pub fn msg(args: &Args) -> Result<u8> {
    if args.has(&ATTACH) {
        return Err(Error::usage("this version of lev has no attachments")
            .fix("put the file in the run's workdir, and name it in the message"));
    }
    let [run_id, text] = [0, 1].map(|index| args.operand(index).unwrap_or_default().to_owned());
    let request = Request::Message { run_id: run_id.clone(), message: Message { text, region: None, id: None } };
    if !deliver(&Paths::from_environment()?, &run_id, &request)? {
        note_no_host(&run_id);
    }
    out::line("message delivered").map(|()| 0)
}

pub fn pause(args: &Args) -> Result<u8> {
    let run_id = args.operand(0).unwrap_or_default();
    deliver(&Paths::from_environment()?, run_id, &Request::Pause { run_id: run_id.to_owned() })?;
    out::line("paused").map(|()| 0)
}

pub fn cancel(args: &Args) -> Result<u8> {
    let (paths, run_id) = (Paths::from_environment()?, args.operand(0).unwrap_or_default());
    let request = Request::Cancel { run_id: run_id.to_owned() };
    if let Err(error) = deliver(&paths, run_id, &request) {
        // A run has one writer, so the only way past a process that has hung is to end it.
        let is_hung =
            |address: &Address| Link::There(address.clone()).ask::<crate::control::About>(&Request::Hello).is_err();
        let pid = holder(&paths, run_id)
            .filter(|address| args.has(&FORCE) && is_hung(address))
            .and_then(|address| listener_of(&address.socket))
            .ok_or(error)?;
        kill_process(pid, Signal::KILL)
            .map_err(|cause| Error::failure(format!("cannot kill process {pid}: {cause}")))?;
        out::note(&format!(
            "process {pid} held the run and did not answer, so it was killed; if it was the daemon, `lev daemon start` takes up its other runs"
        ));
        deliver(&paths, run_id, &request)?;
    }
    let status = Runs::new(paths.runs).load_if_any(run_id)?.map(|state| state.status());
    match status.filter(|status| *status != crate::run::Status::Cancelled) {
        Some(status) => out::line(&format!("the run had ended as {status}; nothing below it is at work now")),
        None => out::line("cancelled"),
    }
    .map(|()| 0)
}
