//! The per-stage logs: `output.log` has the model's text and `logs.log` a line for each thing done.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use super::{make_directory, private_file};
use crate::context::{Change, Entry};
use crate::run::{Millis, Record, Stop};
use crate::text;

const DETAIL_CHARS: usize = 120;

#[derive(Default)]
pub struct Logs {
    stage: usize,
    newest: Option<Arc<Entry>>,
    /// By stage index and file name.
    unwritten: BTreeMap<(usize, &'static str), String>,
}

impl Logs {
    /// For a run whose files are up to date.
    pub fn in_stage(stage: usize) -> Self {
        Self { stage, ..Self::default() }
    }

    pub fn observe(&mut self, at: Millis, records: &[Record]) {
        for record in records {
            match (record, self.newest.clone()) {
                (Record::Context(Change::Add { entry, .. }), _) => self.newest = Some(entry.clone()),
                (Record::Entered { stage }, _) => {
                    self.stage = *stage;
                    self.line(at, "entered");
                }
                (Record::Replied { .. }, Some(turn)) => {
                    if !turn.text.is_blank() {
                        self.unwritten
                            .entry((self.stage, "output.log"))
                            .or_default()
                            .extend([&*text::printable(&turn.text.decode()), "\n"]);
                    }
                    for call in turn.calls() {
                        self.line(
                            at,
                            &text::one_line(
                                &format!(
                                    "call {} {}",
                                    call.name,
                                    text::head(&call.arguments.decode(), 4 * DETAIL_CHARS)
                                ),
                                DETAIL_CHARS,
                            ),
                        );
                    }
                }
                (Record::ToolFinished { ok: true, .. }, Some(result)) => {
                    self.line(at, &format!("result of {} tokens", result.tokens))
                }
                (Record::ToolFinished { ok: false, .. }, Some(result)) => {
                    self.line(at, &text::one_line(&result.text.decode(), DETAIL_CHARS))
                }
                (Record::Logged(line) | Record::Stopped(Stop::Failed(line) | Stop::Cancelled(line)), _) => {
                    self.line(at, &text::one_line(line, 1000))
                }
                (Record::Stopped(Stop::Blocked(outage)), _) => self.line(at, &text::one_line(&outage.message, 1000)),
                _ => {}
            }
        }
    }

    fn line(&mut self, at: Millis, line: &str) {
        let time = jiff::Timestamp::from_second((at / 1000) as i64).unwrap_or_default();
        *self.unwritten.entry((self.stage, "logs.log")).or_default() += &format!("{time} {line}\n");
    }

    pub fn flush(&mut self, stages: &Path) -> io::Result<()> {
        std::mem::take(&mut self.unwritten).into_iter().try_for_each(|((stage, name), lines)| {
            let directory = stages.join(stage.to_string());
            let open = || private_file().create(true).append(true).open(directory.join(name));
            open().or_else(|_| make_directory(&directory).and_then(|()| open()))?.write_all(lines.as_bytes())
        })
    }
}
