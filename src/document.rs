//! Reads typed values out of a TOML file, for blueprints, config and test cases alike.
//!
//! Every fault names its line, its key and a fix. A table remembers which keys were asked for, so
//! the list of valid keys is the parser itself and a key nobody reads is never passed over.

use std::cell::RefCell;
use std::fmt;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::text;

pub const MAX_BYTES: usize = 4 << 20;

/// Above any real count, and low enough that sums of counts cannot overflow.
const MAX_COUNT: usize = 1 << 40;

pub type Parsed<T> = Result<T, Problem>;

/// Something wrong at one place in a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub line: usize,
    /// The dotted path of the key; empty for the file as a whole.
    pub key: String,
    pub message: String,
    pub fix: String,
}

impl Problem {
    /// "file:line: key: message".
    pub fn in_file(&self, file: impl fmt::Display) -> String {
        let key = if self.key.is_empty() { String::new() } else { format!("`{}`: ", self.key) };
        format!("{file}:{}: {key}{}", self.line, self.message)
    }
}

/// Why a key that did not stop the parse is worth a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remark {
    NoEffect,
    /// An older name, read as the current one.
    Renamed,
    /// An older name beside the current one, which wins.
    Superseded,
    SeedNotUnderstood,
    AgentModelIgnored,
}

pub struct Document<'a> {
    root: Spanned<DeValue<'a>>,
    line_ends: Vec<usize>,
    remarks: RefCell<Vec<(Remark, Problem)>>,
}

impl<'a> Document<'a> {
    pub fn parse(source: &'a str) -> Parsed<Self> {
        let whole_file = |line, message, fix: &str| Problem { line, key: String::new(), message, fix: fix.into() };
        if source.len() > MAX_BYTES {
            let message = format!("the file is {} bytes; the limit is {MAX_BYTES}", source.len());
            return Err(whole_file(1, message, "move long text into files of its own"));
        }
        let line_ends: Vec<usize> = source.match_indices('\n').map(|(offset, _)| offset).collect();
        let root = DeTable::parse(source).map_err(|error| {
            let line = line_at(&line_ends, error.span().map_or(0, |span| span.start));
            let quoted = text::one_line(source.lines().nth(line - 1).unwrap_or(""), 200);
            // Only the key is quoted: the value may be a credential.
            let key = quoted.split_once('=').map_or(String::new(), |(key, _)| key.trim().to_owned());
            let message = format!("not valid TOML: {}", error.message());
            Problem { key, ..whole_file(line, message, "correct the syntax; text needs straight quotes") }
        })?;
        let root = Spanned::new(0..0, DeValue::Table(root.into_inner()));
        Ok(Self { root, line_ends, remarks: RefCell::default() })
    }

    pub fn root(&'a self) -> Node<'a> {
        Node { document: self, value: self.root.get_ref(), offset: 0, key: String::new(), name: "" }
    }

    /// A problem at `path`, or at as much of it as the file has.
    pub fn problem_at(&'a self, path: &[String], message: String, fix: String) -> Problem {
        let mut node = self.root();
        for name in path {
            let Some(child) = node.child(name) else { break };
            node = child;
        }
        Problem { key: path.join("."), ..node.problem(message, fix) }
    }

    /// In file order.
    pub fn remarks(&self) -> Vec<(Remark, Problem)> {
        let mut remarks = self.remarks.take();
        remarks.sort_by_key(|(_, problem)| problem.line);
        remarks
    }
}

fn line_at(line_ends: &[usize], offset: usize) -> usize {
    line_ends.partition_point(|&end| end < offset) + 1
}

/// One value and its place in the file.
#[derive(Clone)]
pub struct Node<'a> {
    document: &'a Document<'a>,
    pub value: &'a DeValue<'a>,
    offset: usize,
    key: String,
    /// The last part of the key.
    pub name: &'a str,
}

impl<'a> Node<'a> {
    pub fn line(&self) -> usize {
        line_at(&self.document.line_ends, self.offset)
    }

    pub fn problem(&self, message: impl Into<String>, fix: impl Into<String>) -> Problem {
        Problem { line: self.line(), key: self.key.clone(), message: message.into(), fix: fix.into() }
    }

    pub fn remark(&self, remark: Remark, message: impl Into<String>, fix: impl Into<String>) {
        self.document.remarks.borrow_mut().push((remark, self.problem(message, fix)));
    }

    /// Notes that this key is read and then changes nothing, because of `reason`.
    pub fn no_effect(&self, reason: &str) {
        self.remark(Remark::NoEffect, format!("has no effect {reason}"), "remove it");
    }

    pub fn mistyped(&self, wanted: &str, example: &str) -> Problem {
        self.problem(format!("expected {wanted}, found {}", self.value.type_str()), format!("write it like {example}"))
    }

    pub fn read<T: Read>(&self) -> Parsed<T> {
        T::read(self)
    }

