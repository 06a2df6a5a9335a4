//! Many runs in one daemon: pools, the circuit breaker, and what a waiting run costs.

use std::fs;

use crate::support::*;

const WORKER: &str = "[stages.a]\navailable_tools = ['shell', 'write_file']";

fn finish_all(lev: &Lev, runs: &Value, code: i32) {
    runs.as_array().unwrap().iter().for_each(|run| drop(lev.outcome(run, code)));
}

#[test]
fn a_cap_on_a_model_or_a_provider_queues_the_rest_and_a_cancel_frees_a_place() {
    for setting in [
        "limits.max_concurrent_inferences = 2",
        "limits.max_concurrent_inferences_by_model.m1 = 2",
        "limits.max_concurrent_inferences_by_provider.mock = 2",
    ] {
        let lev = Lev::new(WORKER);
        lev.configure(setting);
        let (_daemon, (reply, release)) = (lev.daemon(), say("done").held());
        lev.model.always("a", reply);
        let first = lev.spawn(&["--count", "2"]);
        lev.model.wait_for_requests(2);
        let queued = lev.spawn(&["--count", "4"]);
        lev.on("cancel", &first[0], &[]).exits(0);
        lev.model.wait_for_requests(3);
        assert_eq!(
            (lev.exec(&["ps", "--json"]).json()["health"]["inference"][0]["in_use"].clone(), lev.model.count()),
            (json!(2), 3)
        );
        drop(release);
        finish_all(&lev, &queued, 0);
    }
}

#[test]
fn a_full_pool_for_one_model_holds_up_no_other() {
    let lev = Lev::new(WORKER);
    lev.configure("limits.max_concurrent_inferences = 1");
    let _daemon = lev.daemon();
    lev.model.answer("a", |request| if request.body["model"] == "m1" { silence() } else { say("done") });
    lev.spawn(&["--count", "5"]);
    lev.outcome(&lev.spawn(&["--model", "mock/m2"]), 0);
}

#[test]
fn commands_take_turns() {
    let lev = Lev::new(WORKER);
    lev.configure("limits.max_concurrent_tools = 1");
    let _daemon = lev.daemon();
    lev.model.answer("a", |request| {
        if request.results().is_empty() {
            shell("echo in >> log; ls -R /usr/share/doc > /dev/null; echo out >> log")
        } else {
            say("done")
        }
    });
    finish_all(&lev, &lev.spawn(&["--count", "6", "--yolo"]), 0);
    assert_eq!(lev.get("log").unwrap(), "in\nout\n".repeat(6));
}

#[test]
fn a_rate_limit_is_shared_by_all_runs_and_outlasts_a_config_edit() {
    let lev = Lev::new(WORKER);
    lev.configure("rate_limits.mock = { requests_per_minute = 2, tokens_per_minute = 0 }");
    let _daemon = lev.daemon();
    finish_all(&lev, &lev.spawn(&["--count", "2"]), 0);
    lev.configure("rate_limits.mock = { requests_per_minute = 2, tokens_per_minute = 0 } # edited");
    lev.outcome(&lev.spawn(&["--max-time", "500ms"]), 3);
    assert_eq!(lev.model.count(), 2);
}

#[test]
fn a_provider_that_keeps_refusing_is_left_alone_until_a_resume() {
    let lev = Lev::new(WORKER);
    lev.configure("limits.provider_failures_before_open = 2");
    let _daemon = lev.daemon();
    lev.model.always("a", fail(401, "bad key"));
    let runs = [(); 4].map(|()| lev.outcome(&lev.spawn(&[]), 78));
    assert_eq!(lev.model.count(), 2);
    let table = lev.exec(&["ps"]).stdout;
    ["paused: needs key", "and 3 more", "provider mock is out of service (auth failed)"]
        .iter()
        .for_each(|part| assert_has(&table, part));
    lev.model.always("a", say("done"));
    lev.on("resume", &runs[3], &[]).exits(0);
    lev.outcome(&runs[3], 0);
    assert_eq!(lev.exec(&["ps", "--json"]).json()["health"]["providers_down"], json!([]));
}

#[test]
fn waiting_runs_hold_no_thread_and_no_descriptor() {
    let lev = Lev::new(WORKER);
    let mut daemon = lev.daemon();
    lev.model.always("a", write("x", "y"));
    finish_all(&lev, &lev.spawn(&["--count", "100"]), 4);
    // Each watcher that has left is noticed only at its next heartbeat, so a new daemon is counted.
    drop(daemon);
    daemon = lev.daemon();
    assert_eq!(lev.exec(&["ps", "--json"]).json()["health"]["agents"]["waiting"], 100);
    let mut count = |what| fs::read_dir(format!("/proc/{}/{what}", daemon.child().id())).unwrap().count();
    assert!(count("task") < 10 && count("fd") < 20);
}
