//! What a CI step or a cron line can rely on: streams, exit codes, limits and run keys.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use crate::support::*;

const ANSWER: &str = "[stages.a]\nmode = 'output'\navailable_tools = ['list_dir', 'shell']\nmax_iterations = 1000";

fn list() -> Reply {
    call("list_dir", json!({}))
}

#[test]
fn the_demo_needs_no_key_no_config_and_no_network() {
    let lev = Lev::new("");
    std::fs::remove_dir_all(lev.data()).unwrap();
    let done = lev.exec(&["run", "log-analyzer", "--demo", "--events", "--strict"]).exits(0);
    assert_has(&done.stderr, "replies are scripted");
    let events = done.events();
    let of = |kind: &'static str| events.iter().filter(move |event| event["type"] == kind);
    assert_eq!(of("stage_transition").map(|event| &event["to"]).collect::<Vec<_>>(), ["investigate", "report"]);
    assert!(of("tool_call_finished").all(|event| event["ok"] == true) && of("log").next().is_none());
    assert!(
        of("tool_call_finished").any(|event| event["summary"].as_str().unwrap().starts_with("[14 of 19 lines match"))
    );
    assert_has(events.last().unwrap()["output"]["content"].as_str().unwrap(), "orders_customer_id_idx");
}

#[test]
fn stdout_is_the_answer_or_else_the_last_reply() {
    let lev = Lev::new(ANSWER);
    lev.model.on("a", [say("Looking.") + list(), submit("the answer")]);
    let done = lev.run(&[]).exits(0);
    assert_eq!(done.stdout, "the answer\n");
    let lines: Vec<&str> = done.stderr.lines().collect();
    assert!(
        lines[0].starts_with("probe-") && lines[4].starts_with("complete: 2 turns, 220 tokens, ~$0.2200"),
        "{lines:?}"
    );
    assert_eq!(lines[1..4], ["stage a", "  list_dir", "  submit_output"]);

    lev.define("[stages.b]");
    let done = lev.run(&["--progress", "quiet"]).exits(0);
    assert_eq!((done.stdout.as_str(), done.stderr.as_str()), ("finished\n", ""));
}

#[test]
fn a_stdin_that_never_closes_is_not_read() {
    let lev = Lev::new("[stages.a]");
    let mut running = Running::start(lev.run_command(&[]).stdin(Stdio::piped()));
    let _held_open = running.child().stdin.take();
    running.finish().exits(0);
}

#[test]
fn inputs_come_from_text_files_and_stdin() {
    let lev =
        Lev::new("diff = { kind = 'pinned', seed = 'input' }\nm = { kind = 'pinned', seed = 'model' }\n[stages.a]");
    lev.put("task.md", "\u{FEFF}from\r\na file\r\n");
    let mut running = Running::start(
        lev.run_command(&["-t", "task.md", "--diff", "@-", "--seed", "model=T-34"]).stdin(Stdio::piped()),
    );
    running.child().stdin.take().unwrap().write_all(b"--- a/x\n").unwrap();
    running.finish().exits(0);
    assert!(lev.model.last().system().starts_with("## task\nfrom\na file\n\n## diff\n--- a/x\n\n## m\nT-34\n"));

    lev.run(&["--diff", "--- a/y"]).exits(0);
    assert_has(lev.model.last().system(), "--- a/y");
    assert_has(lev.exec(&["validate", "../probe"]).stdout, "--seed model=VALUE");
}

#[test]
fn a_bad_command_line_says_what_to_change_and_starts_nothing() {
    let lev = Lev::new("diff = { kind = 'pinned', seed = 'input', max_tokens = 10 }\n[stages.a]");
    let cases: [(&[&str], &str); 10] = [
        (&["--max-cots", "1"], "did you mean `--max-cost`?"),
        (&["--dif", "x"], "did you mean `--diff`?"),
        (&["--yollo"], "did you mean `--yolo`?"),
        (&["--max-time", "soon"], "90s"),
        (&["--on-ask", "prompt"], "needs a terminal"),
        (&["--task", "notes/missing.md"], "does not exist"),
        (&["--yolo=careful"], "no yolo profiles"),
        (&["--output-schema", "{}"], "no stage"),
        (&["--run-key", ""], "not blank"),
        (&["--diff", &"x".repeat(44)], "11 tokens (44 bytes), and its region `diff` holds 10"),
    ];
    for (flags, said) in cases {
        let done = lev.run(&[flags, &["--json"]].concat()).exits(2);
        assert_has(&done.stderr, said);
        assert_eq!((&done.json()["reason"], &done.json()["run_id"]), (&json!("usage"), &Value::Null));
    }
    assert_has(lev.exec(&["rnu"]).exits(2).stderr, "did you mean `run`?");
    assert_has(lev.exec(&["run", "../probe", "--wait"]).exits(2).stderr, "nothing to do");
    assert_has(
        lev.exec(&["run", "log-analyser", "--wait", "-t", "x"]).exits(78).stderr,
        "did you mean `log-analyzer`?",
    );
    assert!(lev.model.count() == 0 && lev.run_directories().is_empty());
}

