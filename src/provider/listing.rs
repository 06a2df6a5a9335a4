//! Reads `GET /models` of an OpenAI-compatible server, with the extras of OpenRouter, vLLM and llama.cpp.

use serde_json::Value;

use crate::config::Capabilities;
use crate::document::Named;

pub fn parse(body: &[u8]) -> Option<Named<Capabilities>> {
    let listing: Value = serde_json::from_slice(body).ok()?;
    let entry = |model: &Value| Some((model["id"].as_str()?.to_owned(), capabilities(model)));
    Some(Named(listing["data"].as_array()?.iter().filter_map(entry).collect()))
}

fn capabilities(model: &Value) -> Capabilities {
    let tokens = |value: &Value| value.as_u64().map(|tokens| super::codec::count(Some(tokens)) as usize);
    let usd_per_million = |name: &str| {
        let per_token: f64 = model["pricing"][name].as_str()?.parse().ok()?;
        (per_token >= 0.0 && per_token.is_finite()).then_some(per_token * 1e6)
    };
    let parameters = model["supported_parameters"].as_array();
    Capabilities {
        window: [&model["context_length"], &model["max_model_len"], &model["meta"]["n_ctx"]]
            .into_iter()
            .find_map(tokens),
        max_output: tokens(&model["top_provider"]["max_completion_tokens"]),
        temperature: parameters.map(|names| names.iter().any(|name| name == "temperature")),
        input_usd: usd_per_million("prompt"),
        cache_read_usd: usd_per_million("input_cache_read"),
        cache_write_usd: usd_per_million("input_cache_write"),
        output_usd: usd_per_million("completion"),
        ..Capabilities::default()
    }
}
