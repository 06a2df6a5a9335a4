//! `msg`, `pause`, `resume`, `cancel`, `watch`, `ps` and `prune`, on runs in the daemon, in the foreground and in no process.

use std::fs::File;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

const WORKER: &str = "[stages.a]\navailable_tools = ['list_dir', 'write_file', 'shell']";

/// A run, and the process that prints its events and exits with its outcome.
fn followed(lev: &Lev, is_detached: bool, flags: &[&str]) -> (Value, Running) {
    if is_detached {
        let run = lev.spawn(flags);
        let watcher = Running::start(&mut lev.command(&[
            "watch",
            run["run_id"].as_str().unwrap(),
            "--events",
            "--on-ask",
            "wait",
        ]));
        return (run, watcher);
    }
    let mut host = lev.start(&[flags, &["--events", "--on-ask", "wait"]].concat());
    (host.until_event(|_| true), host)
}

fn list() -> Reply {
    call("list_dir", json!({}))
}

#[test]
fn a_paused_run_finishes_its_call_and_gets_its_messages_in_order() {
    for is_detached in [true, false] {
        let lev = Lev::new(WORKER);
        let (reply, release) = list().held();
        lev.model.on("a", [reply]);
        let (run, follower) = followed(&lev, is_detached, &[]);
        lev.model.wait_for_requests(1);
        assert_has(lev.exec(&["ps"]).exits(0).stdout, "active");
        assert_has(lev.on("resume", &run, &[]).exits(1).stderr, "not paused");
        assert_eq!(lev.on("msg", &run, &["first word"]).exits(0).stdout, "message delivered\n");
        assert_eq!(lev.on("pause", &run, &[]).exits(0).stdout, "paused\n");
        drop(release);
        lev.on("pause", &run, &[]).exits(1);
        lev.on("msg", &run, &["second word"]).exits(0);
        assert_eq!(
            (lev.exec(&["ps", "--json"]).json()["runs"][0]["status"].clone(), lev.model.count()),
            (json!("Paused"), 1)
        );
        assert_eq!(lev.on("resume", &run, &[]).exits(0).stdout, "resumed\n");
        follower.finish().exits(0);
        let text = lev.model.last().text();
        assert!(lev.model.count() == 2 && text.find("first word").unwrap() < text.find("second word").unwrap());
        assert_has(lev.on("msg", &run, &["too late"]).exits(1).stderr, "has ended");
    }
}

#[test]
fn a_message_that_comes_during_the_last_call_is_not_lost() {
    let lev = Lev::new(WORKER);
    let (reply, release) = say("all done").held();
    lev.model.on("a", [reply, say("and the attic too")]);
    let run = lev.spawn(&[]);
    lev.model.wait_for_requests(1);
    lev.on("msg", &run, &["check the attic"]).exits(0);
    drop(release);
    assert_eq!(lev.outcome(&run, 0)["reply"], "and the attic too");
}

#[test]
fn cancel_ends_a_command_and_the_run_can_be_resumed() {
    for is_detached in [true, false] {
        let lev = Lev::new(WORKER);
        let fifo = lev.fifo("alive");
        lev.model.on("a", [shell("sleep 600 > alive")]);
        let (run, follower) = followed(&lev, is_detached, &["--yolo"]);
        let alive = File::open(fifo).unwrap();
        assert_eq!(lev.on("kill", &run, &[]).exits(0).stdout, "cancelled\n");
        assert_all_writers_end(alive);
        follower.finish().exits(5);
        lev.on("resume", &run, &[]).exits(0);
        lev.outcome(&run, 0);
        assert_has(&lev.model.last().results()[0], "interrupted");
        assert_has(lev.on("cancel", &run, &[]).exits(0).stdout, "had ended as complete");
        lev.exec(&["cancel", "no-such-run"]).exits(1);
    }
}

#[test]
fn a_run_that_no_process_holds_is_steered_through_its_journal() {
    let lev = Lev::new(WORKER);
    lev.model.on("a", [write("x", "y"), write("z", "y")]);
    let [first, second] = [(), ()].map(|()| lev.report(&[], 4));
    assert_has(lev.on("msg", &first, &["be brief"]).exits(0).stderr, "lev resume");
    lev.exec(&["respond", &lev.question(&first), "--approve"]).exits(0);
    assert_eq!(lev.outcome(&first, 75)["reason"], "paused");
    lev.on("resume", &first, &["--wait"]).exits(0);
    assert_has(lev.model.last().text(), "be brief");
    lev.on("cancel", &second, &[]).exits(0);
    lev.outcome(&second, 5);
    assert_eq!((lev.exec(&["respond", "--json"]).json(), lev.data().join("daemon.lock").exists()), (json!([]), false));
}

