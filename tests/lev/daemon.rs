//! The daemon's own life: starting, stopping, its socket and its config.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use rustix::process::Signal;

use crate::support::*;

const WRITER: &str = "[stages.a]\navailable_tools = ['write_file', 'shell']";

fn pid(lev: &Lev) -> String {
    fs::read_to_string(lev.data().join("daemon.pid")).unwrap()
}

#[test]
fn twenty_callers_start_one_daemon_between_them() {
    let lev = Lev::new(WRITER);
    let callers: Vec<Running> =
        (0..20).map(|_| Running::start(&mut lev.command(&["run", "../probe", "-t", "go", "--json"]))).collect();
    for run in callers.into_iter().map(|caller| caller.finish().exits(0).json()) {
        assert_eq!(lev.outcome(&run, 0)["reply"], "finished");
    }
    assert_eq!(fs::read_to_string(lev.data().join("daemon.log")).unwrap().matches("the daemon has started").count(), 1);
    assert_eq!(lev.exec(&["ps", "--json"]).json()["finished"].as_array().unwrap().len(), 20);
}

#[test]
fn each_action_can_be_repeated() {
    let lev = Lev::new(WRITER);
    let said = |action| lev.exec(&["daemon", action]).exits(0).stdout;
    assert_eq!([said("status"), said("stop")], ["daemon not running\n"; 2]);
    assert_has(lev.exec(&["ps"]).exits(1).stderr, "not running");
    assert_eq!([said("start"), said("start")], ["daemon started\n", "daemon already running\n"]);
    assert_has(said("status"), "daemon running (0 agents)\n");
    assert_eq!(lev.exec(&["ps"]).exits(0).stdout, "no agent runs active\n");
    assert_has(lev.exec(&["daemon"]).exits(1).stderr, "already running");
    let first = pid(&lev);
    said("restart");
    assert_ne!(pid(&lev), first);
    assert_eq!([said("stop"), said("status")], ["daemon stopped\n", "daemon not running\n"]);
    assert!(["control.sock", "control.token", "daemon.pid"].iter().all(|name| !lev.data().join(name).exists()));
    assert_has(lev.exec(&["daemon", "strat"]).exits(2).stderr, "start");
}

#[test]
fn a_start_that_fails_gives_its_cause_and_a_restart_keeps_the_daemon_that_works() {
    let lev = Lev::new(WRITER);
    lev.configure("limits.max_turns = 'many'");
    let stderr = lev.exec(&["run", "../probe", "-t", "go"]).exits(1).stderr;
    assert_has(&stderr, "the daemon did not start");
    assert_has(stderr, "max_turns");
    lev.configure("");
    let _daemon = lev.daemon();
    lev.configure("limits.max_turns = 'many'");
    lev.exec(&["daemon", "restart"]).exits(1);
    lev.outcome(&lev.spawn(&[]), 0);
}

#[test]
fn a_started_daemon_keeps_no_lock_or_pipe_of_its_caller() {
    let lev = Lev::new(WRITER);
    let fifo = lev.fifo("held");
    let caller = Running::start(
        &mut lev.command_of("sh", &["-c", "exec 7>held; exec \"$0\" daemon start", env!("CARGO_BIN_EXE_lev")]),
    );
    assert_all_writers_end(File::open(fifo).unwrap());
    caller.finish().exits(0);
    assert_has(lev.exec(&["daemon", "status"]).stdout, "daemon running");
}

