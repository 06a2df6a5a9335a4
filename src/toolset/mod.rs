//! The built-in tools as data: names, groups, what the model is told, and the shape of a call.
//!
//! Nothing here runs a tool. Context tools run in `run`; the others in `tool`.

mod call;
mod catalog;

pub use call::{Action, AgentCall, ArtifactRef, Effect, Memo, Question, ReadFile, Split, SplitItem, Submission};
pub use catalog::ToolDef;

use crate::document::words;

words! {
    /// In the order in which they are offered.
    pub enum Tool {
        ReadFile = "read_file",
        ReadFiles = "read_files",
        ListDir = "list_dir",
        WriteFile = "write_file",
        EditFile = "edit_file",
        Shell = "shell" | "bash",
        ContextWrite = "context_write",
        ContextAppend = "context_append",
        ContextRead = "context_read",
        ContextDelete = "context_delete",
        ContextList = "context_list",
        TodoAdd = "todo_add",
        TodoDone = "todo_done",
        TodoNote = "todo_note",
        AskUserText = "ask_user_text",
        AskUserChoice = "ask_user_choice",
        AskUserConfirm = "ask_user_confirm",
        PresentForReview = "present_for_review",
        EditDocument = "edit_document",
        CurrentTime = "current_time",
        SystemInfo = "system_info",
        LocaleInfo = "locale_info",
        EnvironmentInfo = "environment_info",
        WhichCommand = "which_command",
        RuntimeInfo = "runtime_info",
        SubmitOutput = "submit_output",
        FanOut = "fan_out",
        SpawnAgent = "spawn_agent",
        CheckAgent = "check_agent",
        WaitForAgent = "wait_for_agent",
        SendToAgent = "send_to_agent",
        KillAgent = "kill_agent",
    }
}

words! {
    pub enum Group {
        All = "@all",
        Builtin = "@builtin",
        Subagent = "@subagent",
        Scripts = "@scripts",
        Mcp = "@mcp",
    }
}

/// Tools of the format that this version cannot run, with the feature that each belongs to.
pub const UNSUPPORTED: &[(&str, &str)] = &[
    ("context_attach", "attachments"),
    ("context_export", "attachments"),
    ("install_self_tool", "Rhai tools"),
    ("install_global_tool", "Rhai tools"),
    ("install_tool", "Rhai tools"),
];

impl Tool {
    pub fn all() -> impl Iterator<Item = Self> {
        Self::WORDS.iter().filter(|(word, tool)| tool.name() == *word).map(|(_, tool)| *tool)
    }

    /// The tools that end or split a stage are in no group.
    pub fn group(self) -> Option<Group> {
        match self {
            Self::SubmitOutput | Self::FanOut => None,
            _ if self >= Self::SpawnAgent => Some(Group::Subagent),
            _ => Some(Group::Builtin),
        }
    }

    pub fn uses_context(self) -> bool {
        (Self::ContextWrite..=Self::TodoNote).contains(&self)
    }

    /// Whether it needs nothing but the run's own state.
    pub fn stays_in_run(self) -> bool {
        self.uses_context() || matches!(self, Self::RuntimeInfo | Self::SubmitOutput)
    }

    pub fn asks_a_person(self) -> bool {
        (Self::AskUserText..=Self::EditDocument).contains(&self)
    }

    pub fn modifies_files(self) -> bool {
        matches!(self, Self::WriteFile | Self::EditFile)
    }

    pub fn only_reads(self) -> bool {
        matches!(self, Self::ReadFile | Self::ReadFiles | Self::ListDir | Self::ContextRead | Self::ContextList)
            || (Self::CurrentTime..=Self::RuntimeInfo).contains(&self)
    }
}

/// The name that `name` is an alias of, or itself.
pub fn canonical(name: &str) -> &str {
    match name {
        "install_tool" => "install_global_tool",
        _ => Tool::named(name).map_or(name, |tool| tool.name()),
    }
}
