//! The one writer of a run: it appends to the journal and keeps the views in step.
//!
//! The journal is written first, and a failure there stops the run. A view can be made again, so a
//! failure to write one only leaves the run marked unfinished, which sends every reader to the journal.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use super::logs::Logs;
use super::{Host, JOURNAL, META, Runs, journal, make_directory, private_file, write_private};
use crate::error::{Error, Result};
use crate::run::view::{self, ContextView, Meta};
use crate::run::{Decision, Millis, Record, State, Status, Stop};

/// How stale the counters in `meta.json` get while a run keeps working: when it is alone, and among thousands.
const PROGRESS_INTERVAL: RangeInclusive<Millis> = 1000..=30_000;

/// Between such updates of any two runs. Each costs more than a turn does.
const PROGRESS_SPACING: Millis = 20;

/// What `meta.json` follows at once: the status, the stage, the title and the children.
type Standing = (Status, usize, bool, usize);

fn standing(state: &State) -> Standing {
    (state.status(), state.visit.stage, state.title.is_some(), state.children.len())
}

pub struct Writer {
    runs: Runs,
    directory: PathBuf,
    journal: File,
    logs: Logs,
    has_synced_directories: bool,
    is_synced: bool,
    /// As of the latest `meta.json`, and when that was written.
    viewed: (Standing, Millis),
    /// The journal has records that the views lack.
    is_ahead: bool,
    /// The views are to be made from nothing, and `logs` holds the whole run's.
    rebuilds: bool,
}

impl Runs {
    /// Stores a new run, with `first` as its first frame.
    pub fn create(&self, host: &Host, state: &State, first: &Decision) -> Result<Writer> {
        let directory = self.path(state.id());
        let create = || {
            self.mark(state.id(), &host.id)?;
            make_directory(&directory)?;
            // There may be the start of one, if a parent died while making this child.
            private_file().create(true).truncate(true).open(directory.join(JOURNAL))
        };
        let created = create().map_err(|cause| Error::file("create", &directory, cause)).and_then(|file| {
            let mut writer = Writer { has_synced_directories: false, rebuilds: true, ..self.writer(state, file) };
            writer.viewed.1 = 0;
            writer.append(journal::header(), state, first).map(|()| writer)
        });
        created.inspect_err(|_| drop((fs::remove_dir_all(&directory), self.unmark(state.id()))))
    }

    /// Takes over a stored run, and mends what a crash left: a torn last frame, and views that lag.
    /// `None` if its process died before it had stored anything.
    pub fn claim(&self, host: &Host, id: &str) -> Result<Option<(State, Writer)>> {
        let Some((file, path)) = self.open_journal(id, &private_file())? else { return Ok(None) };
        self.take(id, &file, host)?;
        let mut logs = Logs::default();
        let Some((state, mut writer)) = self.open(file, path, &mut |_, at, records| logs.observe(at, records))? else {
            return Ok(None);
        };
        writer.has_synced_directories = false;
        let is_current =
            |viewed: view::Headline| (viewed.status, viewed.updated_at) == (state.status(), state.updated_at / 1000);
        if state.stop.is_none() || !self.viewed_headline(id).is_some_and(is_current) {
            (writer.logs, writer.rebuilds, writer.is_ahead) = (logs, true, true);
        }
        Ok(Some((state, writer)))
    }

    /// Opens a run that this process already has, and had put aside.
    pub fn reopen(&self, id: &str) -> Result<(State, Writer)> {
        let opened =
            self.open_journal(id, &private_file())?.map(|(file, path)| self.open(file, path, &mut |_, _, _| {}));
        opened.transpose()?.flatten().ok_or_else(|| self.no_such_run(id))
    }

    fn open(
        &self,
        mut file: File,
        path: PathBuf,
        watch: &mut dyn FnMut(&State, Millis, &[Record]),
    ) -> Result<Option<(State, Writer)>> {
        let Some((state, length)) = journal::fold(&file, &path, watch)? else { return Ok(None) };
        let mut trim = || {
            if file.stream_position()? == length {
                Ok(())
            } else {
                file.set_len(length).and(file.seek(SeekFrom::Start(length)).map(drop))
            }
        };
        trim().map_err(|cause| Error::file("trim", &path, cause))?;
        let writer = self.writer(&state, file);
        Ok(Some((state, writer)))
    }

