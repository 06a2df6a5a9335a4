//! One item in a region.

use serde::{Deserialize, Serialize};

use crate::json_text::JsonText;
use crate::{is_default, text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub text: JsonText,
    pub tokens: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub key: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub role: Role,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[default]
    Text,
    /// What the caller gave. No limit ever evicts it.
    Input,
    /// Stands for entries that were compacted.
    Summary,
    User,
    Assistant(Turn),
    Result {
        call_id: String,
        tool: String,
        #[serde(default, skip_serializing_if = "is_default")]
        is_error: bool,
    },
    /// A line of a checklist.
    Item {
        id: usize,
        done: bool,
        note: Option<String>,
    },
}

/// What a model's reply holds beside its text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    #[serde(default, skip_serializing_if = "is_default")]
    pub calls: Vec<ToolCall>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub echo: Option<Echo>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// The text of a JSON object.
    pub arguments: JsonText,
    /// The model's arguments were no JSON object; `arguments` holds them under `_raw`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub malformed: bool,
    /// Provider data that came with this call. It goes back under the same rule as [`Echo`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub extra: Option<serde_json::Value>,
}

/// Reasoning and signatures, returned unchanged to the model that issued them and to no other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Echo {
    /// `provider/model`.
    pub issuer: String,
    pub fields: serde_json::Map<String, serde_json::Value>,
}

impl ToolCall {
    pub fn new(id: String, name: String, arguments: &str) -> Self {
        let arguments = match arguments.trim() {
            "" | "null" => "{}",
            given => given,
        };
        let malformed = serde_json::from_str::<serde_json::Map<_, _>>(arguments).is_err();
        let wrapped = malformed.then(|| serde_json::json!({ "_raw": arguments }).to_string());
        Self { id, name, arguments: JsonText::new(wrapped.as_deref().unwrap_or(arguments)), malformed, extra: None }
    }

    pub fn parsed_arguments(&self) -> serde_json::Value {
        serde_json::from_str(&self.arguments.decode()).unwrap_or_default()
    }
}

impl Entry {
    pub fn new(role: Role, content: &str) -> Self {
        let attached = match &role {
            Role::Assistant(turn) => turn.calls.iter().map(|call| text::tokens(&call.arguments.decode())).sum(),
            Role::Item { note, .. } => note.as_deref().map_or(0, text::tokens),
            _ => 0,
        };
        Self { text: JsonText::new(content), tokens: text::tokens(content) + attached, key: None, role }
    }

    pub fn text(content: &str) -> Self {
        Self::new(Role::Text, content)
    }

    pub fn keyed(self, key: Option<String>) -> Self {
        Self { key, ..self }
    }

    /// This entry with other text.
    pub fn with_text(&self, content: &str) -> Self {
        Self::new(self.role.clone(), content).keyed(self.key.clone())
    }

    pub fn calls(&self) -> &[ToolCall] {
        match &self.role {
            Role::Assistant(turn) => &turn.calls,
            _ => &[],
        }
    }

    pub fn is_result(&self) -> bool {
        matches!(self.role, Role::Result { .. })
    }
}
