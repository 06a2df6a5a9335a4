//! Approvals, questions and checkpoints, with and without a person there.

use std::io::{BufRead, BufReader, Read, Write};

use crate::support::*;

const WRITER: &str =
    "[stages.a]\navailable_tools = ['write_file', 'shell']\n[stages.b]\navailable_tools = ['write_file']";

fn request_id(report: &Value) -> &str {
    report["interactions"][0]["id"].as_str().unwrap()
}

/// Answers the open request of `report`, and resumes the run to its next stop.
#[track_caller]
fn answer(lev: &Lev, report: &Value, answer: &[&str], code: i32) -> Value {
    lev.exec(&[&["respond", request_id(report)], answer].concat()).exits(0);
    lev.on("resume", report, &["--wait", "--json"]).exits(code).json()
}

#[test]
fn with_nobody_there_the_process_ends_and_the_run_goes_on_from_that_call() {
    let lev = Lev::new(WRITER);
    lev.model.on("a", [shell("ls") + write("x", "1") + write("y", "2")]);
    let events = lev.run(&["--events"]).exits(4).events();
    let first = events.last().unwrap();
    assert_eq!(
        events.iter().find(|event| event["type"] == "interaction_needed").unwrap()["request"],
        first["interactions"][0]
    );
    assert_eq!(lev.exec(&["respond", "--json"]).json()[0]["tool_arguments"], json!({ "path": "x", "content": "1" }));
    assert_eq!(request_id(&lev.on("resume", first, &["--wait", "--json"]).exits(4).json()), request_id(first));
    for wrong in [&["yes"][..], &[], &["--choice", "9"]] {
        lev.exec(&[&["respond", request_id(first)], wrong].concat()).exits(1);
    }

    let second = answer(&lev, first, &["--approve"], 4);
    assert_has(lev.exec(&["respond", request_id(first), "--approve"]).exits(1).stderr, "no open request");
    answer(&lev, &second, &["--deny", "--feedback", "not that one"], 0);
    assert_eq!((lev.get("x").as_deref(), lev.get("y"), lev.model.seen("a").len()), (Some("1"), None, 2));
    assert_eq!(lev.model.last().results()[2], "[denied] The user refused this call: not that one");
}

#[test]
fn an_approval_lasts_for_its_scope() {
    for (scope, code) in [("--stage", 4), ("--session", 0)] {
        let lev = Lev::new(WRITER);
        lev.model.on("a", [write("1", ""), write("2", "")]);
        lev.model.on("b", [write("3", "")]);
        answer(&lev, &lev.report(&[], 4), &["--approve", scope], code);
        assert_eq!((lev.get("2").is_some(), lev.get("3").is_some()), (true, code == 0));
    }
}

#[test]
fn a_refusal_stands_even_if_the_run_is_resumed_with_yolo() {
    let lev = Lev::new(WRITER);
    lev.model.on("a", [write("refused", ""), write("later", "")]);
    let report = lev.report(&[], 4);
    lev.exec(&["respond", &request_id(&report)[..8], "--deny"]).exits(0);
    lev.on("resume", &report, &["--wait", "--yolo"]).exits(0);
    assert!(lev.get("refused").is_none() && lev.get("later").is_some());
}

#[test]
fn a_resumed_run_keeps_refusing_questions() {
    let lev = Lev::new(WRITER);
    lev.model.on("a", [write("x", ""), write("x", "")]);
    let report = lev.report(&["--on-ask", "deny", "--max-turns", "1"], 3);
    let events = lev.on("resume", &report, &["--wait", "--events", "--max-turns", "9"]).exits(0).events();
    assert!(events.iter().any(
        |event| event["type"] == "tool_call_finished" && event["summary"].as_str().unwrap().starts_with("[denied]")
    ));
    assert_eq!(lev.get("x"), None);
}