    fn writer(&self, state: &State, journal: File) -> Writer {
        Writer {
            runs: self.clone(),
            directory: self.path(state.id()),
            journal,
            logs: Logs::in_stage(state.visit.stage),
            has_synced_directories: true,
            is_synced: false,
            viewed: (standing(state), super::now()),
            is_ahead: false,
            rebuilds: false,
        }
    }

    /// Tells whoever polls `meta.json` that the run has stopped, though its journal cannot say so.
    /// The file is written over in place, which needs no free space.
    pub fn show_failure(&self, id: &str, why: &str) -> Option<view::Headline> {
        let mut state = self.load(id).ok()?;
        state.apply(&Record::Stopped(Stop::Failed(why.to_owned())), super::now());
        let overwrite = |meta: Vec<u8>| {
            let mut file = private_file().open(self.path(id).join(META))?;
            file.write_all(&meta).and_then(|()| file.set_len(meta.len() as u64))
        };
        let _ = serde_json::to_vec(&Meta::of(&state)).map(overwrite);
        Some(view::Headline::of(&state))
    }
}

impl Writer {
    /// Stores `decision`, which `state` already has applied. A run that it stops is on disk when this returns.
    pub fn commit(&mut self, state: &State, decision: &Decision) -> Result<()> {
        self.append(Vec::with_capacity(4096), state, decision)
    }

    fn append(&mut self, mut bytes: Vec<u8>, state: &State, decision: &Decision) -> Result<()> {
        (self.is_synced, self.is_ahead) = (false, true);
        let written = journal::push_frame(&mut bytes, decision.at, &decision.records)
            .and_then(|()| self.journal.write_all(&bytes));
        written.map_err(|cause| self.failure(cause))?;
        if state.stop.is_some() {
            self.sync()?;
        }
        self.logs.observe(decision.at, &decision.records);
        let (shown, at) = self.viewed;
        if state.stop.is_some()
            || shown != standing(state)
            || self.is_progress_due(decision.at.abs_diff(at), decision.at)
        {
            self.update_views(state, state.stop.is_some());
        }
        Ok(())
    }

    fn is_progress_due(&self, staleness: Millis, now: Millis) -> bool {
        let take_turn = || {
            self.runs
                .progress_shown_at
                .fetch_update(Relaxed, Relaxed, |last| (now.abs_diff(last) >= PROGRESS_SPACING).then_some(now))
                .is_ok()
        };
        staleness > *PROGRESS_INTERVAL.end() || PROGRESS_INTERVAL.contains(&staleness) && take_turn()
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

    /// Brings the views up to date, for a run that is being put aside.
    pub fn close(mut self, state: &State) {
        if self.is_ahead || if state.has_ended() { self.runs.is_marked(state.id()) } else { state.waits_for_children() }
        {
            self.update_views(state, state.status() != Status::Running);
        }
    }

    fn failure(&self, cause: io::Error) -> Error {
        Error::file("write the journal", &self.directory.join(JOURNAL), cause)
            .fix("free some space or mend the disk, then resume the run")
    }

    fn update_views(&mut self, state: &State, is_at_rest: bool) {
        (self.viewed, self.is_ahead) = ((standing(state), state.updated_at), false);
        if let Err(cause) = self.write_views(state, is_at_rest) {
            log::warn!("cannot update the files in {}: {cause}", self.directory.display());
        }
    }

    fn write_views(&mut self, state: &State, is_at_rest: bool) -> io::Result<()> {
        let stages = self.directory.join("stages");
        if std::mem::take(&mut self.rebuilds) {
            let _ = fs::remove_dir_all(&stages);
            private_file()
                .create(true)
                .open(self.directory.join("blueprint.leviath"))?
                .write_all(state.start.blueprint.as_bytes())?;
        }
        self.logs.flush(&stages)?;
        if is_at_rest {
            state.output.iter().try_for_each(|output| self.replace("final_output", output.content.as_bytes()))?;
            self.replace("stages.json", &serde_json::to_vec(&view::stages(state))?)?;
            self.replace("context.json", &serde_json::to_vec(&ContextView::of(state))?)?;
        }
        // Last, so that whoever sees `complete` here finds the rest in place.
        self.replace(META, &serde_json::to_vec_pretty(&Meta::of(state))?)?;
        if state.has_ended() {
            self.runs.unmark(state.id())?;
        }
        Ok(())
    }

    fn replace(&self, name: &str, content: &[u8]) -> io::Result<()> {
        let draft = self.directory.join(".view.tmp");
        write_private(&draft, content)?;
        fs::rename(draft, self.directory.join(name))
    }
}
