//! Does things later, on one thread that sleeps until the next is due.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::Shared;
use crate::lock;

type Task = Box<dyn FnOnce(&Arc<Shared>) + Send>;

#[derive(Default)]
pub(super) struct Timer {
    agenda: Mutex<Agenda>,
    on_change: Condvar,
}

#[derive(Default)]
struct Agenda {
    /// The number keeps two tasks for one instant apart.
    tasks: BTreeMap<(Instant, u64), Task>,
    added: u64,
    has_thread: bool,
}

impl Shared {
    /// A task checks for itself that it still applies; none is ever withdrawn.
    pub(super) fn after(self: &Arc<Self>, delay: Duration, task: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let Some(due) = Instant::now().checked_add(delay) else { return };
        let mut agenda = lock(&self.timer.agenda);
        agenda.added += 1;
        let key = (due, agenda.added);
        agenda.tasks.insert(key, Box::new(task));
        if !agenda.has_thread {
            let shared = self.clone();
            agenda.has_thread =
                std::thread::Builder::new().name("timer".into()).spawn(move || shared.keep_time()).is_ok();
        } else if agenda.tasks.keys().next() == Some(&key) {
            self.timer.on_change.notify_one();
        }
    }

    fn keep_time(self: &Arc<Self>) {
        let mut agenda = lock(&self.timer.agenda);
        while let Some(next) = agenda.tasks.first_entry() {
            agenda = match next.key().0.checked_duration_since(Instant::now()) {
                Some(wait) => self.timer.on_change.wait_timeout(agenda, wait).unwrap_or_else(PoisonError::into_inner).0,
                None => {
                    let task = next.remove();
                    drop(agenda);
                    // Its panic is on stderr, and must not cost every other run its deadline.
                    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| task(self)));
                    lock(&self.timer.agenda)
                }
            };
        }
        agenda.has_thread = false;
    }
}
