//! Text held in its JSON spelling.
//!
//! A context entry is written to the journal once and into every later request. Escaping it once
//! makes each of those a plain copy, which is most of what a turn costs.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::value::RawValue;

#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct JsonText(Arc<RawValue>);

impl JsonText {
    pub fn new(text: &str) -> Self {
        Self(serde_json::value::to_raw_value(text).expect("a string is JSON").into())
    }

    pub fn decode(&self) -> Cow<'_, str> {
        match self.escaped() {
            plain if !plain.contains('\\') => plain.into(),
            escaped => serde_json::from_str(self.0.get()).map_or(escaped.into(), Cow::Owned),
        }
    }

    /// The spelling between the quotes.
    pub fn escaped(&self) -> &str {
        let quoted = self.0.get();
        &quoted[1..quoted.len() - 1]
    }

    pub fn is_blank(&self) -> bool {
        let mut rest = self.escaped().trim_start();
        while let Some(after) = ["\\n", "\\t", "\\r"].iter().find_map(|space| rest.strip_prefix(space)) {
            rest = after.trim_start();
        }
        rest.is_empty()
    }

    /// `heading`, then `parts` with a blank line between them, without decoding any.
    pub fn paragraphs<'a>(heading: &str, parts: impl IntoIterator<Item = &'a JsonText>) -> Self {
        let mut quoted = format!("\"{}", Self::new(heading).escaped());
        for (index, part) in parts.into_iter().enumerate() {
            quoted.push_str(if index == 0 { "" } else { "\\n\\n" });
            quoted.push_str(part.escaped());
        }
        quoted.push('"');
        Self(RawValue::from_string(quoted).expect("joined JSON strings are one").into())
    }
}

impl PartialEq for JsonText {
    fn eq(&self, other: &Self) -> bool {
        self.0.get() == other.0.get()
    }
}

impl<'de> Deserialize<'de> for JsonText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        if raw.get().starts_with('"') { Ok(Self(raw.into())) } else { Err(de::Error::custom("expected a string")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_survives_joining_and_storage() {
        let mut random = fastrand::Rng::with_seed(1);
        let alphabet = ['a', 'n', ' ', '\n', '\t', '\\', '"', '\0', '語', '🦀'];
        let mut sample = || (0..random.usize(..6)).filter_map(|_| random.choice(alphabet)).collect::<String>();
        for _ in 0..2000 {
            let (heading, first, second) = (sample(), sample(), sample());
            let joined = JsonText::paragraphs(&heading, &[JsonText::new(&first), JsonText::new(&second)]);
            let stored: JsonText = serde_json::from_str(&serde_json::to_string(&joined).unwrap()).unwrap();
            assert_eq!(stored.decode(), format!("{heading}{first}\n\n{second}"));
            assert_eq!(JsonText::new(&first).is_blank(), first.trim().is_empty(), "{first:?}");
        }
    }
}
