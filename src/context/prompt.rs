//! Lays a context out as system blocks and messages.
//!
//! The layout depends on the context alone, and an entry added to the conversation changes nothing
//! ahead of it. That is what lets a provider bill each turn's start from its cache.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Context, Entry, Kind, Region, Role, STAGE_INSTRUCTIONS, Turn, Volatility};
use crate::json_text::JsonText;
use crate::text;

/// A growing region is closed off in blocks of this many tokens, so that the closed ones stay cached.
const GROWING_BLOCK_TOKENS: usize = 2048;

#[derive(Clone, Debug)]
pub struct Block {
    pub text: JsonText,
    pub tokens: usize,
    pub volatility: Volatility,
}

impl Block {
    pub fn stable(content: &str) -> Self {
        Self { text: JsonText::new(content), tokens: text::tokens(content), volatility: Volatility::Stable }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Prompt {
    pub system: Vec<Block>,
    /// Begins and ends with a turn that is not the assistant's; each call is followed by its result.
    pub messages: Vec<Arc<Entry>>,
}

impl Prompt {
    /// The visible regions of `context`, after an optional `hint` and before an optional `question`.
    pub fn of(context: &Context, hint: Option<&str>, question: Option<&str>) -> Self {
        let mut regions: Vec<&Region> = context.visible().filter(|region| !region.is_empty()).collect();
        let dialogues: Vec<&Region> = regions.extract_if(.., |region| region.spec.is_dialogue()).collect();
        regions.sort_by_key(|region| (region.spec.volatility, class(region), region.name() == STAGE_INSTRUCTIONS));

        let system = hint.map(Block::stable).into_iter().chain(regions.into_iter().flat_map(blocks)).collect();
        let mut prompt = Self { system, messages: Vec::new() };
        dialogues.into_iter().for_each(|region| prompt.push_dialogue(region));
        question.into_iter().for_each(|question| prompt.push(user(question)));
        prompt.close();
        prompt
    }

    /// One question on its own.
    pub fn single(instructions: &str, question: &str) -> Self {
        Self { system: vec![Block::stable(instructions)], messages: vec![user(question)] }
    }

    /// For a request that offers no tools: past calls and results become plain text.
    pub fn spell_out_calls(&mut self) {
        for message in &mut self.messages {
            if message.is_result() {
                *message = user(&transcribe(message));
            } else if !message.calls().is_empty() {
                *message = Entry::new(Role::Assistant(Turn::default()), &transcribe(message)).into();
            }
        }
    }

    /// For a model that takes no system prompt: the blocks open the first message.
    pub fn fold_system_into_messages(&mut self) {
        let blocks = std::mem::take(&mut self.system);
        if let Some(first) = self.messages.first_mut() {
            let parts = blocks.iter().map(|block| &block.text).chain([&first.text]);
            *first = user(&JsonText::paragraphs("", parts).decode());
        }
    }

    fn push_dialogue(&mut self, region: &Region) {
        let entries: Vec<&Arc<Entry>> = region.entries().collect();
        for turn in entries.chunk_by(|_, next| !matches!(next.role, Role::Assistant(_))) {
            let (opening, rest) = (turn[0], &turn[1..]);
            if !opening.is_result() {
                self.push_with_results(opening, rest);
            }
            // Whatever was written while the tools ran comes after their results.
            rest.iter().filter(|entry| !entry.is_result()).for_each(|entry| self.push(spoken(entry)));
        }
    }

    fn push_with_results(&mut self, opening: &Arc<Entry>, rest: &[&Arc<Entry>]) {
        let asked: HashSet<&str> = opening.calls().iter().map(|call| call.id.as_str()).collect();
        let results = rest.iter().filter(|entry| answered_call(entry).is_some_and(|id| asked.contains(id)));
        match &opening.role {
            Role::Assistant(turn) if results.clone().count() < turn.calls.len() => {
                let answered: HashSet<&str> = results.clone().filter_map(|entry| answered_call(entry)).collect();
                let mut turn = turn.clone();
                turn.calls.retain(|call| answered.contains(call.id.as_str()));
                self.push(Entry { role: Role::Assistant(turn), ..(**opening).clone() }.into());
            }
            _ => self.push(spoken(opening)),
        }
        self.messages.extend(results.map(|entry| Arc::clone(entry)));
    }

    fn push(&mut self, message: Arc<Entry>) {
        if message.calls().is_empty() && message.text.is_blank() {
            return;
        }
        if matches!(message.role, Role::Assistant(_)) {
            self.close();
        }
        self.messages.push(message);
    }

    /// Gives the assistant something to answer. Past turns get the same filler that they had when they were asked for.
    fn close(&mut self) {
        match self.messages.last().map(|message| &message.role) {
            None => self.messages.push(user("Begin.")),
            Some(Role::Assistant(_)) => self.messages.push(user("Continue.")),
            Some(_) => {}
        }
    }
}

fn user(content: &str) -> Arc<Entry> {
    Entry::new(Role::User, content).into()
}

fn answered_call(entry: &Entry) -> Option<&str> {
    match &entry.role {
        Role::Result { call_id, .. } => Some(call_id),
        _ => None,
    }
}

/// Plain text is the user's, unless it opens by naming its speaker.
fn spoken(entry: &Arc<Entry>) -> Arc<Entry> {
    let speakers = [("Assistant: ", Role::Assistant(Turn::default())), ("User: ", Role::User)];
    let named =
        speakers.into_iter().find(|(label, _)| entry.role == Role::Text && entry.text.escaped().starts_with(label));
    named.map_or_else(|| entry.clone(), |(label, role)| Entry::new(role, &entry.text.decode()[label.len()..]).into())
}

/// An entry as plain text, with its calls or the tool it answers spelled out.
pub fn transcribe(entry: &Entry) -> String {
    let content = entry.text.decode();
    match &entry.role {
        Role::Result { tool, .. } => format!("[result of {tool}]\n{content}"),
        Role::Item { id, done, note } => {
            let note = note.as_ref().map_or(String::new(), |note| format!("\n    note: {note}"));
            format!("[{}] {id} {content}{note}", if *done { 'x' } else { ' ' })
        }
        _ => {
            let calls = entry.calls().iter().map(|call| format!("[called {} {}]", call.name, call.arguments.decode()));
            Some(content.into_owned())
                .filter(|said| !said.is_empty())
                .into_iter()
                .chain(calls)
                .collect::<Vec<_>>()
                .join("\n")
        }
    }
}

/// A checklist with its open items first.
pub fn checklist(region: &Region) -> String {
    let is_done = |entry: &&Arc<Entry>| matches!(entry.role, Role::Item { done: true, .. });
    let (done, rest): (Vec<_>, Vec<_>) = region.entries().partition(is_done);
    let header = format!("Checklist ({} open, {} done):", region.open_items().count(), done.len());
    rest.into_iter().chain(done).fold(header, |list, entry| list + "\n" + &transcribe(entry))
}

/// Within one volatility, regions that are kept come before those that are evicted.
fn class(region: &Region) -> u8 {
    match region.spec.kind {
        Kind::Pinned | Kind::CompactHistory => 0,
        Kind::Temporary | Kind::Clearable if region.spec.volatility == Volatility::Rewritten => 2,
        _ => 1,
    }
}

fn blocks(region: &Region) -> Vec<Block> {
    let spec = &region.spec;
    let name = &spec.name;
    let (mut heading, continued) = match spec.kind {
        Kind::Pinned | Kind::CompactHistory | Kind::Checklist => {
            (format!("## {name}\n"), format!("## {name} (continued)\n"))
        }
        _ => (format!("[{name}]:\n"), format!("[{name} continued]:\n")),
    };
    if let Some(description) = spec.description.as_ref().filter(|_| spec.describe_in_prompt) {
        heading += &format!("{description}\n\n");
    }
    let block = |text, tokens| Block { text, tokens, volatility: spec.volatility };
    match spec.kind {
        Kind::Checklist => vec![block(JsonText::new(&(heading + &checklist(region))), region.tokens())],
        Kind::Hashmap => {
            let label = |entry: &Entry| entry.key.as_ref().map_or(String::new(), |key| format!("### [{key}]\n"));
            let values: Vec<_> =
                region.entries().map(|entry| JsonText::paragraphs(&label(entry), [&entry.text])).collect();
            vec![block(JsonText::paragraphs(&heading, &values), region.tokens())]
        }
        _ => {
            let limit = if spec.volatility == Volatility::Grows { GROWING_BLOCK_TOKENS } else { usize::MAX };
            let (mut blocks, mut open, mut tokens) = (Vec::new(), Vec::new(), 0);
            for (index, entry) in region.entries().enumerate() {
                open.push(&entry.text);
                tokens += entry.tokens;
                if tokens >= limit || index + 1 == region.len() {
                    let heading = if blocks.is_empty() { &heading } else { &continued };
                    blocks.push(block(JsonText::paragraphs(heading, open.drain(..)), std::mem::take(&mut tokens)));
                }
            }
            blocks
        }
    }
}