#[test]
fn only_the_user_loosens_and_nothing_lifts_a_deny() {
    let lev = Lev::new(&format!("{WRITER}\n[tool_permissions]\nwrite_file = 'allow'"));
    let attempt = |flags: &[&str], code| {
        lev.model.on("a", [write("x", "")]);
        lev.run(flags).exits(code);
        std::fs::remove_file(lev.work.join("x")).is_ok()
    };
    assert!(!attempt(&[], 4) && !attempt(&["--allow", "shell"], 4) && attempt(&["--allow", "write_file"], 0));
    lev.configure("agent_tool_permissions.probe.write_file = 'Allow'\ntool_permissions.write_file = 'deny'");
    assert!(attempt(&[], 0));
    lev.configure("tool_permissions.write_file = 'deny'");
    assert!(!attempt(&["--yolo", "--allow", "*"], 0));
}

#[test]
fn a_waiting_run_is_answered_from_another_process() {
    let mut lev = Lev::new(WRITER);
    // Far longer than a socket's address may be.
    lev.env.push(("LEVIATH_RUNS_DIR", lev.root.join("long-".repeat(30)).display().to_string()));
    lev.model.on("a", [write("x", "1"), write("y", "2")]);
    let mut running = lev.start(&["--on-ask", "wait", "--events"]);
    for event in BufReader::new(running.child().stdout.take().unwrap())
        .lines()
        .map(|line| line.unwrap().parse::<Value>().unwrap())
    {
        if let Some(id) = event["request"]["id"].as_str() {
            assert_eq!(lev.exec(&["respond", id, "--approve"]).exits(0).stdout, "answered\n");
        }
    }
    running.finish().exits(0);
    assert_eq!(lev.get("y").unwrap(), "2");
}

#[test]
fn an_expired_approval_is_a_refusal() {
    let lev = Lev::new(WRITER);
    lev.configure("limits.interaction_timeout_secs = 1");
    lev.model.on("a", [write("x", "")]);
    lev.run(&["--on-ask", "wait"]).exits(0);
    assert!(lev.get("x").is_none() && lev.model.last().results()[0].starts_with("[denied]"));
}

#[test]
fn a_terminal_gets_a_live_line_and_the_question() {
    let lev = Lev::new(WRITER);
    lev.model.on("a", [write("x", "1"), write("y", "\x1b[2J")]);
    let terminal = Terminal::open();
    let running = Running::start(lev.run_command(&[]).stdin(terminal.inside()).stderr(terminal.inside()));
    let mut terminal = terminal.0;
    let mut screen = Vec::new();
    for typed in ["what?\n", "y\n", "n too risky\n"] {
        while !screen.ends_with(b"> ") {
            (&terminal).take(1).read_to_end(&mut screen).unwrap();
        }
        screen.push(b'\n');
        terminal.write_all(typed.as_bytes()).unwrap();
    }
    assert_eq!(running.finish().exits(0).stdout, "finished\n");
    // It ends in an error once the other side is closed.
    let _ = terminal.read_to_end(&mut screen);
    let screen = String::from_utf8(screen).unwrap();
    ["▸ a · turn 1", "Allow write_file?", "path: y", "✓ a  3 turns"].iter().for_each(|part| assert_has(&screen, part));
    assert_lacks(&screen, "\x1b[2J");
    assert!(lev.get("x").is_some() && lev.model.last().results()[1].ends_with("too risky"));
}

#[test]
fn each_question_tool_gets_its_kind_of_answer() {
    let cases: [(&str, Value, &[&str], &str); 5] = [
        ("ask_user_text", json!({ "prompt": "?" }), &["blue"], "blue"),
        (
            "ask_user_choice",
            json!({ "prompt": "?", "options": ["apple", "pear"] }),
            &["--choice", "1"],
            "User chose: pear",
        ),
        ("ask_user_confirm", json!({ "prompt": "?" }), &["--deny"], "User answered: No"),
        ("present_for_review", json!({ "title": "t", "markdown": "m" }), &["shorter"], "User feedback: shorter"),
        ("edit_document", json!({ "content": "draft" }), &[""], "[unchanged]\ndraft"),
    ];
    for (tool, arguments, given, result) in cases {
        let lev = Lev::new("[stages.a]\navailable_tools = ['@builtin']");
        lev.model.on("a", [call(tool, arguments)]);
        answer(&lev, &lev.report(&[], 4), given, 0);
        assert_eq!(lev.model.last().results(), [result]);
    }
}

