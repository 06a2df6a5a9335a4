//! Ends whatever a run is blocked in, from another thread.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::lock;

type Hook = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Interrupt {
    inner: Mutex<Inner>,
    on_fire: Condvar,
}

#[derive(Default)]
struct Inner {
    fired: bool,
    hooks: Vec<(u64, Hook)>,
    hooks_added: u64,
}

/// Withdraws its hook when dropped.
pub struct Watch<'a>(&'a Interrupt, u64);

impl Interrupt {
    pub fn fire(&self) {
        let mut inner = lock(&self.inner);
        inner.fired = true;
        // Under the lock, so that no hook runs once its watch is gone.
        inner.hooks.drain(..).for_each(|(_, hook)| hook());
        self.on_fire.notify_all();
    }

    pub fn has_fired(&self) -> bool {
        lock(&self.inner).fired
    }

    /// Runs `hook` if the interrupt fires while the watch lives, or has already.
    pub fn watch(&self, hook: impl FnOnce() + Send + 'static) -> Watch<'_> {
        let mut inner = lock(&self.inner);
        inner.hooks_added += 1;
        let id = inner.hooks_added;
        if inner.fired {
            hook()
        } else {
            inner.hooks.push((id, Box::new(hook)))
        }
        Watch(self, id)
    }

    /// Whether all of `duration` passed without the interrupt firing.
    pub fn sleep(&self, duration: Duration) -> bool {
        let waited = self.on_fire.wait_timeout_while(lock(&self.inner), duration, |inner| !inner.fired);
        !waited.unwrap_or_else(PoisonError::into_inner).0.fired
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        lock(&self.0.inner).hooks.retain(|(id, _)| *id != self.1);
    }
}
