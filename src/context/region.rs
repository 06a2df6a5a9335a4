//! One region, and the changes that keep it within its limits.
//!
//! Every write is checked before anything is dropped for it. Methods that drop take `seen`, the
//! moment of the model's last reply: what was written since has not been read yet, and stays.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{CONVERSATION, Change, Entry, Moment, Role};
use crate::document::words;
use crate::{is_default, text};

words! {
    #[derive(Default)]
    pub enum Kind {
        #[default]
        Temporary = "temporary",
        Pinned = "pinned",
        SlidingWindow = "sliding_window",
        Compacting = "compacting",
        Clearable = "clearable",
        CompactHistory = "compact_history",
        Checklist = "checklist",
        Hashmap = "hashmap" | "hash_map",
        Custom = "custom",
    }
}

impl Kind {
    /// Whether the region outlasts edge transforms and a full window.
    pub fn is_fixed(self) -> bool {
        matches!(self, Self::Pinned | Self::Hashmap | Self::CompactHistory)
    }
}

words! {
    /// How often a region changes. Prompts put the calmest first, to keep the provider's cache.
    #[derive(Default)]
    pub enum Volatility {
        Stable = "stable",
        Grows = "grows",
        #[default]
        Rewritten = "rewritten",
    }
}

/// How a sliding window sheds entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Strategy {
    /// Down to two thirds at once, so that the prompt's start stays the same for many turns.
    #[default]
    Block,
    PerItem,
    Bulk {
        overflow: usize,
    },
    Compact {
        count: usize,
    },
}

/// A region's rules, with every percentage resolved.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RegionSpec {
    pub name: String,
    pub kind: Kind,
    pub budget: usize,
    #[serde(skip_serializing_if = "is_default")]
    pub max_entries: Option<usize>,
    #[serde(skip_serializing_if = "is_default")]
    pub strategy: Strategy,
    /// The size at which a compacting region is summarised.
    #[serde(skip_serializing_if = "is_default")]
    pub threshold: usize,
    /// The region whose summaries a history collects.
    #[serde(skip_serializing_if = "is_default")]
    pub source: String,
    /// A write that does not fit fails rather than dropping anything.
    #[serde(skip_serializing_if = "is_default")]
    pub rejects: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub never_summarised: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub volatility: Volatility,
    #[serde(skip_serializing_if = "is_default")]
    pub description: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub describe_in_prompt: bool,
}

impl RegionSpec {
    /// Whether the entries are sent as messages rather than as a block of the system prompt.
    pub fn is_dialogue(&self) -> bool {
        self.kind == Kind::SlidingWindow || self.name == CONVERSATION
    }

    fn drops_entries(&self) -> bool {
        !self.rejects && !matches!(self.kind, Kind::Pinned | Kind::CompactHistory | Kind::Checklist)
    }
}

/// Why a write was not made.
#[derive(Debug, PartialEq)]
pub enum Refusal {
    NoRoom { region: String, needed: usize, room: usize, budget: usize },
    NoSlot { region: String, max_entries: usize },
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRoom { region, needed, room, budget } => {
                write!(f, "region `{region}` has room for {room} of its {budget} tokens, and this needs {needed}")
            }
            Self::NoSlot { region, max_entries } => write!(f, "region `{region}` is full at {max_entries} entries"),
        }
    }
}

#[derive(Clone, Debug)]
struct Slot {
    entry: Arc<Entry>,
    written: Moment,
}

#[derive(Clone, Debug)]
pub struct Region {
    pub spec: RegionSpec,
    pub hidden: bool,
    slots: VecDeque<Slot>,
    tokens: usize,
}

impl Region {
    pub(super) fn new(spec: RegionSpec) -> Self {
        Self { spec, hidden: false, slots: VecDeque::new(), tokens: 0 }
    }

    pub fn name(&self) -> &str {
        &self.spec.name
    }

