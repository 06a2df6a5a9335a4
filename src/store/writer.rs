//! The one writer of a run: it appends to the journal and keeps the views in step.
//!
//! The journal is written first, and a failure there stops the run. A view can be made again, so a
//! failure to write one only leaves the run marked unfinished, which sends every reader to the journal.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::PathBuf;

use super::logs::Logs;
use super::{Host, JOURNAL, META, Runs, journal, make_directory, private_file};
use crate::error::{Error, Result};
use crate::run::view::{self, ContextView, Meta};
use crate::run::{Decision, Millis, Record, State, Stop};

/// How stale the counters in `meta.json` may get while a run keeps working.
const PROGRESS_INTERVAL: Millis = 1000;

pub struct Writer {
    runs: Runs,
    directory: PathBuf,
    journal: File,
    logs: Logs,
    has_synced_directories: bool,
    is_synced: bool,
    viewed_at: Millis,
}

impl Runs {
    /// Stores a new run, with `first` as its first frame.
    pub fn create(&self, host: &Host, state: &State, first: &Decision) -> Result<Writer> {
        let directory = self.path(state.id());
        let create = || {
            self.mark(state.id(), host)?;
            make_directory(&directory)?;
            private_file().create_new(true).open(directory.join(JOURNAL))
        };
        let mut writer = self.writer(
            directory.clone(),
            create().map_err(|cause| Error::file("create", &directory, cause))?,
            Logs::default(),
        );
        writer.append(journal::header(), state, first)?;
        Ok(writer)
    }

    /// Takes over a stored run, and mends what a crash left: a torn last frame, and views that lag.
    pub fn claim(&self, host: &Host, id: &str) -> Result<(State, Writer)> {
        let (mut file, path) = self.open_journal(id, &private_file())?.ok_or_else(|| self.no_such_run(id))?;
        self.take(id, &file, host)?;
        let mut logs = Logs::default();
        let (state, length) = journal::fold(&file, &path, &mut |_, at, records| logs.observe(at, records))?
            .ok_or_else(|| self.no_such_run(id))?;
        file.set_len(length)
            .and_then(|()| file.seek(SeekFrom::Start(length)))
            .map_err(|cause| Error::file("trim", &path, cause))?;
        let mut writer = self.writer(self.path(id), file, logs);
        // The logs are written anew from the whole journal.
        let _ = fs::remove_dir_all(writer.directory.join("stages"));
        writer.update_views(&state, true);
        Ok((state, writer))
    }

    fn writer(&self, directory: PathBuf, journal: File, logs: Logs) -> Writer {
        Writer {
            runs: self.clone(),
            directory,
            journal,
            logs,
            has_synced_directories: false,
            is_synced: false,
            viewed_at: 0,
        }
    }
}

impl Writer {
    /// Stores `decision`, which `state` already has applied. A run that it stops is on disk when this returns.
    pub fn commit(&mut self, state: &State, decision: &Decision) -> Result<()> {
        self.append(Vec::with_capacity(4096), state, decision)
    }

    fn append(&mut self, mut bytes: Vec<u8>, state: &State, decision: &Decision) -> Result<()> {
        self.is_synced = false;
        journal::push_frame(&mut bytes, decision.at, &decision.records)
            .and_then(|()| self.journal.write_all(&bytes))
            .map_err(|cause| self.failure(cause))?;
        if state.stop.is_some() {
            self.sync()?;
        }
        self.logs.observe(decision.at, &decision.records);
        let is_news = |record: &Record| matches!(record, Record::Resumed | Record::Entered { .. } | Record::Titled(_));
        if state.stop.is_some()
            || decision.records.iter().any(is_news)
            || decision.at.abs_diff(self.viewed_at) >= PROGRESS_INTERVAL
        {
            self.update_views(state, matches!(decision.records.first(), Some(Record::Started(_))));
        }
        Ok(())
    }

    /// Makes all that is written survive a loss of power.
    pub fn sync(&mut self) -> Result<()> {
        let mut sync = || -> io::Result<()> {
            if !std::mem::replace(&mut self.is_synced, true) {
                self.journal.sync_data()?;
            }
            if !std::mem::replace(&mut self.has_synced_directories, true) {
                [&self.directory, &self.runs.directory]
                    .iter()
                    .try_for_each(|directory| File::open(directory)?.sync_all())?;
            }
            Ok(())
        };
        sync().map_err(|cause| self.failure(cause))
    }

    fn failure(&self, cause: io::Error) -> Error {
        Error::file("write the journal", &self.directory.join(JOURNAL), cause)
            .fix("free some space or mend the disk, then resume the run")
    }

    fn update_views(&mut self, state: &State, with_blueprint: bool) {
        self.viewed_at = state.updated_at;
        if let Err(cause) = self.write_views(state, with_blueprint) {
            log::warn!("cannot update the files in {}: {cause}", self.directory.display());
        }
    }

    fn write_views(&mut self, state: &State, with_blueprint: bool) -> io::Result<()> {
        self.logs.flush(&self.directory.join("stages"))?;
        if with_blueprint {
            self.replace("blueprint.leviath", state.start.blueprint.as_bytes())?;
        }
        if state.stop.is_some() {
            state.output.iter().try_for_each(|output| self.replace("final_output", output.content.as_bytes()))?;
            self.replace("stages.json", &serde_json::to_vec(&view::stages(state))?)?;
            self.replace("context.json", &serde_json::to_vec(&ContextView::of(state))?)?;
        }
        // Last, so that whoever sees `complete` here finds the rest in place.
        self.replace(META, &serde_json::to_vec_pretty(&Meta::of(state))?)?;
        if state.stop.as_ref().is_some_and(Stop::is_final) {
            self.runs.unmark(state.id())?;
        }
        Ok(())
    }

    fn replace(&self, name: &str, content: &[u8]) -> io::Result<()> {
        let draft = self.directory.join(".view.tmp");
        private_file().create(true).truncate(true).open(&draft)?.write_all(content)?;
        fs::rename(draft, self.directory.join(name))
    }
}
