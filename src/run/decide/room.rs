//! Makes room: summaries of regions that have filled, and eviction when the model's window has.

use super::Draft;
use crate::context::{Entry, Kind, Moment, Region, Role, Strategy};
use crate::model::{Failure, Finish, Reply};
use crate::run::record::*;
use crate::run::request::{self, Window};
use crate::text;

/// How often in a row a server may say that the prompt is too long.
const MAX_OVERFLOWS: usize = 8;

/// A tool result is never cut below this many tokens.
pub(super) const SMALLEST_RESULT: usize = 64;

impl Draft<'_> {
    pub(super) fn summary_due(&self) -> Option<Summary> {
        let due = |region: &Region| {
            let (spec, seen) = (&region.spec, self.state.seen);
            let count = match (spec.kind, spec.strategy) {
                _ if spec.never_summarised || self.state.visit.summarised.contains_key(&spec.name) => 0,
                (Kind::Compacting, _) if region.tokens() > spec.threshold => region.oldest_beyond(0, 0, seen),
                (_, Strategy::Compact { .. }) if region.tokens() > spec.budget - spec.budget / 10 => {
                    region.oldest_beyond(spec.budget / 2, usize::MAX, seen)
                }
                (_, Strategy::Compact { count }) if spec.max_entries.is_some_and(|max| region.len() > max) => {
                    region.oldest_beyond(usize::MAX, region.len().saturating_sub(count.max(2)), seen)
                }
                _ => 0,
            };
            let index = region.first_droppable();
            let is_new = region.entries().skip(index).take(count).any(|entry| entry.role != Role::Summary);
            is_new.then(|| Summary { region: spec.name.clone(), index, count, instructions: None })
        };
        let inherited = self.state.wants_summary.iter().filter_map(|name| self.region(name)).find_map(|region| {
            Some(Summary {
                region: region.name().to_owned(),
                index: region.len().checked_sub(1)?,
                count: 1,
                instructions: None,
            })
        });
        inherited.or_else(|| self.state.context.visible().find_map(due))
    }

    /// `reader` is the stage that will read the summary. One that failed leaves the region as it is.
    pub(super) fn summarised(&mut self, summary: &Summary, reader: usize, result: Result<Reply, Failure>) {
        let Summary { region: ref name, index, count, .. } = *summary;
        let result = result.map_err(|failure| failure.message).and_then(|reply| match reply.text.trim() {
            _ if reply.finish == Finish::Refused => Err("the model refused".to_owned()),
            "" => Err("the summary was empty".to_owned()),
            written => Ok(format!("[Summary of earlier {name}]\n{written}")),
        });
        let is_inherited = self.state.wants_summary.contains(name);
        self.note(Note::Summarised { region: name.clone(), ok: result.is_ok() });
        let written = match result {
            Ok(written) => written,
            Err(why) => {
                if is_inherited {
                    self.edit(name, Region::trim);
                }
                return self.log(format!("region `{name}` was not summarised: {why}"));
            }
        };
        let is_history = |region: &&Region| {
            region.spec.kind == Kind::CompactHistory
                && region.spec.source == *name
                && self.plan.blueprint.stages[reader].shows(region.name())
        };
        if let Some(history) = self.state.context.regions().iter().find(is_history) {
            self.change(history.push_out(&Entry::new(Role::Summary, &written)));
            return self.edit(name, |source| source.drop_range(index, count));
        }
        self.edit(name, |source| {
            let kept =
                source.tokens() - source.entries().skip(index).take(count).map(|entry| entry.tokens).sum::<usize>();
            let fitted = text::cut(&written, source.spec.budget.saturating_sub(kept).max(source.spec.budget / 4));
            [source.overwrite(index, Entry::new(Role::Summary, &fitted))]
                .into_iter()
                .chain(source.drop_range(index + 1, count - 1))
        });
    }

    fn window(&self) -> Window {
        Window::of(self.state, self.plan)
    }

    /// The names of the regions that a full window may take entries from, and that `wanted` picks.
    fn evictable(&self, wanted: impl Fn(&Region) -> bool) -> Vec<String> {
        let may_lose = |region: &&Region| !region.spec.rejects && region.len() > region.first_droppable();
        self.state
            .context
            .visible()
            .filter(may_lose)
            .filter(|region| wanted(region))
            .map(|region| region.name().to_owned())
            .collect()
    }

    /// Evicts until the next request fits the model's window, or says why it cannot.
    pub(super) fn fit_window(&mut self) -> Result<(), String> {
        // A compacting region was let past its budget so that it could be summarised first.
        let compacting = self.state.context.regions().iter().filter(|region| region.spec.kind == Kind::Compacting);
        let trims = compacting.filter_map(|region| region.shed(region.spec.budget, usize::MAX, self.state.seen));
        self.change(trims.collect::<Vec<_>>());

        let Window { size, spent: spent_before, .. } = self.window();
        let full = size - size / 10;
        if spent_before < full {
            return Ok(());
        }
        let is_block = |kind| move |region: &Region| region.spec.kind == kind && !region.spec.is_dialogue();
        let steps = [
            self.evictable(is_block(Kind::Clearable)),
            self.evictable(is_block(Kind::Temporary)),
            self.evictable(|region| region.spec.is_dialogue()),
            self.evictable(is_block(Kind::Compacting)),
        ];
        // A third of what can go goes at once, so that the turns after this one keep their cached start.
        let movable: usize = steps.iter().flatten().filter_map(|name| self.region(name)).map(Region::tokens).sum();
        let target = full - full.saturating_sub(self.window().spent_without(movable)) / 3;
        for name in &steps[0] {
            let seen = self.state.seen;
            if self.window().spent >= full {
                self.edit(name, |region| region.shed(0, 0, seen));
            }
        }
        for names in &steps[1..] {
            if self.window().spent >= full {
                self.drop_oldest(names, target, self.state.seen);
            }
        }
        // What is left has not been read yet. Losing some of it is still better than no reply at all.
        let fits = |window: Window| window.reply_room() >= (size / 32).min(1024);
        if !fits(self.window()) {
            self.cut_largest(&steps.concat(), target);
        }
        let window = self.window();
        if !fits(window) {
            let route = self.plan.model(self.state).route();
            return Err(format!(
                "context window exceeded: the prompt needs about {} tokens with all that can be evicted gone, and {route} takes {size}; \
                 shrink the task or the pinned regions, or use a model with a larger window",
                window.spent
            ));
        }
        if window.spent < spent_before {
            self.log(format!(
                "the context window was full: evicted {} of {spent_before} tokens",
                spent_before - window.spent
            ));
        }
        Ok(())
    }

    /// Drops the oldest entry of each region in turn until `target` tokens are spent.
    fn drop_oldest(&mut self, names: &[String], target: usize, seen: Moment) {
        let mut excess = self.window().excess_over(target);
        let regions: Vec<&Region> = names.iter().filter_map(|name| self.region(name)).collect();
        let droppable: Vec<usize> = regions.iter().map(|region| region.oldest_beyond(0, 0, seen)).collect();
        let mut counts = vec![0; regions.len()];
        for round in 0..droppable.iter().copied().max().unwrap_or(0) {
            for (index, region) in regions.iter().enumerate() {
                if let Some(entry) =
                    region.entry(region.first_droppable() + round).filter(|_| excess > 0 && round < droppable[index])
                {
                    excess = excess.saturating_sub(entry.tokens);
                    counts[index] += 1;
                }
            }
        }
        let drops = regions
            .iter()
            .zip(counts)
            .filter_map(|(region, count)| region.shed(usize::MAX, region.len() - count, seen));
        self.change(drops.collect::<Vec<_>>());
    }

    /// Cuts tool results and plain entries to one size, the largest that brings the prompt down to `target`.
    fn cut_largest(&mut self, names: &[String], target: usize) {
        let excess = self.window().excess_over(target);
        let regions = names.iter().filter_map(|name| self.region(name));
        let entries =
            regions.flat_map(|region| region.entries().enumerate().map(move |(index, entry)| (region, index, entry)));
        let cuttable: Vec<_> = entries.filter(|(_, _, entry)| entry.is_result() || entry.role == Role::Text).collect();
        let saved = |size: usize| cuttable.iter().map(|(_, _, entry)| entry.tokens.saturating_sub(size)).sum::<usize>();
        let mut size = cuttable.iter().map(|(_, _, entry)| entry.tokens).max().unwrap_or(0);
        while size > SMALLEST_RESULT && saved(size) < excess {
            size = (size - size / 16).max(SMALLEST_RESULT);
        }
        let cuts = cuttable.iter().filter(|(_, _, entry)| entry.tokens > size);
        let cuts = cuts.map(|(region, index, entry)| {
            region.overwrite(*index, entry.with_text(&text::cut(&entry.text.decode(), size)))
        });
        self.change(cuts.collect::<Vec<_>>());
    }

    /// After a server refused the prompt as too long: believes the sizes it gave, or else guesses a smaller window.
    pub(super) fn shrink_window(
        &mut self,
        stated: Option<usize>,
        prompt: Option<usize>,
        estimate: usize,
    ) -> Result<(), String> {
        let is_first = self.state.visit.retries(Retry::Overflow) == 0;
        if !self.may_retry(Retry::Overflow, MAX_OVERFLOWS) {
            return Err("context window exceeded, however much was evicted".to_owned());
        }
        let window = self.window();
        let tokens = match stated {
            Some(stated) if stated < window.size || is_first && prompt.is_some() => stated.min(window.size),
            _ => window.size.min(window.spent + request::reply_limit(self.state, self.plan)) * 3 / 4,
        };
        self.note(Note::Window { model: self.state.model_index(), tokens });
        if let Some(reported) = prompt {
            self.note(Note::Measured { estimate, reported });
        }
        self.log(format!(
            "the prompt was too long for {}; keeping to {tokens} tokens",
            self.plan.model(self.state).route()
        ));
        self.fit_window()
    }
}
