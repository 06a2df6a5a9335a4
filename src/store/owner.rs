//! Who may write to a run.
//!
//! A process holds one lock for its whole life, and a run names the process that has it. So a run
//! is free the instant that process ends, however it ends, and holding a run costs no descriptor.
//! Nothing is judged by a pid.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use fs2::FileExt;

use super::{Runs, file_names, make_directory, private_file, random_hex};
use crate::error::{Error, ErrorKind, Result};
use crate::run::{State, Stop};
use crate::text;

const HOSTS: &str = ".hosts";
const UNFINISHED: &str = ".unfinished";
const KEYS: &str = ".keys";

const LATER: &str = "try again when it has stopped, or add --lock-wait DURATION";

/// This process, as the runs directory knows it.
pub struct Host {
    pub id: String,
    path: PathBuf,
    _lock: File,
}

impl Host {
    /// Frees its runs now, without waiting for the process to end.
    pub fn retire(&self) {
        let _ = fs::remove_file(self.path.with_extension("sock"));
        let _ = fs::remove_file(&self.path);
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.retire();
    }
}

/// A run key, locked against every other process.
pub struct KeyLock {
    file: File,
    path: PathBuf,
}

impl KeyLock {
    /// On disk before the run exists, so that no run of the key is ever unknown to it.
    pub fn assign(&self, id: &str) -> Result<()> {
        let write = || {
            self.file.set_len(0)?;
            (&self.file).write_all(id.as_bytes())?;
            self.file.sync_data()?;
            self.path.parent().map_or(Ok(()), |keys| File::open(keys)?.sync_all())
        };
        write().map_err(|cause| Error::file("write", &self.path, cause))
    }
}

impl Runs {
    pub fn register_host(&self) -> Result<Host> {
        let id = random_hex::<8>();
        let path = self.directory.join(HOSTS).join(&id);
        let register = || -> io::Result<File> {
            [HOSTS, UNFINISHED].iter().try_for_each(|name| make_directory(&self.directory.join(name)))?;
            let lock = private_file().create_new(true).open(&path)?;
            lock.lock_exclusive()?;
            Ok(lock)
        };
        let lock = register().map_err(|cause| {
            Error::setup(format!("cannot keep runs in {}: {cause}", self.directory.display()))
                .fix("set LEVIATH_HOME (or LEVIATH_RUNS_DIR) to a directory this user can write")
        })?;
        Ok(Host { id, path, _lock: lock })
    }

    /// Where the host `id` takes requests, if it does.
    pub fn socket_of(&self, host: &str) -> PathBuf {
        self.directory.join(HOSTS).join(host).with_extension("sock")
    }

    pub fn unfinished(&self) -> Vec<String> {
        file_names(&self.directory.join(UNFINISHED))
    }

    /// The run, if it has ended and its views are in place.
    pub fn load_if_finished(&self, id: &str) -> Result<Option<State>> {
        let state = if self.marker(id).exists() { None } else { self.load_if_any(id)? };
        Ok(state.filter(|state| state.stop.as_ref().is_some_and(Stop::is_final)))
    }

    fn marker(&self, id: &str) -> PathBuf {
        self.directory.join(UNFINISHED).join(id)
    }

    /// The live host that has the run `id`.
    pub fn holder(&self, id: &str) -> Option<String> {
        let host = fs::read_to_string(self.marker(id))
            .ok()
            .filter(|host| !host.is_empty() && host.chars().all(|c| c.is_ascii_hexdigit()))?;
        let path = self.directory.join(HOSTS).join(&host);
        match File::open(&path).and_then(|lock| FileExt::try_lock_shared(&lock).map(|()| lock)) {
            Ok(lock) => drop(Host { id: host, path, _lock: lock }),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            // When in doubt it is held: two writers are worse than none.
            Err(_) => return Some(host),
        }
        None
    }

    /// Makes `host` the run's writer. `journal` is locked meanwhile, so two cannot both find the run free.
    pub(super) fn take(&self, id: &str, journal: &File, host: &Host) -> Result<()> {
        let marker = self.marker(id);
        let failed = |cause| Error::file("write", &marker, cause);
        journal.lock_exclusive().map_err(failed)?;
        let taken = match self.holder(id) {
            Some(holder) if holder == host.id => Ok(()),
            Some(_) => Err(Error::new(ErrorKind::Busy, format!("another process holds run {id}")).fix(LATER).about(id)),
            None => self.mark(id, host).map_err(failed),
        };
        FileExt::unlock(journal).map_err(failed).and(taken)
    }

    pub(super) fn mark(&self, id: &str, host: &Host) -> io::Result<()> {
        private_file().create(true).truncate(true).open(self.marker(id))?.write_all(host.id.as_bytes())
    }

    pub(super) fn unmark(&self, id: &str) -> io::Result<()> {
        fs::remove_file(self.marker(id))
    }

    fn key_file(&self, key: &str) -> PathBuf {
        self.directory.join(KEYS).join(text::sha256(key))
    }

    /// Empty if the key is new.
    pub fn run_of_key(&self, key: &str) -> Result<String> {
        match fs::read_to_string(self.key_file(key)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(String::new()),
            read => read.map_err(|cause| Error::file("read", &self.key_file(key), cause)),
        }
    }

    pub fn lock_key(&self, key: &str) -> Result<KeyLock> {
        let path = self.key_file(key);
        let file = make_directory(&self.directory.join(KEYS)).and_then(|()| private_file().create(true).open(&path));
        match file.and_then(|file| file.try_lock_exclusive().map(|()| file)) {
            Ok(file) => Ok(KeyLock { file, path }),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                Err(Error::new(ErrorKind::Busy, format!("another process is starting the run of key `{key}`"))
                    .fix(LATER))
            }
            Err(cause) => Err(Error::file("lock", &path, cause)),
        }
    }
}
