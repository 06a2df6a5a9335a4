//! Starts and stops the daemon from outside, one caller at a time.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use fs2::FileExt;
use rustix::process::{Signal, kill_process};

use super::serve::{GRACE, tuning};
use super::{link, open_lock, running};
use crate::cli::table::{DETACHED, SOCKET, VERBOSE};
use crate::cli::{patiently, signals};
use crate::config::install::Paths;
use crate::control::{About, Link, Request};
use crate::error::{Error, ErrorKind, Result};
use crate::{store, tool};

/// For a daemon to come up, which takes up all its runs first.
const PATIENCE: Duration = Duration::from_secs(60);

/// The right to start or stop the daemon, or to delete runs.
pub struct Lifecycle<'a> {
    paths: &'a Paths,
    _lock: File,
}

/// A daemon that answers and is not of an older build, and what about it the caller may not expect.
pub fn ensure(paths: &Paths) -> Result<(Link, Vec<String>)> {
    let own = About::this_process(paths);
    let current = || {
        let link = link(paths);
        let about: About = link.ask(&Request::Hello)?;
        if about.build < own.build {
            return Err(Error::new(ErrorKind::Busy, "the daemon is of an older build").fix("run `lev daemon restart`"));
        }
        Ok((link, differences(&own, &about)))
    };
    match current() {
        Err(error) if error.kind == ErrorKind::Busy => {}
        answered => return answered,
    }
    let turn = Lifecycle::lock(paths)?;
    if !turn.start(None, false)? && current().is_err() {
        let old = running(paths).and_then(|daemon| daemon.pid);
        link(paths).ask::<()>(&Request::Replace { program: program()? })?;
        // Its lock is free for a moment as it becomes the new program.
        let has_died = || {
            running(paths).is_none() && old.is_some_and(|pid| std::fs::read_link(format!("/proc/{pid}/exe")).is_err())
        };
        patiently(PATIENCE, || {
            if has_died() {
                turn.start(None, false).map(drop)
            } else {
                current().map(drop).map_err(|error| error.of_kind(ErrorKind::Busy))
            }
        })?;
    }
    current()
}

fn differences(own: &About, daemon: &About) -> Vec<String> {
    let places =
        [("config", &own.paths.config, &daemon.paths.config), ("runs directory", &own.paths.runs, &daemon.paths.runs)];
    let places = places
        .into_iter()
        .filter(|(_, own, its)| own != its)
        .map(|(what, own, its)| format!("the daemon's {what} is {}, not {}", its.display(), own.display()));
    let variables = own.variables.iter().filter(|(name, value)| daemon.variables.get(*name) != Some(value));
    let variables = variables.map(|(name, _)| format!("the daemon does not have this shell's {name}"));
    places
        .chain(variables)
        .map(|difference| {
            format!("{difference}; `lev daemon restart` gives it this environment, and --wait needs no daemon")
        })
        .collect()
}

fn program() -> Result<PathBuf> {
    std::env::current_exe().map_err(|cause| Error::failure(format!("cannot find this program's file: {cause}")))
}

impl<'a> Lifecycle<'a> {
    pub fn lock(paths: &'a Paths) -> Result<Self> {
        let (lock, path) = open_lock(&paths.root, "lifecycle.lock")?;
        let busy = |cause| {
            Error::new(ErrorKind::Busy, format!("another lev holds {}: {cause}", path.display()))
                .fix("try again when it has finished")
        };
        patiently(2 * PATIENCE, || lock.try_lock_exclusive().map_err(busy))?;
        Ok(Self { paths, _lock: lock })
    }

    /// Returns once a daemon answers. False if it was there already.
    pub(super) fn start(&self, socket: Option<&Path>, is_verbose: bool) -> Result<bool> {
        // One that holds its lock and does not answer is coming up or going down.
        patiently(PATIENCE, || match running(self.paths) {
            Some(_) => link(self.paths).ask::<About>(&Request::Hello).map(|_| false).map_err(|error| {
                match running(self.paths) {
                    Some(_) => error,
                    None => error.of_kind(ErrorKind::Busy),
                }
            }),
            // A service manager may have been faster.
            None => self.launch(socket, is_verbose).map(|()| true).map_err(|error| match running(self.paths) {
                Some(_) => error.of_kind(ErrorKind::Busy),
                None => error,
            }),
        })
    }

    fn launch(&self, socket: Option<&Path>, is_verbose: bool) -> Result<()> {
        let (program, log) = (program()?, self.paths.root.join("daemon.stdio.log"));
        let stderr = store::private_file()
            .create(true)
            .append(true)
            .open(&log)
            .map_err(|cause| Error::file("open", &log, cause))?;
        let mut command = Command::new(&program);
        command
            .args(["daemon", &format!("--{}", DETACHED.long)])
            .args(is_verbose.then(|| format!("--{}", VERBOSE.long)));
        if let Some(socket) = socket {
            command.arg(format!("--{}", SOCKET.long)).arg(socket);
        }
        command
            .envs(absolute_variables())
            .envs(tuning())
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(stderr);
        tool::detach(&mut command);
        tool::withhold_descriptors();
        let mut child = command.spawn().map_err(|cause| Error::file("run", &program, cause))?;
        let stdout = BufReader::new(child.stdout.take().expect("piped"));
        let word =
            signals::in_background(move || serde_json::from_str::<Result<()>>(&stdout.lines().next()?.ok()?).ok())?;
        let failed = |why: String| Error::failure(why).fix(format!("see {} and daemon.log beside it", log.display()));
        let error = match word.recv_timeout(PATIENCE) {
            Ok(Some(Ok(()))) => return Ok(()),
            Ok(Some(Err(error))) => child.wait().map_or(error.clone(), |_| error),
            Ok(None) => {
                failed(child.wait().map_or_else(|cause| cause.to_string(), |status| format!("it ended with {status}")))
            }
            Err(_) => failed(format!("it is not ready after {} s", PATIENCE.as_secs())),
        };
        Err(Error { message: format!("the daemon did not start: {}", error.message), ..error })
    }

    /// Returns once it has gone. One that does not heed SIGTERM is killed, which loses nothing.
    pub(super) fn stop(&self) -> Result<()> {
        let Some(daemon) = running(self.paths) else { return Ok(()) };
        let pid =
            daemon.pid.ok_or_else(|| Error::failure("the daemon is in another container").fix("stop it from there"))?;
        let stop_by = |signal| {
            let _ = kill_process(pid, signal).and_then(|()| kill_process(pid, Signal::CONT));
            patiently(3 * GRACE, || match running(self.paths).filter(|daemon| daemon.pid == Some(pid)) {
                Some(_) => Err(Error::new(ErrorKind::Busy, format!("the daemon, process {pid}, does not stop"))),
                None => Ok(()),
            })
        };
        stop_by(Signal::TERM).or_else(|_| stop_by(Signal::KILL))
    }
}

/// The variables that name files, as they read from here: the daemon works in `/`.
fn absolute_variables() -> impl Iterator<Item = (OsString, PathBuf)> {
    let names_file = |name: &str| {
        ["LEVIATH_HOME", "LEVIATH_CONFIG_PATH", "LEVIATH_RUNS_DIR", "SSL_CERT_FILE"].contains(&name)
            || name.ends_with("_API_KEY_FILE")
    };
    let of_files = std::env::vars_os().filter(move |(name, _)| name.to_str().is_some_and(names_file));
    of_files.filter_map(|(name, value)| Some((name, std::path::absolute(value).ok()?)))
}