    pub fn tokens(&self) -> usize {
        self.tokens
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = &Arc<Entry>> + ExactSizeIterator + Clone {
        self.slots.iter().map(|slot| &slot.entry)
    }

    pub fn entry(&self, index: usize) -> Option<&Arc<Entry>> {
        self.slots.get(index).map(|slot| &slot.entry)
    }

    pub fn position(&self, key: &str) -> Option<usize> {
        self.entries().rposition(|entry| entry.key.as_deref() == Some(key))
    }

    pub fn open_items(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.entries().filter(|entry| matches!(entry.role, Role::Item { done: false, .. }))
    }

    pub(super) fn push(&mut self, entry: Arc<Entry>, written: Moment) {
        self.tokens += entry.tokens;
        self.slots.push_back(Slot { entry, written });
    }

    pub(super) fn set(&mut self, index: usize, entry: Arc<Entry>, written: Moment) {
        let Some(slot) = self.slots.get_mut(index) else { return };
        self.tokens = self.tokens - slot.entry.tokens + entry.tokens;
        slot.entry = entry;
        // Elsewhere age is position.
        if self.spec.kind == Kind::Hashmap {
            slot.written = written;
        }
    }

    pub(super) fn splice(&mut self, index: usize, range: Range<usize>, text: &str, tokens: usize, written: Moment) {
        let Some(old) = self.entry(index).cloned() else { return };
        let content = old.text.decode();
        let (Some(before), Some(after)) = (content.get(..range.start), content.get(range.end..)) else { return };
        self.set(index, Entry { tokens, ..old.with_text(&[before, text, after].concat()) }.into(), written);
    }

    pub(super) fn remove(&mut self, index: usize, count: usize) {
        let range = index.min(self.len())..index.saturating_add(count).min(self.len());
        self.tokens -= self.slots.drain(range).map(|slot| slot.entry.tokens).sum::<usize>();
    }

    /// The index of the oldest entry that is not the caller's input.
    pub fn first_droppable(&self) -> usize {
        usize::from(self.entry(0).is_some_and(|entry| entry.role == Role::Input))
    }

    /// Whether `changes` would drop an entry that the model has not read.
    pub fn drops_unread(&self, changes: &[Change], seen: Moment) -> bool {
        changes.iter().any(|change| match change {
            Change::Drop { index, count, .. } => {
                self.slots.iter().skip(*index).take(*count).any(|slot| slot.written > seen)
            }
            _ => false,
        })
    }

    /// The largest entry that could be added now.
    pub fn room(&self, seen: Moment) -> usize {
        let kept = match self.spec.kind {
            _ if !self.spec.drops_entries() => self.tokens,
            Kind::Hashmap => 0,
            _ => {
                let unread = self.slots.range(self.first_droppable()..).rev().take_while(|slot| slot.written > seen);
                self.slots.range(..self.first_droppable()).chain(unread).map(|slot| slot.entry.tokens).sum()
            }
        };
        self.spec.budget.saturating_sub(kept)
    }

    /// Adds `entry`, dropping older ones as the region's kind allows.
    pub fn add(&self, entry: Entry, seen: Moment) -> Result<Vec<Change>, Refusal> {
        self.check_room(entry.tokens, self.room(seen))?;
        match self.spec.max_entries {
            Some(max_entries) if self.spec.rejects && self.len() >= max_entries => {
                Err(Refusal::NoSlot { region: self.spec.name.clone(), max_entries })
            }
            _ => Ok(self.force(entry, seen)),
        }
    }

    /// Adds what the run cannot do without, past the budget if dropping does not make room.
    pub fn force(&self, entry: Entry, seen: Moment) -> Vec<Change> {
        let mut changes = match self.spec.kind {
            _ if !self.spec.drops_entries() => Vec::new(),
            // It is summarised before the next model call, and only then trimmed.
            Kind::Compacting => Vec::new(),
            Kind::Hashmap => self.evict_keys(self.tokens + entry.tokens, self.len() + 1, None),
            _ => self.make_room(entry.tokens, seen).into_iter().collect(),
        };
        changes.push(self.append(entry));
        changes
    }

    /// Puts `entry` in place of the one at `index`.
    pub fn replace(&self, index: usize, entry: Entry) -> Result<Vec<Change>, Refusal> {
        let others = self.tokens - self.entry(index).map_or(0, |old| old.tokens);
        let evicts = self.spec.kind == Kind::Hashmap && !self.spec.rejects;
        self.check_room(entry.tokens, self.spec.budget.saturating_sub(if evicts { 0 } else { others }))?;
        let evictions =
            if evicts { self.evict_keys(others + entry.tokens, self.len(), Some(index)) } else { Vec::new() };
        Ok([self.overwrite(index, entry)].into_iter().chain(evictions).collect())
    }

    /// Replaces the entry that has `entry`'s key, or adds it.
    pub fn put(&self, entry: Entry, seen: Moment) -> Result<Vec<Change>, Refusal> {
        match entry.key.as_deref().and_then(|key| self.position(key)) {
            Some(index) => self.replace(index, entry),
            None => self.add(entry, seen),
        }
    }

    /// Makes `entry` the only one.
    pub fn rewrite(&self, entry: Entry) -> Result<Vec<Change>, Refusal> {
        self.check_room(entry.tokens, self.spec.budget)?;
        Ok(self.clear().into_iter().chain([self.append(entry)]).collect())
    }

    /// Makes as much of `content` as fits the only entry.
    pub fn rewrite_cut(&self, content: &str) -> Vec<Change> {
        self.rewrite(Entry::text(&text::cut(content, self.spec.budget))).unwrap_or_default()
    }

    /// Adds `entry` to a region of any kind at the cost of its oldest entries, cut if it is larger than the budget.
    pub fn push_out(&self, entry: &Entry) -> Vec<Change> {
        let entry = entry.with_text(&text::cut(&entry.text.decode(), self.spec.budget));
        let dropped = self.shed(self.spec.budget.saturating_sub(entry.tokens), usize::MAX, Moment::MAX);
        dropped.into_iter().chain([self.append(entry)]).collect()
    }

    /// Brings a region that is over its budget within it: the oldest entries go, and a last one too large is cut.
    pub fn trim(&self) -> Vec<Change> {
        match self.entries().next_back() {
            Some(last) if last.tokens > self.spec.budget && !self.spec.is_dialogue() => {
                self.rewrite(last.with_text(&text::cut(&last.text.decode(), self.spec.budget))).unwrap_or_default()
            }
            _ => self.shed(self.spec.budget, usize::MAX, Moment::MAX).into_iter().collect(),
        }
    }

    pub fn clear(&self) -> Option<Change> {
        self.drop_range(0, self.len())
    }

    pub fn drop_range(&self, index: usize, count: usize) -> Option<Change> {
        (count > 0).then(|| Change::Drop { region: self.spec.name.clone(), index, count })
    }

    /// Only what differs is stored, or a tracked file that keeps growing would be stored whole each time.
    pub fn overwrite(&self, index: usize, entry: Entry) -> Change {
        let region = self.spec.name.clone();
        let Some(old) = self.entry(index).filter(|old| old.role == entry.role && old.key == entry.key) else {
            return Change::Replace { region, index, entry: entry.into() };
        };
        let (old, new) = (old.text.decode(), entry.text.decode());
        let start = new.floor_char_boundary(old.bytes().zip(new.bytes()).take_while(|(a, b)| a == b).count());
        let same_end = old[start..].bytes().rev().zip(new[start..].bytes().rev()).take_while(|(a, b)| a == b).count();
        let new_end = new.ceil_char_boundary(new.len() - same_end);
        let end = old.len() - (new.len() - new_end);
        Change::Splice { region, index, start, end, text: new[start..new_end].to_owned(), tokens: entry.tokens }
    }

    fn append(&self, entry: Entry) -> Change {
        Change::Add { region: self.spec.name.clone(), entry: entry.into() }
    }

    /// Drops the oldest entries until at most `tokens` and `entries` are left.
    pub fn shed(&self, tokens: usize, entries: usize, seen: Moment) -> Option<Change> {
        self.drop_range(self.first_droppable(), self.oldest_beyond(tokens, entries, seen))
    }

    /// How many of the oldest entries stand between the region and those limits. A call takes its results along.
    pub fn oldest_beyond(&self, tokens: usize, entries: usize, seen: Moment) -> usize {
        let mut left = self.tokens;
        let mut count = 0;
        for slot in self.slots.range(self.first_droppable()..) {
            let over = left > tokens || self.len() - count > entries;
            let orphaned = count > 0 && slot.entry.is_result();
            if !(orphaned || over && slot.written <= seen) {
                break;
            }
            left -= slot.entry.tokens;
            count += 1;
        }
        count
    }

    fn make_room(&self, incoming: usize, seen: Moment) -> Option<Change> {
        let (budget, max_entries) = (self.spec.budget, self.spec.max_entries.unwrap_or(usize::MAX));
        let slack = match self.spec.strategy {
            Strategy::Block | Strategy::PerItem => 0,
            Strategy::Bulk { overflow } => overflow,
            Strategy::Compact { count } => 2 * count,
        };
        let too_large = self.tokens + incoming > budget;
        let too_many = self.len() >= max_entries.saturating_add(slack);
        let target = |limit: usize, in_blocks: bool| {
            if in_blocks && self.spec.is_dialogue() { limit - limit / 3 } else { limit }
        };
        // The other strategies say how to shed by count. By size, only `per_item` asks for the least.
        let tokens = if too_large {
            target(budget, self.spec.strategy != Strategy::PerItem).saturating_sub(incoming)
        } else {
            usize::MAX
        };
        let entries = if too_many {
            target(max_entries, self.spec.strategy == Strategy::Block).saturating_sub(1)
        } else {
            usize::MAX
        };
        self.shed(tokens, entries, seen)
    }

    /// Drops the least recently written keys until a map of `tokens` and `entries` is within its limits.
    fn evict_keys(&self, mut tokens: usize, entries: usize, keep: Option<usize>) -> Vec<Change> {
        let max_entries = self.spec.max_entries.unwrap_or(usize::MAX);
        let mut oldest_first: Vec<usize> = (0..self.len()).filter(|&index| Some(index) != keep).collect();
        oldest_first.sort_by_key(|&index| self.slots[index].written);
        let mut evicted = Vec::new();
        for index in oldest_first {
            if tokens <= self.spec.budget && entries - evicted.len() <= max_entries {
                break;
            }
            tokens -= self.slots[index].entry.tokens;
            evicted.push(index);
        }
        // From the back, so that each index still holds when its turn comes.
        evicted.sort_unstable();
        evicted.into_iter().rev().filter_map(|index| self.drop_range(index, 1)).collect()
    }

    fn check_room(&self, needed: usize, room: usize) -> Result<(), Refusal> {
        if needed <= room {
            return Ok(());
        }
        Err(Refusal::NoRoom { region: self.spec.name.clone(), needed, room, budget: self.spec.budget })
    }
}

#[cfg(test)]
mod tests {
    use super::super::Context;
    use super::*;

