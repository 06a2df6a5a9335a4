//! The daemon's process, from its lock to its exit.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::Duration;

use crossbeam_channel::{Receiver, select};
use rustix::fs::{FlockOperation, fcntl_lock};

use super::{LOCK, TOKEN, open_lock, running};
use crate::cli::logging::LogFile;
use crate::cli::{out, signals};
use crate::config::install::Paths;
use crate::control::{Server, listener_of};
use crate::error::{Error, Result};
use crate::store;
use crate::tool::THRIFTY_MALLOC;
use crate::world::{AgentWorld, Role};

/// For the commands that are running when the daemon is told to stop.
pub(super) const GRACE: Duration = Duration::from_secs(5);

const PID: &str = "daemon.pid";

struct Daemon {
    world: AgentWorld,
    server: Server,
    signalled: Receiver<i32>,
    _lock: File,
}

/// A detached daemon tells the process that started it how that went, in one line on stdout.
pub(super) fn serve(paths: Paths, socket: Option<&Path>, is_detached: bool) -> Result<()> {
    if let (Some(_), Ok(program)) = (tuning(), std::env::current_exe()) {
        // If this fails, the daemon only uses more memory.
        become_program(&program);
    }
    let started = start(&paths, socket, is_detached);
    if is_detached {
        let _ = out::json(&started.as_ref().map(drop));
    }
    let Daemon { world, server, signalled, _lock } = started?;
    let successor = select! {
        recv(signalled) -> _ => None,
        recv(server.successor) -> program => program.ok(),
    };
    log::info!("the daemon is stopping");
    server.unbind();
    world.shut_down(GRACE);
    world.close();
    server.finish();
    let _ = [TOKEN, PID].map(|name| fs::remove_file(paths.root.join(name)));
    let Some(program) = successor.filter(|_| signalled.is_empty()) else { return Ok(()) };
    log::info!("the daemon becomes {}", program.display());
    Err(become_program(&program))
}

/// What the daemon's environment still lacks.
pub(super) fn tuning() -> Option<(&'static str, &'static str)> {
    // glibc takes it out of a privileged program's environment, but the kernel's copy still shows that it was given.
    let given = fs::read("/proc/self/environ").ok()?;
    Some(THRIFTY_MALLOC)
        .filter(|(name, _)| !given.split(|byte| *byte == 0).any(|variable| variable.starts_with(name.as_bytes())))
}

/// Returns only if it fails.
fn become_program(program: &Path) -> Error {
    Error::file(
        "run",
        program,
        std::process::Command::new(program).args(std::env::args_os().skip(1)).envs(tuning()).exec(),
    )
}

fn start(paths: &Paths, socket: Option<&Path>, is_detached: bool) -> Result<Daemon> {
    let signalled = signals::catch(|signal| signal)?;
    // A limit on file sizes then fails one run's write, where the signal would end all runs.
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, std::sync::Arc::default());
    let (lock, lock_path) = open_lock(&paths.root, LOCK)?;
    fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive).map_err(|cause| match running(paths) {
        Some(_) => Error::failure(format!("a daemon is already running in {}", paths.root.display()))
            .fix("`lev daemon stop` stops it"),
        None => Error::file("lock", &lock_path, cause),
    })?;
    let own_socket = paths.daemon_socket();
    if let Some(pid) = listener_of(&own_socket) {
        return Err(Error::failure(format!(
            "process {pid}, which is not this lev, listens on {}",
            own_socket.display()
        ))
        .fix("stop it first"));
    }
    let world = AgentWorld::open(Role::Daemon, paths.clone(), None, HashMap::new())?;
    let config = world.config();
    LogFile::open(paths.root.join("daemon.log"), config.max_log_bytes as u64, !is_detached)?.install();
    config.complaints(&paths.config).for_each(|complaint| log::warn!("{complaint}"));

    for (name, content) in [(TOKEN, world.address().token.clone()), (PID, std::process::id().to_string())] {
        let path = paths.root.join(name);
        store::write_private(&path, content).map_err(|cause| Error::file("write", &path, cause))?;
    }
    let server = Server::bind(&world, socket.unwrap_or(&own_socket))?;
    if let Some(socket) = socket.filter(|socket| **socket != own_socket) {
        let _ = fs::remove_file(&own_socket);
        std::os::unix::fs::symlink(socket, &own_socket).map_err(|cause| Error::file("create", &own_socket, cause))?;
    }
    log::info!("the daemon has started, as process {}", std::process::id());
    // First, so that no caller is told that a run is not here when it is about to be.
    world.recover();
    server.serve()?;
    Ok(Daemon { world, server, signalled, _lock: lock })
}
