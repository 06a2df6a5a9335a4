//! Reads an error from a server: its status and code decide, and its wording only where they cannot.

use std::time::Duration;

use serde_json::Value;

use crate::model::{Cause, Failure};

const NO_CREDIT: [&str; 4] =
    ["insufficient_quota", "billing_error", "credit balance is too low", "insufficient credits"];

const OVERFLOW: [&str; 12] = [
    "context_length_exceeded",
    "exceed_context_size",
    "maximum context length",
    "exceeds the context window",
    "exceed context limit",
    "prompt is too long",
    "input token count",
    "maximum prompt length",
    "input is too long",
    "exceeds the available context size",
    "context size has been exceeded",
    "greater than the context length",
];

/// `Retry-After` in seconds or as a date, or `retry-after-ms`.
pub fn retry_after(header: impl Fn(&str) -> Option<String>) -> Option<Duration> {
    let number = |text: &str, scale: f64| Duration::try_from_secs_f64(text.trim().parse::<f64>().ok()? * scale).ok();
    let date = |text: &str| {
        let at = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()?;
        Some(at.duration_since(jiff::Timestamp::now()).try_into().unwrap_or_default())
    };
    let millis = header("retry-after-ms").and_then(|text| number(&text, 0.001));
    millis.or_else(|| header("retry-after").and_then(|text| number(&text, 1.0).or_else(|| date(&text))))
}

/// `status` is `None` for an error that came under HTTP 200.
pub fn of_body(status: Option<u16>, body: &[u8], retry_after: Option<Duration>) -> Failure {
    let parsed = serde_json::from_slice::<Value>(body).unwrap_or_else(|_| String::from_utf8_lossy(body).into());
    let parsed = parsed.get(0).unwrap_or(&parsed);
    classify(status, parsed.get("error").unwrap_or(parsed), retry_after)
}

/// An error object that came under HTTP 200.
pub fn in_band(error: &Value) -> Failure {
    classify(None, error, None)
}

fn classify(http_status: Option<u16>, error: &Value, retry_after: Option<Duration>) -> Failure {
    let mut message = error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), str::to_owned);
    // A gateway's own message is generic; its upstream's is beside it.
    message.extend(error["metadata"]["raw"].as_str().map(|raw| format!(": {raw}")));
    let codes = [&error["code"], &error["type"]].map(|code| code.as_str().unwrap_or_default());
    let status = http_status
        .or_else(|| error["code"].as_u64()?.try_into().ok())
        .or_else(|| codes.into_iter().find_map(status_of));
    let words = format!("{} {} {message}", codes[0], codes[1]).to_lowercase();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| words.contains(phrase));
    let cause = match status {
        Some(402) => Cause::NoCredit,
        _ if says(&NO_CREDIT) => Cause::NoCredit,
        Some(429 | 529) => Cause::RateLimited { retry_after },
        Some(400 | 403) if says(&["billing"]) => Cause::NoCredit,
        Some(401) => Cause::BadKey,
        Some(403) => Cause::Forbidden,
        _ if status == Some(413) || says(&OVERFLOW) => overflow(error, &words),
        Some(503) if retry_after.is_some() => Cause::RateLimited { retry_after },
        Some(408) => Cause::TimedOut,
        Some(500 | 502..) | None => Cause::ServerError,
        Some(_) => Cause::Rejected,
    };
    let wait = retry_after.map_or(String::new(), |wait| format!(" (retry after {} s)", wait.as_secs()));
    Failure::new(
        cause,
        format!("{}{message}{wait}", http_status.map_or(String::new(), |status| format!("HTTP {status}: "))),
    )
}

fn status_of(code: &str) -> Option<u16> {
    match code {
        "overloaded_error" => Some(529),
        "rate_limit_error" | "rate_limit_exceeded" => Some(429),
        "authentication_error" | "invalid_api_key" => Some(401),
        "permission_error" => Some(403),
        "invalid_request_error" | "not_found_error" => Some(400),
        _ => code.parse().ok(),
    }
}

fn overflow(error: &Value, words: &str) -> Cause {
    let size = |field: &str, pattern: &str| {
        let in_words =
            || regex::Regex::new(pattern).ok()?.captures(words)?.iter().flatten().nth(1)?.as_str().parse().ok();
        error[field]
            .as_u64()
            .or_else(in_words)
            .filter(|tokens| (1..1 << 40).contains(tokens))
            .map(|tokens| tokens as usize)
    };
    Cause::Overflow {
        window: size("n_ctx", r"(?:context length is|context size \(|> ) ?([0-9]+)"),
        prompt: size(
            "n_prompt_tokens",
            r"(?:too long:|limit:|resulted in|request \() ?([0-9]+)|([0-9]+) (?:in the messages|input tokens)",
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[track_caller]
    fn check(status: u16, error: Value, want: Cause) {
        assert_eq!(of_body(Some(status), json!({ "error": error }).to_string().as_bytes(), None).cause, want);
    }

    #[test]
    fn status_and_code_outrank_wording() {
        check(400, json!({ "message": "line 500 has 429 errors" }), Cause::Rejected);
        check(429, json!({ "code": "insufficient_quota", "message": "You exceeded your quota" }), Cause::NoCredit);
        check(
            429,
            json!({ "message": "Slow down, or see /account/billing" }),
            Cause::RateLimited { retry_after: None },
        );
        check(400, json!({ "message": "Your credit balance is too low" }), Cause::NoCredit);
        check(502, json!("<html>Bad gateway</html>"), Cause::ServerError);
        assert_eq!(in_band(&json!({ "type": "overloaded_error" })).cause, Cause::RateLimited { retry_after: None });
        assert_eq!(in_band(&json!({ "code": 401, "message": "no" })).cause, Cause::BadKey);
    }

    #[test]
    fn an_overflow_yields_the_sizes_that_the_server_gave() {
        let sizes = |window, prompt| Cause::Overflow { window, prompt };
        let saying = |message: &str| json!({ "message": message });
        check(400, saying("prompt is too long: 210000 tokens > 200000 maximum"), sizes(Some(200_000), Some(210_000)));
        check(
            400,
            saying("input length and `max_tokens` exceed context limit: 190 + 64 > 200"),
            sizes(Some(200), Some(190)),
        );
        check(
            400,
            saying("maximum context length is 8192 tokens (900 in the messages, 8000 in"),
            sizes(Some(8192), Some(900)),
        );
        check(
            400,
            json!({ "type": "exceed_context_size_error", "n_ctx": 2048, "n_prompt_tokens": 3000 }),
            sizes(Some(2048), Some(3000)),
        );
        check(400, json!({ "code": "context_length_exceeded" }), sizes(None, None));
    }

    #[test]
    fn retry_after_comes_in_three_forms() {
        let read = |name: &str, value: &str| retry_after(|asked| (asked == name).then(|| value.to_owned()));
        assert_eq!(read("retry-after", "7"), Some(Duration::from_secs(7)));
        assert_eq!(read("retry-after-ms", "250"), Some(Duration::from_millis(250)));
        assert_eq!(read("retry-after", "Wed, 21 Oct 2015 07:28:00 GMT"), Some(Duration::ZERO));
        assert_eq!(read("retry-after", "-1"), None);
    }
}