#[test]
fn yolo_withholds_questions_unless_the_stage_requires_them() {
    let lev = Lev::new(
        "[stages.a]\navailable_tools = ['ask_user_text', 'ask_user_confirm']\nrequired_tools = ['ask_user_confirm']",
    );
    lev.model.on("a", [call("ask_user_confirm", json!({ "prompt": "?" }))]);
    lev.run(&["--yolo"]).exits(4);
    assert_eq!(lev.model.last().tools(), ["ask_user_confirm"]);
}

#[test]
fn an_interactive_stage_hears_the_user_before_its_first_call() {
    let lev = Lev::new("[stages.a]\nmode = 'interactive'");
    let report = lev.report(&[], 4);
    assert_eq!(lev.model.count(), 0);
    answer(&lev, &report, &["start with the attic"], 0);
    assert_eq!(lev.model.last().last(), "start with the attic");
    lev.run(&["--yolo"]).exits(0);
}

fn checkpoint(keys: &str) -> Lev {
    let point = format!("{{ name = 'plan', prompt = 'Go?', document_region = 'plan', {keys} }}");
    Lev::new(&format!(
        "plan = {{ kind = 'pinned' }}\n[stages.a]\nmode = 'interactive_points'\nmax_iterations = 1\ninteraction_points = [{point}]\n[stages.b]"
    ))
}

#[test]
fn a_checkpoint_is_asked_until_it_is_approved() {
    let lev = checkpoint(
        "style = 'multiple_choice', options = ['Go', 'Redo - shorter', 'Edit'], edit_options = ['Edit'], directives = { 'Redo — shorter' = 'Cut it down.' }",
    );
    lev.model.on("a", [say("plan one"), say("plan two")]);
    let report = answer(&lev, &lev.report(&[], 4), &["--choice", "1"], 4);
    assert_eq!(
        (&report["interactions"][0]["body"], lev.model.last().last().as_str()),
        (&json!("plan two"), "[System] Cut it down.")
    );
    let report = answer(&lev, &answer(&lev, &report, &["--choice", "2"], 4), &["my own plan"], 4);
    answer(&lev, &report, &["--choice", "0"], 0);
    assert_has(lev.model.seen("b")[0].system(), "## plan\nmy own plan");
    lev.run(&["--yolo"]).exits(0);
}

#[test]
fn no_at_a_checkpoint_cancels_and_yolo_does_not_pass_one_that_holds() {
    let lev = checkpoint("style = 'confirm', unattended = 'ask'");
    assert_eq!(answer(&lev, &lev.report(&["--yolo"], 4), &["--deny"], 5)["status"], "cancelled");
    lev.run(&["--yolo", "--on-ask", "deny"]).exits(5);
    assert_eq!(lev.model.path(), ["a"]);
}

#[test]
fn work_that_a_gate_sends_back_is_reviewed_again() {
    let point = "{ style = 'confirm', document_region = 'plan' }";
    let lev = Lev::new(&format!(
        "plan = {{ kind = 'pinned' }}\nrisks = {{}}\n[stages.chat]\n[stages.a]\nmode = 'interactive_points'\navailable_tools = ['context_write']
        interaction_points = [{point}]\ntransitions.b.gate.require_regions = ['risks']\n[stages.b]"
    ));
    lev.model.on(
        "a",
        [say("plan one"), call("context_write", json!({ "region": "risks", "content": "none" })), say("plan two")],
    );
    assert_eq!(answer(&lev, &lev.report(&[], 4), &["--approve"], 4)["interactions"][0]["body"], "plan two");

    lev.model.always("a", call("context_write", json!({ "region": "plan", "content": "never spoken" })));
    assert_eq!(lev.report(&[], 4)["interactions"][0]["body"], "never spoken");
}

#[test]
fn an_answer_is_delivered_even_if_yolo_has_withdrawn_its_tool() {
    let lev = Lev::new("[stages.a]\navailable_tools = ['ask_user_text', 'list_dir']");
    lev.model.on("a", [call("ask_user_text", json!({ "prompt": "?" }))]);
    let report = lev.report(&[], 4);
    lev.exec(&["respond", request_id(&report), "blue"]).exits(0);
    lev.on("resume", &report, &["--wait", "--yolo"]).exits(0);
    assert_eq!(lev.model.last().results(), ["blue"]);
}
