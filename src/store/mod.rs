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
mod prune;
mod writer;

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use sha2::{Digest, Sha256};

pub use owner::{Address, Host, KeyLock, is_daemon};
pub use prune::Retention;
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
pub fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn private_file() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

/// As [`fs::write`], for this user alone.
pub fn write_private(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    private_file().create(true).truncate(true).open(path)?.write_all(content.as_ref())
}

fn file_names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|name| !name.starts_with('.')).collect()
}

#[derive(Clone, Debug)]
pub struct Runs {
    directory: PathBuf,
    /// When the views of any run last followed mere progress.
    progress_shown_at: Arc<AtomicU64>,
}

/// One row of a listing.
pub struct Listed {
    pub id: String,
    /// An error if the run cannot be read.
    pub headline: Result<Headline>,
}

impl Runs {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, progress_shown_at: Arc::default() }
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

    pub fn no_such_run(&self, id: &str) -> Error {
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

    /// The run `id` and all below it, parents first. A descendant that cannot be read is left out.
    pub fn load_tree(&self, id: &str) -> Result<Vec<State>> {
        let mut tree = vec![self.load(id)?];
        let mut next = 0;
        while let Some(parent) = tree.get(next) {
            let children: Vec<State> =
                parent.children.iter().filter_map(|child| self.load_if_any(child).ok()?).collect();
            tree.extend(children);
            next += 1;
        }
        Ok(tree)
    }

    /// Every run's id, newest first.
    pub fn ids(&self) -> Vec<String> {
        let mut ids = file_names(&self.directory);
        ids.sort_by_cached_key(|id| {
            std::cmp::Reverse((id.rsplit('-').nth(1).and_then(|time| time.parse::<u64>().ok()), id.clone()))
        });
        ids
    }

    fn viewed_headline(&self, id: &str) -> Option<Headline> {
        serde_json::from_slice(&fs::read(self.path(id).join(META)).ok()?).ok()
    }

    /// A run that has ended is read from `meta.json`; its journal says no more.
    pub fn listed(&self, id: &str) -> Option<Listed> {
        let headline = match self.viewed_headline(id).filter(|_| !self.is_marked(id)) {
            Some(headline) => Ok(headline),
            None => self.load_if_any(id).transpose()?.map(|state| Headline::of(&state)),
        };
        Some(Listed { id: id.to_owned(), headline })
    }

    /// Makes new runs survive a loss of power. Many at once share the disk's commits.
    pub fn sync<'a>(&self, ids: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let of_runs = ids.into_iter().flat_map(|id| [self.path(id).join(JOURNAL), self.path(id)]);
        let mut paths = of_runs.chain([self.directory.clone(), self.markers()]);
        paths.try_for_each(|path| {
            File::open(&path).and_then(|file| file.sync_all()).map_err(|cause| Error::file("sync", &path, cause))
        })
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
