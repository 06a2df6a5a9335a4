//! How long to wait before a failed call is tried again.

use std::time::Duration;

use crate::config::Limits;
use crate::model::Cause;

const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
const TOTAL_WAIT: Duration = Duration::from_secs(300);

/// The wait after failed try number `attempt`, or `None` to give up. `jitter` is from 0 to 1.
pub fn delay(cause: Cause, attempt: usize, waited: Duration, limits: &Limits, jitter: f64) -> Option<Duration> {
    // A server that was reached and is struggling gets longer to recover than one that was not.
    let backoff = |patience: u32| {
        let full = limits.retry_base.saturating_mul(patience << (attempt - 1).min(16)).min(LONGEST_BACKOFF);
        full.mul_f64(1.0 - jitter / 5.0)
    };
    let delay = match cause {
        Cause::RateLimited { retry_after } => retry_after.unwrap_or_else(|| backoff(15)),
        Cause::Unreachable => backoff(1),
        _ if cause.is_transient() => backoff(5),
        _ => return None,
    };
    (attempt < limits.retry_attempts && waited.saturating_add(delay) <= TOTAL_WAIT).then_some(delay)
}

/// Keeps many runs that failed together from coming back together.
pub fn jitter() -> f64 {
    let mut byte = [0];
    getrandom::getrandom(&mut byte).map_or(0.0, |()| f64::from(byte[0]) / 255.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_and_stay_within_the_budget() {
        #[track_caller]
        fn check(cause: Cause, attempt: usize, waited: u64, want: Option<u64>) {
            let limits = Limits { retry_attempts: 6, retry_base: Duration::from_secs(1), ..Limits::default() };
            assert_eq!(delay(cause, attempt, Duration::from_secs(waited), &limits, 0.0), want.map(Duration::from_secs));
        }
        let limited = |secs: Option<u64>| Cause::RateLimited { retry_after: secs.map(Duration::from_secs) };
        check(Cause::Unreachable, 3, 0, Some(4));
        check(Cause::ServerError, 2, 0, Some(10));
        check(limited(None), 1, 0, Some(15));
        check(limited(None), 4, 0, Some(60));
        check(limited(Some(90)), 1, 0, Some(90));
        check(limited(Some(90)), 2, 250, None);
        check(limited(Some(u64::MAX)), 1, 1, None);
        check(Cause::ServerError, 6, 0, None);
        check(Cause::BadKey, 1, 0, None);
    }
}
