//! The runs directory: journals, the views made from them, and who may write to which.
//!
//! ```text
//! runs/<id>/run.lvr        the journal, the only truth
//! runs/<id>/...            views and blobs
//! runs/.unfinished/<id>    one for each run that has not ended, naming the host that last took it
//! runs/.hosts/<host>       locked for as long as that process lives
//! runs/.keys/<digest>      the run that a run key stands for
//! ```

mod journal;
mod logs;
mod owner;
mod writer;

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

pub use owner::{Host, KeyLock};
pub use writer::Writer;

use crate::error::{Error, Result};
use crate::run::view::Headline;
use crate::run::{Millis, Record, State};
use crate::text;

const JOURNAL: &str = "run.lvr";
const META: &str = "meta.json";

pub fn random_hex<const BYTES: usize>() -> String {
    let mut bytes = [0; BYTES];
    getrandom::getrandom(&mut bytes).expect("the system has a source of randomness");
    text::hex(&bytes)
}

pub fn now() -> Millis {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as Millis)
}

/// Makes a directory, and those above it, for this user alone.
fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn private_file() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

fn file_names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|name| !name.starts_with('.')).collect()
}

#[derive(Clone, Debug)]
pub struct Runs {
    directory: PathBuf,
}

/// One row of a listing.
pub struct Listed {
    pub id: String,
    /// An error if the run cannot be read.
    pub headline: Result<Headline>,
    /// Whether a live process holds it.
    pub is_held: bool,
}

impl Runs {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory }
    }

    /// `<stem>-<Unix seconds>-<12 hex digits>`.
    pub fn new_id(stem: &str) -> String {
        let stem: String = stem.chars().take(100).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
        // An id that began with a dash would be read as a flag.
        let stem = Some(stem.trim_start_matches('-')).filter(|stem| !stem.is_empty()).unwrap_or("agent");
        format!("{stem}-{}-{}", now() / 1000, random_hex::<6>())
    }

    fn path(&self, id: &str) -> PathBuf {
        self.directory.join(id)
    }

    fn no_such_run(&self, id: &str) -> Error {
        let ids = file_names(&self.directory);
        let meant = text::nearest(id, ids.iter().map(String::as_str)).or(ids
            .iter()
            .map(String::as_str)
            .filter(|known| known.starts_with(id))
            .max());
        let fix = meant.map_or("`lev ps --all` lists the runs".to_owned(), |id| format!("did you mean `{id}`?"));
        Error::failure(format!("there is no run `{id}` in {}", self.directory.display())).fix(fix)
    }

    /// `None` if there is no such run, or its process died before it had stored anything.
    fn open_journal(&self, id: &str, options: &fs::OpenOptions) -> Result<Option<(File, PathBuf)>> {
        let path = self.path(id).join(JOURNAL);
        if !id.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_') {
            return Ok(None);
        }
        match options.open(&path) {
            Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
            opened => Ok(Some((opened.map_err(|cause| Error::file("open", &path, cause))?, path))),
        }
    }

    /// Folds a run's journal, showing `watch` each frame and the state after it.
    fn find(&self, id: &str, mut watch: impl FnMut(&State, Millis, &[Record])) -> Result<Option<State>> {
        let Some((file, path)) = self.open_journal(id, File::options().read(true))? else { return Ok(None) };
        Ok(journal::fold(&file, &path, &mut watch)?.map(|(state, _)| state))
    }

    pub fn replay(&self, id: &str, watch: impl FnMut(&State, Millis, &[Record])) -> Result<State> {
        self.find(id, watch)?.ok_or_else(|| self.no_such_run(id))
    }

    pub fn load(&self, id: &str) -> Result<State> {
        self.replay(id, |_, _, _| {})
    }

    pub fn load_if_any(&self, id: &str) -> Result<Option<State>> {
        self.find(id, |_, _, _| {})
    }

    /// Every run, newest first. Finished ones are read from `meta.json`; their journals say no more.
    pub fn list(&self) -> Vec<Listed> {
        let unfinished: std::collections::HashSet<String> = self.unfinished().into_iter().collect();
        let row = |id: String| {
            let from_view = || serde_json::from_slice(&fs::read(self.path(&id).join(META)).ok()?).ok();
            let headline = match Some(()).filter(|()| !unfinished.contains(&id)).and_then(|()| from_view()) {
                Some(headline) => Ok(headline),
                None => self.load_if_any(&id).transpose()?.map(|state| Headline::of(&state)),
            };
            Some(Listed { is_held: unfinished.contains(&id) && self.holder(&id).is_some(), id, headline })
        };
        let mut rows: Vec<Listed> = file_names(&self.directory).into_iter().filter_map(row).collect();
        rows.sort_by_cached_key(|row| {
            std::cmp::Reverse((row.headline.as_ref().map_or(u64::MAX, |run| run.started_at), row.id.clone()))
        });
        rows
    }

    pub fn blob(&self, id: &str, sha256: &str) -> PathBuf {
        self.path(id).join("blobs").join(sha256)
    }

    /// The digest and size of `source`, which is kept in the run if `keep` is set.
    pub fn add_blob(&self, id: &str, mut source: impl Read, keep: bool) -> io::Result<(String, u64)> {
        let blobs = self.path(id).join("blobs");
        let mut copy =
            keep.then(|| make_directory(&blobs).and_then(|()| tempfile::NamedTempFile::new_in(&blobs))).transpose()?;
        let (mut digest, mut size, mut buffer) = (Sha256::new(), 0, vec![0; 64 << 10]);
        while let length @ 1.. = source.read(&mut buffer)? {
            digest.update(&buffer[..length]);
            size += length as u64;
            copy.iter_mut().try_for_each(|copy| copy.write_all(&buffer[..length]))?;
        }
        let sha256 = text::hex(&digest.finalize());
        copy.map(|copy| copy.persist(self.blob(id, &sha256))?.sync_data()).transpose()?;
        Ok((sha256, size))
    }
}