#[test]
fn an_older_daemon_becomes_the_newer_program_and_keeps_its_runs_and_environment() {
    let lev = Lev::new(WRITER);
    let old = lev.root.join("old-lev").display().to_string();
    // By another process: a file that this one has open for writing could not be run.
    Running::start(
        &mut lev.command_of(
            "sh",
            &["-c", "cp \"$0\" \"$1\" && touch -d 2020-01-01 \"$1\"", env!("CARGO_BIN_EXE_lev"), &old],
        ),
    )
    .finish()
    .exits(0);
    let _daemon = lev.daemon_of(lev.command_of(&old, &["daemon", "--detached"]).env("SITE", "north"));
    lev.model.on("a", [shell("echo $SITE$GLIBC_TUNABLES > site")]);
    let run = Running::start(&mut lev.command_of(&old, &["run", "../probe", "-t", "go", "--json"])).finish().json();
    let (request, before) = (lev.question(&run), pid(&lev));
    lev.outcome(&lev.spawn(&[]), 0);
    assert_eq!(
        fs::read_link(format!("/proc/{before}/exe")).unwrap(),
        fs::canonicalize(env!("CARGO_BIN_EXE_lev")).unwrap()
    );
    lev.exec(&["respond", &request, "--approve"]).exits(0);
    lev.outcome(&run, 0);
    assert_eq!(lev.get("site").unwrap(), "north\n");
}

#[test]
fn the_socket_wants_its_token_and_version_and_no_client_delays_another() {
    let lev = Lev::new(WRITER);
    let _daemon = lev.daemon();
    let connect = || UnixStream::connect(lev.data().join("control.sock")).unwrap();
    let silent: Vec<UnixStream> = (0..50).map(|_| connect()).collect();
    silent.iter().for_each(|mut stream| stream.write_all(b"{\"version\":").unwrap());
    let ask = |line: String| -> Value {
        let mut stream = connect();
        stream.write_all(format!("{line}\n").as_bytes()).unwrap();
        serde_json::from_str(&BufReader::new(stream).lines().next().unwrap().unwrap()).unwrap()
    };
    let token = fs::read_to_string(lev.data().join("control.token")).unwrap();
    let request = |version: u32, token: &str, request: &str| {
        ask(json!({ "version": version, "token": token, "request": request }).to_string())
    };
    assert_eq!(request(1, &token, "survey")["Ok"]["runs"], json!([]));
    assert_has(request(1, "guess", "survey")["Err"]["message"].to_string(), "token");
    assert_has(request(2, &token, "survey")["Err"]["message"].to_string(), "protocol 1");
    assert!(request(2, &token, "hello")["Ok"]["build"].is_object());
    assert_has(ask("[".repeat(100_000))["Err"]["message"].to_string(), "cannot be read");
    lev.outcome(&lev.spawn(&[]), 0);
}

#[test]
fn a_socket_elsewhere_is_found_however_long_its_path_and_replaces_no_file() {
    let lev = Lev::new(WRITER);
    let socket = format!("{}/lev.sock", "d".repeat(150));
    lev.put(&socket, "precious");
    lev.exec(&["daemon", "start", "--socket", &socket]).exits(1);
    assert_eq!(lev.get(&socket).unwrap(), "precious");
    fs::remove_file(lev.work.join(&socket)).unwrap();
    lev.exec(&["daemon", "start", "--socket", &socket]).exits(0);
    lev.outcome(&lev.spawn(&[]), 0);
    assert_eq!(lev.exec(&["daemon", "stop", "--socket", "other.sock"]).stdout, "daemon not running\n");
    assert_eq!(lev.exec(&["daemon", "stop", "--socket", &socket]).stdout, "daemon stopped\n");
}

#[test]
fn sigterm_lets_a_command_finish_and_the_next_daemon_goes_on() {
    let lev = Lev::new(WRITER);
    let (mut daemon, fifo) = (lev.daemon_of(&mut lev.command(&["daemon", "--detached"])), lev.fifo("meet"));
    lev.model.on("a", [shell("cat meet"), silence()]);
    let run = lev.spawn(&["--yolo"]);
    let mut command = File::options().write(true).open(fifo).unwrap();
    let hanging = lev.spawn(&[]);
    lev.model.wait_for_requests(2);
    rustix::process::kill_process(rustix::process::Pid::from_child(daemon.child()), Signal::TERM).unwrap();
    command.write_all(b"made it").unwrap();
    drop(command);
    daemon.finish().exits(0);
    let _daemon = lev.daemon();
    lev.outcome(&run, 0);
    lev.outcome(&hanging, 0);
    assert!(lev.model.requests().iter().any(|request| request.results() == ["made it"]));
}

