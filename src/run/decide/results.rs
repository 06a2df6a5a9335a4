//! Where a tool's result goes: into the conversation, or into a region with a pointer in its place.

use std::path::Path;

use super::Draft;
use super::room::SMALLEST_RESULT;
use crate::context::{CONVERSATION, Entry, Role, ToolCall};
use crate::run::ToolOutput;
use crate::run::record::Note;
use crate::text;
use crate::toolset::Tool;

const PREVIEW_CHARS: usize = 160;

impl Draft<'_> {
    pub(super) fn store_result(&mut self, call: &ToolCall, output: ToolOutput) {
        let tool = Tool::named(&call.name);
        let shown = match self.track_files(tool, &output) {
            Some(pointer) => pointer,
            None if output.failed => output.text + &self.region_mistaken_for_file(call),
            None => self.route(call, tool, output.text),
        };
        let calls_to_come = self.state.batch.as_ref().map_or(0, |batch| batch.turn.calls().len() - batch.finished - 1);
        let room = self.region(CONVERSATION).map_or(0, |conversation| conversation.room(self.state.seen));
        let room = room.saturating_sub(calls_to_come * SMALLEST_RESULT).max(SMALLEST_RESULT);
        // A command's verdict is at the end of its output.
        let fitted = if tool == Some(Tool::Shell) { text::cut_middle(&shown, room) } else { text::cut(&shown, room) };
        let role = Role::Result { call_id: call.id.clone(), tool: call.name.clone(), is_error: output.failed };
        self.converse(Entry::new(role, &fitted));
    }

    pub(super) fn touch(&mut self, region: &str) {
        if !self.state.visit.touched.contains(region) {
            self.note(Note::Touched(region.to_owned()));
        }
    }

    /// What the conversation gets of a result that `tool_routing` may send elsewhere.
    fn route(&mut self, call: &ToolCall, tool: Option<Tool>, result: String) -> String {
        let Some(routing) = &self.stage().tool_routing else { return result };
        let result = match routing.caps.get(&call.name).copied().or(routing.max_result_tokens) {
            Some(cap) if text::tokens(&result) > cap => {
                format!("{}\n[...truncated]", text::head(&result, cap * text::BYTES_PER_TOKEN))
            }
            _ => result,
        };
        // A pointer would defeat these: they read a region out, or carry a person's words.
        let speaks_to_model =
            tool.is_some_and(|tool| tool.uses_context() || tool.asks_a_person() || tool.group().is_none());
        let name = match routing.regions.get(&call.name) {
            None if speaks_to_model => return result,
            _ if !routing.keep_results && self.region("scratch").is_some() => "scratch",
            named => named.unwrap_or(&routing.default_region),
        };
        let Some(region) = self.region(name).filter(|region| name != CONVERSATION && !region.hidden) else {
            return result;
        };
        let (room, tokens) = (region.room(self.state.seen), text::tokens(&result));
        let added = region.add(Entry::text(&text::cut(&result, room)), self.state.seen);
        let Some(changes) = added.ok().filter(|_| tokens <= room || room > 100) else {
            return format!("[Region `{name}` is full, so the output is here.]\n{result}");
        };
        self.change(changes);
        self.touch(name);
        let extent = if tokens <= room {
            format!("{tokens} tokens, whole")
        } else {
            format!("cut to {room} of {tokens} tokens")
        };
        format!("[Output stored in region `{name}` ({extent}). It begins: {}]", text::one_line(&result, PREVIEW_CHARS))
    }

    /// Keeps the tracked copies current. Returns what stands for the result, if all its files are in view there.
    fn track_files(&mut self, tool: Option<Tool>, output: &ToolOutput) -> Option<String> {
        let tracking = self.plan.blueprint.file_tracking.as_ref().filter(|_| !output.files.is_empty())?;
        let (name, is_write) = (&tracking.region, tool.is_some_and(Tool::modifies_files));
        let mut pointers = Vec::new();
        let files: Vec<(String, &String)> =
            output.files.iter().map(|(path, content)| (self.plain_path(path), content)).collect();
        for (path, content) in &files {
            let region = self.region(name)?;
            let stale = region.position(path);
            if is_write && !tracking.writes && stale.is_none() {
                continue;
            }
            let kept = text::cut(content, tracking.max_file_tokens.unwrap_or(usize::MAX));
            // An earlier result of this reply may point at what would be dropped.
            let changes = region.put(Entry::text(&kept).keyed(Some(path.clone())), self.state.seen).ok();
            let changes = changes.filter(|changes| !region.drops_unread(changes, self.state.seen));
            self.change(
                changes.unwrap_or_else(|| stale.and_then(|index| region.drop_range(index, 1)).into_iter().collect()),
            );
            self.touch(name);
            let extent = if kept.len() < content.len() { ", cut" } else { "" };
            pointers.push(format!("[{path} is in region `{name}` ({} tokens{extent}).]", text::tokens(&kept)));
        }
        let region = self.region(name).filter(|region| !region.hidden)?;
        let all_in_view = files.iter().all(|(path, _)| region.position(path).is_some());
        let receipt = is_write.then(|| output.text.clone());
        all_in_view.then(|| receipt.into_iter().chain(pointers).collect::<Vec<_>>().join("\n"))
    }

    /// One spelling for a file however the model writes it: from the workdir, without `.` and `..`.
    pub(super) fn plain_path(&self, path: &str) -> String {
        let workdir = Path::new(&self.state.start.workdir);
        let folded = text::fold_path(&workdir.join(path));
        folded.strip_prefix(workdir).unwrap_or(&folded).to_string_lossy().into_owned()
    }

    fn region_mistaken_for_file(&self, call: &ToolCall) -> String {
        let arguments = call.parsed_arguments();
        let name = arguments["path"]
            .as_str()
            .and_then(|path| path.rsplit('/').next())
            .filter(|name| self.region(name).is_some());
        name.map_or(String::new(), |name| format!("\n`{name}` is a region of your context, not a file."))
    }
}
