//! A tool call with its arguments checked and typed.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Group, Tool};

/// A call, sorted by who carries it out.
#[derive(Clone, Debug)]
pub enum Action {
    Effect(Effect),
    Memo(Memo),
    Question(Question),
    RuntimeInfo,
    Submit(Submission),
    Agent(AgentCall),
    Split(Split),
}

/// A call that reaches the machine.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    ReadFile(ReadFile),
    ReadFiles { paths: Vec<String> },
    ListDir { path: Option<String> },
    WriteFile { path: String, content: String, append: Option<bool> },
    EditFile { path: String, old_str: String, new_str: String },
    Shell { command: String },
    CurrentTime {},
    SystemInfo {},
    LocaleInfo {},
    EnvironmentInfo {},
    WhichCommand { command: String },
}

#[derive(Clone, Debug, Deserialize)]
pub struct ReadFile {
    pub path: String,
    pub offset: Option<usize>,
    pub limit: Option<usize>,
    pub pattern: Option<String>,
}

/// A call that reads or writes the run's own context.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Memo {
    ContextWrite { region: String, content: String, key: Option<String> },
    ContextAppend { region: String, content: String, key: Option<String> },
    ContextRead { region: String, key: Option<String>, index: Option<usize> },
    ContextDelete { region: String, key: Option<String>, index: Option<usize>, oldest: Option<usize> },
    ContextList { region: Option<String> },
    TodoAdd { region: String, item: String },
    TodoDone { region: String, id: usize },
    TodoNote { region: String, id: usize, note: String },
}

/// A call that a person answers.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    AskUserText { prompt: String },
    AskUserChoice { prompt: String, options: Vec<String> },
    AskUserConfirm { prompt: String },
    PresentForReview { title: String, markdown: String },
    EditDocument { content: String, prompt: Option<String> },
}

#[derive(Clone, Debug, Deserialize)]
pub struct Submission {
    pub content: String,
    pub artifacts: Option<Vec<ArtifactRef>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
pub enum ArtifactRef {
    Path(String),
    Described {
        path: String,
        name: Option<String>,
        #[serde(rename = "type")]
        mime_type: Option<String>,
    },
}

/// A call that starts or reaches another run.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AgentCall {
    SpawnAgent {
        blueprint: String,
        task: String,
        wait: Option<bool>,
        seed_context: Option<String>,
        parts: Option<Vec<String>>,
        max_child_depth: Option<usize>,
        output_format: Option<String>,
        output_instructions: Option<String>,
    },
    CheckAgent {
        agent_id: String,
    },
    WaitForAgent {
        agent_id: String,
    },
    SendToAgent {
        agent_id: String,
        message: String,
        target_region: Option<String>,
    },
    KillAgent {
        agent_id: String,
    },
}

#[derive(Clone, Debug, Deserialize)]
pub struct Split {
    pub items: Vec<SplitItem>,
    pub agent: Option<String>,
    pub max_workers: Option<usize>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct SplitItem {
    pub id: String,
    pub context: Option<serde_json::Map<String, Value>>,
}

impl Effect {
    pub fn written_bytes(&self) -> usize {
        match self {
            Self::WriteFile { content: text, .. } | Self::EditFile { new_str: text, .. } => text.len(),
            _ => 0,
        }
    }

    /// The file that this call changes.
    pub fn written_path(&self) -> Option<&str> {
        match self {
            Self::WriteFile { path, .. } | Self::EditFile { path, .. } => Some(path),
            _ => None,
        }
    }
}

impl Action {
    /// The error is worded for the model.
    pub fn parse(tool: Tool, arguments: Value) -> Result<Self, String> {
        let invalid = |why: String| format!("invalid arguments for '{tool}': {why}");
        let violations = tool.violations(&arguments);
        if let Some(more) = violations.len().checked_sub(3).filter(|&more| more > 0) {
            return Err(invalid(format!("{}; and {more} more", violations[..3].join("; "))));
        } else if !violations.is_empty() {
            return Err(invalid(violations.join("; ")));
        }
        let tagged = |arguments| json!({ tool.name(): Value::Object(arguments) });
        let Value::Object(arguments) = arguments else { return Err(invalid("expected an object".into())) };
        let action = match tool {
            Tool::RuntimeInfo => Ok(Self::RuntimeInfo),
            Tool::SubmitOutput => serde_json::from_value(arguments.into()).map(Self::Submit),
            _ if tool.asks_a_person() => serde_json::from_value(tagged(arguments)).map(Self::Question),
            Tool::FanOut => serde_json::from_value(arguments.into()).map(Self::Split),
            _ if tool.group() == Some(Group::Subagent) => serde_json::from_value(tagged(arguments)).map(Self::Agent),
            _ if tool.uses_context() => serde_json::from_value(tagged(arguments)).map(Self::Memo),
            _ => serde_json::from_value(tagged(arguments)).map(Self::Effect),
        };
        action.map_err(|error| invalid(error.to_string()))
    }
}
