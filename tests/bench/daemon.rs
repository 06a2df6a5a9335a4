//! What a thousand runs cost the daemon: in a model call, coming back from SIGKILL, and waiting for a person.
//!
//! Each has read ten files of 2 KB by then. Run it with `cargo bench`.

#![allow(clippy::print_stdout)]

#[path = "../support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use support::*;

const RUNS: usize = 1000;
const READS: usize = 10;

/// Proportional set size, plus the kernel's page tables and its 16 KB of stack for each thread.
fn megabytes(daemon: &mut Running) -> f64 {
    let pid = daemon.child().id();
    let files =
        ["smaps_rollup", "status"].map(|name| std::fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap()).concat();
    let field = |name: &str| {
        files.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<f64>().ok()).unwrap()
    };
    (field("Pss:") + field("VmPTE:") + 16.0 * field("Threads:")) / 1024.0
}

fn main() {
    // The model's side of every connection is in this process.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let lev = Lev::new("[stages.a]\navailable_tools = ['read_file', 'write_file']");
    lev.configure(&format!("limits.max_concurrent_inferences = {RUNS}"));
    lev.put("file", "some words ".repeat(182));
    lev.model.forget();
    let (last, release) = write("x", "y").held();
    lev.model.answer("a", move |request| if request.results().len() < READS { read("file") } else { last.clone() });

    let mut daemon = lev.daemon();
    println!("idle                {:6.1} MB", megabytes(&mut daemon));
    let runs = lev.spawn(&["--count", &RUNS.to_string()]);
    lev.model.wait_for_requests(RUNS * (READS + 1));
    println!("all in a call       {:6.1} MB", megabytes(&mut daemon));

    drop(daemon);
    let begun = Instant::now();
    let mut daemon = lev.daemon();
    println!("all taken up again  {:6} ms", begun.elapsed().as_millis());
    lev.model.wait_for_requests(RUNS * (READS + 2));

    drop(release);
    while lev.exec(&["ps", "--json"]).json()["health"]["agents"]["waiting"] != runs.as_array().unwrap().len() {}
    // An idle daemon gives memory back after a moment.
    std::thread::sleep(Duration::from_secs(2));
    println!("all waiting         {:6.1} MB", megabytes(&mut daemon));
}