    const ALL_SEEN: Moment = Moment::MAX;

    fn context(spec: RegionSpec) -> Context {
        let mut context = Context::default();
        context.apply(&Change::Define(Box::new(RegionSpec { name: "r".into(), ..spec })));
        context
    }

    fn put(context: &mut Context, key: Option<&str>, content: &str) -> Result<(), Refusal> {
        let changes = context.regions()[0].put(Entry::text(content).keyed(key.map(str::to_owned)), ALL_SEEN)?;
        changes.iter().for_each(|change| context.apply(change));
        Ok(())
    }

    fn texts(context: &Context) -> Vec<String> {
        context.regions()[0].entries().map(|entry| entry.text.decode().into_owned()).collect()
    }

    #[test]
    fn each_strategy_sheds_at_its_own_point() {
        #[track_caller]
        fn check(strategy: Strategy, sizes: &[usize]) {
            let spec = RegionSpec { kind: Kind::SlidingWindow, budget: 99, max_entries: Some(6), ..Default::default() };
            let mut context = context(RegionSpec { strategy, ..spec });
            let mut grow = |_| put(&mut context, None, "x").map(|()| context.regions()[0].len()).unwrap();
            assert_eq!((0..12).map(&mut grow).skip(5).collect::<Vec<_>>(), sizes);
        }
        check(Strategy::Block, &[6, 4, 5, 6, 4, 5, 6]);
        check(Strategy::PerItem, &[6; 7]);
        check(Strategy::Bulk { overflow: 2 }, &[6, 7, 8, 6, 7, 8, 6]);
        check(Strategy::Compact { count: 2 }, &[6, 7, 8, 9, 10, 6, 7]);
    }

