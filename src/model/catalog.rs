//! The models that this build knows without asking anyone. Prices are as of 2026-09-17.

use super::{Price, Rates};

pub struct Known {
    /// The longest prefix of a model's name wins.
    prefix: &'static str,
    /// The provider that makes it.
    pub vendor: &'static str,
    pub window: Option<usize>,
    pub max_output: Option<usize>,
    pub takes_temperature: bool,
    pub price: Price,
}

const fn rates([input, cache_read, cache_write, output]: [f64; 4]) -> Rates {
    Rates { input, cache_read, cache_write, output }
}

const fn model(prefix: &'static str, vendor: &'static str, window: usize, max_output: usize, usd: [f64; 4]) -> Known {
    let price = Price { rates: rates(usd), long_context: None };
    Known { prefix, vendor, window: Some(window), max_output: Some(max_output), takes_temperature: true, price }
}

impl Known {
    const fn without_temperature(self) -> Self {
        Self { takes_temperature: false, ..self }
    }

    const fn long(mut self, threshold: u64, usd: [f64; 4]) -> Self {
        self.price.long_context = Some((threshold, rates(usd)));
        self
    }

    /// What it takes beside text.
    pub fn input_types(&self) -> &'static [&'static str] {
        match self.vendor {
            "google" | "meta" => &["image/*", "audio/*", "video/*", "application/pdf"],
            _ => &["image/*", "application/pdf"],
        }
    }
}

const fn claude(prefix: &'static str, usd: [f64; 4]) -> Known {
    model(prefix, "anthropic", 1_000_000, 128_000, usd)
}

const fn gpt(prefix: &'static str, usd: [f64; 4], long_usd: [f64; 4]) -> Known {
    model(prefix, "openai", 922_000, 128_000, usd).long(272_000, long_usd)
}

const fn gemini(prefix: &'static str, usd: [f64; 4]) -> Known {
    model(prefix, "google", 1_048_576, 65_535, usd)
}

const FABLE: [f64; 4] = [10.0, 1.0, 12.5, 50.0];
const FABLE_5_1: [f64; 4] = [10.0, 0.25, 12.5, 50.0];
const OPUS: [f64; 4] = [5.0, 0.5, 6.25, 25.0];
const FLASH: [f64; 4] = [0.75, 0.075, 0.75, 3.75];

const MODELS: &[Known] = &[
    claude("claude-fable-5", FABLE).without_temperature(),
    claude("claude-fable-5-1", FABLE_5_1).without_temperature(),
    claude("claude-mythos-5", FABLE).without_temperature(),
    claude("claude-mythos-5-1", FABLE_5_1).without_temperature(),
    claude("claude-opus-5", OPUS).without_temperature(),
    claude("claude-opus-4-8", OPUS).without_temperature(),
    claude("claude-opus-4-7", OPUS).without_temperature(),
    claude("claude-opus-4-6", OPUS),
    claude("claude-sonnet-5", [2.0, 0.2, 2.5, 10.0]).without_temperature(),
    claude("claude-sonnet-4-6", [3.0, 0.3, 3.75, 15.0]),
    model("claude-haiku-4-5", "anthropic", 200_000, 64_000, [1.0, 0.1, 1.25, 5.0]),
    Known { window: None, max_output: None, ..gpt("gpt-6-astra", [10.0, 1.0, 12.5, 50.0], [20.0, 2.0, 25.0, 75.0]) },
    gpt("gpt-5.6", [4.0, 0.4, 5.0, 20.0], [8.0, 0.8, 10.0, 30.0]),
    gpt("gpt-5.6-terra", [2.0, 0.2, 2.5, 12.0], [4.0, 0.4, 5.0, 18.0]),
    gpt("gpt-5.6-luna", [0.2, 0.02, 0.25, 1.2], [0.4, 0.04, 0.5, 1.8]),
    gpt("gpt-5.5", [5.0, 0.5, 5.0, 30.0], [10.0, 1.0, 10.0, 45.0]).without_temperature(),
    gpt("gpt-5.4", [2.5, 0.25, 2.5, 15.0], [5.0, 0.5, 5.0, 22.5]),
    model("gpt-5.4-mini", "openai", 272_000, 128_000, [0.75, 0.075, 0.75, 4.5]),
    model("gpt-5.4-nano", "openai", 272_000, 128_000, [0.2, 0.02, 0.2, 1.25]),
    gemini("gemini-3.1-pro-preview", [2.0, 0.2, 2.0, 12.0]).long(200_000, [4.0, 0.4, 4.0, 18.0]),
    gemini("gemini-3.5-flash", [1.5, 0.15, 1.5, 9.0]),
    gemini("gemini-3.5-flash-lite", [0.3, 0.03, 0.3, 2.5]),
    gemini("gemini-3.6-flash", FLASH),
    gemini("gemini-3.7-flash", FLASH),
    gemini("gemini-3.8-flash", FLASH),
    model("grok-4.6", "xai", 500_000, 128_000, [2.0, 0.5, 2.0, 6.0]).long(200_000, [4.0, 1.0, 4.0, 12.0]),
    model("grok-4.3", "xai", 1_000_000, 128_000, [1.25, 0.2, 1.25, 2.5]).long(200_000, [2.5, 0.4, 2.5, 5.0]),
    model("grok-4.20", "xai", 1_000_000, 128_000, [1.25, 0.2, 1.25, 2.5]).long(200_000, [2.5, 0.4, 2.5, 5.0]),
    model("muse-spark-1.3", "meta", 1_048_576, 131_072, [1.25, 0.15, 1.25, 4.25]),
];

/// A name without its vendor prefix, and with gateways' `4.6` read as the vendor's `4-6`.
fn plain(name: &str) -> String {
    name.rsplit('/').next().unwrap_or(name).replace('.', "-")
}

pub fn same_model(a: &str, b: &str) -> bool {
    plain(a) == plain(b)
}

pub fn find(name: &str) -> Option<&'static Known> {
    let name = plain(name);
    MODELS.iter().filter(|known| name.starts_with(&plain(known.prefix))).max_by_key(|known| known.prefix.len())
}

/// The names known for `vendor`.
pub fn names(vendor: &str) -> impl Iterator<Item = &'static str> {
    MODELS.iter().filter(move |known| known.vendor == vendor).map(|known| known.prefix)
}

#[cfg(test)]
mod tests {
    use super::super::Usage;
    use super::*;

    #[test]
    fn the_longest_prefix_and_the_long_tier_set_the_price() {
        #[track_caller]
        fn check(name: &str, usage: Usage, usd: f64) {
            assert!((find(name).unwrap().price.of(&usage) - usd).abs() < 1e-9);
        }
        let input = |prompt| Usage { prompt, ..Usage::default() };
        check("gpt-5.4-mini-2026", input(1_000_000), 0.75);
        check("gpt-5.4", input(100_000), 0.25);
        check("gpt-5.4", Usage { cached: 200_000, ..input(100_000) }, 0.6);
        check("anthropic/claude-sonnet-4.6", Usage { completion: 1000, ..input(1000) }, 0.018);
        check("claude-haiku-4-5", Usage { cache_write: 3000, cache_write_hour: 1000, ..input(0) }, 0.0045);
    }
}
