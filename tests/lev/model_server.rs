//! A model server that stalls, drops, throttles, or bends the protocol.

use std::sync::Arc;
use std::time::Duration;

use crate::support::*;

const READER: &str = "[stages.a]\navailable_tools = ['read_file', 'list_dir', 'write_file']\nmax_iterations = 100";

/// A stream that is alive and says nothing, until the caller hangs up.
fn pings() -> Reply {
    raw(|connection| {
        connection.write_all(STREAM_HEAD)?;
        loop {
            connection.write_all(b": ping\n\ndata: {\"choices\":[{\"delta\":{\"content\":\"\"}}]}\n\n")?;
            std::thread::sleep(Duration::from_millis(50));
        }
    })
}

#[test]
fn only_model_output_resets_the_idle_clock() {
    let lev = Lev::new(READER);
    lev.configure("limits.stream_idle_timeout_secs = 1\nlimits.inference_retry_attempts = 2");
    lev.model.on("a", [pings(), silence()]);
    let done = lev.run(&["--json"]).exits(75);
    assert_has(&done.stderr, "no output from the model for 1 s");
    assert_eq!(lev.view(&done.json(), "meta.json")["waiting_on"]["blocker"], "provider_timed_out");
}

#[test]
fn the_deadline_interrupts_a_blocked_read_a_wait_and_a_tool() {
    let throttled = respond(429, "Retry-After: 200\r\n", json!({}));
    for reply in [silence(), pings(), throttled, shell("sleep 600")] {
        let lev = Lev::new("[stages.a]\navailable_tools = ['shell']");
        lev.model.always("a", reply);
        assert_eq!(lev.report(&["--max-time", "300ms", "--yolo"], 3)["reason"], "max_time");
    }
}

#[test]
fn a_dropped_reply_is_discarded_and_one_end_marker_is_enough() {
    let lev = Lev::new(READER);
    let writes = |path: &str| {
        let function =
            json!({ "name": "write_file", "arguments": json!({ "path": path, "content": "x" }).to_string() });
        delta(json!({ "tool_calls": [{ "index": 0, "id": path, "function": function }] }))
    };
    let torn = raw(|connection| connection.write_all(&[STREAM_HEAD, b"data: {\"choices\":[{\"del"].concat()));
    lev.model.on(
        "a",
        [
            stream([writes("dropped")]),
            torn,
            stream([writes("no-done"), finish("tool_calls")]),
            stream([writes("no-reason"), json!("[DONE]")]),
        ],
    );
    let events = lev.run(&["--yolo", "--events"]).exits(0).events();
    assert_eq!(events.iter().filter(|event| event["type"] == "retry").count(), 2);
    assert_eq!(events.last().unwrap()["flags"]["modified_files"], json!(["no-done", "no-reason"]));
}

#[test]
fn a_stream_that_stays_open_after_its_end_is_not_waited_for() {
    let lev = Lev::new(READER);
    lev.model.always(
        "a",
        raw(|connection| {
            connection.write_all(
                &[STREAM_HEAD, frames([delta(json!({ "content": "hi" })), json!("[DONE]")]).as_bytes()].concat(),
            )?;
            connection.read(&mut [0]).map(drop)
        }),
    );
    assert_eq!(lev.run(&[]).exits(0).stdout, "hi\n");
}

#[test]
fn an_error_under_http_200_and_a_refusal_are_no_answers() {
    let lev = Lev::new(READER);
    let half = || delta(json!({ "content": "half" }));
    lev.model.on(
        "a",
        [
            stream([half(), json!({ "error": { "code": 502, "message": "upstream" } })]),
            stream([half(), finish("content_filter")]),
        ],
    );
    let done = lev.run(&[]).exits(1);
    assert_eq!((done.stdout.as_str(), lev.model.count()), ("", 2));
    assert_has(done.stderr, "refused to answer");
}

#[test]
fn empty_turns_are_retried_within_bounds() {
    let lev = Lev::new(READER);
    lev.model.on("a", [say(""), say(" \n"), say("at last")]);
    assert_eq!(lev.run(&[]).exits(0).stdout, "at last\n");
    lev.model.always("a", say(""));
    assert_has(lev.run(&[]).exits(1).stderr, "empty reply 4 times");
}

