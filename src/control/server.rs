//! The listening side. One thread reads from every client, so a silent one costs no thread and delays no other.

use std::collections::HashMap;
use std::fs;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use serde_json::value::RawValue;

use super::{Envelope, Request, VERSION, by_short_path, check_user, line_of, listener_of, perform};
use crate::error::{Error, Result};
use crate::world::{AgentWorld, Role, Update};
use crate::{lock, text};

/// For a client to send its request, and to take each piece of the reply.
const PATIENCE: Duration = Duration::from_secs(30);
/// How often a watcher with nothing to hear is shown to be still there.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 64 << 20;

pub struct Server {
    desk: Arc<Desk>,
    /// The program that a client has asked the daemon to become.
    pub successor: Receiver<PathBuf>,
}

struct Desk {
    world: AgentWorld,
    socket: PathBuf,
    listener: UnixListener,
    successor: Sender<PathBuf>,
    /// Requests being carried out, and watchers.
    serving: Mutex<usize>,
    on_served: Condvar,
}

/// A client whose request is not whole yet.
struct Caller {
    stream: UnixStream,
    received: Vec<u8>,
    since: Instant,
}

impl Server {
    /// Callers queue from here on, and are answered once [`serve`](Self::serve) is called.
    pub fn bind(world: &AgentWorld, socket: &Path) -> Result<Self> {
        let bind = || {
            if let Some(pid) = listener_of(socket) {
                return Err(io::Error::other(format!("process {pid} listens there already; stop it first")));
            } else if socket.symlink_metadata().is_ok_and(|file| file.file_type().is_socket() || file.is_symlink()) {
                fs::remove_file(socket)?;
            }
            let listener = by_short_path(socket, |path| UnixListener::bind(path))?;
            fs::set_permissions(socket, fs::Permissions::from_mode(0o600))?;
            listener.set_nonblocking(true).map(|()| listener)
        };
        let listener = bind().map_err(|cause| Error::file("listen on", socket, cause))?;
        let (sender, successor) = crossbeam_channel::unbounded();
        let desk = Desk {
            world: world.clone(),
            socket: socket.to_owned(),
            listener,
            successor: sender,
            serving: Mutex::new(0),
            on_served: Condvar::new(),
        };
        Ok(Self { desk: Arc::new(desk), successor })
    }

    /// Until the process ends.
    pub fn serve(&self) -> Result<()> {
        let desk = self.desk.clone();
        let start = || {
            let poll = Poll::new()?;
            desk.listen_to(&poll, &desk.listener)?;
            std::thread::Builder::new().name("control".into()).spawn(move || desk.receive(poll))
        };
        start().map(drop).map_err(|cause| Error::file("listen on", &self.desk.socket, cause))
    }

    /// Turns new callers away.
    pub fn unbind(&self) {
        let _ = fs::remove_file(&self.desk.socket);
    }

    /// Gives the replies that are on their way a moment to leave. The world must have been closed.
    pub fn finish(&self) {
        drop(
            self.desk
                .on_served
                .wait_timeout_while(lock(&self.desk.serving), Duration::from_secs(1), |serving| *serving > 0),
        );
    }
}

impl Desk {
    fn listen_to(&self, poll: &Poll, source: &impl AsRawFd) -> io::Result<()> {
        let descriptor = source.as_raw_fd();
        poll.registry().register(&mut SourceFd(&descriptor), Token(descriptor as usize), Interest::READABLE)
    }

    fn receive(self: Arc<Self>, mut poll: Poll) {
        let (mut events, mut callers) = (Events::with_capacity(64), HashMap::<Token, Caller>::new());
        let mut is_starved = false;
        loop {
            // Nothing tells of a descriptor coming free, or of a caller that stays silent.
            let timeout = (is_starved || !callers.is_empty()).then_some(Duration::from_millis(250));
            let _ = poll.poll(&mut events, timeout);
            is_starved = self.accept(&poll, &mut callers).is_err();
            for token in events.iter().map(|event| event.token()) {
                let Some(mut caller) = callers.remove(&token) else { continue };
                match caller.read() {
                    Err(cause) if cause.kind() == ErrorKind::WouldBlock => drop(callers.insert(token, caller)),
                    Err(_) => {}
                    Ok(()) => {
                        let _ = poll.registry().deregister(&mut SourceFd(&caller.stream.as_raw_fd()));
                        self.hand_on(caller);
                    }
                }
            }
            callers.retain(|_, caller| caller.since.elapsed() < PATIENCE);
        }
    }

