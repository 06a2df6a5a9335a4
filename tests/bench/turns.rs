//! What one turn of a long foreground run costs `lev` itself, with a model that answers at once.
//!
//! Each turn reads a 2 KB file into a 50,000-token conversation. Run it with `cargo bench`.

#![allow(clippy::print_stdout)]

#[path = "../support/mod.rs"]
mod support;

use support::*;

/// User and system time of all children so far, in milliseconds.
fn children_cpu_ms() -> f64 {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    let ticks: f64 = stat
        .rsplit_once(')')
        .unwrap()
        .1
        .split_whitespace()
        .skip(13)
        .take(2)
        .map(|field| field.parse::<f64>().unwrap())
        .sum();
    1000.0 * ticks / rustix::param::clock_ticks_per_second() as f64
}

fn main() {
    println!("turns  CPU ms/turn  stored KB/turn");
    for (turns, repeats) in [(500, 10), (5000, 1)] {
        let lev = Lev::new("[stages.a]\navailable_tools = ['read_file']\nmax_iterations = 100000");
        let mut random = fastrand::Rng::with_seed(7);
        let words = ["fn ", "let ", "match ", "return ", "value ", "buffer ", "\"quoted\" ", "path\n"];
        for file in 0..64 {
            lev.put(&file.to_string(), &(0..600).filter_map(|_| random.choice(words)).collect::<String>()[..2000]);
        }
        lev.model.forget();
        let before = children_cpu_ms();
        for _ in 0..repeats {
            lev.model.on("a", (0..turns).map(|turn| say("Looking at the next file.") + read(&(turn % 64).to_string())));
            assert_eq!(lev.report(&[], 0)["turns"], turns + 1);
        }
        let all = f64::from(turns * repeats);
        println!(
            "{turns:5}  {:11.2}  {:14.2}",
            (children_cpu_ms() - before) / all,
            lev.stored().len() as f64 / 1024.0 / all
        );
    }
}
