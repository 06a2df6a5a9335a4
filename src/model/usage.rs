//! Tokens and money.

use serde::{Deserialize, Serialize};

use crate::is_default;

/// What one call used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    /// Input that was neither read from the cache nor written to it.
    pub prompt: u64,
    pub completion: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub cached: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub cache_write: u64,
    /// The part of `cache_write` that is kept for an hour, at a higher price.
    #[serde(skip_serializing_if = "is_default")]
    pub cache_write_hour: u64,
    /// In USD. `None` is unknown, which is not free.
    #[serde(skip_serializing_if = "is_default")]
    pub cost: Option<f64>,
    /// The cost is the provider's own figure.
    #[serde(skip_serializing_if = "is_default")]
    pub exact: bool,
    /// The provider gave no counts, and these come from the size of the text.
    #[serde(skip_serializing_if = "is_default")]
    pub estimated: bool,
}

impl Usage {
    pub fn input(&self) -> u64 {
        self.prompt + self.cached + self.cache_write
    }
}

/// USD per million tokens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    pub input: f64,
    pub cache_read: f64,
    pub cache_write: f64,
    pub output: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Price {
    pub rates: Rates,
    /// From this much input on, the whole call is billed at these rates.
    pub long_context: Option<(u64, Rates)>,
}

impl Price {
    pub fn of(&self, usage: &Usage) -> f64 {
        let long = self.long_context.filter(|(threshold, _)| usage.input() >= *threshold);
        let rates = long.map_or(self.rates, |(_, rates)| rates);
        let parts = [
            (usage.prompt, rates.input),
            (usage.cached, rates.cache_read),
            (usage.cache_write.saturating_sub(usage.cache_write_hour), rates.cache_write),
            (usage.cache_write_hour, 2.0 * rates.input),
            (usage.completion, rates.output),
        ];
        parts.iter().map(|(tokens, rate)| *tokens as f64 * rate).sum::<f64>() / 1e6
    }
}

/// The sum of many calls, in the shape that every JSON view shares.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
    pub cached_tokens: u64,
    pub cache_write_tokens: u64,
    /// Null once any call had no price.
    pub cost_usd: Option<f64>,
    pub cost_priced_usd: f64,
    pub cost_is_exact: bool,
    pub unpriced_calls: u64,
    /// Calls whose token counts are estimates.
    pub estimated_calls: u64,
}

impl Default for Totals {
    fn default() -> Self {
        Self {
            prompt_tokens: 0,
            completion_tokens: 0,
            cached_tokens: 0,
            cache_write_tokens: 0,
            cost_usd: Some(0.0),
            cost_priced_usd: 0.0,
            cost_is_exact: true,
            unpriced_calls: 0,
            estimated_calls: 0,
        }
    }
}

impl Totals {
    pub fn add(&mut self, usage: &Usage) {
        self.merge(&Self {
            prompt_tokens: usage.prompt,
            completion_tokens: usage.completion,
            cached_tokens: usage.cached,
            cache_write_tokens: usage.cache_write,
            cost_usd: usage.cost,
            cost_priced_usd: usage.cost.unwrap_or(0.0),
            cost_is_exact: usage.exact,
            unpriced_calls: usage.cost.is_none().into(),
            estimated_calls: usage.estimated.into(),
        });
    }

    pub fn merge(&mut self, other: &Self) {
        self.prompt_tokens += other.prompt_tokens;
        self.completion_tokens += other.completion_tokens;
        self.cached_tokens += other.cached_tokens;
        self.cache_write_tokens += other.cache_write_tokens;
        // Kept in billionths, so that ten calls of $0.1 reach a limit of $1.
        self.cost_priced_usd = ((self.cost_priced_usd + other.cost_priced_usd) * 1e9).round() / 1e9;
        self.cost_is_exact &= other.cost_is_exact;
        self.unpriced_calls += other.unpriced_calls;
        self.estimated_calls += other.estimated_calls;
        self.cost_usd = (self.unpriced_calls == 0).then_some(self.cost_priced_usd);
    }

    pub fn tokens(&self) -> u64 {
        self.prompt_tokens + self.completion_tokens + self.cached_tokens + self.cache_write_tokens
    }
}
