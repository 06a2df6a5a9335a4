//! Requests from other processes to one that hosts runs: a line of JSON in, a line out.
//!
//! Each side checks that the other is the same user, and the host checks a token as well.

mod client;
mod server;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

pub use client::{Link, listener_of};
pub use server::Server;

use crate::config::install::Paths;
use crate::error::{Error, Result};
use crate::run::{Answer, Message};
use crate::text;
use crate::world::{AgentWorld, Amendment, SpawnSpec};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<R> {
    version: u32,
    token: String,
    request: R,
}

/// The first two are taken from a client of any version, so their form never changes.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Gives an [`About`].
    Hello,
    /// Has the daemon become `program`, keeping its pid, environment and supervisor.
    Replace {
        program: PathBuf,
    },
    /// Gives a [`Spawned`](crate::world::Spawned).
    Spawn {
        spec: Box<SpawnSpec>,
        count: usize,
    },
    /// Gives whether there was anything to resume.
    Resume {
        run_id: String,
        amendment: Amendment,
    },
    Release {
        run_id: String,
    },
    Answer {
        run_id: String,
        request_id: String,
        answer: Answer,
    },
    Message {
        run_id: String,
        message: Message,
    },
    Pause {
        run_id: String,
    },
    Cancel {
        run_id: String,
    },
    /// Gives a [`Survey`](crate::world::Survey).
    Survey,
    /// After its reply comes a line for each [`Update`](crate::world::Update), and a blank one now and then.
    Watch {
        run_id: Option<String>,
    },
}

/// Later is greater.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Build {
    pub version: Vec<u64>,
    /// Of the program's file, in Unix seconds and nanoseconds.
    pub modified: (i64, i64),
}

impl Build {
    pub fn running() -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION").split('.').filter_map(|part| part.parse().ok()).collect(),
            modified: fs::metadata("/proc/self/exe").map_or((0, 0), |file| (file.mtime(), file.mtime_nsec())),
        }
    }
}

/// What a process has that its callers may not expect.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct About {
    pub build: Build,
    pub paths: Paths,
    /// Digests of the variables that choose a provider or hold its key.
    pub variables: BTreeMap<String, String>,
}

impl About {
    pub fn this_process(paths: &Paths) -> Self {
        let matters = |name: &String| {
            ["_API_KEY", "_API_KEY_FILE", "_BASE_URL", "OLLAMA_HOST"].iter().any(|end| name.ends_with(end))
        };
        let digest = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok().filter(matters)?, text::sha256(value.as_encoded_bytes())))
        };
        Self {
            build: Build::running(),
            paths: paths.clone(),
            variables: std::env::vars_os().filter_map(digest).collect(),
        }
    }
}

fn perform(world: &AgentWorld, request: Request) -> Result<Box<RawValue>> {
    fn reply(value: impl Serialize) -> Result<Box<RawValue>> {
        to_raw_value(&value).map_err(|cause| Error::failure(format!("cannot put the reply into JSON: {cause}")))
    }
    match request {
        Request::Hello => reply(About::this_process(world.paths())),
        Request::Spawn { spec, count } => reply(world.spawn(&spec, count)?),
        Request::Resume { run_id, amendment } => reply(world.resume(&run_id, &amendment)?),
        Request::Release { run_id } => world.release(&run_id).and_then(reply),
        Request::Answer { run_id, request_id, answer } => world.answer(&run_id, &request_id, answer).and_then(reply),
        Request::Message { run_id, message } => world.message(&run_id, message).and_then(reply),
        Request::Pause { run_id } => world.pause(&run_id).and_then(reply),
        Request::Cancel { run_id } => world.cancel(&run_id).and_then(reply),
        Request::Survey => reply(world.survey()),
        Request::Replace { .. } | Request::Watch { .. } => {
            Err(Error::failure("this process does not take that request"))
        }
    }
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

fn check_user(stream: &UnixStream) -> io::Result<()> {
    let is_same = rustix::net::sockopt::socket_peercred(stream)?.uid == rustix::process::geteuid();
    is_same.then_some(()).ok_or_else(|| io::Error::other("the other end belongs to another user"))
}

fn line_of(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}
