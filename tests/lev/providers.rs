//! What goes on the wire to each provider, and what it costs.

use crate::support::*;

/// A streamed Messages reply, from each block's start and deltas.
fn message(blocks: &[(Value, &[Value])], stop_reason: &str) -> Reply {
    let usage = json!({ "input_tokens": 10, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 200, "output_tokens": 1 });
    let mut events = vec![
        json!({ "type": "message_start", "message": { "type": "message", "content": [], "usage": usage } }),
        json!({ "type": "ping" }),
    ];
    for (index, (block, deltas)) in blocks.iter().enumerate() {
        events.push(json!({ "type": "content_block_start", "index": index, "content_block": block }));
        events.extend(
            deltas.iter().map(|delta| json!({ "type": "content_block_delta", "index": index, "delta": delta })),
        );
        events.push(json!({ "type": "content_block_stop", "index": index }));
    }
    events.push(
        json!({ "type": "message_delta", "delta": { "stop_reason": stop_reason }, "usage": { "output_tokens": 50 } }),
    );
    stream(events.into_iter().chain([json!({ "type": "message_stop" })]))
}

fn text(text: &str) -> Reply {
    message(&[(json!({ "type": "text", "text": "" }), &[json!({ "type": "text_delta", "text": text })])], "end_turn")
}

fn thinks_and_reads() -> Reply {
    let piece = |json: &str| json!({ "type": "input_json_delta", "partial_json": json });
    let thinking = [
        json!({ "type": "thinking_delta", "thinking": "hm" }),
        json!({ "type": "signature_delta", "signature": "SIG" }),
    ];
    let reads = json!({ "type": "tool_use", "id": "toolu_1", "name": "read_file", "input": {} });
    message(
        &[
            (json!({ "type": "thinking", "thinking": "" }), &thinking),
            (reads, &[piece("{\"pa"), piece("th\": \"missing\"}")]),
        ],
        "tool_use",
    )
}

