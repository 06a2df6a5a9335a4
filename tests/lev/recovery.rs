//! A daemon that is killed, a journal that is damaged and a disk that is full.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use crate::children::fan_out;
use crate::support::*;

const WORKERS: usize = 12;
const WIDTH: usize = 4;

/// Three commands, a write and a closing word; the split; a command and an answer for each worker; the merge.
const TURNS: usize = 5 + 1 + 2 * WORKERS + 1;

fn append(line: &str) -> Reply {
    shell(&format!("echo {line} >> log"))
}

/// Kills daemons until the run is complete, and gives their number.
fn survive_kills(seed: u64) -> usize {
    let lev = Lev::new(&format!(
        "[stages.prepare]\navailable_tools = ['shell', 'write_file']\nmax_iterations = 5\n{}",
        fan_out(&format!("max_workers = {WIDTH}"))
    ));
    lev.configure(&format!("tool_permissions.shell = 'allow'\nlimits.max_agents_per_run = {}", WORKERS + 1));
    let (prepared, release) = append("step0").held();
    lev.model.answer("prepare", move |request| match request.results().len() {
        0 => prepared.clone(),
        step @ 1..3 => append(&format!("step{step}")),
        3 => call("write_file", json!({ "path": "log", "content": "approved\n", "append": true })),
        _ => say("prepared"),
    });
    lev.model.always("split", split(WORKERS));
    lev.model.answer("worker", |request| match request.results().first() {
        None => append(&request.item()),
        Some(result) => submit(&format!(
            "answer-{}-{}",
            request.item(),
            if result.starts_with("[error]") { "unsure" } else { "ran" }
        )),
    });
    lev.model.always("merge", submit("merged"));
    let first = lev.daemon();
    let run = lev.spawn(&["--max-turns", &TURNS.to_string()]);
    drop((first, release));

    let (mut random, mut kills, mut requests) = (fastrand::Rng::with_seed(seed), 1, HashSet::new());
    while lev.view(&run, "meta.json")["status"] != "complete" {
        let open = lev.exec(&["respond", "--json"]).exits(0).json()[0]["id"].as_str().map(str::to_owned);
        requests.extend(open.clone());
        let approve =
            |is_due: bool| open.as_ref().filter(|_| is_due).map(|id| lev.exec(&["respond", id, "--approve"]).exits(0));
        let moment = random.usize(..4);
        approve(moment == 0);
        // Some die while they are still taking their runs up.
        let daemon = if moment == 1 { Running::start(&mut lev.command(&["daemon"])) } else { lev.daemon() };
        approve(moment == 2);
        // This picks the instant of the kill. The window widens, so that a slow machine gets on too.
        std::thread::sleep(Duration::from_micros(random.u64(..15_000 + 500 * kills as u64)));
        drop(daemon);
        kills += 1;
        let unfinished = lev.exec(&["ps", "--all", "--json"]).json()["not_running"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|row| row["status"] != "complete")
            .count();
        assert!(
            unfinished <= 1 + WIDTH && kills < 500,
            "seed {seed}: {unfinished} runs unfinished after {kills} kills"
        );
    }

    let (report, log, merge) =
        (lev.outcome(&run, 0), lev.get("log").unwrap(), lev.model.seen("merge").last().unwrap().text());
    let lines: HashSet<&str> = log.lines().collect();
    assert_eq!(
        (lines.len(), lines.contains("approved"), requests.len()),
        (log.lines().count(), true, 1),
        "seed {seed}: {log}"
    );
    assert_eq!(
        (&report["turns"], lev.exec(&["ps", "--all", "--json"]).json()["not_running"].as_array().unwrap().len()),
        (&json!(TURNS), 1 + WORKERS),
        "seed {seed}"
    );
    for item in (0..WORKERS).map(|n| format!("i{n}")) {
        assert_eq!(merge.matches(&format!("answer-{item}-")).count(), 1, "seed {seed}: {merge}");
        assert!(
            lines.contains(item.as_str()) || merge.contains(&format!("answer-{item}-unsure")),
            "seed {seed}: {log}"
        );
    }
    kills
}

#[test]
fn a_daemon_killed_at_any_moment_loses_nothing_and_repeats_nothing() {
    let (wanted, mut kills, mut runs) =
        (std::env::var("LEV_TEST_KILLS").map_or(40, |kills| kills.parse().unwrap()), 0, 0);
    while kills < wanted {
        kills += survive_kills(runs);
        runs += 1;
    }
    assert!(kills as u64 >= 3 * runs, "{kills} kills in {runs} runs");
    let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("{kills} kills in {runs} runs\n").as_bytes());
}