#[test]
fn a_run_changes_hands_only_when_asked() {
    let lev = Lev::new(WORKER);
    lev.model.on("a", [silence(), list(), list()]);
    let (run, host) = followed(&lev, false, &[]);
    lev.model.wait_for_requests(1);
    host.signal(Signal::KILL);
    let _daemon = lev.daemon();
    assert_has(lev.exec(&["ps", "--all"]).stdout, "running (abandoned)");
    assert_has(lev.outcome(&run, 75)["error"].to_string(), "no process");
    lev.on("resume", &run, &["--max-turns", "1"]).exits(0);
    assert_eq!(lev.outcome(&run, 3)["reason"], "max_turns");
    assert_has(lev.exec(&["ps"]).stdout, "paused: max_turns");
    lev.on("resume", &run, &["--wait", "--max-turns", "5"]).exits(0);
    assert_eq!(lev.exec(&["ps", "--json"]).json()["runs"], json!([]));
}

#[test]
fn force_gets_past_a_host_that_has_hung() {
    let mut lev = Lev::new(WORKER);
    lev.env.push(("LEVIATH_CONTROL_TIMEOUT_SECS", "1".into()));
    lev.model.on("a", [silence()]);
    let (run, mut host) = followed(&lev, false, &[]);
    lev.model.wait_for_requests(1);
    kill_process(Pid::from_child(host.child()), Signal::STOP).unwrap();
    assert_has(lev.exec(&["ps"]).exits(0).stdout, "active");
    assert_has(lev.on("cancel", &run, &[]).exits(1).stderr, "did not answer");
    lev.on("cancel", &run, &["--force"]).exits(0);
    lev.outcome(&run, 5);
}

#[test]
fn a_watcher_sees_events_outlives_a_daemon_and_stops_nothing() {
    let lev = Lev::new(WORKER);
    let daemon = lev.daemon();
    lev.model.on("a", [write("x", "y"), say("written")]);
    let (run, mut watcher) = followed(&lev, true, &[]);
    let request = lev.question(&run);
    watcher.until_stderr("waiting for: lev respond");
    let mut leaver = Running::start(&mut lev.command(&["watch", run["run_id"].as_str().unwrap(), "--on-ask", "wait"]));
    leaver.until_stderr("waiting for: lev respond");
    leaver.signal(Signal::INT).exits(130);
    drop(daemon);
    let _daemon = lev.daemon();
    lev.exec(&["respond", &request, "--approve"]).exits(0);
    assert_eq!(watcher.finish().exits(0).events().last().unwrap()["reply"], "written");

    lev.model.on("a", [write("x", "y")]);
    let (run, mut watcher) = followed(&lev, true, &[]);
    watcher.until_stderr("waiting for: lev respond");
    lev.exec(&["respond", &lev.question(&run), "--approve"]).exits(0);
    let types: Vec<Value> = watcher.finish().exits(0).events().iter().map(|event| event["type"].clone()).collect();
    assert!(
        types.contains(&json!("tool_call_finished")) && types.ends_with(&[json!("agent_completed"), json!("exit")])
    );
    assert_has(lev.exec(&["watch", "no-such-run"]).exits(1).stderr, "there is no run");
}

#[test]
fn a_request_expires_in_the_daemon_also_across_a_restart() {
    let lev = Lev::new(WORKER);
    let daemon = lev.daemon();
    lev.model.on("a", [write("x", "y")]);
    let run = lev.spawn(&[]);
    lev.question(&run);
    drop(daemon);
    lev.configure("limits.interaction_timeout_secs = 1");
    let _daemon = lev.daemon();
    lev.on("watch", &run, &["--on-ask", "wait"]).exits(0);
    assert_eq!(lev.get("x"), None);
}

#[test]
fn ps_says_what_each_run_waits_for() {
    let lev = Lev::new(WORKER);
    let _daemon = lev.daemon();
    lev.model.on("a", [write("x", "y"), fail(402, "pay up"), fail(400, "no\u{1b}[2J")]);
    let runs = [4, 78, 1].map(|code| lev.outcome(&lev.spawn(&[]), code));
    let table = lev.exec(&["ps"]).exits(0).stdout;
    for part in [
        "waiting: tool approval",
        "paused: needs credits",
        "error: ",
        "1 run waiting for an answer",
        &format!("{}: ", runs[1]["run_id"].as_str().unwrap()),
    ] {
        assert_has(&table, part);
    }
    assert_lacks(table, "\u{1b}");
    let listing = lev.exec(&["ps", "--all", "--json"]).json();
    assert_eq!(
        (&listing["health"]["agents"]["waiting"], &listing["health"]["agents"]["paused"]),
        (&json!(1), &json!(1))
    );
    assert!(
        listing["finished"][0]["status"]["Error"]["message"].is_string() && listing["finished"][0]["state"] == "error"
    );
    assert_eq!((&listing["daemon_reachable"], &listing["not_running"]), (&json!(true), &json!([])));
    lev.configure("limits.finished_retention_secs = 0");
    assert_eq!(lev.exec(&["ps", "--all", "--json"]).json()["not_running"][0]["run_id"], runs[2]["run_id"]);
}

