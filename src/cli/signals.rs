//! The signals that ask this process to stop, and the threads that keep it free to hear them.

use crossbeam_channel::Receiver;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::error::{Error, Result};

pub fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<Receiver<T>> {
    let (sender, done) = crossbeam_channel::bounded(1);
    let spawned = std::thread::Builder::new().spawn(move || drop(sender.send(work())));
    spawned.map(|_| done).map_err(|cause| Error::failure(format!("cannot start a thread: {cause}")))
}

/// Calls `on_first` from a thread of its own: the main one may be stuck on a full pipe.
pub fn catch<T: Send + 'static>(on_first: impl FnOnce(i32) -> T + Send + 'static) -> Result<Receiver<T>> {
    let mut signals =
        signal_hook::iterator::Signals::new([SIGTERM, SIGINT].into_iter().chain((!is_under_nohup()).then_some(SIGHUP)))
            .map_err(|cause| Error::failure(format!("cannot catch signals: {cause}")))?;
    in_background(move || on_first(signals.forever().next().unwrap_or(SIGTERM)))
}

fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & 1 << (SIGHUP - 1) != 0)
}