    pub fn table(&self) -> Parsed<Table<'a>> {
        let table = self.value.as_table().map(|_| Table { node: self.clone(), asked: RefCell::default() });
        table.ok_or_else(|| self.mistyped("a table", "{ key = value }"))
    }

    pub fn items(&self) -> Parsed<Vec<Node<'a>>> {
        let array = self.value.as_array().ok_or_else(|| self.mistyped("a list", "[\"a\", \"b\"]"))?;
        let item = |(index, item): (usize, &'a Spanned<DeValue<'a>>)| Node {
            value: item.get_ref(),
            offset: item.span().start,
            key: format!("{}[{index}]", self.key),
            ..*self
        };
        Ok(array.iter().enumerate().map(item).collect())
    }

    /// The entries of a table whose keys are the user's own names, in file order.
    pub fn entries(&self) -> Parsed<Vec<Node<'a>>> {
        self.table()?;
        let names = self.value.as_table().into_iter().flat_map(DeTable::keys);
        let mut entries: Vec<_> = names.filter_map(|name| self.child(name.get_ref())).collect();
        entries.sort_by_key(|entry| entry.offset);
        Ok(entries)
    }

    fn child(&self, name: &str) -> Option<Node<'a>> {
        let (name, value) = self.value.as_table()?.get_key_value(name)?;
        let key = if self.key.is_empty() { name.get_ref().to_string() } else { format!("{}.{name}", self.key) };
        Some(Node { value: value.get_ref(), offset: name.span().start, key, name: name.get_ref(), ..*self })
    }

    /// The meaning of this word among `words`.
    pub fn word<T: Copy>(&self, words: &[(&str, T)]) -> Parsed<T> {
        let word: String = self.read()?;
        let fix = || text::suggest(&word, words.iter().map(|(known, _)| *known));
        meaning_of(&word, words).ok_or_else(|| self.problem(format!("unknown value `{word}`"), fix()))
    }
}

pub fn meaning_of<T: Copy>(word: &str, words: &[(&str, T)]) -> Option<T> {
    words.iter().find(|(known, _)| *known == word).map(|(_, meaning)| *meaning)
}

/// A table whose keys are fixed by the format.
pub struct Table<'a> {
    pub node: Node<'a>,
    asked: RefCell<Vec<String>>,
}

impl<'a> Table<'a> {
    pub fn find(&self, key: &str) -> Option<Node<'a>> {
        if !self.asked.borrow().iter().any(|asked| asked == key) {
            self.asked.borrow_mut().push(key.to_owned());
        }
        self.node.child(key)
    }

    pub fn get<T: Read>(&self, key: &str) -> Parsed<Option<T>> {
        self.find(key).map(|node| node.read()).transpose()
    }

    pub fn or<T: Read>(&self, key: &str, default: impl Into<T>) -> Parsed<T> {
        Ok(self.get(key)?.unwrap_or_else(|| default.into()))
    }

    pub fn or_default<T: Read + Default>(&self, key: &str) -> Parsed<T> {
        Ok(self.get(key)?.unwrap_or_default())
    }

    pub fn need<T: Read>(&self, key: &str) -> Parsed<T> {
        self.get(key)?.ok_or_else(|| self.node.problem(format!("`{key}` is missing"), format!("add `{key}`")))
    }

    /// Checks the type of a key whose value nothing needs.
    pub fn check<T: Read>(&self, key: &str) -> Parsed<()> {
        self.get::<T>(key).map(drop)
    }

    /// `key`, or else `alias`.
    pub fn either<T: Read>(&self, key: &str, alias: &str) -> Parsed<Option<T>> {
        let (value, aliased) = (self.get(key)?, self.get(alias)?);
        if let Some(loser) = self.find(alias).filter(|_| value.is_some()) {
            loser.no_effect(&format!("beside `{key}`"));
        }
        Ok(value.or(aliased))
    }

    /// `key`, or else the name it had before.
    pub fn renamed<T: Read>(&self, key: &str, old: &str) -> Parsed<Option<T>> {
        let value = self.get(key)?;
        match (self.find(old), &value) {
            (Some(node), Some(_)) => node.remark(Remark::Superseded, format!("is ignored beside `{key}`"), "remove it"),
            (Some(node), None) => node.remark(Remark::Renamed, format!("is now called `{key}`"), "rename it"),
            (None, _) => {}
        }
        Ok(value.or(self.get(old)?))
    }

    /// Notes each of `keys` that is set as having no effect, because of `reason`.
    pub fn no_effect(&self, keys: &[&str], reason: &str) {
        keys.iter().filter_map(|key| self.find(key)).for_each(|node| node.no_effect(reason));
    }

    /// The entries that nothing has asked for.
    pub fn rest(&self) -> Vec<Node<'a>> {
        let mut entries = self.node.entries().unwrap_or_default();
        entries.retain(|entry| !self.asked.borrow().iter().any(|key| key == entry.name));
        entries
    }

    fn suggest(&self, entry: &Node) -> String {
        text::suggest(entry.name, self.asked.borrow().iter().map(String::as_str))
    }

    /// Ends the reading of a table that takes no other keys.
    pub fn refuse_rest<T>(&self, value: T) -> Parsed<T> {
        self.rest().first().map_or(Ok(value), |entry| Err(entry.problem("unknown key", self.suggest(entry))))
    }

    /// Ends the reading of a table whose other keys are only worth a warning.
    pub fn report_rest<T>(&self, value: T) -> Parsed<T> {
        for entry in self.rest() {
            entry.remark(Remark::NoEffect, "unknown key, which has no effect", self.suggest(&entry));
        }
        Ok(value)
    }
}