#[test]
fn prune_takes_whole_finished_trees_and_nothing_that_could_go_on() {
    let lev = Lev::new("[stages.a]\navailable_tools = ['write_file', 'spawn_agent']");
    lev.install("kid", "[stages.kid]");
    lev.model.on(
        "a",
        [
            write("x", "y"),
            write("x", "y"),
            call("spawn_agent", json!({ "blueprint": "kid", "task": "t", "wait": true })),
        ],
    );
    let [_waiting, cancelled] = [(), ()].map(|()| lev.report(&[], 4));
    lev.on("cancel", &cancelled, &[]).exits(0);
    let parent = lev.report(&["--yolo", "--run-key", "k"], 0);
    lev.report(&[], 0);
    let pruned = |flags: &[&str]| {
        lev.exec(&[&["prune", "--json"], flags].concat()).exits(0).json()["run_ids"].as_array().unwrap().len()
    };
    assert_eq!(
        [pruned(&[]), pruned(&["--older-than", "0s", "--dry-run"]), pruned(&["--keep", "0", "--older-than", "1h"])],
        [0, 3, 0]
    );
    assert_eq!((pruned(&["--keep", "1"]), lev.run_directories().len()), (2, 3));
    assert_ne!(lev.report(&["--run-key", "k"], 0)["run_id"], parent["run_id"]);
}

#[test]
fn a_pause_holds_the_last_reply_and_lets_no_other_process_end_its_command() {
    let lev = Lev::new(WORKER);
    let (fifo, (reply, release)) = (lev.fifo("meet"), say("too soon").held());
    lev.model.on("a", [shell("cat meet"), reply, say("as you wish")]);
    let run = lev.spawn(&["--yolo"]);
    let command = File::options().write(true).open(fifo).unwrap();
    lev.on("pause", &run, &[]).exits(0);
    lev.on("resume", &run, &["--wait"]).exits(75);
    drop(command);
    lev.on("resume", &run, &[]).exits(0);
    lev.model.wait_for_requests(2);
    lev.on("pause", &run, &[]).exits(0);
    let mut watcher = Running::start(&mut lev.command(&["watch", run["run_id"].as_str().unwrap(), "--events"]));
    watcher.until_stderr("paused; waiting");
    drop(release);
    watcher.until_event(|event| event["type"] == "tokens");
    lev.on("msg", &run, &["one more thing"]).exits(0);
    lev.on("resume", &run, &[]).exits(0);
    assert_eq!(watcher.finish().exits(0).events().last().unwrap()["reply"], "as you wish");
}

#[test]
fn a_checkpoint_takes_only_its_options_and_a_message_that_nobody_read_is_flagged() {
    let point = "{ name = 'ship', style = 'multiple_choice', options = ['Go', 'Abort'], abort_options = ['Abort'] }";
    let lev = Lev::new(&format!("[stages.a]\nmode = 'interactive_points'\ninteraction_points = [{point}]"));
    let run = lev.spawn(&["--strict"]);
    for answer in ["no, do not", ""] {
        assert_has(lev.exec(&["respond", &lev.question(&run), answer]).exits(1).stderr, "Go, Abort");
    }
    lev.exec(&["respond", &lev.question(&run), "abort"]).exits(0);
    lev.outcome(&run, 5);
    lev.on("resume", &run, &[]).exits(0);
    lev.on("msg", &run, &["wait"]).exits(0);
    lev.exec(&["respond", &lev.question(&run), "go"]).exits(0);
    assert_eq!(lev.outcome(&run, 3)["flags"]["messages_lost"], 1);
}

#[test]
fn a_missing_task_is_written_in_the_editor() {
    let mut lev = Lev::new(WORKER);
    lev.put("editor", "printf '%s\\n' \"$TYPED\" '# a remark' >> \"$1\"");
    lev.env.push(("EDITOR", "sh editor".into()));
    for (typed, code) in [("", 1), ("count the sheep", 0)] {
        let terminal = Terminal::open();
        Running::start(
            lev.command(&["run", "../probe", "--wait"])
                .env("TYPED", typed)
                .stdin(terminal.inside())
                .stderr(terminal.inside()),
        )
        .finish()
        .exits(code);
    }
    assert_eq!(lev.model.count(), 1);
    assert_has(lev.model.last().text(), "count the sheep");
    assert_lacks(lev.model.last().text(), "a remark");
}

#[test]
fn prune_spares_a_run_whose_outcome_someone_has_yet_to_read() {
    let lev = Lev::new(WORKER);
    lev.model.on("a", [write("x", "y")]);
    let (run, mut watcher) = followed(&lev, true, &[]);
    watcher.until_stderr("waiting for: lev respond");
    kill_process(Pid::from_child(watcher.child()), Signal::STOP).unwrap();
    lev.exec(&["respond", &lev.question(&run), "--approve"]).exits(0);
    lev.outcome(&run, 0);
    assert_eq!(lev.exec(&["prune", "--keep", "0"]).stdout, "deleted 0 runs\n");
    watcher.signal(Signal::CONT).exits(0);
}
