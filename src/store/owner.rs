//! Who may write to a run.
//!
//! A process holds one lock for its whole life, and a run names the process that has it. So a run
//! is free the instant that process ends, however it ends, and holding a run costs no descriptor.
//! Nothing is judged by a pid.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use fs2::FileExt;
use serde::{Deserialize, Serialize};

use super::{Runs, file_names, make_directory, private_file, random_hex, write_private};
use crate::error::{Error, ErrorKind, Result};
use crate::text;

const HOSTS: &str = ".hosts";
const UNFINISHED: &str = ".unfinished";
const KEYS: &str = ".keys";

const LATER: &str = "try again when it has stopped, or add --lock-wait DURATION";

/// Where a host takes requests.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address {
    pub socket: PathBuf,
    pub token: String,
}

/// This process, as the runs directory knows it.
pub struct Host {
    pub id: String,
    pub address: Address,
    path: PathBuf,
    lock: File,
}

impl Host {
    /// Frees its runs now, without waiting for the process to end.
    pub fn retire(&self) {
        let _ = fs::remove_file(&self.address.socket);
        if !is_daemon(&self.id) {
            let _ = fs::remove_file(&self.path);
        }
        let _ = FileExt::unlock(&self.lock);
    }
}

/// A daemon keeps its id and its file from one start to the next, so that taking its runs back writes nothing.
pub fn is_daemon(host: &str) -> bool {
    host.starts_with("daemon-")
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
    /// `daemon_socket` is set for the daemon, which must know that no other has that socket.
    pub fn register_host(&self, daemon_socket: Option<&Path>) -> Result<Host> {
        let place = |socket: &Path| {
            [socket.as_os_str().as_encoded_bytes(), rustix::system::uname().nodename().to_bytes()].concat()
        };
        let id = daemon_socket
            .map_or_else(random_hex::<8>, |socket| format!("daemon-{}", &text::sha256(place(socket))[..16]));
        let path = self.directory.join(HOSTS).join(&id);
        let address = Address {
            socket: daemon_socket.map_or_else(|| path.with_extension("sock"), Path::to_owned),
            token: random_hex::<16>(),
        };
        let register = || -> io::Result<File> {
            [HOSTS, UNFINISHED].iter().try_for_each(|name| make_directory(&self.directory.join(name)))?;
            let mut lock = private_file().create(true).open(&path)?;
            lock.lock_exclusive()?;
            lock.set_len(0)?;
            lock.write_all(&serde_json::to_vec(&address)?)?;
            Ok(lock)
        };
        let lock = register().map_err(|cause| {
            Error::setup(format!("cannot keep runs in {}: {cause}", self.directory.display()))
                .fix("set LEVIATH_HOME (or LEVIATH_RUNS_DIR) to a directory this user can write")
        })?;
        Ok(Host { id, address, path, lock })
    }

    pub fn address_of(&self, host: &str) -> Option<Address> {
        serde_json::from_slice(&fs::read(self.directory.join(HOSTS).join(host)).ok()?).ok()
    }

    /// Also clears away what a dead host left.
    fn is_alive(&self, host: &str) -> bool {
        let path = self.directory.join(HOSTS).join(host);
        match File::open(&path).and_then(|lock| FileExt::try_lock_shared(&lock).and_then(|()| lock.metadata())) {
            // An empty one is of a host that is about to lock it.
            Ok(file) if file.len() > 0 && !is_daemon(host) => {
                drop([path.with_extension("sock"), path].map(fs::remove_file))
            }
            Ok(_) => {}
            // When in doubt it is alive: two writers are worse than none.
            Err(cause) => return cause.kind() != io::ErrorKind::NotFound,
        }
        false
    }

    pub fn unfinished(&self) -> Vec<String> {
        file_names(&self.markers())
    }

    pub(super) fn markers(&self) -> PathBuf {
        self.directory.join(UNFINISHED)
    }

    fn marker(&self, id: &str) -> PathBuf {
        self.markers().join(id)
    }

    /// Whether the run has yet to end, or its views to be written.
    pub fn is_marked(&self, id: &str) -> bool {
        self.marker(id).is_file()
    }

    fn named_host(&self, id: &str) -> Option<String> {
        fs::read_to_string(self.marker(id))
            .ok()
            .filter(|host| !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'))
    }

    /// The live host that has the run `id`.
    pub fn holder(&self, id: &str) -> Option<String> {
        self.named_host(id).filter(|host| self.is_alive(host))
    }

    /// Makes `host` the run's writer. `journal` is locked meanwhile, so two cannot both find the run free.
    pub(super) fn take(&self, id: &str, journal: &File, host: &Host) -> Result<()> {
        let marker = self.marker(id);
        let failed = |cause| Error::file("write", &marker, cause);
        journal.lock_exclusive().map_err(failed)?;
        let taken = match self.named_host(id) {
            Some(named) if named == host.id => Ok(()),
            Some(named) if self.is_alive(&named) => {
                Err(Error::new(ErrorKind::Busy, format!("another process holds run {id}")).fix(LATER).about(id))
            }
            _ => self.mark(id, &host.id).map_err(failed),
        };
        FileExt::unlock(journal).map_err(failed).and(taken)
    }

    /// Leaves an unfinished run for any host to take.
    pub fn disown(&self, id: &str) -> Result<()> {
        self.mark(id, "").map_err(|cause| Error::file("write", &self.marker(id), cause))
    }

    pub(super) fn mark(&self, id: &str, host: &str) -> io::Result<()> {
        write_private(&self.marker(id), host)
    }

    pub(super) fn unmark(&self, id: &str) -> io::Result<()> {
        fs::remove_file(self.marker(id))
    }

    fn key_file(&self, key: &str) -> PathBuf {
        self.directory.join(KEYS).join(text::sha256(key))
    }

    /// Forgets the keys whose runs are among `ids`.
    pub(super) fn forget_keys(&self, ids: &std::collections::HashSet<&str>) {
        let keys = self.directory.join(KEYS);
        for path in file_names(&keys).iter().map(|name| keys.join(name)) {
            let lock = File::open(&path).and_then(|file| file.try_lock_exclusive().map(|()| file));
            if lock.is_ok() && fs::read_to_string(&path).is_ok_and(|id| ids.contains(id.as_str())) {
                let _ = fs::remove_file(path);
            }
        }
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
