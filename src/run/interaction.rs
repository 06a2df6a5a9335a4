//! A question to a person, and the answer.

use serde::{Deserialize, Serialize};

use crate::document::words;

words! {
    pub enum InteractionKind {
        FreeText = "free_text",
        MultipleChoice = "multiple_choice",
        Confirm = "confirm",
        ToolApproval = "tool_approval",
        EditText = "edit_text",
    }
}

words! {
    pub enum BodyFormat {
        Plain = "plain",
        Markdown = "markdown",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interaction {
    /// Begins with the run's id.
    pub id: String,
    pub kind: InteractionKind,
    pub prompt: String,
    pub options: Vec<String>,
    /// Other text is refused, since it would pass for an approval.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub only_options: bool,
    pub tool_name: Option<String>,
    pub tool_arguments: Option<serde_json::Value>,
    pub required: bool,
    pub stage_name: String,
    pub body: Option<String>,
    pub body_format: BodyFormat,
}

words! {
    /// How long an approval lasts.
    #[derive(Default)]
    pub enum Scope {
        #[default]
        Once = "once",
        Stage = "stage",
        Run = "session" | "run",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Text(String),
    /// An index into the options.
    Choice(usize),
    Approve(Scope),
    Deny {
        feedback: Option<String>,
    },
    /// Nobody is there to ask, or nobody answered in time.
    Absent,
}

impl Interaction {
    pub(super) fn new(kind: InteractionKind, prompt: impl Into<String>) -> Self {
        let options: &[&str] = match kind {
            InteractionKind::Confirm => &["Yes", "No"],
            InteractionKind::ToolApproval => {
                &["Allow once", "Allow for this stage", "Allow for this run", "Deny", "Deny with feedback"]
            }
            _ => &[],
        };
        Self {
            id: String::new(),
            kind,
            prompt: prompt.into(),
            options: options.iter().map(|option| (*option).to_owned()).collect(),
            only_options: false,
            tool_name: None,
            tool_arguments: None,
            required: true,
            stage_name: String::new(),
            body: None,
            body_format: BodyFormat::Plain,
        }
    }

    pub(super) fn showing(self, body: &str, body_format: BodyFormat) -> Self {
        Self { body: Some(body.to_owned()), body_format, ..self }
    }

    /// The flags of `lev respond` that answer this.
    pub fn answered_by(&self) -> &'static str {
        match self.kind {
            InteractionKind::Confirm | InteractionKind::ToolApproval => "--approve (or --deny)",
            InteractionKind::MultipleChoice => "--choice N",
            InteractionKind::FreeText | InteractionKind::EditText => "\"TEXT\"",
        }
    }

    /// `answer` in the form that the run acts on, or why it does not fit this question.
    pub fn accept(&self, answer: Answer) -> Result<Answer, String> {
        use InteractionKind::{Confirm, EditText, FreeText, MultipleChoice, ToolApproval};
        let deny = Answer::Deny { feedback: None };
        match (self.kind, answer) {
            (_, Answer::Choice(index)) if index >= self.options.len() && !self.options.is_empty() => {
                Err(format!("there is no option {index}; they run from 0 to {}", self.options.len() - 1))
            }
            (MultipleChoice, Answer::Choice(index)) if index < self.options.len() => {
                Ok(Answer::Text(self.options[index].clone()))
            }
            (Confirm, Answer::Choice(index)) => Ok(if index == 0 { Answer::Approve(Scope::Once) } else { deny }),
            (ToolApproval, Answer::Choice(index)) => {
                Ok([Scope::Once, Scope::Stage, Scope::Run].get(index).map_or(deny, |scope| Answer::Approve(*scope)))
            }
            (MultipleChoice, Answer::Text(said)) if self.only_options => {
                let meant =
                    self.options.iter().find(|option| same_answer(&option.to_lowercase(), &said.to_lowercase()));
                meant
                    .cloned()
                    .map(Answer::Text)
                    .ok_or_else(|| format!("`{said}` is none of the options: {}", self.options.join(", ")))
            }
            (FreeText | EditText | MultipleChoice, answer @ Answer::Text(_))
            | (Confirm | ToolApproval, answer @ Answer::Approve(_))
            | (_, answer @ (Answer::Deny { .. } | Answer::Absent)) => Ok(answer),
            (kind, _) => Err(format!("this is a {kind} request, which is answered with {}", self.answered_by())),
        }
    }
}

/// Equal but for the kind of dash and the amount of white space.
pub(super) fn same_answer(a: &str, b: &str) -> bool {
    let plain = |answer: &str| {
        answer.replace(['‐', '‑', '‒', '–', '—', '−'], "-").split_whitespace().collect::<Vec<_>>().join(" ")
    };
    plain(a) == plain(b)
}
