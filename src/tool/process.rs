//! Runs one command to its end, with bounded time and memory.
//!
//! The command is its own session, so it has no terminal. That session does not outlive the call,
//! nor `lev`: a member waits on a pipe that only `lev` holds open, and kills the rest when it closes.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, WaitOptions, getrlimit, setrlimit};

use crate::interrupt::Interrupt;

/// Moves the lifeline from stdin to the watcher, which is no child of the command, and becomes the command.
/// The watcher's loop is [`other_groups`] again, for when `lev` is not there to do it.
const LAUNCHER: &str = r#"exec 3<&0 </dev/null
( {
  trap '' HUP INT TERM
  read -r _ <&3
  for stat in /proc/[0-9]*/stat; do
    read -r line <"$stat" && set -- ${line##*) } && [ "$4" = $$ ] && [ "$3" != $$ ] && kill -9 "-$3"
  done
  kill -9 0
} >/dev/null 2>&1 & )
exec "$@" 3<&-"#;

/// Of each stream, at each end.
const KEPT_BYTES: usize = 512 << 10;

/// The two ends of a stream.
#[derive(Default)]
pub struct Capture {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total: usize,
}

impl Capture {
    fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len();
        let (head, tail) = bytes.split_at(bytes.len().min(KEPT_BYTES - self.head.len()));
        self.head.extend(head);
        self.tail.extend(tail);
        self.tail.drain(..self.tail.len().saturating_sub(KEPT_BYTES));
    }

    pub fn into_text(mut self, stream: &str) -> String {
        let omitted = self.total - self.head.len() - self.tail.len();
        if omitted == 0 {
            self.head.extend(self.tail);
            return String::from_utf8_lossy(&self.head).into_owned();
        }
        // The cuts may fall inside characters.
        let (head, tail) = (String::from_utf8_lossy(&self.head), String::from_utf8_lossy(self.tail.make_contiguous()));
        let (head, tail) = (head.trim_end_matches('\u{FFFD}'), tail.trim_start_matches('\u{FFFD}'));
        format!(
            "{head}\n[...]\n{tail}\n[truncated] {stream} was {} bytes; {omitted} from its middle are left out",
            self.total
        )
    }
}

pub struct Finished {
    /// `None` if it ran out of time.
    pub status: Option<ExitStatus>,
    pub stdout: Capture,
    pub stderr: Capture,
}

pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", LAUNCHER, "sh"]).arg(program);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    detach(&mut command);
    command
}

/// Makes `command` a session of its own.
pub fn detach(command: &mut Command) {
    #[allow(unsafe_code)]
    // SAFETY: between fork and exec this only makes system calls, and neither allocates nor locks.
    unsafe {
        command.pre_exec(|| {
            USERS_FILE_LIMIT.get().map(|limit| setrlimit(Resource::Nofile, *limit)).transpose()?;
            Ok(rustix::process::setsid().map(drop)?)
        });
    }
}

/// Keeps what this process inherited beyond its standard streams, such as a caller's lock, from those that it starts.
#[cfg(feature = "cli")]
pub fn withhold_descriptors() {
    let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    for number in open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(|number| *number > 2) {
        #[allow(unsafe_code)]
        // SAFETY: if it has been closed since, the call fails or sets a flag that all of this program's own have.
        let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(number) };
        let _ = rustix::io::fcntl_setfd(descriptor, rustix::io::FdFlags::CLOEXEC);
    }
}

/// The daemon's own variable, which its commands do not get. glibc's cache of freed blocks for each
/// thread would be a third of a working run's memory, and only the environment can turn it off.
pub const THRIFTY_MALLOC: (&str, &str) = ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");

static USERS_FILE_LIMIT: OnceLock<Rlimit> = OnceLock::new();