#[test]
fn a_short_throttle_is_waited_out_and_a_long_one_or_no_credit_stops_at_once() {
    let lev = Lev::new(READER);
    let throttle = |seconds: u32| respond(429, &format!("Retry-After: {seconds}\r\n"), json!({ "error": "slow down" }));
    lev.model.on(
        "a",
        [
            throttle(1),
            say("ok"),
            throttle(7200),
            respond(429, "", json!({ "error": { "code": "insufficient_quota" } })),
        ],
    );
    let events = lev.run(&["--events"]).exits(0).events();
    assert_eq!(events.iter().find(|event| event["type"] == "retry").unwrap()["delay_ms"], 1000);
    assert!(events.last().unwrap()["working_ms"].as_u64().unwrap() >= 1000);
    assert_eq!(lev.report(&[], 75)["status"], "paused");
    assert_eq!(lev.view(&lev.report(&[], 78), "meta.json")["waiting_on"]["blocker"], "credits_exhausted");
    assert_eq!(lev.model.count(), 4);
}

#[test]
fn missing_usage_is_estimated_labelled_and_enforced() {
    let lev = Lev::new(READER);
    let lists = delta(json!({ "tool_calls": [{ "function": { "name": "list_dir" } }] }));
    lev.model.always("a", stream([lists, finish("tool_calls"), json!({ "choices": [], "usage": null })]));
    let usage = &lev.report(&["--max-tokens", "1000", "--model", "mock/m2"], 3)["usage"];
    assert_eq!(lev.model.last().body["stream_options"], json!({ "include_usage": true }));
    assert_eq!(
        [&usage["estimated_calls"], &usage["unpriced_calls"], &usage["cost_usd"]],
        [&json!(lev.model.count()), &json!(lev.model.count()), &Value::Null]
    );
    let request = lev.model.last();
    let ids: std::collections::HashSet<_> =
        request.messages().iter().filter_map(|message| message["tool_call_id"].as_str()).collect();
    assert!(ids.len() > 1 && ids.len() == request.results().len());
}