/// No config at all: only a key, from a file, and an address.
fn with_only_a_key(prefix: [&'static str; 2], blueprint: &str) -> Lev {
    let mut lev = Lev::new(blueprint);
    lev.set_config("title.enabled = false\nnudge.enabled = false\nlimits.inference_retry_base_ms = 1");
    put(&lev.root.join("key"), format!("{KEY}\n"));
    lev.env.extend([(prefix[0], lev.root.join("key").display().to_string()), (prefix[1], lev.url())]);
    lev
}

fn anthropic(blueprint: &str) -> Lev {
    with_only_a_key(["ANTHROPIC_API_KEY_FILE", "ANTHROPIC_BASE_URL"], blueprint)
}

#[test]
fn messages_round_trips_thinking_marks_the_cache_and_prices_it() {
    let lev = anthropic("[stages.a]\navailable_tools = ['read_file']");
    lev.model.on(
        "a",
        [
            stream([json!({ "type": "error", "error": { "type": "overloaded_error" } })]),
            thinks_and_reads(),
            text("done"),
        ],
    );
    let report = lev.report(&["--task", &"long ".repeat(1000)], 0);
    let request = lev.model.last();
    assert!(request.head.starts_with("post /v1/messages ") && request.head.contains("anthropic-version: 2023-06-01"));
    assert_has(&request.head, &format!("x-api-key: {KEY}\r"));
    assert_eq!((&request.body["model"], &request.body["max_tokens"]), (&json!("claude-sonnet-4-6"), &json!(128_000)));

    let mark = json!({ "type": "ephemeral" });
    let turn = json!([
        { "type": "thinking", "thinking": "hm", "signature": "SIG" },
        { "type": "tool_use", "id": "toolu_1", "name": "read_file", "input": { "path": "missing" } },
    ]);
    assert_eq!(
        request.messages()[0],
        json!({ "role": "user", "content": [{ "type": "text", "text": "Begin.", "cache_control": mark }] })
    );
    assert_eq!(request.messages()[1], json!({ "role": "assistant", "content": turn }));
    let result = &request.messages()[2]["content"][0];
    assert_eq!(
        [&result["tool_use_id"], &result["is_error"], &result["cache_control"]],
        [&json!("toolu_1"), &json!(true), &mark]
    );
    assert_eq!(request.body["system"].as_array().unwrap().last().unwrap()["cache_control"], mark);
    assert!(request.body.to_string().matches("cache_control").count() <= 4);

    let counts = ["prompt_tokens", "cached_tokens", "cache_write_tokens", "completion_tokens"]
        .map(|name| report["usage"][name].clone());
    assert_eq!(counts, [20, 2000, 400, 100]);
    assert_eq!((&report["usage"]["cost_usd"], &report["reply"]), (&json!(0.00366), &json!("done")));
}

#[test]
fn a_messages_routing_call_keeps_the_cache_unless_it_has_to_insist() {
    let lev = anthropic(
        "[stages.a]\navailable_tools = ['read_file']\ntransitions = { b = {}, c = {} }\n[stages.b]\ntransitions = {}\n[stages.c]",
    );
    let whole =
        |block: Value| respond(200, "", json!({ "type": "message", "content": [block], "stop_reason": "end_turn" }));
    lev.model.on(
        "route_a",
        [
            whole(json!({ "type": "tool_use", "id": "t", "name": "read_file", "input": {} })),
            whole(json!({ "type": "text", "text": "c" })),
        ],
    );
    ["a", "c"].iter().for_each(|stage| lev.model.always(stage, text("done")));
    lev.run(&[]).exits(0);
    let (stage, routing) = (&lev.model.seen("a")[0].body, lev.model.seen("route_a"));
    assert_eq!(
        [&routing[0].body["tools"], &routing[0].body["system"], &routing[0].body["tool_choice"]],
        [&stage["tools"], &stage["system"], &Value::Null]
    );
    assert_eq!(
        (&routing[1].body["tool_choice"], lev.model.path()),
        (&json!({ "type": "none" }), vec!["a".to_owned(), "c".to_owned()])
    );
}

#[test]
fn thinking_that_the_server_no_longer_takes_is_left_out() {
    let lev = anthropic("[stages.a]\navailable_tools = ['read_file']");
    lev.model.on(
        "a",
        [thinks_and_reads(), fail(400, "messages.1.content.0: Invalid `signature` in `thinking` block"), text("done")],
    );
    lev.run(&[]).exits(0);
    assert_lacks(lev.model.last().body.to_string(), "SIG");
}

#[test]
fn openrouter_is_asked_for_its_ids_and_prices_and_believed_on_cost() {
    let lev =
        with_only_a_key(["OPENROUTER_API_KEY_FILE", "OPENROUTER_BASE_URL"], "[stages.a]\nmodel = 'claude-next-4-6'");
    let pricing = json!({ "prompt": "0.000003", "completion": "0.000015", "input_cache_write": "0.00000375" });
    lev.model.list(json!([{ "id": "anthropic/claude-next-4.6", "context_length": 9000, "pricing": pricing, "supported_parameters": [] }]));
    let usage = json!({ "prompt_tokens": 100, "completion_tokens": 5, "prompt_tokens_details": { "cached_tokens": 60 }, "cost": 0.25 });
    lev.model.always(
        "a",
        stream([delta(json!({ "content": "hi" })), finish("stop"), json!({ "choices": [], "usage": usage })]),
    );
    let usage = &lev.report(&["--max-cost", "1"], 0)["usage"];
    assert_eq!(
        [&usage["prompt_tokens"], &usage["cached_tokens"], &usage["cost_usd"], &usage["cost_is_exact"]],
        [&json!(40), &json!(60), &json!(0.25), &json!(true)]
    );
    let body = lev.model.last().body;
    assert_eq!(
        [&body["model"], &body["usage"], &body["temperature"]],
        [&json!("anthropic/claude-next-4.6"), &json!({ "include": true }), &Value::Null]
    );
    assert_eq!(body["messages"][1]["content"][0]["cache_control"], json!({ "type": "ephemeral" }));
}

#[test]
fn with_no_provider_the_shortest_ways_to_one_are_given() {
    let lev = Lev::new("");
    lev.set_config("");
    let stderr = lev.exec(&["run", "log-analyzer", "--wait", "-t", "why?"]).exits(78).stderr;
    ["ANTHROPIC_API_KEY", "OPENROUTER_API_KEY", "--model llama-cpp/NAME"]
        .iter()
        .for_each(|way| assert_has(&stderr, way));
}

#[test]
fn a_refused_parameter_is_dropped_or_renamed_and_remembered() {
    let lev = Lev::new("[stages.a]\nmodel.parameters = { top_k = 9, max_output_tokens = '1%' }\n[stages.b]");
    lev.model
        .on("a", [fail(400, "Unsupported value: 'temperature'"), fail(400, "Use 'max_completion_tokens' instead")]);
    lev.run(&[]).exits(0);
    let (first, last) = (lev.model.requests()[0].body.clone(), lev.model.last().body);
    assert_eq!([&first["temperature"], &first["top_k"], &first["max_tokens"]], [&json!(0.7), &json!(9), &json!(2000)]);
    assert_eq!(
        [&last["temperature"], &last["max_tokens"], &last["max_completion_tokens"]],
        [&Value::Null, &Value::Null, &json!(8192)]
    );
}

#[test]
fn failover_lasts_for_the_visit_and_follows_spent_retries() {
    let lev = Lev::new("[stages.a]\nmodel.models = ['m1', 'm2']\navailable_tools = ['list_dir']\n[stages.b]");
    let mut replies = [call("list_dir", json!({}))].into_iter();
    lev.model.answer("a", move |request| {
        if request.body["model"] == "m1" { fail(503, "down") } else { replies.next().unwrap_or(say("ok")) }
    });
    assert_has(lev.run(&[]).exits(0).stderr, "going on with mock/m2");
    assert_eq!(
        lev.model.requests().iter().map(|request| request.body["model"].clone()).collect::<Vec<_>>(),
        ["m1", "m1", "m1", "m1", "m2", "m2", "m1"]
    );
}

#[test]
fn a_key_follows_no_redirect_to_another_origin() {
    let (lev, elsewhere) = (Lev::new("[stages.a]"), Model::start());
    lev.configure("model_providers.mock.auth_header = 'api-key'\nmodel_providers.mock.headers = { x-team = 'ops' }");
    let redirect = |to: &str| respond(307, &format!("Location: {to}\r\n"), json!({}));
    lev.model.on("a", [redirect("/v2/chat"), redirect(&format!("http://127.0.0.1:{}/v1", elsewhere.port))]);
    assert_has(lev.run(&[]).exits(1).stderr, "was not followed");
    let head = lev.model.last().head;
    assert!(
        head.starts_with("post /v2/chat ") && head.contains(&format!("api-key: {KEY}")) && head.contains("x-team: ops")
    );
    assert!(!head.contains("authorization") && elsewhere.count() == 0);
}

#[test]
fn a_model_without_tools_or_a_system_prompt_gets_plain_text() {
    let lev = Lev::new(
        "[stages.a]\navailable_tools = ['list_dir']\n[stages.b]\nmodel = 'm2'\navailable_tools = ['list_dir']",
    );
    lev.configure("model_capabilities.m2.supports_tools = false\nmodel_capabilities.m2.supports_system_prompt = false");
    lev.model.on("a", [call("list_dir", json!({}))]);
    lev.run(&[]).exits(0);
    let request = lev.model.last();
    assert!(
        request.tools().is_empty()
            && request.messages().iter().all(|message| message["role"] == "user" || message["role"] == "assistant")
    );
    ["the task", "[called list_dir {}]", "[result of list_dir]"]
        .iter()
        .for_each(|part| assert_has(request.text(), part));
}

#[test]
fn a_title_is_billed_to_the_run_and_its_failure_costs_nothing() {
    let lev = Lev::new("[stages.a]");
    lev.configure("title.enabled = true");
    lev.model.on("aside", [say("\"A fine title\""), fail(500, "no title today")]);
    let meta = lev.view(&lev.report(&[], 0), "meta.json");
    assert_eq!(
        (&meta["title"], &meta["prompt_tokens"], &meta["iteration"]),
        (&json!("A fine title"), &json!(200), &json!(1))
    );
    assert_has(lev.view(&lev.report(&[], 0), "meta.json")["title_error"].as_str().unwrap(), "no title today");
}

#[test]
fn thinking_keeps_its_place_and_its_budget_fits_the_reply() {
    let lev = anthropic(
        "[stages.a]\navailable_tools = ['list_dir']\nmodel.parameters = { max_output_tokens = 3000, thinking = { type = 'enabled', budget_tokens = 4000 } }",
    );
    let (thought, said) =
        (json!({ "type": "redacted_thinking", "data": "x" }), json!({ "type": "text", "text": "so" }));
    let blocks =
        [thought.clone(), said, thought, json!({ "type": "tool_use", "id": "t", "name": "list_dir", "input": {} })];
    lev.model.on("a", [message(&blocks.clone().map(|block| (block, &[][..])), "tool_use"), text("done")]);
    lev.run(&[]).exits(0);
    let body = lev.model.last().body;
    assert_eq!(
        [&body["messages"][1]["content"], &body["thinking"]["budget_tokens"], &body["temperature"]],
        [&json!(blocks), &json!(1500), &Value::Null]
    );
}
