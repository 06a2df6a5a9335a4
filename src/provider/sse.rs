//! Splits a stream of server-sent events into their data.

use std::io::{self, BufRead, Read};

const MAX_EVENT_BYTES: usize = 8 << 20;

pub enum Item<'a> {
    Data(&'a str),
    /// What a server sends in place of the rest of a reply.
    Error(&'a str),
    /// A comment, or another line that completes no event.
    Other,
    End,
}

pub struct Events<R> {
    source: R,
    line: Vec<u8>,
    data: String,
    is_error: bool,
    is_delivered: bool,
}

impl<R: BufRead> Events<R> {
    pub fn new(source: R) -> Self {
        Self { source, line: Vec::new(), data: String::new(), is_error: false, is_delivered: false }
    }

    pub fn into_inner(self) -> R {
        self.source
    }

    /// Reads one line, so that the caller can look at its clock between any two.
    pub fn advance(&mut self) -> io::Result<Item<'_>> {
        if std::mem::take(&mut self.is_delivered) {
            self.data.clear();
        }
        self.line.clear();
        let room = MAX_EVENT_BYTES.saturating_sub(self.data.len());
        let length = self.source.by_ref().take(room as u64 + 1).read_until(b'\n', &mut self.line)?;
        if length > room {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("an event is larger than {} MiB", MAX_EVENT_BYTES >> 20),
            ));
        }
        // Only whole lines are decoded, so a character that arrives in pieces stays whole.
        let line = String::from_utf8_lossy(&self.line);
        let line = line.trim_start_matches('\u{FEFF}').trim_end_matches(['\r', '\n']);
        // Some llama.cpp builds name the field `error`, where others name the event.
        self.is_error |=
            line.starts_with("error:") || line.strip_prefix("event:").is_some_and(|name| name.trim() == "error");
        if let Some(data) = line.strip_prefix("data:").or(line.strip_prefix("error:")) {
            self.data.extend([if self.data.is_empty() { "" } else { "\n" }, data.strip_prefix(' ').unwrap_or(data)]);
        }
        self.is_delivered = line.is_empty() && !self.data.is_empty();
        Ok(match length {
            _ if self.is_error && line.is_empty() => Item::Error(&self.data),
            _ if self.is_delivered => Item::Data(&self.data),
            0 => Item::End,
            _ => Item::Other,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn data_of(bytes: &[u8], read_size: usize) -> io::Result<Vec<String>> {
        let (mut events, mut data) = (Events::new(io::BufReader::with_capacity(read_size, bytes)), Vec::new());
        loop {
            match events.advance()? {
                Item::Data(text) => data.push(text.to_owned()),
                Item::Error(_) | Item::Other => {}
                Item::End => return Ok(data),
            }
        }
    }

    #[test]
    fn events_are_the_same_however_they_are_spelled_and_split() {
        let stream = ": ping\r\n\r\nevent: a\r\ndata: 日本語\r\n\r\ndata:one\ndata:  two\n\nid: 4\n\ndata: last";
        for read_size in 1..12 {
            assert_eq!(data_of(stream.as_bytes(), read_size).unwrap(), ["日本語", "one\n two", "last"]);
        }
    }

    #[test]
    fn an_endless_event_is_refused() {
        assert!(data_of(&vec![b'x'; MAX_EVENT_BYTES + 1], 4096).is_err());
        assert!(data_of(format!("data: {}\n", "x".repeat(1 << 20)).repeat(9).as_bytes(), 4096).is_err());
    }
}
