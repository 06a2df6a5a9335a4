//! When a provider may be called: its rate limit, and the breaker that leaves a failing one alone.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::config::{Limits, RateLimit};
use crate::model::{Cause, Failure};

const MINUTE: Duration = Duration::from_secs(60);

/// A provider that was reached and then timed out or dropped the reply gets this many times as many chances.
const PATIENCE: usize = 4;

#[derive(Default)]
pub struct Gate {
    /// The start and the tokens of the latest minute's calls, those that are still waiting to start included.
    calls: VecDeque<(Instant, usize)>,
    tokens: usize,
    failures: usize,
    strikes: usize,
    open: Option<Open>,
}

struct Open {
    cause: Failure,
    until: Instant,
    cooldown: Duration,
}

/// A provider that is out of service.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Down {
    pub provider: String,
    pub reason: String,
    pub consecutive_failures: usize,
    pub retry_in_secs: u64,
}

impl Gate {
    /// Books the earliest start that keeps within `limit`, after all earlier bookings. Returns the wait until then.
    pub fn reserve(&mut self, limit: RateLimit, tokens: usize, now: Instant) -> Duration {
        let mut start = self.calls.back().map_or(now, |(latest, _)| now.max(*latest));
        while let Some(&(begun, used)) = self.calls.front() {
            let is_full =
                (1..=self.calls.len()).contains(&limit.requests) || (1..self.tokens + tokens).contains(&limit.tokens);
            if !is_full && begun + MINUTE > start {
                break;
            }
            start = start.max(begun + MINUTE);
            self.tokens -= used;
            self.calls.pop_front();
        }
        self.calls.push_back((start, tokens));
        self.tokens += tokens;
        start - now
    }

    /// Why the provider is out of service and for how long, or `None` if it may be called.
    pub fn admit(&mut self, now: Instant) -> Option<(Failure, Duration)> {
        let open = self.open.as_mut()?;
        if now >= open.until {
            // This caller makes the one trial.
            open.until = now + open.cooldown;
            return None;
        }
        let message =
            format!("left alone after {} failures in a row, the last being {}", self.failures, open.cause.message);
        Some((Failure::new(open.cause.cause, message), open.until - now))
    }

    pub fn succeeded(&mut self) {
        (self.failures, self.strikes, self.open) = (0, 0, None);
    }

    pub fn failed(&mut self, failure: &Failure, limits: &Limits, now: Instant) {
        self.strikes += match failure.cause {
            Cause::Unreachable | Cause::Untrusted | Cause::BadKey | Cause::Forbidden | Cause::NoCredit => PATIENCE,
            Cause::TimedOut | Cause::Dropped => 1,
            // It answered, so it is there.
            _ => return self.succeeded(),
        };
        self.failures += 1;
        if (1..=self.strikes / PATIENCE).contains(&limits.failures_before_open) {
            self.open = Some(Open {
                cause: failure.clone(),
                until: now + limits.circuit_cooldown,
                cooldown: limits.circuit_cooldown,
            });
        }
    }

    pub fn down(&self, provider: &str, now: Instant) -> Option<Down> {
        let open = self.open.as_ref().filter(|open| open.until > now)?;
        let blocker = open
            .cause
            .cause
            .blocker()
            .filter(|_| matches!(open.cause.cause, Cause::BadKey | Cause::Forbidden | Cause::NoCredit));
        Some(Down {
            provider: provider.to_owned(),
            reason: blocker.map_or("unreachable", |(blocker, _)| blocker.name()).to_owned(),
            consecutive_failures: self.failures,
            retry_in_secs: (open.until - now).as_secs(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_minute_holds_more_than_the_limit_and_no_call_waits_without_need() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let limit = RateLimit { requests: random.usize(1..6), tokens: random.usize(100..400) };
            let (mut gate, mut now, mut starts) = (Gate::default(), Instant::now(), Vec::<(Instant, usize)>::new());
            for _ in 0..40 {
                now += Duration::from_secs(random.u64(..40));
                let tokens = random.usize(1..100);
                let start = now + gate.reserve(limit, tokens, now);
                let fits = |at: Instant| {
                    let recent = starts.iter().filter(|(begun, _)| *begun + MINUTE > at);
                    recent.clone().count() < limit.requests
                        && recent.map(|(_, used)| used).sum::<usize>() + tokens <= limit.tokens
                };
                let earliest = starts.last().map_or(now, |(latest, _)| now.max(*latest));
                assert!(fits(start) && (start == earliest || !fits(start - Duration::from_secs(1))), "seed {seed}");
                starts.push((start, tokens));
            }
        }
    }

    #[test]
    fn the_breaker_opens_lets_one_trial_through_and_closes() {
        let limits = Limits { failures_before_open: 3, circuit_cooldown: MINUTE, ..Limits::default() };
        for (cause, tolerated) in [(Cause::BadKey, 3), (Cause::TimedOut, 12)] {
            let (mut gate, now) = (Gate::default(), Instant::now());
            for _ in 0..tolerated {
                assert!(gate.admit(now).is_none());
                gate.failed(&Failure::new(cause, ""), &limits, now);
            }
            assert_eq!(gate.admit(now).map(|(failure, wait)| (failure.cause, wait)), Some((cause, MINUTE)));
            assert!(gate.admit(now + MINUTE).is_none() && gate.admit(now + MINUTE).is_some());
            gate.succeeded();
            assert!(gate.admit(now).is_none());
        }
    }
}
