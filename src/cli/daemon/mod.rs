//! `lev daemon`, and the files by which others find it.

mod launch;
mod serve;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::process::{Flock, FlockType, Pid, fcntl_getlk};

pub use launch::{Lifecycle, ensure};

use super::args::Args;
use super::out;
use super::table::{DETACHED, SOCKET};
use crate::config::install::Paths;
use crate::control::{Link, Request};
use crate::error::{Error, Result};
use crate::store::Address;
use crate::text;
use crate::world::Survey;

/// Locked by the daemon for as long as it lives, and never removed.
const LOCK: &str = "daemon.lock";
const TOKEN: &str = "control.token";

pub fn daemon(args: &Args) -> Result<u8> {
    let paths = Paths::from_environment()?;
    let socket = args
        .value(&SOCKET)
        .map(std::path::absolute)
        .transpose()
        .map_err(|cause| Error::usage(format!("--socket: {cause}")))?;
    let socket = socket.as_deref();
    let is_meant = || {
        socket.is_none_or(|socket| {
            socket
                .canonicalize()
                .is_ok_and(|socket| paths.daemon_socket().canonicalize().is_ok_and(|own| own == socket))
        })
    };
    let start = |turn: &Lifecycle| turn.start(socket, args.has(&super::table::VERBOSE));
    let said = match args.operand(0) {
        None => return serve::serve(paths, socket, args.has(&DETACHED)).map(|()| 0),
        Some("start") => match start(&Lifecycle::lock(&paths)?)? {
            true => "daemon started".to_owned(),
            false if is_meant() => "daemon already running".to_owned(),
            false => {
                return Err(Error::failure("the daemon is running on another socket")
                    .fix("`lev daemon restart --socket PATH` moves it"));
            }
        },
        Some("stop") if running(&paths).is_some() && is_meant() => {
            Lifecycle::lock(&paths)?.stop().map(|()| "daemon stopped".to_owned())?
        }
        Some("restart") => {
            // So that a config that does not load never costs the daemon that works.
            paths.load_config()?;
            let turn = Lifecycle::lock(&paths)?;
            turn.stop().and_then(|()| start(&turn)).map(|_| "daemon restarted".to_owned())?
        }
        Some("status") if let Some(daemon) = running(&paths).filter(|_| is_meant()) => status(&paths, &daemon),
        Some("stop" | "status") => "daemon not running".to_owned(),
        Some(action @ ("install" | "uninstall")) => {
            return Err(Error::usage(format!("this version of lev has no `daemon {action}`"))
                .fix("have your service manager run `lev daemon`"));
        }
        Some(other) => {
            return Err(Error::usage(format!("`{other}` is not an action"))
                .fix(text::suggest(other, ["start", "stop", "restart", "status"])));
        }
    };
    out::line(&said).map(|()| 0)
}

fn status(paths: &Paths, daemon: &Running) -> String {
    let first = match link(paths).ask::<Survey>(&Request::Survey) {
        Ok(survey) => format!("daemon running ({} agents)", survey.runs.len()),
        Err(error) => format!("daemon not answering: {}", error.message),
    };
    let Some(pid) = daemon.pid else { return first };
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let is_supervised =
        environment.split(|byte| *byte == 0).any(|variable| variable == format!("SYSTEMD_EXEC_PID={pid}").as_bytes());
    format!("{first}\npid {pid}, {}", if is_supervised { "supervised by systemd" } else { "not supervised by systemd" })
}

pub struct Running {
    /// Unknown if it is in another container.
    pid: Option<Pid>,
}

/// The kernel says who holds the lock, so a stale file never names a stranger.
pub fn running(paths: &Paths) -> Option<Running> {
    let lock = File::open(paths.root.join(LOCK)).ok()?;
    fcntl_getlk(&lock, &Flock::from(FlockType::WriteLock)).ok()?.map(|held| Running { pid: held.pid })
}

/// To the daemon as it is now. Whether there is one shows when it is asked.
pub fn link(paths: &Paths) -> Link {
    Link::There(Address {
        socket: paths.daemon_socket(),
        token: fs::read_to_string(paths.root.join(TOKEN)).unwrap_or_default(),
    })
}

fn open_lock(root: &Path, name: &str) -> Result<(File, PathBuf)> {
    let path = root.join(name);
    let file = crate::store::make_directory(root).and_then(|()| crate::store::private_file().create(true).open(&path));
    let refuse = |cause| {
        Error::setup(format!("cannot write {}: {cause}", path.display()))
            .fix("set LEVIATH_HOME to a directory this user can write")
    };
    Ok((file.map_err(refuse)?, path))
}
