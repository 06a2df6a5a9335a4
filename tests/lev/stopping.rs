//! Signals, kills, damaged journals, and runs that share a state directory.

use std::fs::{self, File};

use rustix::process::Signal;

use crate::support::*;

const WORKER: &str = "[stages.a]\nmode = 'output'\navailable_tools = ['shell', 'list_dir']";
const KEYED: [&str; 4] = ["--yolo", "--json", "--run-key", "k"];

/// A run in the middle of a command that has already had its effect, and that command's sign of life.
fn in_a_command(lev: &Lev) -> (Running, File) {
    let alive = lev.fifo("alive");
    lev.model.on(
        "a",
        [
            shell("echo first >> log")
                + shell("echo second >> log; trap '' TERM; (timeout 600 sh -c 'sleep 600 3>alive' &); sleep 600"),
            submit("done"),
        ],
    );
    (lev.start(&KEYED), File::open(alive).unwrap())
}

#[test]
fn a_signal_or_a_kill_ends_the_tools_and_repeats_no_effect() {
    for (signal, code) in [(Signal::TERM, 143), (Signal::INT, 130), (Signal::HUP, 129), (Signal::KILL, -9)] {
        let lev = Lev::new(WORKER);
        let (running, alive) = in_a_command(&lev);
        assert_eq!(lev.run(&KEYED).exits(75).json()["reason"], "busy");
        let done = running.signal(signal).exits(code);
        assert_all_writers_end(alive);
        let listed = &lev.exec(&["ps", "--all", "--json"]).json()["not_running"][0];
        if signal == Signal::KILL {
            assert_eq!((&listed["status"], &listed["abandoned"]), (&json!("running"), &json!(true)));
        } else {
            assert_eq!([&done.json()["reason"], &listed["status"]], ["signal", "paused"]);
            assert_has(done.stderr, "lev resume probe-");
        }

        assert_eq!(lev.run(&KEYED).exits(0).json()["output"]["content"], "done");
        assert_eq!(lev.get("log").unwrap(), "first\nsecond\n");
        let results = lev.model.last().results();
        assert!(
            results[0].contains("succeeded")
                && results[1].starts_with("[error]")
                && results[1].contains("unknown whether"),
            "{results:?}"
        );
    }
}

#[test]
fn a_signal_is_obeyed_while_starting_and_with_nobody_reading() {
    let lev = Lev::new(WORKER);
    let task = lev.fifo("task");
    let running = lev.start(&["--json", "--task", "task"]);
    let _silent_writer = File::options().write(true).open(task).unwrap();
    assert_eq!(running.signal(Signal::TERM).exits(143).json()["reason"], "signal");

    lev.model
        .on("a", (0..45).map(|_| (0..9).fold(say(""), |all, _| all + call("list_dir", json!({})))).chain([silence()]));
    let mut running = lev.start(&["--events", "--progress", "quiet"]);
    let _unread = running.child().stdout.take();
    lev.model.wait_for_requests(46);
    running.signal(Signal::TERM).exits(143);
    assert_eq!(lev.exec(&["ps", "--all", "--json"]).json()["not_running"][0]["status"], "paused");
}

fn paused(lev: &Lev) -> Value {
    lev.model.on("a", [shell("echo x >> log"), submit("done")]);
    lev.report(&["--yolo", "--max-turns", "1"], 3)
}

#[test]
fn a_torn_tail_is_trimmed_before_anything_is_added() {
    let lev = Lev::new(WORKER);
    let report = paused(&lev);
    let journal = File::options().write(true).open(lev.run_file(&report, "run.lvr")).unwrap();
    journal.set_len(journal.metadata().unwrap().len() - 10).unwrap();
    assert_eq!(lev.on("resume", &report, &["--wait", "--max-turns", "9"]).exits(0).stdout, "done\n");
    assert_eq!(lev.on("result", &report, &["--raw"]).stdout, "done\n");
    assert_eq!(lev.get("log").unwrap(), "x\n");
}

#[test]
fn a_damaged_run_is_reported_left_alone_and_hides_no_other() {
    let lev = Lev::new(WORKER);
    let (damaged, healthy) = (paused(&lev), paused(&lev));
    let path = lev.run_file(&damaged, "run.lvr");
    let changed = fs::read_to_string(&path).unwrap().replacen("echo x", "echo y", 1);
    fs::write(&path, &changed).unwrap();
    assert_has(lev.on("resume", &damaged, &["--wait"]).exits(1).stderr, "line 3 is damaged");
    assert_eq!(fs::read_to_string(&path).unwrap(), changed);
    let listed = lev.exec(&["ps", "--all", "--json"]).exits(0).json();
    assert_eq!(
        [&listed["not_running"][0]["run_id"], &listed["unreadable"][0]["run_id"]],
        [&healthy["run_id"], &damaged["run_id"]]
    );
}

#[test]
fn a_journal_that_cannot_be_written_stops_the_run_before_its_next_effect() {
    let lev = Lev::new(WORKER);
    let effect = || say(&"x".repeat(100_000)) + shell("echo x >> log");
    lev.model.on("a", [effect(), effect(), submit("done")]);
    let limited = [
        "-c",
        "trap '' XFSZ; ulimit -f 64; exec \"$@\"",
        "sh",
        env!("CARGO_BIN_EXE_lev"),
        "run",
        "../probe",
        "--wait",
        "-t",
        "the task",
    ];
    let done = Running::start(&mut lev.command_of("sh", &[&limited[..], &KEYED].concat())).finish().exits(1);
    assert_has(&done.stderr, "cannot write the journal");
    assert_eq!((&done.json()["status"], lev.get("log")), (&json!("error"), None));
    assert_eq!(lev.run(&KEYED).exits(0).json()["run_id"], done.json()["run_id"]);
    assert_eq!(lev.get("log").unwrap(), "x\n");
}

#[test]
fn runs_share_an_empty_state_directory_and_a_killed_one_harms_none() {
    let lev = Lev::new(WORKER);
    lev.model.answer("a", |request| if request.text().contains("doomed") { silence() } else { submit("done") });
    let doomed = lev.start(&["--task", "doomed"]);
    let others: Vec<Running> = (0..7).map(|_| lev.start(&["--json"])).collect();
    lev.model.wait_for_requests(8);
    doomed.signal(Signal::KILL);
    others.into_iter().for_each(|run| assert_eq!(lev.on("result", &run.finish().json(), &["--raw"]).stdout, "done\n"));
    let listed = lev.exec(&["ps", "--all", "--json"]).json();
    let rows = listed["not_running"].as_array().unwrap();
    assert_eq!((rows.len(), rows.iter().filter(|row| row["status"] == "complete").count()), (8, 7));

    lev.model.always("a", submit("revived"));
    assert_eq!(
        lev.on("resume", rows.iter().find(|row| row["abandoned"] == true).unwrap(), &["--wait"]).stdout,
        "revived\n"
    );
}

#[test]
fn a_run_keeps_to_the_blueprint_that_it_started_with() {
    let lev = Lev::new(WORKER);
    let report = paused(&lev);
    lev.set_manifest("no longer a blueprint");
    lev.on("resume", &report, &["--wait", "--max-turns", "9"]).exits(0);
}

#[test]
fn under_nohup_a_hang_up_is_ignored() {
    let lev = Lev::new(WORKER);
    lev.model.on("a", [shell("kill -HUP $PPID"), submit("done")]);
    let command = [env!("CARGO_BIN_EXE_lev"), "run", "../probe", "--wait", "--yolo", "-t", "x"];
    assert_eq!(Running::start(&mut lev.command_of("nohup", &command)).finish().exits(0).stdout, "done\n");
}
