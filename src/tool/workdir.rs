//! Keeps file tools inside the working directory.
//!
//! A path is resolved and judged first. It is then opened one component at a time with links
//! forbidden, so a link that appears in between makes the call fail instead of leading it out.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use rustix::fs::{Mode, OFlags};

use crate::run::Stamp;
use crate::text;

pub struct Workdir {
    /// Canonical.
    root: PathBuf,
    protected: Vec<PathBuf>,
}

#[derive(Debug)]
pub enum PathError {
    Outside,
    Protected,
    Io(io::Error),
}

impl<E: Into<io::Error>> From<E> for PathError {
    fn from(cause: E) -> Self {
        Self::Io(cause.into())
    }
}

impl fmt::Display for PathError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Outside => f.write_str("the path, or a link in it, leads outside the working directory"),
            Self::Protected => f.write_str("it belongs to lev or holds credentials, and tools cannot reach it"),
            Self::Io(cause) => cause.fmt(f),
        }
    }
}

/// A name in an open directory inside the workdir.
pub struct Place {
    pub directory: OwnedFd,
    pub name: OsString,
}

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

impl Place {
    /// Never waits, as opening a FIFO would.
    pub fn open(&self, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.directory, &self.name, flags, Mode::from_raw_mode(0o666))?.into())
    }

    pub fn open_file(&self, flags: OFlags) -> io::Result<File> {
        let file = self.open(flags)?;
        match file.metadata()?.file_type() {
            kind if kind.is_file() => Ok(file),
            kind if kind.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
            _ => Err(io::Error::other("it is not a regular file")),
        }
    }
}

impl Workdir {
    pub fn new(root: PathBuf, protected: &[PathBuf]) -> Self {
        // What lies elsewhere is out of reach anyway, and a workdir that the user has put inside one of these is theirs to use.
        Self { protected: protected.iter().filter(|path| path.starts_with(&root)).cloned().collect(), root }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Where `path` really is. It need not exist yet.
    pub fn resolve(&self, path: &str) -> Result<PathBuf, PathError> {
        let written = text::fold_path(&self.root.join(path));
        if !written.starts_with(&self.root) {
            return Err(PathError::Outside);
        }
        let existing = written.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok()).unwrap_or(&self.root);
        // What exists and cannot be resolved is a link to nothing, and a write would create its target.
        let mut real = existing.canonicalize().map_err(|_| PathError::Outside)?;
        real.extend(written.strip_prefix(existing).into_iter().flatten());
        match real {
            _ if !real.starts_with(&self.root) => Err(PathError::Outside),
            _ if self.protected.iter().any(|path| real.starts_with(path)) => Err(PathError::Protected),
            real => Ok(real),
        }
    }

    pub fn locate(&self, path: &str, make_parents: bool) -> Result<Place, PathError> {
        let real = self.resolve(path)?;
        let mut names: Vec<_> = real.strip_prefix(&self.root).into_iter().flatten().collect();
        let name = names.pop().unwrap_or(".".as_ref()).to_owned();
        let mut directory = rustix::fs::open(&self.root, DIRECTORY, Mode::empty())
            .map_err(|cause| io::Error::other(format!("the working directory cannot be opened: {cause}")))?;
        for name in names {
            if make_parents {
                // If it cannot be made and is not there, opening it says so.
                let _ = rustix::fs::mkdirat(&directory, name, Mode::from_raw_mode(0o777));
            }
            directory = rustix::fs::openat(&directory, name, DIRECTORY, Mode::empty())?;
        }
        Ok(Place { directory, name })
    }

    pub fn open(&self, path: &str) -> Result<File, PathError> {
        Ok(self.locate(path, false)?.open_file(OFlags::RDONLY)?)
    }

    /// Whether a program that is given `word` as a path, and may descend from there or from the workdir, stays in bounds.
    pub fn is_readable(&self, word: &str) -> bool {
        self.protected.is_empty() && !word.split('/').any(|name| name == "..") && self.resolve(word).is_ok()
    }

    pub fn stamp(&self, path: &str) -> Stamp {
        let metadata = self.resolve(path).ok().and_then(|real| fs::metadata(real).ok());
        metadata.map_or_else(Stamp::default, |file| Stamp {
            size: file.len(),
            inode: file.ino(),
            modified_ns: file.mtime().wrapping_mul(1_000_000_000).wrapping_add(file.mtime_nsec()),
        })
    }
}