#[test]
fn arguments_may_be_blank_null_or_an_object() {
    let lev = Lev::new(READER);
    lev.put("a.txt", "words");
    let calls = [
        ("list_dir", json!("")),
        ("list_dir", Value::Null),
        ("list_dir", json!("null")),
        ("read_file", json!({ "path": "a.txt" })),
        ("list_dir", json!("{oops")),
    ];
    lev.model.on("a", calls.map(|(tool, arguments)| call_with(tool, arguments)));
    lev.run(&[]).exits(0);
    let (request, listing) = (lev.model.last(), "a.txt (5B)");
    assert_eq!(request.results()[..4], [listing, listing, listing, "words"]);
    assert_has(&request.results()[4], "[error] invalid arguments");
    assert_has(request.body["messages"].to_string(), r#"{\"_raw\":\"{oops\"}"#);
}

#[test]
fn reasoning_goes_back_to_its_own_model_only_also_after_a_resume() {
    let lev = Lev::new(&format!("{READER}\n[stages.b]\nmodel = 'm2'\navailable_tools = ['list_dir']"));
    let signature = json!({ "google": { "thought_signature": "SIG" } });
    let calls = delta(
        json!({ "tool_calls": [{ "index": 0, "id": "c", "function": { "name": "list_dir" }, "extra_content": signature }] }),
    );
    lev.model.on(
        "a",
        [stream([
            delta(json!({ "reasoning_content": "let me " })),
            delta(json!({ "reasoning_content": "think" })),
            calls,
            finish("stop"),
        ])],
    );
    let report = lev.report(&["--max-turns", "1"], 3);
    assert_eq!(lev.on("resume", &report, &["--wait", "--max-turns", "9"]).exits(0).stdout, "finished\n");
    let turn = lev.model.seen("a")[1].messages()[2].clone();
    assert_eq!(
        (&turn["reasoning_content"], &turn["tool_calls"][0]["extra_content"], &turn["content"]),
        (&json!("let me think"), &signature, &json!(""))
    );
    let elsewhere = lev.model.last().body.to_string();
    assert!(!elsewhere.contains("SIG") && !elsewhere.contains("let me think"));
}

#[test]
fn characters_survive_any_boundary() {
    let lev = Lev::new(
        "[stages.a]\navailable_tools = ['shell', 'read_file']\ntool_routing = { default_region = 'conversation', max_result_tokens = 5 }",
    );
    lev.put("long.txt", "日本語".repeat(10));
    let byte_by_byte = raw(|connection| {
        let response =
            [STREAM_HEAD, frames([delta(json!({ "content": "日本語" })), finish("stop")]).as_bytes()].concat();
        response.iter().try_for_each(|byte| connection.write_all(&[*byte]))
    });
    lev.model.on("a", [read("long.txt") + shell(r"printf 'a\377\346b'"), byte_by_byte]);
    assert_eq!(lev.run(&["--yolo"]).exits(0).stdout, "日本語\n");
    assert_eq!(lev.model.last().results(), ["日本語日本語\n[...truncated]", "a\u{FFFD}\u{FFFD}b"]);
}

fn read_many(lev: &Lev, count: usize, bytes: usize) -> Vec<Reply> {
    (0..count)
        .map(|n| n.to_string())
        .inspect(|name| lev.put(name, format!("file-{name}-{}", "x".repeat(bytes))))
        .map(|name| read(&name))
        .collect()
}

#[test]
fn history_that_outgrows_the_window_loses_whole_turns_and_never_the_task() {
    let lev = Lev::new(&format!("task = {{ kind = 'temporary' }}\n{READER}"));
    lev.configure("model_capabilities.m1.max_context_tokens = 4000");
    lev.model.on("a", read_many(&lev, 50, 1000));
    lev.run(&[]).exits(0);
    for (turn, request) in lev.model.requests().iter().enumerate().skip(1) {
        let asked = request
            .messages()
            .iter()
            .flat_map(|message| message["tool_calls"].as_array())
            .flatten()
            .map(|call| &call["id"]);
        assert!(asked.eq(request.messages().iter().filter_map(|message| message.get("tool_call_id"))));
        assert!(request.text().len() / 4 + request.body["max_tokens"].as_u64().unwrap() as usize <= 4000);
        assert_has(request.text(), "the task");
        assert_has(request.last(), &format!("file-{}-", turn - 1));
    }
}

#[test]
fn a_window_smaller_than_was_known_is_learned_from_the_server() {
    for error in
        [json!({ "type": "exceed_context_size_error", "n_ctx": 2000 }), json!({ "code": "context_length_exceeded" })]
    {
        let lev = Lev::new(READER);
        let mut replies = read_many(&lev, 6, 3000).into_iter().chain(read_many(&lev, 1, 30_000));
        lev.model.answer("a", move |request| match request.text().len() {
            ..7000 => replies.next().unwrap_or(say("survived")),
            _ => respond(400, "", json!({ "error": error })),
        });
        assert_eq!(lev.run(&[]).exits(0).stdout, "survived\n");
        assert_has(lev.run(&["--task", &"long ".repeat(2000)]).exits(1).stderr, "context window exceeded");
    }
}

#[test]
fn a_private_certificate_authority_is_trusted_through_ssl_cert_file() {
    let mut authority = rcgen::CertificateParams::default();
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
    let authority = rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let leaf = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(key.serialize_der());
    #[expect(deprecated, reason = "the one provider that is built in")]
    let tls = Arc::new(
        rustls::ServerConfig::builder()
            .with_no_client_auth()
            .with_single_cert(vec![leaf.der().clone()], key.into())
            .unwrap(),
    );
    let model = Model::start_with(move |socket| {
        Box::new(rustls::StreamOwned::new(rustls::ServerConnection::new(tls.clone()).unwrap(), socket))
    });

    let mut lev = Lev::with_model(model, READER);
    lev.configure(&format!("model_providers.mock.base_url = '{}'", lev.url().replace("http", "https")));
    let stderr = lev.run(&[]).exits(78).stderr;
    assert!(stderr.contains("127.0.0.1") && stderr.contains("SSL_CERT_FILE"), "{stderr}");
    put(&lev.root.join("ca.pem"), authority.pem());
    lev.env.push(("SSL_CERT_FILE", lev.root.join("ca.pem").display().to_string()));
    assert_eq!(lev.run(&[]).exits(0).stdout, "finished\n");
}

#[test]
fn every_form_of_error_inside_a_stream_discards_the_reply() {
    let forms = [
        r#"error: {"code":500}"#,
        "event: error\ndata: {\"message\":\"boom\"}",
        r#"data: {"object":"error","code":500}"#,
        &format!("data: {}", finish("insufficient_system_resource")),
    ];
    for form in forms {
        let (lev, body) =
            (Lev::new(READER), format!("{}{form}\n\ndata: [DONE]\n\n", frames([delta(json!({ "content": "half" }))])));
        lev.model.on(
            "a",
            [raw(move |connection| connection.write_all(&[STREAM_HEAD, body.as_bytes()].concat())), say("whole")],
        );
        assert_eq!(lev.run(&[]).exits(0).stdout, "whole\n", "{form}");
    }
}

#[test]
fn text_that_is_dense_in_tokens_is_cut_no_further_than_it_must_be() {
    let lev = Lev::new(READER);
    let mut replies = read_many(&lev, 1, 100_000).into_iter();
    lev.model.answer("a", move |request| match request.text().len() {
        ..8000 => replies.next().unwrap_or(say("survived")),
        bytes => respond(
            400,
            "",
            json!({ "error": { "type": "exceed_context_size_error", "n_ctx": 8000, "n_prompt_tokens": bytes } }),
        ),
    });
    lev.run(&[]).exits(0);
    assert!((3000..8000).contains(&lev.model.last().results()[0].len()) && lev.model.count() == 3);
}
