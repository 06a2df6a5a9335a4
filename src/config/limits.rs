//! `[limits]`, and the budget of one run.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::document::{Named, Node, Parsed, Read, Remark, Table};
use crate::policy::WriteLimits;

/// What a run may use before it pauses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    pub max_cost_usd: Option<f64>,
    pub max_tokens: Option<u64>,
    pub max_turns: Option<u64>,
    /// Working time.
    pub max_time_ms: Option<u64>,
}

impl Budget {
    /// Each limit of this budget, or else that of `fallback`.
    pub fn or(self, fallback: Self) -> Self {
        Self {
            max_cost_usd: self.max_cost_usd.or(fallback.max_cost_usd),
            max_tokens: self.max_tokens.or(fallback.max_tokens),
            max_turns: self.max_turns.or(fallback.max_turns),
            max_time_ms: self.max_time_ms.or(fallback.max_time_ms),
        }
    }
}

/// `90s`, `15m`, `1h30m`, `2d`, or a number of seconds.
pub fn parse_duration(text: &str) -> Option<Duration> {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
    let text = text.trim();
    let duration = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
        Err(_) => {
            let span: jiff::Span = text.parse().ok()?;
            span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()?
        }
    };
    Some(duration.min(CENTURY))
}

/// How many of something may be under way at once: at least one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cap(pub usize);

impl Read for Cap {
    fn read(node: &Node) -> Parsed<Self> {
        let cap: usize = node.read()?;
        if cap == 0 {
            node.remark(Remark::NoEffect, "0 is read as 1", "use 1 or more");
        }
        Ok(Self(cap.max(1)))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Caps {
    pub per_model: Cap,
    pub by_model: Named<Cap>,
    pub by_provider: Named<Cap>,
    pub commands: Cap,
}

#[derive(Clone, Debug, Default)]
pub struct Limits {
    pub budget: Budget,
    /// For a stage that sets none.
    pub max_iterations: Option<usize>,
    pub caps: Caps,
    /// In one tree.
    pub max_agents_per_run: Option<usize>,
    /// 0 is never.
    pub failures_before_open: usize,
    pub circuit_cooldown: Duration,
    /// How long a run waits for a provider that is out of service before it pauses.
    pub stall_timeout: Option<Duration>,
    pub finished_retention: Duration,
    pub writes: WriteLimits,
    pub stream: bool,
    /// How long a stream may go without model output. Unset: a third of the request's timeout.
    pub stream_idle_timeout: Option<Duration>,
    pub retry_attempts: usize,
    pub retry_base: Duration,
    pub shell_timeout: Duration,
    pub seed_command_timeout: Duration,
    pub interaction_timeout: Option<Duration>,
    pub notify_spend_usd: Vec<f64>,
}

impl Limits {
    pub(super) fn parse(table: &Table) -> Parsed<Self> {
        let positive = |key| Ok(table.get::<usize>(key)?.filter(|&count| count > 0).map(|count| count as u64));
        let seconds = |key| Ok(positive(key)?.map(Duration::from_secs));
        let max_time = table.find("max_time").map(|node| {
            let duration = parse_duration(&node.read::<String>()?);
            duration.ok_or_else(|| node.problem("not a duration", "write it like \"90s\", \"15m\" or \"2h\""))
        });
        // These bound scripts and MCP servers, or tune Leviath's own scheduler.
        const UNREACHED: [&str; 5] = [
            "mcp_idle_disconnect_secs",
            "script_http_timeout_secs",
            "script_http_max_per_host",
            "dead_cycles_before_relief",
            "wedge_timeout_secs",
        ];
        UNREACHED.iter().try_for_each(|key| table.check::<usize>(key))?;
        let or_seconds =
            |key, default: usize| table.or::<usize>(key, default).map(|secs| Duration::from_secs(secs as u64));
        Ok(Self {
            budget: Budget {
                max_cost_usd: table.get("max_cost_usd")?.filter(|&usd: &f64| usd != 0.0),
                max_tokens: positive("max_tokens")?,
                max_turns: positive("max_turns")?,
                max_time_ms: max_time.transpose()?.map(|time| time.as_millis() as u64).filter(|&ms| ms > 0),
            },
            max_iterations: Some(table.or("default_max_iterations", 50usize)?).filter(|&cap| cap > 0),
            caps: Caps {
                per_model: table.or::<Cap>("max_concurrent_inferences", Cap(8))?,
                by_model: table.or_default("max_concurrent_inferences_by_model")?,
                by_provider: table.or_default("max_concurrent_inferences_by_provider")?,
                commands: table.or::<Cap>("max_concurrent_tools", Cap(8))?,
            },
            max_agents_per_run: table.get("max_agents_per_run")?.filter(|&max| max > 0),
            failures_before_open: table.or("provider_failures_before_open", 3usize)?,
            circuit_cooldown: or_seconds("provider_circuit_cooldown_secs", 300)?,
            stall_timeout: Some(or_seconds("stall_timeout_secs", 60)?).filter(|timeout| !timeout.is_zero()),
            finished_retention: or_seconds("finished_retention_secs", 300)?,
            writes: WriteLimits {
                per_call: table.get("max_tool_call_write_bytes")?,
                per_run: table.get("max_run_write_bytes")?,
            },
            stream: table.or("stream_inference", true)?,
            stream_idle_timeout: seconds("stream_idle_timeout_secs")?,
            retry_attempts: table.or::<usize>("inference_retry_attempts", 4usize)?.max(1),
            retry_base: Duration::from_millis(table.or::<usize>("inference_retry_base_ms", 1000usize)? as u64),
            shell_timeout: seconds("shell_timeout_secs")?.unwrap_or(Duration::from_secs(60)),
            seed_command_timeout: seconds("script_shell_timeout_secs")?.unwrap_or(Duration::from_secs(60)),
            interaction_timeout: seconds("interaction_timeout_secs")?,
            notify_spend_usd: table.or_default("notify_spend_usd")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_people_write_them() {
        let millis = |text| parse_duration(text).map(|duration| duration.as_millis());
        let read = ["90s", "15m", "1h30m", "2d", "45", "0.5", "500ms", "1.5h"].map(millis);
        assert_eq!(read, [90_000, 900_000, 5_400_000, 172_800_000, 45_000, 500, 500, 5_400_000].map(Some));
        assert_eq!(["", "soon", "-5s", "-1", "nan", "3 months"].map(millis), [None; 6]);
    }
}