pub trait Read: Sized {
    fn read(node: &Node) -> Parsed<Self>;
}

impl Read for String {
    fn read(node: &Node) -> Parsed<Self> {
        node.value.as_str().map(str::to_owned).ok_or_else(|| node.mistyped("a string", "\"text\", in quotes"))
    }
}

impl Read for bool {
    fn read(node: &Node) -> Parsed<Self> {
        node.value.as_bool().ok_or_else(|| node.mistyped("a boolean", "true or false, without quotes"))
    }
}

impl Read for i64 {
    fn read(node: &Node) -> Parsed<Self> {
        let integer = node.value.as_integer().ok_or_else(|| node.mistyped("a whole number", "5, without quotes"))?;
        i64::from_str_radix(integer.as_str(), integer.radix())
            .map_err(|_| node.problem("the number is too large", "use a smaller one"))
    }
}

impl Read for usize {
    fn read(node: &Node) -> Parsed<Self> {
        let count = usize::try_from(node.read::<i64>()?);
        count.map(|count| count.min(MAX_COUNT)).map_err(|_| node.problem("cannot be negative", "use 0 or more"))
    }
}

impl Read for f64 {
    fn read(node: &Node) -> Parsed<Self> {
        let number = match node.value {
            DeValue::Integer(_) => Some(node.read::<i64>()? as f64),
            DeValue::Float(float) => float.as_str().parse().ok().filter(|number: &f64| number.is_finite()),
            _ => None,
        };
        number.ok_or_else(|| node.mistyped("a finite number", "0.5, without quotes"))
    }
}

impl<T: Read> Read for Vec<T> {
    fn read(node: &Node) -> Parsed<Self> {
        node.items()?.iter().map(T::read).collect()
    }
}

/// A table of the user's own names, in file order.
#[derive(Clone, Debug, PartialEq)]
pub struct Named<T>(pub Vec<(String, T)>);

impl<T> Named<T> {
    pub fn get(&self, name: &str) -> Option<&T> {
        self.iter().find(|(key, _)| *key == name).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &T)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T> Default for Named<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Read> Read for Named<T> {
    fn read(node: &Node) -> Parsed<Self> {
        node.entries()?.iter().map(|entry| Ok((entry.name.to_owned(), entry.read()?))).collect::<Parsed<_>>().map(Self)
    }
}

/// Data that is passed on as it is: a schema, a provider parameter, a tool's arguments.
impl Read for serde_json::Value {
    fn read(node: &Node) -> Parsed<Self> {
        Ok(match node.value {
            DeValue::String(text) => text.as_ref().into(),
            DeValue::Integer(_) => node.read::<i64>()?.into(),
            DeValue::Float(_) => node.read::<f64>()?.into(),
            DeValue::Boolean(flag) => (*flag).into(),
            DeValue::Datetime(time) => time.to_string().into(),
            DeValue::Array(_) => Self::Array(node.read()?),
            DeValue::Table(_) => Self::Object(node.read::<Named<Self>>()?.0.into_iter().collect()),
        })
    }
}

/// An enum that files spell as words. The first word of a variant is its name; the others are aliases.
macro_rules! words {
    ($(#[$outer:meta])* $visibility:vis enum $name:ident {
        $($(#[$inner:meta])* $variant:ident = $word:literal $(| $alias:literal)*,)+
    }) => {
        $(#[$outer])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
        $visibility enum $name {
            $($(#[$inner])* #[serde(rename = $word)] $variant,)+
        }

        impl $name {
            pub const WORDS: &[(&str, Self)] = &[$(($word, Self::$variant), $(($alias, Self::$variant),)*)+];

            #[allow(dead_code, reason = "some are only read from files")]
            pub fn named(word: &str) -> Option<Self> {
                $crate::document::meaning_of(word, Self::WORDS)
            }

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl $crate::document::Read for $name {
            fn read(node: &$crate::document::Node) -> $crate::document::Parsed<Self> {
                node.word(Self::WORDS)
            }
        }
    };
}
pub(crate) use words;
