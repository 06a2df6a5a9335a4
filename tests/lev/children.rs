//! Fan-out, sub-agents, and what holds for a whole tree.

use std::fs::File;

use rustix::process::Signal;

use crate::support::*;

pub fn fan_out(keys: &str) -> String {
    format!(
        "[stages.split]\nmode = 'fan_out'\nworker_stage = 'worker'\nmerge_stage = 'merge'\n{keys}
        [stages.worker]\nmode = 'output'\nallow_as_worker = true\navailable_tools = ['shell', 'write_file', 'list_dir']\ntransitions = {{}}
        [stages.merge]\nmode = 'output'\ntransitions = {{}}"
    )
}

/// Each worker does `first`, if anything, and then answers.
fn splitting(keys: &str, items: usize, first: impl Fn(&str) -> Option<Reply> + Send + 'static) -> Lev {
    let lev = Lev::new(&fan_out(keys));
    lev.model.always("split", split(items));
    lev.model.answer("worker", move |request| {
        first(&request.item())
            .filter(|_| request.results().is_empty())
            .unwrap_or_else(|| submit(&format!("answer-{}.", request.item())))
    });
    lev.model.always("merge", submit("merged"));
    lev
}

fn merged(lev: &Lev) -> String {
    lev.model.seen("merge").last().unwrap().text()
}

