//! Small operations on plain text that every room shares.

use std::borrow::Cow;
use std::path::{Component, Path, PathBuf};

use sha2::{Digest, Sha256};

pub const BYTES_PER_TOKEN: usize = 4;

/// Room for the words that mark a cut.
const MARK_BYTES: usize = 48;

/// The estimate that budgets are kept in.
pub fn tokens(text: &str) -> usize {
    text.len().div_ceil(BYTES_PER_TOKEN)
}

/// The longest start of `text` within `max_bytes` that ends between characters.
pub fn head(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

/// `text` within `max_tokens`, the mark that says how much is missing included.
pub fn cut(text: &str, max_tokens: usize) -> Cow<'_, str> {
    if tokens(text) <= max_tokens {
        return text.into();
    }
    let room = max_tokens * BYTES_PER_TOKEN;
    if room < MARK_BYTES {
        return head("[...truncated]", room).into();
    }
    let kept = head(text, room - MARK_BYTES);
    format!("{kept}\n[{} bytes omitted]\n[...truncated]", text.len() - kept.len()).into()
}

/// Like [`cut`], but it keeps both ends.
pub fn cut_middle(text: &str, max_tokens: usize) -> Cow<'_, str> {
    let half = max_tokens.saturating_mul(BYTES_PER_TOKEN).saturating_sub(MARK_BYTES) / 2;
    if tokens(text) <= max_tokens || half == 0 {
        return cut(text, max_tokens);
    }
    let (start, end) = (head(text, half), &text[text.ceil_char_boundary(text.len() - half)..]);
    format!("{start}\n[truncated: {} bytes omitted]\n{end}", text.len() - start.len() - end.len()).into()
}

/// At most `max_chars` of `text` on one line, with runs of white space and control characters as single spaces.
pub fn one_line(text: &str, max_chars: usize) -> String {
    let words = text.split(|c: char| c.is_whitespace() || drives_terminal(c)).filter(|word| !word.is_empty());
    let mut chars = words.flat_map(|word| std::iter::once(' ').chain(word.chars())).skip(1);
    let mut line: String = chars.by_ref().take(max_chars).collect();
    if chars.next().is_some() {
        line.pop();
        line.push('…');
    }
    line
}

/// `text` with everything that could drive a terminal spelled out. Line breaks and tabs stay.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_hidden = |c: char| drives_terminal(c) && c != '\n' && c != '\t';
    if !text.contains(is_hidden) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    for c in text.replace("\r\n", "\n").chars() {
        if is_hidden(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown.into()
}

pub fn drives_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
}

/// A file's text as an editor shows it: no byte-order mark, and `\n` line ends.
pub fn as_edited(text: &str) -> String {
    text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n")
}

/// The candidate that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.trim().to_lowercase();
    let allowed = (word.len() / 3).clamp(1, 3);
    let similar_length = candidates.into_iter().filter(|name| name.len().abs_diff(word.len()) <= allowed);
    let distances = similar_length.map(|name| (strsim::osa_distance(head(&word, 100), head(name, 100)), name));
    distances.filter(|(distance, _)| *distance <= allowed).min_by_key(|(distance, _)| *distance).map(|(_, name)| name)
}

/// The fix for a name that is not among `candidates`: the near miss, or else the list.
pub fn suggest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let candidates: Vec<&str> = candidates.into_iter().collect();
    match nearest(word, candidates.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None if candidates.is_empty() => "remove it".to_owned(),
        None => format!("use one of: {}", candidates.join(", ")),
    }
}

/// `path` without `.` and `..`, going by its spelling alone.
pub fn fold_path(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut folded, component| {
        if component == Component::ParentDir {
            folded.pop();
        } else {
            folded.push(component);
        }
        folded
    })
}

/// "1 run", "2 runs".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex(&Sha256::digest(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_fits_and_keeps_characters_whole() {
        let text = "日本語".repeat(100);
        for max in 0..240 {
            let kept = cut(&text, max);
            assert!(tokens(&kept) <= max, "{max}: {kept}");
            assert_eq!(kept == text, max >= 225);
            assert!(tokens(&cut_middle(&text, max)) <= max, "{max}");
        }
        assert_eq!(cut(&text, 14), "日本\n[894 bytes omitted]\n[...truncated]");
    }

    #[test]
    fn escapes_never_reach_a_terminal() {
        assert_eq!(printable("a\x1b[2J\r\n\tb\rc\u{202E}"), "a\\u{1b}[2J\n\tb\\rc\\u{202e}");
        assert_eq!(one_line("  a\x1b[2J\n\n b ", 20), "a [2J b");
        assert_eq!(one_line("abcdef", 4), "abc…");
    }

    #[test]
    fn only_near_misses_are_suggested() {
        assert_eq!(suggest("Max_Iteration", ["mode", "max_iterations"]), "did you mean `max_iterations`?");
        assert_eq!(suggest("banana", ["mode", "model"]), "use one of: mode, model");
    }
}
