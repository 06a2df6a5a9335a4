//! Resolves the regions of each stage against the models' windows.

use super::{Blueprint, RegionDecl, Stage};
use crate::context::{CONVERSATION, FINAL_OUTPUT, IMPLICIT, Kind, RegionSpec, STAGE_INSTRUCTIONS, TOOL_RESULTS};

/// A window of this size or more must leave [`WORKING_ROOM`] outside its fixed regions.
const LARGE_WINDOW: usize = 20_000;
const WORKING_ROOM: usize = 8000;

/// What is wrong if fixed regions take `fixed` tokens of `window`.
pub fn crowding(fixed: usize, window: usize) -> Option<String> {
    let left = window.saturating_sub(fixed);
    (window >= LARGE_WINDOW && left < WORKING_ROOM).then(|| {
        format!("fixed regions take {fixed} of {window} tokens and leave {left} to work in; {WORKING_ROOM} are needed")
    })
}

pub const CROWDING_FIX: &str = "shrink the pinned, hashmap and compact_history regions, or give the conversation more";

/// The layouts of one run.
pub struct Layouts<'a> {
    blueprint: &'a Blueprint,
    /// Of each stage's first model.
    windows: &'a [usize],
    pub global: Vec<RegionSpec>,
}

impl<'a> Layouts<'a> {
    /// `longest_instructions` sizes `stage_instructions` where the blueprint leaves it out.
    pub fn new(blueprint: &'a Blueprint, windows: &'a [usize], longest_instructions: usize) -> Self {
        // A shared region must fit every model that is shown it.
        let window_for = |region: &RegionDecl| {
            let shows = |stage: &Stage| stage.regions.is_none() && !stage.hide.iter().any(|name| name == region.name());
            let viewers = blueprint.stages.iter().zip(windows).filter(|(stage, _)| shows(stage));
            viewers.map(|(_, window)| *window).min().unwrap_or(windows[0])
        };
        let largest_window = windows.iter().copied().max().unwrap_or(0);
        let implicit = [
            RegionDecl::fixed_size(TOOL_RESULTS, Kind::Temporary, 5000, None),
            RegionDecl::fixed_size(CONVERSATION, Kind::SlidingWindow, 10_000, Some(50)),
            RegionDecl::fixed_size(FINAL_OUTPUT, Kind::Pinned, 2000, None),
            RegionDecl::fixed_size(
                STAGE_INSTRUCTIONS,
                Kind::Pinned,
                longest_instructions.min(largest_window / 4),
                None,
            ),
        ];
        let undeclared =
            implicit.iter().filter(|region| blueprint.regions.iter().all(|other| other.name() != region.name()));
        let global = blueprint.regions.iter().chain(undeclared).map(|region| region.resolve(window_for(region)));
        Self { blueprint, windows, global: global.collect() }
    }

    /// The regions that the stage at `index` defines on entry.
    pub fn of_stage(&self, index: usize) -> Vec<RegionSpec> {
        let Some(own) = &self.blueprint.stages[index].regions else { return self.global.clone() };
        let inherited = |spec: &&RegionSpec| {
            IMPLICIT.contains(&spec.name.as_str()) && own.iter().all(|region| region.name() != spec.name)
        };
        let resolved = own.iter().map(|region| region.resolve(self.windows[index]));
        resolved.chain(self.global.iter().filter(inherited).cloned()).collect()
    }
}

impl Stage {
    /// Whether the region `name`, if it exists, is in this stage's prompt.
    pub fn shows(&self, name: &str) -> bool {
        let in_layout = self.regions.as_ref().is_none_or(|own| own.iter().any(|region| region.name() == name));
        IMPLICIT.contains(&name) || in_layout && !self.hide.iter().any(|hidden| hidden == name)
    }
}