#[test]
fn a_refusing_provider_gives_a_code_that_says_who_must_act() {
    for (status, code, reason, calls) in
        [(401, 78, "setup", 1), (503, 75, "provider_unavailable", 4), (400, 1, "error", 1)]
    {
        let lev = Lev::new(ANSWER);
        lev.model.always("a", fail(status, "the cause"));
        let done = lev.run(&["--events"]).exits(code);
        let last = done.events().pop().unwrap();
        assert_eq!((&last["type"], &last["reason"], &last["output"]), (&json!("exit"), &json!(reason), &Value::Null));
        assert_has(last["error"].as_str().unwrap(), "the cause");
        assert_has(&done.stderr, "the cause");
        assert_eq!(lev.model.count(), calls);

        lev.model.on("a", [submit("mended")]);
        assert_eq!(lev.on("resume", &last, &["--wait"]).stdout, if code == 1 { "" } else { "mended\n" });
    }
}

#[test]
fn a_limit_names_itself_keeps_the_work_and_counts_across_resumes() {
    for (flag, value, calls) in [("--max-turns", "3", 3), ("--max-cost", "0.33", 3), ("--max-tokens", "400", 4)] {
        let lev = Lev::new(ANSWER);
        lev.model.always("a", list());
        let report = lev.report(&[flag, value], 3);
        assert_eq!((&report["reason"], &report["status"]), (&json!(flag[2..].replace('-', "_")), &json!("paused")));
        assert_has(lev.on("resume", &report, &["--wait"]).exits(3).stderr, flag);
        assert_eq!(lev.model.count(), calls);

        lev.model.on("a", [submit("done")]);
        assert_eq!(lev.on("resume", &report, &["--wait", flag, "1000"]).exits(0).stdout, "done\n");
        assert_eq!(lev.model.last().results().len(), calls);
    }
}

#[test]
fn limits_have_defaults_in_the_config_and_a_cost_limit_needs_a_price() {
    let lev = Lev::new(ANSWER);
    lev.configure("limits.max_turns = 2");
    lev.model.always("a", list());
    assert_eq!(lev.report(&[], 3)["turns"], 2);
    assert_has(lev.run(&["--max-cost", "1", "--model", "m2"]).exits(78).stderr, "input_per_mtok");
    assert_eq!(lev.model.count(), 2);
}

#[test]
fn strict_turns_a_degraded_finish_into_a_failure() {
    let lev = Lev::new("[stages.a]\navailable_tools = ['list_dir']\nmax_iterations = 1");
    lev.model.always("a", list());
    assert_has(lev.run(&[]).exits(0).stderr, "warning: 1 stage ran out of iterations");
    let report = lev.report(&["--strict"], 3);
    assert_eq!(
        [&report["reason"], &report["status"], &report["flags"]["max_iterations_hit"]],
        [&json!("degraded"), &json!("complete"), &json!(1)]
    );
}

#[test]
fn a_reader_that_pauses_gets_every_byte_and_does_not_hold_the_run_up() {
    let (lev, answer) = (Lev::new(ANSWER), "語".repeat(70_000));
    lev.model.on("a", (0..300).map(|_| list()).chain([submit(&answer)]));
    let running = lev.start(&["--events", "--progress", "quiet"]);
    // The events so far are several times what a pipe holds, and nobody has read any.
    lev.model.wait_for_requests(301);
    let events = running.finish().exits(0).events();
    assert_eq!(events.iter().filter(|event| event["type"] == "tool_call_finished").count(), 301);
    assert!(events.iter().all(|event| event["run_id"].is_string() && event["at"].is_u64()));
    assert_eq!(events.last().unwrap()["output"]["content"], answer);
}

#[test]
fn a_closed_pipe_stops_the_printing_and_a_full_disk_is_an_error() {
    let lev = Lev::new(ANSWER);
    lev.model.on("a", [list(), submit("one"), submit("two")]);
    let mut running = lev.start(&["--events"]);
    drop(running.child().stdout.take());
    running.finish().exits(0);
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    assert_has(Running::start(lev.run_command(&[]).stdout(full)).finish().exits(1).stderr, "cannot write to stdout");
}