    #[test]
    fn a_map_drops_the_key_written_longest_ago() {
        let mut map =
            context(RegionSpec { kind: Kind::Hashmap, budget: 99, max_entries: Some(2), ..Default::default() });
        for (key, value) in [("a", "1"), ("b", "2"), ("a", "3"), ("c", "4")] {
            put(&mut map, Some(key), value).unwrap();
        }
        assert_eq!(texts(&map), ["3", "4"]);
    }

    #[test]
    fn limits_hold_and_only_dropping_kinds_drop() {
        for seed in 0..400 {
            let mut random = fastrand::Rng::with_seed(seed);
            let kinds = [Kind::Pinned, Kind::Temporary, Kind::SlidingWindow, Kind::Hashmap, Kind::Checklist];
            let kind = random.choice(kinds).unwrap();
            let max_entries = matches!(kind, Kind::SlidingWindow | Kind::Hashmap).then(|| random.usize(1..6));
            let spec = RegionSpec { kind, max_entries, budget: 30, rejects: random.bool(), ..Default::default() };
            let mut context = context(spec.clone());
            for _ in 0..40 {
                let before = context.regions()[0].len();
                let content: String =
                    (0..random.usize(1..50)).filter_map(|_| random.choice(['x', '語', '誤', '\n'])).collect();
                let key = random.choice([None, Some("a"), Some("b"), Some("c")]).unwrap();
                let written = put(&mut context, key, &content).is_ok();
                let region = &context.regions()[0];
                assert!(region.tokens() <= 30 && region.len() <= max_entries.unwrap_or(99), "seed {seed}");
                assert_eq!(region.tokens(), region.entries().map(|entry| entry.tokens).sum::<usize>(), "seed {seed}");
                assert!(!written || texts(&context).contains(&content), "seed {seed}");
                assert!(written && spec.drops_entries() || region.len() >= before, "seed {seed}");
            }
        }
    }
}
