//! The append-only record of one run.
//!
//! After a line that gives the format's version, each line is a frame: the CRC-32 of the rest of the
//! line in hex, a space, and `[milliseconds, [records]]` as JSON. A frame counts whole or not at all.
//! What the records mean is decided in `run`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use crate::error::{Error, Result};
use crate::run::{Millis, Record, State};

const MAGIC: &str = "lev-journal ";
const VERSION: u32 = 1;
const CHECKSUM_BYTES: usize = "01234567 ".len();

pub fn header() -> Vec<u8> {
    format!("{MAGIC}{VERSION}\n").into_bytes()
}

pub fn push_frame(bytes: &mut Vec<u8>, at: Millis, records: &[Record]) -> io::Result<()> {
    let start = bytes.len();
    bytes.resize(start + CHECKSUM_BYTES, b' ');
    serde_json::to_writer(&mut *bytes, &(at, records))?;
    let checksum = crc32fast::hash(&bytes[start + CHECKSUM_BYTES..]);
    write!(&mut bytes[start..], "{checksum:08x}")?;
    bytes.push(b'\n');
    Ok(())
}

/// The frame's JSON, if it is all there and matches its checksum.
fn verified(line: &[u8]) -> Option<&[u8]> {
    let (checksum, json) = line.strip_suffix(b"\n")?.split_at_checked(CHECKSUM_BYTES)?;
    (checksum == format!("{:08x} ", crc32fast::hash(json)).as_bytes()).then_some(json)
}

/// The state after the last whole frame and the length up to there, or `None` if there is no whole frame.
pub fn fold(
    file: &File,
    path: &Path,
    watch: &mut dyn FnMut(&State, Millis, &[Record]),
) -> Result<Option<(State, u64)>> {
    read(BufReader::with_capacity(32 << 10, file), watch).map_err(|cause| Error::file("read the journal", path, cause))
}

fn read(
    mut source: impl BufRead,
    watch: &mut dyn FnMut(&State, Millis, &[Record]),
) -> io::Result<Option<(State, u64)>> {
    let mut line = Vec::new();
    let mut length = source.by_ref().take(64).read_until(b'\n', &mut line)? as u64;
    match String::from_utf8_lossy(&line).strip_prefix(MAGIC).and_then(|version| version.trim_end().parse().ok()) {
        _ if header().starts_with(&line) => {}
        Some(version @ 0u32..) => {
            return Err(io::Error::other(format!(
                "it is in format {version}, and this lev reads format {VERSION}; use a newer one"
            )));
        }
        None => return Err(io::Error::other("it was not written by this implementation of lev")),
    }
    let mut state: Option<State> = None;
    for number in 2.. {
        line.clear();
        source.read_until(b'\n', &mut line)?;
        let damaged = |why: &dyn std::fmt::Display| io::Error::other(format!("line {number} is damaged: {why}"));
        let Some(json) = verified(&line) else {
            // A write that was cut short has no line end; one that lost power may have a hole of zeros.
            let is_torn = !line.ends_with(b"\n") || line.contains(&0) && source.fill_buf()?.is_empty();
            if is_torn { break } else { return Err(damaged(&"its checksum does not match")) }
        };
        let (at, records): (Millis, Vec<Record>) = serde_json::from_slice(json).map_err(|cause| damaged(&cause))?;
        if state.is_none() != matches!(records.first(), Some(Record::Started(_))) {
            return Err(damaged(&"a run starts once, in its first frame"));
        }
        let state = state.get_or_insert_default();
        records.iter().for_each(|record| state.apply(record, at));
        watch(state, at, &records);
        length += line.len() as u64;
    }
    Ok(state.map(|state| (state, length)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A journal of five frames, and the length after each.
    fn sample() -> (Vec<u8>, Vec<u64>) {
        let (mut bytes, mut ends) = (header(), Vec::new());
        for at in 0..5 {
            let record =
                if at == 0 { Record::Started(Box::default()) } else { Record::Logged(format!("line\n日本語 {at}")) };
            push_frame(&mut bytes, at, &[record]).unwrap();
            ends.push(bytes.len() as u64);
        }
        (bytes, ends)
    }

    fn whole_length(bytes: &[u8]) -> io::Result<Option<u64>> {
        read(bytes, &mut |_, _, _| {}).map(|read| read.map(|(_, length)| length))
    }

    #[test]
    fn a_cut_at_any_byte_keeps_the_frames_before_it() {
        let (bytes, ends) = sample();
        for cut in 0..=bytes.len() {
            assert_eq!(
                whole_length(&bytes[..cut]).unwrap(),
                ends.iter().copied().rfind(|&end| end <= cut as u64),
                "cut at {cut}"
            );
        }
    }

    #[test]
    fn a_changed_byte_is_reported_and_never_skipped() {
        let (bytes, _) = sample();
        let mut random = fastrand::Rng::with_seed(7);
        for at in 0..bytes.len() - 1 {
            let mut damaged = bytes.clone();
            damaged[at] ^= random.choice([0x01, 0x80, 0x81]).unwrap();
            assert!(whole_length(&damaged).is_err(), "byte {at}");
        }
    }

    #[test]
    fn a_later_format_is_refused_by_number() {
        assert!(whole_length(b"lev-journal 2\n").unwrap_err().to_string().contains("format 2"));
    }
}
