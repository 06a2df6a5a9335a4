//! What a run did and gave up, as counts that outlast its stages.

use serde::{Deserialize, Serialize};

use crate::text;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Flags {
    pub modified_files: Vec<String>,
    pub modified_file_count: usize,
    pub required_regions_abandoned: Vec<String>,
    pub max_iterations_hit: usize,
    pub gates_forced: usize,
    pub output_forced: usize,
    pub replies_truncated: usize,
    pub splits_degraded: usize,
    pub messages_lost: usize,
    pub searches_run: usize,
    pub searches_empty: usize,
    pub workspace_lost: bool,
    pub produced_output: bool,
    pub empty_output: bool,
    pub no_output_tools: bool,
}

impl Flags {
    /// Counts what a descendant gave up as this run's own.
    pub fn absorb(&mut self, other: &Self) {
        self.max_iterations_hit += other.max_iterations_hit;
        self.gates_forced += other.gates_forced;
        self.output_forced += other.output_forced;
        self.replies_truncated += other.replies_truncated;
        self.splits_degraded += other.splits_degraded;
        self.messages_lost += other.messages_lost;
        let new: Vec<String> = other
            .required_regions_abandoned
            .iter()
            .filter(|name| !self.required_regions_abandoned.contains(name))
            .cloned()
            .collect();
        self.required_regions_abandoned.extend(new);
    }

    /// Each way in which the run got to its end by giving something up.
    pub fn degradations(&self) -> Vec<String> {
        let counted = [
            (self.max_iterations_hit, "stage", "ran out of iterations"),
            (self.gates_forced, "gate", "gave way unmet"),
            (self.output_forced, "stage", "ended without submitting a required output"),
            (self.splits_degraded, "fan-out", "gave no results, or more than its region holds"),
            (self.messages_lost, "message", "reached no stage"),
            (self.replies_truncated, "stage", "ended on a reply that the output limit cut off"),
        ];
        let counted = counted.into_iter().filter(|(times, ..)| *times > 0);
        let regions =
            self.required_regions_abandoned.iter().map(|name| format!("required region `{name}` was left empty"));
        counted.map(|(times, noun, what)| format!("{} {what}", text::count(times, noun))).chain(regions).collect()
    }
}