#[test]
fn an_edit_reaches_the_next_run_and_a_broken_or_missing_config_changes_nothing() {
    let lev = Lev::new(WRITER);
    let _daemon = lev.daemon();
    lev.model.answer("a", |request| if request.results().is_empty() { write("x", "y") } else { say("done") });
    lev.configure("tool_permissions.write_file = 'deny'");
    lev.outcome(&lev.spawn(&["--yolo"]), 0);
    let config = lev.data().join("config.toml");
    for spoil in [|path| fs::write(path, "[limits"), fs::remove_file] {
        spoil(&config).unwrap();
        let done = lev.exec(&["run", "../probe", "-t", "go", "--yolo", "--json"]).exits(0);
        assert_has(&done.stderr, "the last good settings stay in force");
        lev.outcome(&done.json(), 0);
        assert_has(lev.exec(&["ps"]).stdout, "the config does not load");
    }
    assert_eq!(lev.get("x"), None);
    lev.configure("");
    lev.outcome(&lev.spawn(&["--yolo"]), 0);
    assert_eq!(lev.get("x").unwrap(), "y");
}

#[test]
fn a_caller_is_told_what_the_daemon_lacks_of_its_environment() {
    let mut lev = Lev::new(WRITER);
    let _daemon = lev.daemon();
    lev.env.push(("OPENROUTER_API_KEY", KEY.into()));
    let stderr = lev.exec(&["run", "../probe", "-t", "go"]).exits(0).stderr;
    assert_has(&stderr, "does not have this shell's OPENROUTER_API_KEY");
    assert_lacks(stderr, KEY);
}

#[test]
fn a_detached_run_refuses_what_it_cannot_do() {
    let lev = Lev::new(WRITER);
    let run = |flags: &[&str]| lev.exec(&[&["run", "../probe"], flags].concat());
    assert_has(run(&["-t", "go", "--count", "0"]).exits(1).stderr, "--count");
    assert_has(run(&["-t", "go", "--colour", "red"]).exits(1).stderr, "--task");
    assert_has(run(&[]).exits(1).stderr, "--task");
    assert_has(run(&["-t", "go", "--events"]).exits(2).stderr, "needs --wait");
    assert_has(run(&["-t", "go", "--wait", "--count", "2"]).exits(2).stderr, "--count");
    assert_eq!(lev.run_directories().len(), 0);
    assert_eq!(run(&["-t", "go", "--count", "3"]).exits(0).stdout.matches("spawned probe-").count(), 3);
}

#[test]
fn a_run_key_starts_one_run_however_many_callers_give_it() {
    let lev = Lev::new(WRITER);
    let (reply, release) = say("once").held();
    lev.model.always("a", reply);
    let command = ["run", "../probe", "-t", "the task", "--run-key", "k", "--json"];
    let callers: Vec<Running> = (0..8).map(|_| Running::start(&mut lev.command(&command))).collect();
    let runs: Vec<Value> = callers.into_iter().map(|caller| caller.finish().exits(0).json()).collect();
    assert!(runs.iter().all(|run| *run == runs[0]));
    assert_eq!(lev.report(&["--run-key", "k"], 75)["run_id"], runs[0]["run_id"]);
    drop(release);
    lev.outcome(&runs[0], 0);
    assert_eq!(
        (lev.spawn(&["--run-key", "k"]), lev.run(&["--run-key", "k"]).exits(0).stdout),
        (runs[0].clone(), "once\n".into())
    );
    lev.exec(&["run", "../probe", "-t", "other", "--run-key", "k"]).exits(2);
    assert_eq!(lev.model.count(), 1);
}

#[test]
fn the_log_is_rolled() {
    let lev = Lev::new(WRITER);
    lev.configure("observability.log_file_max_bytes = 300");
    let _daemon = lev.daemon();
    lev.spawn(&["--count", "10"]).as_array().unwrap().iter().for_each(|run| drop(lev.outcome(run, 0)));
    assert!(["daemon.log", "daemon.log.1"].iter().all(|name| fs::metadata(lev.data().join(name)).unwrap().len() < 500));
}