#[test]
fn a_bare_service_environment_needs_only_a_state_directory() {
    let mut lev = Lev::new("[stages.a]");
    let (_, home) = lev.env.pop().unwrap();
    assert_has(lev.run(&[]).exits(78).stderr, "LEVIATH_HOME");
    lev.env = vec![("HOME", "/proc".into())];
    assert_has(lev.run(&[]).exits(78).stderr, "LEVIATH_HOME");
    assert_eq!(std::fs::read_dir(&lev.work).unwrap().count(), 0);
    lev.env = vec![("LEVIATH_HOME", home)];
    lev.run(&[]).exits(0);
}

#[test]
fn a_broken_config_is_named_by_file_line_and_key() {
    let lev = Lev::new("[stages.a]");
    lev.set_config("\n[limits]\nmax_turns = 'five'\n");
    assert_has(lev.run(&[]).exits(78).stderr, "config.toml:3: `limits.max_turns`: expected a whole number");
    lev.set_config(&format!("[providers]\nanthropic_api_key = {KEY}\n"));
    assert_lacks(lev.run(&[]).exits(78).stderr, KEY);
    lev.configure("limits.max_turn = 1");
    assert_has(lev.run(&[]).exits(0).stderr, "did you mean `max_turns`?");
    lev.configure("taint_tracking = true");
    assert_has(lev.run(&[]).exits(78).stderr, "cannot enforce");
}

#[test]
fn a_run_key_runs_once_whatever_became_of_its_run() {
    let (lev, key) = (Lev::new(ANSWER), ["--run-key", "nightly/2027-01-02"]);
    lev.model.on("a", [fail(400, "no"), list(), submit("once")]);
    let failed = lev.report(&key, 1);
    let paused = lev.report(&[&key[..], &["--max-turns", "1"]].concat(), 3);
    let (finished, again) = (lev.report(&key, 0), lev.report(&key, 0));
    assert!(failed["run_id"] != paused["run_id"] && paused["run_id"] == finished["run_id"]);
    assert_eq!((&finished, lev.model.count()), (&again, 3));
    assert_has(lev.run(&[&key[..], &["--task", "other work"]].concat()).exits(2).stderr, "use a new key");
}

#[test]
fn callers_racing_on_one_key_share_one_run() {
    let lev = Lev::new(&format!("r.seed = {{ tool = 'shell', args.command = 'echo seed >> log' }}\n{ANSWER}"));
    lev.model.on("a", [shell("echo x >> log"), submit("once")]);
    let callers: Vec<Running> =
        (0..8).map(|_| lev.start(&["--run-key", "k", "--yolo", "--lock-wait", "30s"])).collect();
    assert!(callers.into_iter().all(|caller| caller.finish().exits(0).stdout == "once\n"));
    assert_eq!((lev.get("log").unwrap().as_str(), lev.run_directories().len()), ("seed\nx\n", 1));
}

#[test]
fn the_run_id_comes_first_and_at_once() {
    let lev = Lev::new(ANSWER);
    lev.model.always("a", silence());
    let mut running = lev.start(&[]);
    let id = BufReader::new(running.child().stderr.as_mut().unwrap().by_ref()).lines().next().unwrap().unwrap();
    let listed = lev.exec(&["ps", "--all", "--json"]).json();
    assert_eq!((&listed["runs"][0]["run_id"], &listed["runs"][0]["state"]), (&json!(id), &json!("running")));
    assert_eq!(lev.exec(&["resume", &id, "--wait", "--json"]).exits(75).json()["reason"], "busy");
}

#[test]
fn text_from_a_model_cannot_drive_a_terminal() {
    let lev = Lev::new(ANSWER);
    lev.model.on("a", [shell("echo \x1b[2J\nstage fake") + call("\x1b]0;x\x07", json!({})), submit("a\x1b[1mb")]);
    let done = lev.run(&["--on-ask", "deny", "--json"]).exits(0);
    assert!(!done.stderr.contains(['\x1b', '\x07']) && !done.stderr.contains("\nstage fake"), "{:?}", done.stderr);
    for flags in [["result", "-v"], ["context", "--full"]] {
        assert_lacks(lev.on(flags[0], &done.json(), &flags[1..]).exits(0).stdout, "\x1b");
    }
    assert_eq!(lev.on("result", &done.json(), &["--raw"]).stdout, "a\x1b[1mb\n");
}
