//! Requests from other processes to the one that holds a run: a line of JSON in, a line out.
//!
//! The socket is in a directory that only its user can enter, and the peer's user is checked as well.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use crossbeam_channel::Receiver;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::run::Answer;
use crate::world::AgentWorld;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_LINE_BYTES: u64 = 8 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Respond { run_id: String, request_id: String, answer: Answer },
}

type Response = Result<(), String>;

/// Serves `world` until the process ends. The channel gives the id of each run that has been answered.
pub fn listen(world: &AgentWorld) -> Result<Receiver<String>> {
    let (socket, world) = (world.socket(), world.clone());
    let (sender, answered) = crossbeam_channel::unbounded();
    let serve = move |stream: &UnixStream| {
        if rustix::net::sockopt::socket_peercred(stream)?.uid != rustix::process::geteuid() {
            return Ok(());
        }
        let Request::Respond { run_id, request_id, answer } = receive(stream)?;
        let response: Response = world.answer(&run_id, &request_id, answer).map_err(|error| error.message);
        // The reply first: once the run goes on, this process may end at any moment.
        let sent = send(stream, &response);
        response.into_iter().for_each(|()| drop(sender.send(run_id.clone())));
        sent
    };
    let start = || {
        let listener = by_short_path(&socket, |path| UnixListener::bind(path))?;
        std::thread::Builder::new().name("control".into()).spawn(move || {
            for stream in listener.incoming().flatten() {
                let serve = serve.clone();
                // A thread each, so that a silent client delays no other.
                drop(std::thread::Builder::new().spawn(move || serve(&stream)));
            }
        })
    };
    start().map(|_| answered).map_err(|cause| Error::file("listen on", &socket, cause))
}

/// An outer error means that the request may not have arrived.
pub fn ask(socket: &Path, request: &Request) -> io::Result<Result<()>> {
    let stream = by_short_path(socket, |path| UnixStream::connect(path))?;
    send(&stream, request)?;
    Ok(receive::<Response>(&stream)?.map_err(Error::failure))
}

/// A socket's address holds only about 100 bytes, so it is named through its open directory.
fn by_short_path<T>(socket: &Path, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let directory = File::open(socket.parent().unwrap_or(socket))?;
    action(
        &Path::new("/proc/self/fd")
            .join(directory.as_raw_fd().to_string())
            .join(socket.file_name().unwrap_or_default()),
    )
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

fn receive<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut line = String::new();
    BufReader::new(stream.take(MAX_LINE_BYTES)).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
