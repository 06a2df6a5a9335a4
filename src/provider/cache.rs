//! Cache marks, for the providers that cache only what is marked.

use serde::Serialize;

use super::codec::Outgoing;
use crate::context::{Role, Volatility};
use crate::json_text::JsonText;
use crate::model::Request;

#[derive(Clone, Copy, Serialize)]
pub struct CacheControl {
    r#type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    ttl: Option<&'static str>,
}

/// Where a prompt is marked for a cache that has to be asked for. There are at most four marks.
pub struct CacheMarks {
    system: [Option<usize>; 2],
    messages: [Option<usize>; 2],
    control: CacheControl,
}

impl CacheMarks {
    /// Shorter prefixes are not cached.
    const SHORTEST_PREFIX: usize = 1024;

    pub fn new(outgoing: &Outgoing) -> Self {
        let Request { prompt, tools, cache_messages, .. } = outgoing.request;
        let tool_tokens: usize = tools.iter().map(|tool| tool.tokens()).sum();
        let after = |blocks: usize| {
            let tokens = tool_tokens + prompt.system[..blocks].iter().map(|block| block.tokens).sum::<usize>();
            blocks.checked_sub(1).filter(|_| tokens >= Self::SHORTEST_PREFIX)
        };
        let leading = |most: Volatility| prompt.system.iter().take_while(|block| block.volatility <= most).count();
        // While nothing is being rewritten, the whole system prompt outlives a window that sheds its messages.
        let settled = if *cache_messages { prompt.system.len() } else { leading(Volatility::Grows) };
        // The second mark is where the previous request ended: the provider looks only 20 blocks back from a mark.
        let previous = prompt.messages.iter().rposition(|message| matches!(message.role, Role::Assistant(_)));
        let ends = [previous, Some(prompt.messages.len())].map(|end| end?.checked_sub(1).filter(|_| *cache_messages));
        Self {
            system: [after(leading(Volatility::Stable)), after(settled)],
            messages: ends,
            control: CacheControl { r#type: "ephemeral", ttl: outgoing.cache_for_an_hour.then_some("1h") },
        }
    }

    pub fn on_block(&self, index: usize) -> Option<CacheControl> {
        self.system.contains(&Some(index)).then_some(self.control)
    }

    pub fn on_message(&self, index: usize) -> Option<CacheControl> {
        self.messages.contains(&Some(index)).then_some(self.control)
    }
}

/// A text part, as both dialects spell it.
#[derive(Serialize)]
pub struct TextPart<'a> {
    r#type: &'static str,
    text: &'a JsonText,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_control: Option<CacheControl>,
}

impl<'a> TextPart<'a> {
    pub fn new(text: &'a JsonText, cache_control: Option<CacheControl>) -> Self {
        Self { r#type: "text", text, cache_control }
    }
}
