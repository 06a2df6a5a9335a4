//! What the model is told about each tool, and the check of its arguments against the same table.

use serde_json::{Map, Value, json};

use super::Tool;
use crate::text;

/// A tool as a request offers it.
#[derive(Clone, Debug)]
pub struct ToolDef {
    pub name: &'static str,
    pub description: String,
    /// A JSON Schema, serialised once.
    pub parameters: Box<serde_json::value::RawValue>,
}

impl ToolDef {
    pub fn tokens(&self) -> usize {
        text::tokens(self.name) + text::tokens(&self.description) + text::tokens(self.parameters.get())
    }
}

#[derive(Clone, Copy)]
enum Shape {
    Text,
    Flag,
    Count,
    Texts,
    Artifacts,
    Items,
}

struct Parameter {
    name: &'static str,
    shape: Shape,
    required: bool,
    help: &'static str,
}

const fn required(name: &'static str, shape: Shape, help: &'static str) -> Parameter {
    Parameter { name, shape, required: true, help }
}

const fn optional(name: &'static str, shape: Shape, help: &'static str) -> Parameter {
    Parameter { name, shape, required: false, help }
}

/// Every word here is paid for on every call, so a parameter is described only where its name is not enough.
fn describe(tool: Tool) -> (&'static str, Vec<Parameter>) {
    use Shape::{Artifacts, Count, Flag, Items, Text, Texts};
    let text = |name| required(name, Text, "");
    let key = || optional("key", Text, "");
    let index = || optional("index", Count, "0 is the oldest entry");
    match tool {
        Tool::ReadFile => (
            "Read a text file. Paths are relative to the working directory.",
            vec![
                text("path"),
                optional("offset", Count, "First line, from 1"),
                optional("limit", Count, "Most lines to return"),
                optional("pattern", Text, "Regex: return only matching lines, numbered and counted"),
            ],
        ),
        Tool::ReadFiles => ("Read several text files at once.", vec![required("paths", Texts, "")]),
        Tool::ListDir => ("List one directory, with file sizes.", vec![optional("path", Text, "Default: .")]),
        Tool::WriteFile => (
            "Create or replace a file, making parent directories. Write a long file in parts with append.",
            vec![text("path"), text("content"), optional("append", Flag, "")],
        ),
        Tool::EditFile => (
            "Replace old_str with new_str in a file. old_str must occur exactly once.",
            vec![text("path"), text("old_str"), text("new_str")],
        ),
        Tool::Shell => (
            "Run a command in a fresh shell in the working directory. It has no stdin, and background jobs end with it.",
            vec![text("command")],
        ),
        Tool::ContextWrite => (
            "Replace a context region's content; with key, only that entry.",
            vec![text("region"), text("content"), key()],
        ),
        Tool::ContextAppend => ("Add an entry to a context region.", vec![text("region"), text("content"), key()]),
        Tool::ContextRead => ("Read a context region, or one entry of it.", vec![text("region"), key(), index()]),
        Tool::ContextDelete => (
            "Delete entries from a context region by key, index or age.",
            vec![text("region"), key(), index(), optional("oldest", Count, "This many of the oldest")],
        ),
        Tool::ContextList => ("List the context regions, or the entries of one.", vec![optional("region", Text, "")]),
        Tool::TodoAdd => ("Add an item to a checklist region.", vec![text("region"), text("item")]),
        Tool::TodoDone => ("Tick off a checklist item.", vec![text("region"), required("id", Count, "")]),
        Tool::TodoNote => (
            "Set the note on a checklist item, leaving it open.",
            vec![text("region"), required("id", Count, ""), text("note")],
        ),
        Tool::AskUserText => ("Ask the user a question and wait for the answer.", vec![text("prompt")]),
        Tool::AskUserChoice => {
            ("Ask the user to pick one of two or more options.", vec![text("prompt"), required("options", Texts, "")])
        }
        Tool::AskUserConfirm => ("Ask the user a yes-or-no question.", vec![text("prompt")]),
        Tool::PresentForReview => {
            ("Show the user a document and wait for feedback.", vec![text("title"), text("markdown")])
        }
        Tool::EditDocument => {
            ("Let the user edit a text, and get the result.", vec![text("content"), optional("prompt", Text, "")])
        }
        Tool::CurrentTime => ("The date, time and time zone.", vec![]),
        Tool::SystemInfo => ("The operating system, processor count and free disk space.", vec![]),
        Tool::LocaleInfo => ("The user's language and region.", vec![]),
        Tool::EnvironmentInfo => ("Standard directories and environment variables.", vec![]),
        Tool::WhichCommand => ("Find a program on PATH without running it.", vec![text("command")]),
        Tool::RuntimeInfo => ("This run's stage, model, remaining turns and context space.", vec![]),
        Tool::FanOut => (
            "Run one worker for each item, wait for all, and get their answers. Workers see only their own item.",
            vec![
                required("items", Items, ""),
                optional("agent", Text, "An installed agent, if the stage names no worker"),
                optional("max_workers", Count, ""),
            ],
        ),
        Tool::SpawnAgent => (
            "Start an installed agent on a task, in this working directory. It sees none of your context.",
            vec![
                required("blueprint", Text, "The agent's name"),
                text("task"),
                optional("wait", Flag, "Return its answer instead of its id"),
                optional("seed_context", Text, "Background, added to the task"),
                optional("max_child_depth", Count, ""),
                optional("output_format", Text, ""),
                optional("output_instructions", Text, ""),
            ],
        ),
        Tool::CheckAgent => ("A sub-agent's status now, and its answer if it has ended.", vec![text("agent_id")]),
        Tool::WaitForAgent => ("Wait for a sub-agent to end, and get its answer.", vec![text("agent_id")]),
        Tool::SendToAgent => (
            "Send a message to a running sub-agent.",
            vec![text("agent_id"), text("message"), optional("target_region", Text, "")],
        ),
        Tool::KillAgent => ("Cancel a sub-agent and all that it started.", vec![text("agent_id")]),
        Tool::SubmitOutput => (
            "Hand in the run's final answer. The caller gets this content and nothing else you have said.",
            vec![text("content"), optional("artifacts", Artifacts, "Files to hand back with it")],
        ),
    }
}

