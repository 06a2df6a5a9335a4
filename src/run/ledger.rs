//! What each stage has used, over all its visits.

use std::collections::BTreeMap;

use super::{Call, Millis, Purpose};
use crate::context::Context;
use crate::model::Totals;

/// Later visits count in the stage's totals only.
const VISITS_KEPT: usize = 128;

#[derive(Clone, Debug, Default)]
pub struct StageLedger {
    pub visit_count: usize,
    pub visits: Vec<VisitLedger>,
    pub totals: Totals,
    /// Those that answered, in the order of their first call.
    pub models: Vec<usize>,
    /// The most that each region held when the stage called its model.
    pub region_tokens: BTreeMap<String, usize>,
    pub first_call_prompt_tokens: Option<u64>,
    /// Some prompt was over four times the first.
    pub runaway: bool,
    pub output_cap_raised: bool,
    /// Its latest visit ended in an error.
    pub failed: bool,
    pub left_at: Option<Millis>,
    /// Working time of the visits that are over.
    pub worked: Millis,
    /// What the growing regions gained in each of the last two visits, the latest last.
    pub gains: Vec<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct VisitLedger {
    pub entered_at: Millis,
    pub left_at: Option<Millis>,
    pub totals: Totals,
    pub worked: Millis,
}

impl StageLedger {
    pub(super) fn enter(&mut self, at: Millis) {
        self.visit_count += 1;
        (self.failed, self.left_at) = (false, None);
        if self.visits.len() < VISITS_KEPT {
            self.visits.push(VisitLedger { entered_at: at, ..Default::default() });
        }
    }

    pub(super) fn leave(&mut self, at: Millis, worked: Millis, gained: usize) {
        self.left_at = Some(at);
        self.worked += worked;
        self.gains = self.gains.last().copied().into_iter().chain([gained]).collect();
        if let Some(visit) = self.current_visit() {
            (visit.left_at, visit.worked) = (Some(at), worked);
        }
    }

    pub(super) fn bill(&mut self, call: &Call, context: &Context) {
        self.totals.add(&call.usage);
        if let Some(visit) = self.current_visit() {
            visit.totals.add(&call.usage);
        }
        if call.purpose != Purpose::Stage {
            return;
        }
        if !self.models.contains(&call.model) {
            self.models.push(call.model);
        }
        let first = *self.first_call_prompt_tokens.get_or_insert(call.usage.input());
        self.runaway |= call.usage.input() > 4 * first;
        for region in context.visible() {
            match self.region_tokens.get_mut(region.name()) {
                Some(peak) => *peak = region.tokens().max(*peak),
                None => drop(self.region_tokens.insert(region.name().to_owned(), region.tokens())),
            }
        }
    }

    fn current_visit(&mut self) -> Option<&mut VisitLedger> {
        self.visits.get_mut(self.visit_count.checked_sub(1)?)
    }
}
