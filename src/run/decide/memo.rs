//! The tools with which a model reads and writes its own context.

use super::Draft;
use crate::context::{Change, Entry, Kind, Refusal, Region, Role, STAGE_INSTRUCTIONS, prompt};
use crate::run::ToolOutput;
use crate::text;
use crate::toolset::Memo;

/// What the model is told, and the changes to make.
type Planned = Result<(String, Vec<Change>), ToolOutput>;

impl From<Refusal> for ToolOutput {
    fn from(refusal: Refusal) -> Self {
        Self::error(format!("Nothing was written: {refusal}."))
    }
}

impl Draft<'_> {
    pub(super) fn memo(&mut self, memo: Memo) -> ToolOutput {
        let name = match &memo {
            Memo::ContextList { region: None } => return ToolOutput::ok(self.list_regions()),
            Memo::ContextList { region: Some(region) }
            | Memo::ContextWrite { region, .. }
            | Memo::ContextAppend { region, .. }
            | Memo::ContextRead { region, .. }
            | Memo::ContextDelete { region, .. }
            | Memo::TodoAdd { region, .. }
            | Memo::TodoDone { region, .. }
            | Memo::TodoNote { region, .. } => region.clone(),
        };
        let Some(region) = self.region(&name).filter(|_| name != STAGE_INSTRUCTIONS) else {
            let names: Vec<&str> = self.usable_regions().map(Region::name).collect();
            return ToolOutput::error(format!("There is no region `{name}` to use. The regions: {}", names.join(", ")));
        };
        match plan(region, memo, self.state.seen) {
            Ok((said, changes)) => {
                if !changes.is_empty() {
                    self.touch(&name);
                }
                self.change(changes);
                ToolOutput::ok(said)
            }
            Err(refusal) => refusal,
        }
    }

    fn usable_regions(&self) -> impl Iterator<Item = &Region> {
        self.state.context.regions().iter().filter(|region| region.name() != STAGE_INSTRUCTIONS)
    }

    fn list_regions(&self) -> String {
        let line = |region: &Region| {
            let spec = &region.spec;
            format!(
                "{} ({}): {} entries, {}/{} tokens",
                spec.name,
                spec.kind,
                region.len(),
                region.tokens(),
                spec.budget
            )
        };
        self.usable_regions().map(line).collect::<Vec<_>>().join("\n")
    }
}

fn plan(region: &Region, memo: Memo, seen: u64) -> Planned {
    let (name, is_map) = (region.name(), region.spec.kind == Kind::Hashmap);
    let stored = |changes| Ok((format!("[ok] stored in `{name}`"), changes));
    let said = |text: String| Ok((text, Vec::new()));
    match memo {
        Memo::ContextWrite { key: None, .. } | Memo::ContextAppend { key: None, .. } if is_map => {
            Err(ToolOutput::error(format!("`{name}` is a hashmap, so `key` is required.")))
        }
        Memo::ContextWrite { content, .. } | Memo::ContextAppend { content, .. } if content.trim().is_empty() => {
            Err(ToolOutput::error("`content` is blank. To remove entries, use context_delete."))
        }
        Memo::ContextWrite { content, key: None, .. } => stored(region.rewrite(Entry::text(&content))?),
        Memo::ContextWrite { content, key, .. } => stored(region.put(Entry::text(&content).keyed(key), seen)?),
        Memo::ContextAppend { content, key, .. } if is_map => {
            let earlier = key.as_ref().and_then(|key| region.entry(region.position(key)?));
            let joined = earlier.map_or(content.clone(), |entry| format!("{}\n{content}", entry.text.decode()));
            stored(region.put(Entry::text(&joined).keyed(key), seen)?)
        }
        Memo::ContextAppend { content, key, .. } => stored(region.add(Entry::text(&content).keyed(key), seen)?),
        Memo::ContextRead { key: None, .. } if is_map => said(list_entries(region)),
        Memo::ContextRead { key: None, index: None, .. } => said(match region.spec.kind {
            _ if region.is_empty() => format!("`{name}` is empty."),
            Kind::Checklist => prompt::checklist(region),
            _ => region.entries().map(|entry| prompt::transcribe(entry)).collect::<Vec<_>>().join("\n\n"),
        }),
        Memo::ContextRead { key, index, .. } => said(prompt::transcribe(find(region, key, index)?.1)),
        Memo::ContextList { .. } => said(list_entries(region)),
        Memo::ContextDelete { key: None, index: None, oldest, .. } => {
            let count =
                oldest.ok_or_else(|| ToolOutput::error("Give one of `key`, `index` and `oldest`."))?.min(region.len());
            Ok((format!("[ok] deleted the oldest {count} from `{name}`"), Vec::from_iter(region.drop_range(0, count))))
        }
        Memo::ContextDelete { key, index, .. } => {
            let (index, _) = find(region, key, index)?;
            Ok((format!("[ok] deleted entry {index} from `{name}`"), Vec::from_iter(region.drop_range(index, 1))))
        }
        _ if region.spec.kind != Kind::Checklist => {
            Err(ToolOutput::error(format!("`{name}` is not a checklist region.")))
        }
        Memo::TodoAdd { item, .. } => {
            let id = region.entries().filter_map(|entry| item_id(entry)).max().unwrap_or(0) + 1;
            let entry = Entry::new(Role::Item { id, done: false, note: None }, &item);
            Ok((format!("[ok] added item {id}"), region.add(entry, seen)?))
        }
        Memo::TodoDone { id, .. } => {
            Ok((format!("[ok] item {id} is done"), amend(region, id, |done, _| *done = true)?))
        }
        Memo::TodoNote { id, note, .. } => {
            Ok((format!("[ok] noted on item {id}"), amend(region, id, |_, old| *old = Some(note))?))
        }
    }
}

fn find(region: &Region, key: Option<String>, index: Option<usize>) -> Result<(usize, &Entry), ToolOutput> {
    let found =
        key.as_ref().map_or(index, |key| region.position(key)).and_then(|index| Some((index, &**region.entry(index)?)));
    let wanted = key.map_or_else(|| format!("index {}", index.unwrap_or(0)), |key| format!("key `{key}`"));
    found.ok_or_else(|| ToolOutput::refused("not found", format!("`{}` has no entry with {wanted}.", region.name())))
}

fn list_entries(region: &Region) -> String {
    let line = |(index, entry): (usize, &std::sync::Arc<Entry>)| {
        format!(
            "\n{index}: {}{} tokens",
            entry.key.as_ref().map_or(String::new(), |key| format!("[{key}] ")),
            entry.tokens
        )
    };
    format!("`{}` has {}.", region.name(), text::count(region.len(), "item"))
        + &region.entries().enumerate().map(line).collect::<String>()
}

fn item_id(entry: &Entry) -> Option<usize> {
    match entry.role {
        Role::Item { id, .. } => Some(id),
        _ => None,
    }
}

fn amend(
    region: &Region,
    id: usize,
    change: impl FnOnce(&mut bool, &mut Option<String>),
) -> Result<Vec<Change>, ToolOutput> {
    let found = region.entries().enumerate().find(|(_, entry)| item_id(entry) == Some(id));
    let (index, entry) = found.ok_or_else(|| ToolOutput::error(format!("`{}` has no item {id}.", region.name())))?;
    let mut role = entry.role.clone();
    if let Role::Item { done, note, .. } = &mut role {
        change(done, note);
    }
    Ok(region.replace(index, Entry::new(role, &entry.text.decode()))?)
}
