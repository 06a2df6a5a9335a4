//! Every way in which a run can get from one stage to another.

use super::{Blueprint, Edge};

#[derive(Clone, Copy, Debug)]
pub enum Way<'a> {
    Edge(&'a Edge),
    /// To the next stage in the file, for want of `transitions`.
    FallThrough,
    /// Not the run itself: its workers start there.
    Worker,
    Merge,
}

impl Blueprint {
    /// The ways out of the stage at `index`, each with the stage that it leads to.
    pub fn ways_out(&self, index: usize) -> Vec<(Way<'_>, usize)> {
        let stage = &self.stages[index];
        let to = |way, name: Option<&String>| Some((way, self.stage_index(name?)?));
        let worker = to(Way::Worker, stage.fan_out.as_ref().and_then(|fan_out| fan_out.worker_stage()));
        let merge = to(Way::Merge, stage.fan_out.as_ref().and_then(|fan_out| fan_out.merge_stage.as_ref()));
        let falls_through = stage.transitions.is_none() && merge.is_none() && index + 1 < self.stages.len();
        let edges = stage.edges().iter().filter_map(|edge| to(Way::Edge(edge), Some(&edge.target)));
        worker
            .into_iter()
            .chain(merge)
            .chain(edges)
            .chain(falls_through.then_some((Way::FallThrough, index + 1)))
            .collect()
    }

    /// Whether a run ends after the stage at `index`, having nowhere to go.
    pub fn is_terminal(&self, index: usize) -> bool {
        self.ways_out(index).iter().all(|(way, _)| matches!(way, Way::Worker))
    }

    /// For each stage, whether the ways that `follow` accepts lead there from the stage at `entry`.
    pub fn reachable(&self, entry: usize, follow: impl Fn(Way) -> bool) -> Vec<bool> {
        let mut reached = vec![false; self.stages.len()];
        let mut frontier = vec![entry];
        while let Some(index) = frontier.pop() {
            if !std::mem::replace(&mut reached[index], true) {
                frontier.extend(self.ways_out(index).into_iter().filter(|(way, _)| follow(*way)).map(|(_, to)| to));
            }
        }
        reached
    }
}
