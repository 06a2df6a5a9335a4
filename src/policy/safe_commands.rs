//! Shell lines that need no approval.
//!
//! Only a line that is fully understood can be safe: literal words, joined by `|`, `;`, `&&` or
//! `||`. Any expansion, redirect or other syntax makes it ask.

/// Built-in programs that only read, each with the short options it may be given. Leaving the
/// others out keeps away those that write, run a program, follow links or take file names from a file.
const READERS: &[(&str, &str)] = &[
    ("ls", "1AFRSadhlrt"),
    ("cat", "n"),
    ("head", "cnq"),
    ("tail", "cnq"),
    ("wc", "Lclmw"),
    ("cut", "bcdfs"),
    ("tr", "cds"),
    ("grep", "ABCEFHILchilmnoqrsvwx"),
    ("cmp", "s"),
    ("stat", "c"),
    ("du", "acdhks"),
    ("basename", ""),
    ("dirname", ""),
    ("pwd", ""),
    ("echo", "n"),
    ("true", ""),
    ("false", ""),
    ("uname", "amrs"),
    ("whoami", ""),
    ("git ls-files", ""),
];

#[derive(Clone, Debug, Default)]
pub struct SafeCommands {
    /// Whether the built-in readers count.
    pub defaults: bool,
    /// Tools that never ask.
    pub tools: Vec<String>,
    /// Programs, each with an optional subcommand, that the user trusts with any literal arguments.
    pub shell: Vec<String>,
}

impl SafeCommands {
    /// `readable` says whether a word, taken as a path, stays where file tools may read.
    pub fn cover(&self, line: &str, readable: &dyn Fn(&str) -> bool) -> bool {
        let trusted = |words: &[String]| self.shell.iter().any(|prefix| arguments_after(prefix, words).is_some());
        let reads_only = |words: &[String]| {
            READERS.iter().any(|(prefix, options)| {
                let harmless = |word: &String| match word.strip_prefix('-') {
                    Some(letters) => {
                        letters.chars().all(|c| c.is_ascii_digit() || options.contains(c)) && readable(word)
                    }
                    // To git, a leading colon reaches for the whole repository.
                    None => readable(word) && !(word.starts_with(':') && prefix.starts_with("git")),
                };
                arguments_after(prefix, words).is_some_and(|arguments| arguments.iter().all(harmless))
            })
        };
        split(line)
            .is_some_and(|commands| commands.iter().all(|words| trusted(words) || self.defaults && reads_only(words)))
    }
}

/// Whether `entry` is a program and at most one subcommand, and so could ever match.
pub fn is_command_prefix(entry: &str) -> bool {
    let is_prefix = |words: &[String]| words.len() <= 2 && !words.iter().any(|word| word.starts_with('-'));
    split(entry).is_some_and(|commands| matches!(commands.as_slice(), [words] if is_prefix(words)))
}

fn arguments_after<'a>(prefix: &str, words: &'a [String]) -> Option<&'a [String]> {
    let (start, arguments) = words.split_at_checked(prefix.split_whitespace().count())?;
    (!start.is_empty() && prefix.split_whitespace().eq(start)).then_some(arguments)
}

/// The words of each command, or `None` if the line holds anything else.
fn split(line: &str) -> Option<Vec<Vec<String>>> {
    let mut commands = vec![Vec::new()];
    let mut word: Option<String> = None;
    let mut chars = line.trim().chars().chain([' ']).peekable();
    while let Some(c) = chars.next() {
        match c {
            '\'' | '"' => loop {
                let quoted = word.get_or_insert_default();
                match chars.next()? {
                    end if end == c => break,
                    '$' | '`' | '\\' | '!' if c == '"' => return None,
                    inner => quoted.push(inner),
                }
            },
            ' ' | '\t' | '|' | ';' | '&' => {
                commands.last_mut()?.extend(word.take());
                let doubled = matches!(c, '|' | '&') && chars.next_if_eq(&c).is_some();
                match c {
                    '&' if !doubled => return None,
                    '|' | ';' | '&' => commands.push(Vec::new()),
                    _ => {}
                }
            }
            // A leading `=` expands in zsh, and in a first word any `=` may be an assignment.
            '=' if word.is_none() || commands.last()?.is_empty() => return None,
            _ if c.is_alphanumeric() || "-_./,:=+@%".contains(c) => word.get_or_insert_default().push(c),
            _ => return None,
        }
    }
    commands.iter().all(|words| !words.is_empty()).then_some(commands)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covered(line: &str) -> bool {
        let safe = SafeCommands { defaults: true, shell: vec!["cargo test".into()], ..Default::default() };
        safe.cover(line, &|path| !path.starts_with('/') && !path.contains(".."))
    }

    #[test]
    fn plain_readers_and_trusted_prefixes_are_safe() {
        for line in ["ls", "ls -la src", "grep -c 'a b$' x.log | head -5", "git ls-files", "cargo test --lib && pwd"] {
            assert!(covered(line), "{line}");
        }
    }

    #[test]
    fn anything_else_asks() {
        let lines = [
            "",
            "ls;",
            "ls && touch x",
            "ls $(touch x)",
            "ls `touch x`",
            "ls\ntouch x",
            "cat x > y",
            "cat < x",
            "ls &",
            "cat /etc/passwd",
            "cat ../x",
            "cat ~/x",
            "cat *",
            "cat \"$HOME\"",
            "grep -f/etc/passwd x",
            "grep -R x .",
            "wc --files0-from=x",
            "X=1 ls",
            "cargo build",
            "git ls-files -m",
            "git ls-files :/",
            "git branch -D main",
            "ls 'open",
            "./ls",
            "cat {a,b}",
        ];
        for line in lines {
            assert!(!covered(line), "{line}");
        }
    }
}
