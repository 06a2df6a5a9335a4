//! The asking side.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use crossbeam_channel::Receiver;
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_peercred};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::Pid;
use serde::de::DeserializeOwned;

use super::server::HEARTBEAT;
use super::{Envelope, Request, VERSION, by_short_path, check_user, line_of, perform};
use crate::error::{Error, ErrorKind, Result};
use crate::store::Address;
use crate::world::{AgentWorld, Update};

/// A world, in this process or another.
#[derive(Clone)]
pub enum Link {
    Here(AgentWorld),
    There(Address),
}

impl Link {
    /// An error of kind `Busy` means that nothing was done, so the request can be made again.
    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        match self {
            Self::Here(world) => {
                Ok(serde_json::from_str(perform(world, request.clone())?.get())
                    .expect("a request has one type of reply"))
            }
            Self::There(address) => exchange(address, request).map(|(reply, _)| reply),
        }
    }

    /// The channel ends when that world does, or falls silent.
    pub fn watch(&self, run_id: Option<&str>) -> Result<Receiver<Update>> {
        let address = match self {
            Self::Here(world) => return Ok(world.watch(run_id)),
            Self::There(address) => address,
        };
        let ((), stream) = exchange(address, &Request::Watch { run_id: run_id.map(str::to_owned) })?;
        let _ = stream.get_ref().set_read_timeout(Some(3 * HEARTBEAT));
        let (sender, updates) = crossbeam_channel::unbounded();
        let relay = move || {
            stream
                .lines()
                .map_while(io::Result::ok)
                .filter_map(|line| serde_json::from_str(&line).ok())
                .try_for_each(|update| sender.send(update).ok())
        };
        std::thread::Builder::new()
            .spawn(relay)
            .map_err(|cause| Error::failure(format!("cannot start a thread: {cause}")))?;
        Ok(updates)
    }
}

/// The process of this user that listens on `socket`, whether or not it answers.
pub fn listener_of(socket: &Path) -> Option<Pid> {
    Some(socket_peercred(connect(socket, Some(Duration::from_secs(1))).ok()?).ok()?.pid)
}

fn connect(socket: &Path, timeout: Option<Duration>) -> io::Result<UnixStream> {
    let stream = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // Before connecting, which blocks while a stopped process's queue is full.
    [Timeout::Send, Timeout::Recv].into_iter().try_for_each(|kind| set_socket_timeout(&stream, kind, timeout))?;
    by_short_path(socket, |path| Ok(rustix::net::connect(&stream, &SocketAddrUnix::new(path)?)?))?;
    let stream = UnixStream::from(stream);
    check_user(&stream).map(|()| stream)
}

fn timeout(request: &Request) -> Option<Duration> {
    let seconds =
        std::env::var("LEVIATH_CONTROL_TIMEOUT_SECS").ok().and_then(|value| value.trim().parse().ok()).unwrap_or(30);
    // A spawn runs the blueprint's seed commands.
    let least = if matches!(request, Request::Spawn { .. }) { 300 } else { 0 };
    (seconds > 0).then(|| Duration::from_secs(least.max(seconds)))
}

fn exchange<T: DeserializeOwned>(address: &Address, request: &Request) -> Result<(T, BufReader<UnixStream>)> {
    let envelope = Envelope { version: VERSION, token: address.token.clone(), request };
    let line =
        line_of(&envelope).map_err(|cause| Error::failure(format!("cannot put the request into JSON: {cause}")))?;
    let mut stream = connect(&address.socket, timeout(request))
        .map_err(|cause| Error::file("connect to", &address.socket, cause).of_kind(ErrorKind::Busy))?;
    // A host that refuses the request part way says why before it hangs up.
    let _ = stream.write_all(&line);
    let (mut stream, mut reply) = (BufReader::new(stream), String::new());
    let unanswered =
        |why: &dyn std::fmt::Display| Error::failure(format!("the process at {} {why}", address.socket.display()));
    match stream.read_line(&mut reply) {
        Ok(1..) => {}
        // The kernel resets a connection only if the request was still unread.
        Err(cause) if cause.kind() == io::ErrorKind::ConnectionReset => {
            return Err(unanswered(&"is shutting down").of_kind(ErrorKind::Busy));
        }
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
            return Err(unanswered(&"did not answer in time")
                .fix("if it is the daemon, `lev daemon restart` replaces it and loses no run"));
        }
        _ => {
            return Err(
                unanswered(&"ended before it answered").fix("`lev ps --all` shows whether the request took effect")
            );
        }
    }
    let reply: Result<T> = serde_json::from_str(&reply).map_err(|cause| {
        unanswered(&format!("is not a lev that this one understands: {cause}")).fix("stop that process")
    })?;
    Ok((reply?, stream))
}
