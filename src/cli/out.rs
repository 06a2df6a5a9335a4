//! The only writer of stdout and stderr, and the formats that commands share.
//!
//! Text for a person has its control characters spelled out, since much of it comes from a model.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::error::{Error, Result};
use crate::model::Totals;
use crate::text;

/// Unbuffered, and patient with a pipe that the caller left non-blocking.
fn write_all(stream: impl AsFd, mut bytes: &[u8]) -> rustix::io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(&stream, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&stream, PollFlags::OUT)], None)),
            Err(Errno::INTR) => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}

/// A reader that has gone away has all it wanted. Any other failure loses output, and is an error.
pub fn bytes(bytes: &[u8]) -> Result<()> {
    match write_all(io::stdout(), bytes) {
        Ok(()) | Err(Errno::PIPE) => Ok(()),
        Err(cause) => Err(Error::failure(format!("cannot write to stdout: {cause}"))),
    }
}

pub fn line(line: &str) -> Result<()> {
    bytes(format!("{}\n", text::printable(line)).as_bytes())
}

/// Exact for a pipe or a file, and harmless on a terminal. It ends in one line break.
pub fn answer(answer: &str) -> Result<()> {
    let answer = answer.strip_suffix('\n').unwrap_or(answer);
    if io::stdout().is_terminal() { line(answer) } else { bytes(format!("{answer}\n").as_bytes()) }
}

/// On one line.
pub fn json(value: &impl serde::Serialize) -> Result<()> {
    let json = serde_json::to_string(value).expect("a view is JSON") + "\n";
    if !io::stdout().is_terminal() {
        return bytes(json.as_bytes());
    }
    // JSON itself escapes only the ASCII controls.
    let spell = |c: char| {
        if c != '\n' && text::drives_terminal(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() }
    };
    bytes(json.chars().map(spell).collect::<String>().as_bytes())
}

/// A piece of a file: exact for a pipe, and harmless on a terminal.
pub fn file(piece: &[u8]) -> Result<()> {
    if io::stdout().is_terminal() {
        bytes(text::printable(&String::from_utf8_lossy(piece)).as_bytes())
    } else {
        bytes(piece)
    }
}

/// For what this crate draws itself. Nothing can be done about a stderr that fails.
pub fn draw(escapes: &str) {
    let _ = write_all(io::stderr(), escapes.as_bytes());
}

pub fn note(line: &str) {
    draw(&format!("{}\n", text::printable(line)));
}

pub fn error(error: &Error) {
    note(&format!("Error: {error}"));
}

/// Rows as aligned columns. Those from `numbers_from` on are set to the right.
pub fn columns(rows: impl IntoIterator<Item = Vec<String>>, numbers_from: usize) -> String {
    let rows: Vec<Vec<String>> = rows.into_iter().collect();
    let width =
        |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.width()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let cell = |(column, cell): (usize, &String)| {
        let padding = " ".repeat(widths[column] - cell.width());
        if column < numbers_from { format!("{cell}{padding}") } else { format!("{padding}{cell}") }
    };
    let lines =
        rows.iter().map(|row| row.iter().enumerate().map(cell).collect::<Vec<_>>().join("  ").trim_end().to_owned());
    lines.collect::<Vec<_>>().join("\n")
}

/// A header row from words joined by commas.
pub fn header(titles: &str) -> Vec<String> {
    titles.split(',').map(str::to_owned).collect()
}

/// `line` within `columns` of a terminal.
pub fn fit(line: &str, columns: usize) -> String {
    if line.width() <= columns {
        return line.to_owned();
    }
    let mut used = 1;
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used <= columns
    };
    line.chars().take_while(fits).chain(['…']).collect()
}

/// `~` marks a cost worked out from published prices, and `?` one that is unknown.
pub fn cost(totals: &Totals) -> String {
    totals
        .cost_usd
        .map_or("?".to_owned(), |usd| format!("{}${usd:.4}", if totals.cost_is_exact || usd == 0.0 { "" } else { "~" }))
}

/// In one unit, rounded down.
pub fn age(seconds: u64) -> String {
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= *size).unwrap_or((1, 's'));
    format!("{}{unit}", seconds / size)
}

/// `0.4s`, `12:05` or `1:17:02`.
pub fn elapsed(millis: u64) -> String {
    match millis / 1000 {
        0..60 => format!("{:.1}s", millis as f64 / 1000.0),
        seconds @ 60..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        seconds => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
    }
}
