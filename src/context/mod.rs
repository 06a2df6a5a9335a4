//! What a run remembers: named regions of entries, each within a budget.
//!
//! A context moves only by [`Change`]s. Regions work out which changes a write needs and never
//! make them, so the journal holds the outcome of every eviction rather than the rule behind it.

mod entry;
pub mod prompt;
mod region;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use entry::{Echo, Entry, Role, ToolCall, Turn};
pub use region::{Kind, Refusal, Region, RegionSpec, Strategy, Volatility};

pub const CONVERSATION: &str = "conversation";
pub const TOOL_RESULTS: &str = "tool_results";
pub const FINAL_OUTPUT: &str = "final_output";
pub const STAGE_INSTRUCTIONS: &str = "stage_instructions";

/// The regions that exist and are visible whatever the blueprint declares.
pub const IMPLICIT: [&str; 4] = [TOOL_RESULTS, CONVERSATION, FINAL_OUTPUT, STAGE_INSTRUCTIONS];

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// Creates a region, or gives it new rules and keeps its entries.
    Define(Box<RegionSpec>),
    /// Exactly these regions are left out of the prompt.
    Hide(Vec<String>),
    Add {
        region: String,
        entry: Arc<Entry>,
    },
    Replace {
        region: String,
        index: usize,
        entry: Arc<Entry>,
    },
    /// Puts `text` in place of the bytes from `start` to `end` of an entry, which then has `tokens`.
    Splice {
        region: String,
        index: usize,
        start: usize,
        end: usize,
        text: String,
        tokens: usize,
    },
    Drop {
        region: String,
        index: usize,
        count: usize,
    },
}

/// Counts writes, so that entries can be compared by age.
pub type Moment = u64;

#[derive(Clone, Debug, Default)]
pub struct Context {
    regions: Vec<Region>,
    now: Moment,
    /// When the part of the prompt ahead of the messages last changed.
    prefix_changed: Moment,
}

impl Context {
    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    pub fn visible(&self) -> impl Iterator<Item = &Region> {
        self.regions.iter().filter(|region| !region.hidden)
    }

    pub fn region(&self, name: &str) -> Option<&Region> {
        self.regions.iter().find(|region| region.spec.name == name)
    }

    pub fn visible_tokens(&self) -> usize {
        self.visible().map(Region::tokens).sum()
    }

    pub fn now(&self) -> Moment {
        self.now
    }

    pub fn prefix_changed_since(&self, moment: Moment) -> bool {
        self.prefix_changed > moment
    }

    pub fn apply(&mut self, change: &Change) {
        self.now += 1;
        let now = self.now;
        match change {
            Change::Define(spec) => match self.regions.iter_mut().find(|region| region.spec.name == spec.name) {
                Some(region) => region.spec = (**spec).clone(),
                None => self.regions.push(Region::new((**spec).clone())),
            },
            Change::Hide(names) => {
                self.regions.iter_mut().for_each(|region| region.hidden = names.contains(&region.spec.name));
            }
            Change::Add { region, entry } => self.edit(region, |region| region.push(entry.clone(), now)),
            Change::Replace { region, index, entry } => {
                self.edit(region, |region| region.set(*index, entry.clone(), now))
            }
            Change::Splice { region, index, start, end, text, tokens } => {
                self.edit(region, |region| region.splice(*index, *start..*end, text, *tokens, now));
            }
            Change::Drop { region, index, count } => self.edit(region, |region| region.remove(*index, *count)),
        }
    }

    fn edit(&mut self, name: &str, edit: impl FnOnce(&mut Region)) {
        let Some(region) = self.regions.iter_mut().find(|region| region.spec.name == name) else { return };
        edit(region);
        if !region.hidden && !region.spec.is_dialogue() {
            self.prefix_changed = self.now;
        }
    }
}