/// Each working run holds two descriptors. Commands get the old limit back: some programs break under a high one.
pub fn raise_file_limit() {
    let limit = *USERS_FILE_LIMIT.get_or_init(|| getrlimit(Resource::Nofile));
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Runs what [`command`] made.
pub fn run(mut command: Command, timeout: Duration, interrupt: &Interrupt) -> io::Result<Finished> {
    if std::env::var_os(THRIFTY_MALLOC.0).is_some_and(|value| value == THRIFTY_MALLOC.1) {
        command.env_remove(THRIFTY_MALLOC.0);
    }
    let (exited, on_exit) = io::pipe()?;
    let mut child = command.spawn()?;
    let group = Pid::from_child(&child);
    let kill = move || {
        let _ = rustix::process::kill_process_group(group, Signal::KILL);
        let others = other_groups(group);
        others.iter().for_each(|other| {
            let _ = rustix::process::kill_process_group(*other, Signal::KILL);
        });
        others
    };
    let (mut stdout, mut stderr) = (child.stdout.take().expect("piped"), child.stderr.take().expect("piped"));
    let mut captures = [Capture::default(), Capture::default()];
    let (in_time, others) = std::thread::scope(|scope| {
        let _watch = interrupt.watch(move || drop(kill()));
        // The leader is left unreaped until the group is killed, so that its number cannot be anyone else's.
        let waiter = std::thread::Builder::new().spawn_scoped(scope, move || {
            let _ = rustix::io::retry_on_intr(|| {
                rustix::process::waitid(WaitId::Pid(group), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)
            });
            drop(on_exit);
        });
        let in_time = waiter.and_then(|_| collect([&mut stdout, &mut stderr], &mut captures, &exited, timeout));
        (in_time, kill())
    });
    let status = child.wait()?;
    // As a container's first process, lev inherits the group's orphans.
    for group in others.into_iter().chain([group]) {
        while rustix::process::waitpgid(group, WaitOptions::empty()).is_ok() {}
    }
    let [stdout, stderr] = captures;
    Ok(Finished { status: in_time?.then_some(status), stdout, stderr })
}

/// The groups that members of `session` have made for themselves, as `timeout` does.
fn other_groups(session: Pid) -> Vec<Pid> {
    let group_of = |process: std::fs::DirEntry| {
        process.file_name().to_str()?.parse::<u32>().ok()?;
        let stat = std::fs::read_to_string(process.path().join("stat")).ok()?;
        let mut ids =
            stat.rsplit_once(") ")?.1.split(' ').skip(2).map(|id| Pid::from_raw(id.parse().ok().filter(|id| *id > 0)?));
        let group = ids.next()??;
        (ids.next()? == Some(session) && group != session).then_some(group)
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(group_of).collect()
}

trait Stream: Read + AsFd {}
impl<T: Read + AsFd> Stream for T {}

/// Reads both streams until the leader has exited, and says whether it did so in time. The streams'
/// own ends are no signal: a process that left the group may hold them open for ever.
fn collect(
    mut streams: [&mut dyn Stream; 2],
    captures: &mut [Capture; 2],
    exited: &io::PipeReader,
    timeout: Duration,
) -> io::Result<bool> {
    let (begun, mut open, mut buffer) = (Instant::now(), vec![0, 1], vec![0; 64 << 10]);
    while let Some(left) = timeout.checked_sub(begun.elapsed()) {
        let sources = [exited.as_fd()].into_iter().chain(open.iter().map(|&index| streams[index].as_fd()));
        let mut waits: Vec<PollFd> = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
        match poll(&mut waits, Timespec::try_from(left).ok().as_ref()) {
            Err(rustix::io::Errno::INTR) => continue,
            polled => polled?,
        };
        let ready: Vec<bool> = waits.iter().map(|wait| !wait.revents().is_empty()).collect();
        if ready[0] {
            for (stream, capture) in streams.iter_mut().zip(captures) {
                let (waiting, mut rest) = (rustix::io::ioctl_fionread(stream.as_fd())?, Vec::new());
                stream.take(waiting).read_to_end(&mut rest)?;
                capture.push(&rest);
            }
            return Ok(true);
        }
        for (index, _) in open.clone().into_iter().zip(&ready[1..]).filter(|(_, ready)| **ready) {
            match streams[index].read(&mut buffer)? {
                0 => open.retain(|&other| other != index),
                length => captures[index].push(&buffer[..length]),
            }
        }
    }
    Ok(false)
}
