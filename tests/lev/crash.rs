//! Kills the real binary inside every journal write of a multi-stage run.
//!
//! A limit on file size makes the kernel cut a write short at a chosen byte and kill the process,
//! so the product has no hook for this. `src/run/simulation.rs` does the same to random blueprints.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::process::CommandExt;

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::*;

const BLUEPRINT: &str = "
    todo = { kind = 'checklist' }
    [stages.plan]
    available_tools = ['todo_add', 'shell']
    transitions.build = { transform = 'compact' }
    [stages.build]
    available_tools = ['write_file', 'edit_file', 'shell', 'todo_done']
    max_revisits = 1
    transitions.check = { gate = { require_modifications = true } }
    [stages.check]
    available_tools = ['read_file']
    transitions = { build = {}, answer = {} }
    [stages.answer]
    mode = 'output'";

const FLAGS: [&str; 4] = ["--yolo", "--json", "--run-key", "k"];

/// Its replies depend on the request alone, so a call that is made again gets the same one.
fn installed() -> Lev {
    let lev = Lev::new(BLUEPRINT);
    let append = |line: &str| call("write_file", json!({ "path": "file", "content": line, "append": true }));
    let once = |reply: Reply| {
        move |request: &Request| {
            if request.messages().last().unwrap()["role"] == "tool" { say("done") } else { reply.clone() }
        }
    };
    lev.model.answer(
        "plan",
        once(call("todo_add", json!({ "region": "todo", "item": "build" })) + shell("echo planned >> log")),
    );
    let first = append("one\n") + shell("echo built >> log") + append("two\n");
    let second =
        call("edit_file", json!({ "path": "file", "old_str": "two", "new_str": "two, checked" })) + write("other", "x");
    lev.model.answer("build", move |request| match request.last() {
        _ if request.messages().last().unwrap()["role"] == "tool" => say("done"),
        _ if request.text().contains("<<route:check>>") => second.clone(),
        last if last.starts_with("[System]") => first.clone(),
        _ => say("nothing to do"),
    });
    lev.model.answer("check", once(read("file")));
    lev.model.always("route_check", say("build"));
    lev.model.answer("answer", |request| submit(&request.results().pop().unwrap()));
    lev
}

fn outcome(lev: &Lev, report: &Value) -> Value {
    let meta = lev.view(report, "meta.json");
    let stages = lev.on("stages", report, &["--json"]).json();
    let visits: Vec<_> = stages
        .as_array()
        .unwrap()
        .iter()
        .map(|stage| json!([stage["name"], stage["visit_count"], stage["prompt_tokens"]]))
        .collect();
    let calls: Vec<_> = lev.on("timeline", report, &["--json"]).json()[0]["calls"]
        .as_array()
        .unwrap()
        .iter()
        .map(|call| json!([call["stage"], call["kind"]]))
        .collect();
    let counters = [&meta["status"], &meta["iteration"], &meta["tool_calls"], &meta["flags"], &report["usage"]];
    json!([report["output"]["content"], counters, visits, calls, lev.get("file"), lev.get("log"), lev.get("other")])
}

#[test]
fn a_kill_inside_any_journal_write_changes_nothing() {
    let whole = installed();
    let report = whole.run(&FLAGS).exits(0).json();
    let expected = outcome(&whole, &report);
    assert_eq!(whole.model.path(), ["plan", "build", "check", "build", "check", "answer"]);
    assert_eq!(
        (whole.get("file").unwrap().as_str(), whole.get("log").unwrap().as_str()),
        ("one\ntwo, checked\n", "planned\nbuilt\n")
    );

    let journal = fs::read(whole.run_file(&report, "run.lvr")).unwrap();
    let ends: Vec<usize> = (0..journal.len()).filter(|&at| journal[at] == b'\n').map(|at| at + 1).collect();
    let mut random = fastrand::Rng::with_seed(2027);
    // Frames hold durations, so their ends move by a few bytes between runs; the middle half is safely inside.
    let cuts = ends
        .windows(2)
        .flat_map(|frame| [frame[0], random.usize((3 * frame[0] + frame[1]) / 4..(frame[0] + 3 * frame[1]) / 4)]);
    let mut frames_kept = BTreeSet::new();
    for cut in cuts {
        let lev = installed();
        let mut command = lev.run_command(&FLAGS);
        let limit = |bytes: usize| Rlimit { current: Some(bytes as u64), maximum: Some(bytes as u64) };
        #[allow(unsafe_code)]
        // SAFETY: between fork and exec this only makes system calls.
        unsafe {
            command
                .pre_exec(move || Ok(setrlimit(Resource::Fsize, limit(cut)).and(setrlimit(Resource::Core, limit(0)))?));
        }
        Running::start(&mut command).finish().exits(-rustix::process::Signal::XFSZ.as_raw());
        frames_kept.extend(
            lev.run_directories()
                .iter()
                .map(|run| fs::read(run.join("run.lvr")).unwrap().iter().filter(|byte| **byte == b'\n').count()),
        );
        assert_eq!(outcome(&lev, &lev.run(&FLAGS).exits(0).json()), expected, "cut at byte {cut}");
    }
    assert!((1..ends.len()).all(|lines| frames_kept.contains(&lines)), "{frames_kept:?} of {}", ends.len());
}