impl Shape {
    fn schema(self) -> Value {
        let string = json!({ "type": "string" });
        match self {
            Self::Text => string,
            Self::Flag => json!({ "type": "boolean" }),
            Self::Count => json!({ "type": "integer" }),
            Self::Texts => json!({ "type": "array", "items": string }),
            Self::Items => {
                let properties = json!({ "id": string, "context": { "type": "object", "description": "All that the worker needs" } });
                json!({ "type": "array", "items": { "type": "object", "properties": properties, "required": ["id", "context"] } })
            }
            Self::Artifacts => {
                let properties = json!({ "path": string, "name": string, "type": string });
                json!({ "type": "array", "items": { "type": "object", "properties": properties, "required": ["path"] } })
            }
        }
    }

    /// What `value` should have been, if it is not.
    fn mismatch(self, value: &Value) -> Option<&'static str> {
        let each = |fits: fn(&Value) -> bool| value.as_array().is_some_and(|items| items.iter().all(fits));
        let (fits, wanted) = match self {
            Self::Text => (value.is_string(), "a string"),
            Self::Flag => (value.is_boolean(), "true or false"),
            Self::Count => (value.is_u64(), "a whole number, 0 or more"),
            Self::Items => (
                each(|item| item["id"].is_string() && (item["context"].is_object() || item["context"].is_null())),
                "an array of {id: string, context: object}",
            ),
            Self::Texts => (each(Value::is_string), "an array of strings"),
            Self::Artifacts => {
                (each(|item| item.is_string() || item["path"].is_string()), "an array of {path, name, type}")
            }
        };
        (!fits).then_some(wanted)
    }
}

impl Tool {
    pub fn definition(self) -> ToolDef {
        let (description, parameters) = describe(self);
        let property = |parameter: &Parameter| {
            let mut schema = parameter.shape.schema();
            if !parameter.help.is_empty() {
                schema["description"] = parameter.help.into();
            }
            (parameter.name.to_owned(), schema)
        };
        let properties: Map<_, _> = parameters.iter().map(property).collect();
        let names: Vec<_> = parameters.iter().filter(|each| each.required).map(|each| each.name).collect();
        let schema = json!({ "type": "object", "properties": properties, "required": names });
        let parameters = serde_json::value::to_raw_value(&schema).expect("a value is JSON");
        ToolDef { name: self.name(), description: description.to_owned(), parameters }
    }

    /// Each way in which `arguments` miss this tool's parameters, by JSON pointer. Null counts as absent.
    pub(super) fn violations(self, arguments: &Value) -> Vec<String> {
        let violation = |parameter: Parameter| match &arguments[parameter.name] {
            Value::Null => parameter.required.then(|| format!("/{}: is required", parameter.name)),
            given => parameter.shape.mismatch(given).map(|wanted| format!("/{}: expected {wanted}", parameter.name)),
        };
        describe(self).1.into_iter().filter_map(violation).collect()
    }
}