#[test]
fn a_grant_and_a_queued_message_outlive_the_daemon() {
    let lev = Lev::new("[stages.a]\navailable_tools = ['write_file']");
    let daemon = lev.daemon();
    lev.model.on("a", [write("one", "1"), silence(), write("two", "2")]);
    let run = lev.spawn(&[]);
    lev.exec(&["respond", &lev.question(&run), "--approve", "--session"]).exits(0);
    lev.model.wait_for_requests(2);
    lev.on("msg", &run, &["before the crash"]).exits(0);
    drop(daemon);
    let _daemon = lev.daemon();
    lev.outcome(&run, 0);
    assert_eq!((lev.get("two").is_some(), lev.model.last().text().matches("before the crash").count()), (true, 1));
}

#[test]
fn a_damaged_run_hides_no_other_and_a_damaged_worker_only_fails() {
    let lev = Lev::new(&fan_out(""));
    let daemon = lev.daemon();
    lev.model.always("split", split(2));
    lev.model.always("worker", silence());
    let runs = lev.spawn(&["--count", "2"]);
    lev.model.wait_for_requests(6);
    drop(daemon);
    let worker = json!({ "run_id": lev.on("timeline", &runs[1], &["--json"]).json()[0]["children"][0] });
    for run in [&runs[0], &worker] {
        let journal = lev.run_file(run, "run.lvr");
        fs::write(&journal, fs::read_to_string(&journal).unwrap().replacen("probe", "PROBE", 1)).unwrap();
    }
    lev.model.always("worker", submit("fine"));
    lev.model.always("merge", submit("merged"));
    let _daemon = lev.daemon();
    lev.outcome(&runs[1], 0);
    assert_has(lev.model.seen("merge")[0].text(), "1 succeeded, 1 failed");
    // The workers of the damaged root are not left hanging either.
    lev.view(&runs[0], "meta.json")["children"]
        .as_array()
        .unwrap()
        .iter()
        .for_each(|id| drop(lev.outcome(&json!({ "run_id": id }), 0)));
    assert_eq!(lev.exec(&["ps", "--all"]).stdout.matches("unreadable: ").count(), 2);
}

#[test]
fn a_journal_that_cannot_grow_stops_its_run_alone_and_can_go_on_later() {
    let lev = Lev::new("[stages.a]\navailable_tools = ['shell']");
    let limited = ["-c", "ulimit -f 64; exec \"$0\" daemon --detached", env!("CARGO_BIN_EXE_lev")];
    let daemon = lev.daemon_of(&mut lev.command_of("sh", &limited));
    let effect = || say(&"x".repeat(100_000)) + shell("echo x >> log");
    lev.model.on("a", [effect(), say("small"), effect()]);
    let run = lev.spawn(&["--yolo"]);
    assert_has(lev.outcome(&run, 1)["error"].to_string(), "cannot write the journal");
    // Also for a watcher that comes later.
    lev.outcome(&run, 1);
    lev.outcome(&lev.spawn(&[]), 0);
    assert_has(lev.exec(&["ps"]).stdout, "1 journal write failed");
    assert_eq!((&lev.view(&run, "meta.json")["status"], lev.get("log")), (&json!("error"), None));
    drop(daemon);
    let _daemon = lev.daemon();
    lev.outcome(&run, 0);
    assert_eq!(lev.get("log").unwrap(), "x\n");
}

#[test]
fn a_daemon_that_is_asked_to_stop_fails_no_worker() {
    let lev = Lev::new(&fan_out("max_workers = 8"));
    lev.model.always("split", split(40));
    lev.model.always("worker", submit("fine"));
    lev.model.always("merge", submit("merged"));
    let mut daemon = lev.daemon();
    let runs = lev.spawn(&["--count", "4"]);
    for requests in (10..160).step_by(15) {
        lev.model.wait_for_requests(requests);
        daemon.signal(rustix::process::Signal::TERM).exits(0);
        daemon = lev.daemon();
    }
    runs.as_array().unwrap().iter().for_each(|run| drop(lev.outcome(run, 0)));
    lev.model.seen("merge").iter().for_each(|merge| assert_has(merge.text(), "40 succeeded"));
}

#[test]
fn resuming_a_worker_hands_its_whole_tree_to_the_daemon() {
    let lev = Lev::new(&fan_out(""));
    lev.model.always("split", split(1));
    lev.model.on("worker", [silence(), silence(), submit("fine")]);
    lev.model.always("merge", submit("merged"));
    let mut host = lev.start(&["--events"]);
    let (run, worker) = (host.until_event(|_| true), host.until_event(|event| event["parent_id"].is_string()));
    lev.model.wait_for_requests(2);
    drop(host);
    lev.on("resume", &worker, &[]).exits(0);
    lev.model.wait_for_requests(3);
    lev.exec(&["daemon", "restart"]).exits(0);
    lev.outcome(&run, 0);
}
