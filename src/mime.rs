//! Media types: patterns as blueprints write them, and the type of a file.

use std::fmt;
use std::path::Path;

use crate::document::{Node, Parsed, Read};

/// `type/subtype`, `type/*` or `*/*`.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct Pattern(String);

impl Pattern {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_lowercase();
        let is_name =
            |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "!#$&-^_.+".contains(c));
        let valid = match text.split_once('/')? {
            ("*", "*") => true,
            (kind, subtype) => is_name(kind) && (subtype == "*" || is_name(subtype)),
        };
        valid.then_some(Self(text))
    }

    /// The pattern that is this node's key.
    pub fn of_key(node: &Node) -> Parsed<Self> {
        Self::at(node, node.name)
    }

    fn at(node: &Node, text: &str) -> Parsed<Self> {
        let fix = "write `type/subtype`, `type/*` or `*/*`";
        Self::parse(text).ok_or_else(|| node.problem(format!("`{text}` is not a media type"), fix))
    }

    /// Whether some type fits both this pattern and `other`.
    pub fn overlaps(&self, other: &str) -> bool {
        self.0.split('/').zip(other.split('/')).all(|(ours, theirs)| ours == "*" || theirs == "*" || ours == theirs)
    }

    pub fn is_exact(&self) -> bool {
        !self.0.contains('*')
    }

    pub fn is_text(&self) -> bool {
        built_in(&self.0).is_some_and(|traits| traits.text)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Read for Pattern {
    fn read(node: &Node) -> Parsed<Self> {
        Self::at(node, &node.read::<String>()?)
    }
}

/// Type, extensions, and leading bytes with `?` for any byte.
const KNOWN: &[(&str, &[&str], &[u8])] = &[
    ("application/json", &["json"], b""),
    ("application/octet-stream", &["bin"], b""),
    ("application/pdf", &["pdf"], b"%PDF"),
    ("application/xml", &["xml"], b""),
    ("application/zip", &["zip"], b"PK\x03\x04"),
    ("audio/flac", &["flac"], b"fLaC"),
    ("audio/mp4", &["m4a"], b""),
    ("audio/mpeg", &["mp3"], b"ID3"),
    ("audio/ogg", &["ogg", "oga"], b"OggS"),
    ("audio/wav", &["wav"], b"RIFF????WAVE"),
    ("image/gif", &["gif"], b"GIF8"),
    ("image/jpeg", &["jpg", "jpeg"], b"\xFF\xD8\xFF"),
    ("image/png", &["png"], b"\x89PNG\r\n\x1A\n"),
    ("image/svg+xml", &["svg"], b""),
    ("image/webp", &["webp"], b"RIFF????WEBP"),
    ("model/gltf+json", &["gltf"], b""),
    ("model/gltf-binary", &["glb"], b"glTF"),
    ("model/obj", &["obj"], b""),
    ("model/stl", &["stl"], b""),
    ("text/csv", &["csv"], b""),
    ("text/html", &["html", "htm"], b""),
    ("text/javascript", &["js", "mjs"], b""),
    ("text/markdown", &["md", "markdown"], b""),
    ("text/plain", &["txt", "text", "log"], b""),
    ("text/x-python", &["py"], b""),
    ("text/x-rust", &["rs"], b""),
    ("text/x-toml", &["toml"], b""),
    ("text/yaml", &["yaml", "yml"], b""),
    ("video/mp4", &["mp4", "m4v"], b""),
    ("video/quicktime", &["mov"], b""),
    ("video/webm", &["webm"], b""),
];

/// The type of the file at `path`, whose first bytes are `start`.
pub fn detect(path: &Path, start: &[u8]) -> &'static str {
    let begins_with = |magic: &[u8]| {
        (1..=start.len()).contains(&magic.len())
            && magic.iter().zip(start).all(|(want, got)| *want == b'?' || want == got)
    };
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let by_magic = KNOWN.iter().find(|(_, _, magic)| begins_with(magic));
    let known = by_magic.or_else(|| KNOWN.iter().find(|(_, extensions, _)| extensions.contains(&extension.as_str())));
    let is_text = std::str::from_utf8(start).map_or_else(|error| error.error_len().is_none(), |_| true);
    known.map_or(if is_text { "text/plain" } else { "application/octet-stream" }, |(name, _, _)| name)
}

pub struct Traits {
    pub family: &'static str,
    /// Whether the bytes may be shown as text.
    pub text: bool,
}

/// What is built in for a type, or for a `type/*` family.
pub fn built_in(mime_type: &str) -> Option<Traits> {
    let (kind, subtype) = mime_type.split_once('/')?;
    if subtype != "*" && kind != "text" && !KNOWN.iter().any(|(name, _, _)| *name == mime_type) {
        return None;
    }
    let (family, text) = match (kind, subtype) {
        ("text", _) | ("application", "json" | "xml") | ("image", "svg+xml") => ("text", true),
        ("application", "pdf") => ("document", false),
        ("model", _) => ("model", matches!(subtype, "obj" | "gltf+json")),
        ("image", _) => ("image", false),
        ("audio", _) => ("audio", false),
        ("video", _) => ("video", false),
        _ => ("binary", false),
    };
    Some(Traits { family, text })
}

/// One row of `[mime_types]`, as far as anything here reads it.
#[derive(Clone, Debug)]
pub struct Row {
    pub pattern: Pattern,
    pub family: Option<String>,
    pub text: Option<bool>,
    pub check: Option<String>,
}

impl Read for Row {
    fn read(node: &Node) -> Parsed<Self> {
        let table = node.table()?;
        table.check::<Vec<String>>("extensions")?;
        table.check::<String>("magic")?;
        table.check::<String>("stand_in")?;
        if let Some(tokens) = table.find("tokens") {
            let rule = tokens.table()?;
            let rates = ["fixed", "per_byte", "per_page", "per_second", "per_pixel"].map(|key| rule.get::<f64>(key));
            rule.check::<usize>("max")?;
            rule.refuse_rest(())?;
            if rates.into_iter().collect::<Parsed<Vec<_>>>()?.iter().flatten().count() != 1 {
                let fix = "set one of fixed, per_byte, per_page, per_second, per_pixel";
                return Err(tokens.problem("needs exactly one rule", fix));
            }
        }
        table.refuse_rest(Self {
            pattern: Pattern::of_key(node)?,
            family: table.get("family")?,
            text: table.get("text")?,
            check: table.get::<String>("check")?.filter(|script| !script.is_empty()),
        })
    }
}