    fn accept(&self, poll: &Poll, callers: &mut HashMap<Token, Caller>) -> io::Result<()> {
        loop {
            let stream = match self.listener.accept() {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(()),
                accepted => accepted?.0,
            };
            if check_user(&stream)
                .and_then(|()| stream.set_nonblocking(true))
                .and_then(|()| self.listen_to(poll, &stream))
                .is_ok()
            {
                callers.insert(
                    Token(stream.as_raw_fd() as usize),
                    Caller { stream, received: Vec::new(), since: Instant::now() },
                );
            }
        }
    }

    fn hand_on(self: &Arc<Self>, caller: Caller) {
        struct Serving(Arc<Desk>);
        impl Drop for Serving {
            fn drop(&mut self) {
                *lock(&self.0.serving) -= 1;
                self.0.on_served.notify_all();
            }
        }
        *lock(&self.serving) += 1;
        let serving = Serving(self.clone());
        if let Err(cause) = std::thread::Builder::new().spawn(move || drop(serving.0.answer(caller))) {
            log::warn!("cannot start a thread for a request: {cause}");
        }
    }

    fn answer(&self, Caller { mut stream, received, .. }: Caller) -> io::Result<()> {
        stream.set_nonblocking(false)?;
        stream.set_write_timeout(Some(PATIENCE))?;
        let request = self.admit(&received);
        drop(received);
        let done = || Ok(RawValue::NULL.to_owned());
        let (reply, updates) = match request {
            Ok(Request::Watch { run_id }) => (done(), Some(self.world.watch(run_id.as_deref()))),
            Ok(Request::Replace { program }) if self.world.role() == Role::Daemon => {
                let _ = self.successor.send(program);
                (done(), None)
            }
            request => (request.and_then(|request| perform(&self.world, request)), None),
        };
        stream.write_all(&line_of(&reply)?)?;
        updates.map_or(Ok(()), |updates| relay(&updates, BufWriter::new(stream)))
    }

    fn admit(&self, line: &[u8]) -> Result<Request> {
        if line.len() > MAX_REQUEST_BYTES {
            return Err(Error::failure(format!(
                "the request is larger than the limit of {} MiB",
                MAX_REQUEST_BYTES >> 20
            )));
        }
        let unreadable = |cause| Error::failure(format!("the request cannot be read: {cause}"));
        let envelope: Envelope<&RawValue> = serde_json::from_slice(line).map_err(unreadable)?;
        // By digest, so that the time taken tells nothing of the token.
        if text::sha256(&envelope.token) != text::sha256(&self.world.address().token) {
            // Most likely it was read just before this process replaced it.
            return Err(Error::new(crate::error::ErrorKind::Busy, "the control token is wrong"));
        }
        match serde_json::from_str(envelope.request.get()) {
            Ok(request @ (Request::Hello | Request::Replace { .. })) => Ok(request),
            _ if envelope.version != VERSION => {
                let message = format!(
                    "the process that hosts the runs speaks control protocol {VERSION}, and this one {}",
                    envelope.version
                );
                Err(Error::setup(message)
                    .fix("use one version of lev for both; `lev daemon restart` moves the daemon to this one"))
            }
            request => request.map_err(unreadable),
        }
    }
}

impl Caller {
    /// Until its line is whole, or too long.
    fn read(&mut self) -> io::Result<()> {
        let mut buffer = [0; 8 << 10];
        while self.received.len() <= MAX_REQUEST_BYTES && !self.received.ends_with(b"\n") {
            match self.stream.read(&mut buffer)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                length => self.received.extend(&buffer[..length]),
            }
        }
        Ok(())
    }
}

fn relay(updates: &Receiver<Update>, mut client: impl Write) -> io::Result<()> {
    loop {
        match updates.recv_timeout(HEARTBEAT) {
            Ok(update) => client.write_all(&line_of(&update)?)?,
            Err(RecvTimeoutError::Timeout) => client.write_all(b"\n")?,
            Err(RecvTimeoutError::Disconnected) => return client.flush(),
        }
        if updates.is_empty() {
            client.flush()?;
        }
    }
}