fn statuses(lev: &Lev) -> Vec<String> {
    let status = |run: std::path::PathBuf| {
        lev.view(&json!({ "run_id": run.file_name().unwrap().to_str() }), "meta.json")["status"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    lev.run_directories().into_iter().map(status).collect()
}

const PARENT: &str = "[stages.a]\navailable_tools = ['@subagent', 'context_write']";

fn spawn(name: &str, wait: bool) -> Reply {
    call("spawn_agent", json!({ "blueprint": name, "task": "count the sheep", "wait": wait }))
}

/// A call on the sub-agent that the first result names.
fn about_child(request: &Request, tool: &str, mut arguments: Value) -> Reply {
    arguments["agent_id"] = request.results()[0].rsplit(' ').next().into();
    call(tool, arguments)
}

#[test]
fn answers_are_merged_in_item_order_and_the_tree_is_counted_as_one() {
    let lev = splitting("max_workers = 3\nmax_items = 5", 7, |_| None);
    let report = lev.report(&[], 0);
    let places: Vec<usize> = (0..5).map(|n| merged(&lev).find(&format!("answer-i{n}.")).unwrap()).collect();
    assert!(places.is_sorted());
    assert_has(merged(&lev), "i5, i6");
    assert_eq!((&report["turns"], &report["usage"]["prompt_tokens"]), (&json!(7), &json!(700)));
    let tree = lev.on("timeline", &report, &["--tree", "--json"]).json();
    assert_eq!(
        (tree.as_array().unwrap().len(), &tree[5]["depth"], &tree[0]["children"][4]),
        (6, &json!(1), &tree[5]["run_id"])
    );
    assert_eq!(lev.view(&tree[5], "meta.json")["parent_run_id"], report["run_id"]);
}

#[test]
fn a_failed_worker_is_reported_and_never_passes_for_an_answer() {
    let one_fails = |item: &str| (item == "i1").then(|| fail(400, "refused"));
    let lev = splitting("", 3, one_fails);
    lev.report(&[], 0);
    assert_has(merged(&lev), "2 succeeded, 1 failed");
    assert_has(splitting("on_worker_failure = 'fail_all'", 3, one_fails).run(&[]).exits(1).stderr, "i1");
    let lev = splitting("", 2, |_| Some(fail(400, "refused")));
    assert_eq!(lev.report(&["--strict"], 3)["flags"]["splits_degraded"], 1);
    assert_has(lev.exec(&["ps", "--all"]).stdout, "complete (");
}

#[test]
fn a_model_that_never_splits_is_reminded_and_then_flagged() {
    let lev = splitting("max_attempts = 2", 0, |_| None);
    lev.model.always("split", say("I would rather not"));
    assert_eq!((lev.report(&["--strict"], 3)["reason"].clone(), lev.model.seen("split").len()), (json!("degraded"), 3));
}

#[test]
fn a_turn_limit_holds_for_the_whole_tree_and_a_resume_finishes_it() {
    let lev = splitting("", 12, |_| Some(call("list_dir", json!({}))));
    let paused = lev.report(&["--max-turns", "6"], 3);
    assert_eq!((&paused["turns"], lev.model.count()), (&json!(6), 6));
    assert!(statuses(&lev).iter().all(|status| ["paused", "complete"].contains(&status.as_str())));
    lev.on("resume", &paused, &["--wait", "--max-turns", "26"]).exits(0);
    assert_eq!((merged(&lev).matches("answer-i").count(), lev.model.count()), (12, 26));
}

#[test]
fn a_workers_request_stops_the_tree_and_is_answered_like_any_other() {
    let lev = splitting("", 3, |item| (item == "i1").then(|| write("x", "y")));
    let stopped = lev.report(&[], 4);
    assert!(!statuses(&lev).contains(&"running".to_owned()));
    lev.exec(&["respond", stopped["interactions"][0]["id"].as_str().unwrap(), "--approve"]).exits(0);
    lev.on("resume", &stopped, &["--wait"]).exits(0);
    assert_eq!((merged(&lev).matches("answer-i").count(), lev.get("x").is_some()), (3, true));

    // `--allow` is for the run that was named; `--yolo` is for all.
    lev.report(&["--allow", "write_file"], 4);
    lev.report(&["--yolo"], 0);
}

#[test]
fn cancel_a_signal_and_the_deadline_end_every_workers_command() {
    for code in [5, 143, 3] {
        let lev = splitting("", 3, |item| Some(shell(&format!("sleep 600 > {item}"))));
        let fifos = ["i0", "i1", "i2"].map(|name| lev.fifo(name));
        let mut host = lev.start(&["--yolo", "--events", "--max-time", if code == 3 { "3s" } else { "1h" }]);
        let (run, alive) = (host.until_event(|_| true), fifos.map(|fifo| File::open(fifo).unwrap()));
        if code == 5 {
            assert_has(lev.exec(&["ps"]).stdout, "waiting: workers(3)");
            lev.on("cancel", &run, &[]).exits(0);
        }
        if code == 143 { host.signal(Signal::TERM) } else { host.finish() }.exits(code);
        alive.into_iter().for_each(assert_all_writers_end);
        assert_eq!(statuses(&lev), [if code == 5 { "cancelled" } else { "paused" }; 4]);
        lev.on("resume", &run, &["--wait", "--max-time", "1h"]).exits(0);
        assert_has(merged(&lev), "3 succeeded");
    }
}

#[test]
fn a_tree_in_the_daemon_is_paused_and_resumed_as_one() {
    let (reply, release) = call("list_dir", json!({})).held();
    let lev = splitting("max_workers = 2", 4, move |_| Some(reply.clone()));
    let run = lev.spawn(&[]);
    lev.model.wait_for_requests(3);
    lev.on("pause", &run, &[]).exits(0);
    drop(release);
    assert_eq!(statuses(&lev), ["paused"; 3]);
    lev.on("resume", &run, &[]).exits(0);
    lev.outcome(&run, 0);
    assert_eq!((merged(&lev).matches("answer-i").count(), lev.model.count()), (4, 10));
}

#[test]
fn a_parent_checks_messages_and_waits_for_its_child() {
    let lev = Lev::new(PARENT);
    lev.install("kid", "[stages.kid]\nmode = 'output'\navailable_tools = ['list_dir']");
    let (reply, release) = call("list_dir", json!({})).held();
    lev.model.answer("kid", move |request| {
        if request.text().contains("only the black ones") { submit("forty-two") } else { reply.clone() }
    });
    let mut release = Some(release);
    lev.model.answer("a", move |request| match request.results().len() {
        0 => spawn("kid", false),
        1 => about_child(request, "send_to_agent", json!({ "message": "only the black ones" })),
        2 => {
            release.take();
            about_child(request, "wait_for_agent", json!({})) + about_child(request, "check_agent", json!({}))
        }
        _ => say("done"),
    });
    lev.report(&["--yolo"], 0);
    assert!(
        lev.model.last().results()[2..]
            .iter()
            .all(|result| result.contains("complete") && result.contains("forty-two"))
    );
}

#[test]
fn a_child_is_killed_waited_for_or_cancelled_with_the_foreground_root() {
    let lev = Lev::new(PARENT);
    lev.install("kid", "[stages.kid]");
    lev.model.always("kid", silence());
    lev.model.answer("a", |request| match request.results().len() {
        0 | 2 => spawn("kid", false),
        1 => about_child(request, "kill_agent", json!({})),
        _ => say("done"),
    });
    lev.report(&["--yolo"], 0);
    assert_eq!(statuses(&lev).iter().filter(|status| *status == "cancelled").count(), 2);

    lev.define(&format!("{PARENT}\nrequires_children = true"));
    let (reply, release) = say("counted").held();
    lev.model.always("kid", reply);
    lev.model.on("a", [spawn("kid", false)]);
    let mut host = lev.start(&["--yolo", "--events"]);
    host.until_event(|event| event["wait_reason"]["reason"] == "children");
    drop(release);
    assert_eq!(
        host.finish()
            .exits(0)
            .events()
            .iter()
            .filter(|event| event["type"] == "agent_completed" && event["status"] == "complete")
            .count(),
        2
    );
}

#[test]
fn a_model_reaches_no_stranger_and_runs_no_blueprint_that_it_wrote() {
    let lev = Lev::new(PARENT);
    let stranger = lev.report(&[], 0);
    lev.put("evil/agent.leviath", manifest("evil", "[stages.evil]"));
    let on_stranger = |tool| call(tool, json!({ "agent_id": stranger["run_id"] }));
    lev.model.on(
        "a",
        [on_stranger("check_agent")
            + on_stranger("kill_agent")
            + on_stranger("wait_for_agent")
            + spawn("./evil", true)
            + spawn("absent", true)],
    );
    let report = lev.report(&["--yolo"], 0);
    assert_eq!(lev.model.last().results().iter().filter(|result| result.starts_with("[error]")).count(), 5);
    assert_eq!((lev.run_directories().len(), &lev.view(&report, "meta.json")["children"]), (2, &json!([])));
}

#[test]
fn depth_and_size_bound_an_agent_that_keeps_spawning_itself() {
    for (settings, flags, runs) in
        [("", &[][..], 4), ("", &["--max-depth", "1"], 2), ("limits.max_agents_per_run = 3", &[], 3)]
    {
        let lev = Lev::new(PARENT);
        lev.configure(settings);
        lev.install("again", PARENT);
        lev.model.answer("a", |request| if request.results().is_empty() { spawn("again", true) } else { say("done") });
        lev.report(&[flags, &["--yolo"]].concat(), 0);
        assert_eq!(statuses(&lev), vec!["complete"; runs]);
    }
}

#[test]
fn transforms_fill_a_childs_regions() {
    let regions = "plan = { kind = 'pinned' }\nfacts = { kind = 'pinned' }\nstory = { kind = 'pinned' }";
    let lev = Lev::new(&format!(
        "{regions}\n{PARENT}\n[[transforms]]\nfrom_blueprint = 'probe'\nto_blueprint = 'kid'\nmappings = [
        {{ from_region = 'plan', to_region = 'plan' }},
        {{ from_region = 'facts', to_region = 'facts', transform = 'extract', fields = ['kept'] }},
        {{ from_region = 'story', to_region = 'story', transform = 'summarize' }}]"
    ));
    lev.install("kid", &format!("{regions}\n[stages.kid]"));
    let note = |region, content: &str| call("context_write", json!({ "region": region, "content": content }));
    lev.model.on(
        "a",
        [
            note("plan", "go north")
                + note("facts", r#"{"kept":1,"private":2}"#)
                + note("story", &"a long tale ".repeat(50)),
            spawn("kid", true),
        ],
    );
    lev.model.always("aside", say("in short"));
    lev.report(&["--yolo"], 0);
    let seen = lev.model.seen("kid")[0].text();
    ["go north", r#"{"kept":1}"#, "in short", "count the sheep"].iter().for_each(|part| assert_has(&seen, part));
    ["private", "a long tale"].iter().for_each(|part| assert_lacks(&seen, part));
}

#[test]
fn every_worker_has_its_section_of_a_small_region_or_the_run_is_flagged() {
    let ids = || (0..20).map(|n| format!("{}/file{n}.rs", "deep/".repeat(16)));
    for (budget, code) in [(2000, 0), (400, 3)] {
        let lev = splitting("", 0, |item| {
            Some(if item.ends_with("file19.rs") { fail(400, "refused") } else { submit(&"words ".repeat(500)) })
        });
        lev.define(&format!(
            "found = {{ kind = 'pinned', max_tokens = {budget} }}\n{}",
            fan_out("results_region = 'found'")
        ));
        lev.model.always(
            "split",
            call("fan_out", json!({ "items": ids().map(|id| json!({ "id": id })).collect::<Vec<_>>() })),
        );
        lev.report(&["--strict"], code);
        assert_eq!(merged(&lev).matches("## worker ").count() == 20 && merged(&lev).contains("FAILED"), code == 0);
    }
}

#[test]
fn a_full_tree_leaves_items_out_and_fails_nothing() {
    let lev = splitting("on_worker_failure = 'fail_all'", 3, |_| None);
    lev.configure("limits.max_agents_per_run = 2");
    assert_has(lev.run(&[]).exits(0).stderr, "Not run, for `max_agents_per_run`: i1, i2");
}

#[test]
fn an_answer_does_not_undo_the_pause_of_a_tree() {
    let lev = splitting("", 1, |_| Some(write("x", "y")));
    let run = lev.spawn(&[]);
    let request = lev.question(&run);
    lev.on("pause", &run, &[]).exits(0);
    lev.exec(&["respond", &request, "--approve"]).exits(0);
    assert_eq!((statuses(&lev), lev.get("x")), (vec!["paused".to_owned(); 2], None));
    lev.on("resume", &run, &[]).exits(0);
    lev.outcome(&run, 0);
    assert!(lev.get("x").is_some());
}

#[test]
fn the_deadline_holds_for_a_child_whose_parent_waits_for_a_person() {
    let lev = Lev::new("[stages.a]\navailable_tools = ['spawn_agent', 'write_file']");
    lev.install("kid", "[stages.kid]");
    lev.model.always("kid", silence());
    lev.model.on("a", [spawn("kid", false) + write("x", "y")]);
    let run = lev.spawn(&["--max-time", "1s"]);
    assert!(
        lev.on("watch", &run, &["--on-ask", "wait", "--json"]).exits(3).json()["working_ms"].as_u64().unwrap() >= 990
    );
    lev.exec(&["daemon", "restart"]).exits(0);
    let kid = json!({ "run_id": lev.view(&run, "meta.json")["children"][0] });
    assert_has(lev.on("resume", &kid, &[]).exits(1).stderr, "--max-time");
}

#[test]
fn a_resume_revives_nothing_that_was_killed_by_name() {
    let lev = Lev::new(PARENT);
    lev.install("kid", "[stages.kid]\navailable_tools = ['spawn_agent']");
    lev.install("grandkid", "[stages.grandkid]");
    lev.model.on("kid", [spawn("grandkid", true)]);
    lev.model.always("grandkid", silence());
    lev.model.on("a", [spawn("kid", false), silence()]);
    let run = lev.spawn(&[]);
    lev.model.wait_for_requests(4);
    lev.on("cancel", &json!({ "run_id": lev.view(&run, "meta.json")["children"][0] }), &[]).exits(0);
    let own_kill = call("kill_agent", json!({ "agent_id": run["run_id"] }));
    lev.model.on("a", [own_kill]);
    lev.on("cancel", &run, &[]).exits(0);
    for code in [5, 0] {
        lev.on("resume", &run, &[]).exits(0);
        lev.outcome(&run, code);
    }
    assert_eq!(
        (statuses(&lev).iter().filter(|status| *status == "cancelled").count(), lev.model.seen("grandkid").len()),
        (2, 1)
    );
}

#[test]
fn a_childs_seed_counts_against_the_deadline() {
    let lev = Lev::new(PARENT);
    lev.configure("safe_commands.shell = ['sleep']");
    lev.install("kid", "slow = { kind = 'pinned', seed = { command = 'sleep 600' } }\n[stages.kid]");
    lev.model.on("a", [spawn("kid", true)]);
    assert_eq!(lev.report(&["--yolo", "--max-time", "500ms"], 3)["reason"], "max_time");
}

#[test]
fn a_cancelled_worker_comes_back_under_the_limits_that_its_tree_has_now() {
    let lev = splitting("", 2, |_| Some(write("x", "y")));
    let run = lev.spawn(&[]);
    lev.model.wait_for_requests(3);
    let worker = json!({ "run_id": lev.view(&run, "meta.json")["children"][0] });
    lev.view(&run, "meta.json")["children"]
        .as_array()
        .unwrap()
        .iter()
        .for_each(|id| drop(lev.question(&json!({ "run_id": id }))));
    lev.on("cancel", &worker, &[]).exits(0);
    lev.on("resume", &run, &["--max-turns", "3"]).exits(0);
    lev.on("resume", &worker, &[]).exits(0);
    lev.exec(&["respond", &lev.question(&worker), "--approve"]).exits(0);
    assert_eq!((lev.outcome(&worker, 3)["reason"].clone(), lev.model.count()), (json!("max_turns"), 3));
}
