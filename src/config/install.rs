//! Where an install keeps its files, and the reading of its config.

use std::collections::HashMap;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::{Config, providers};
use crate::document::{self, Problem};
use crate::error::{Error, ErrorKind, Result};
use crate::text;

/// In the home directory.
const CREDENTIAL_STORES: [&str; 14] = [
    ".ssh",
    ".aws",
    ".azure",
    ".gnupg",
    ".kube",
    ".docker",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".pgpass",
    ".git-credentials",
    ".cargo/credentials.toml",
    ".config/gh",
    ".config/gcloud",
];

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Paths {
    /// `~/.leviath`.
    pub root: PathBuf,
    pub config: PathBuf,
    pub runs: PathBuf,
}

/// A file's inode, size and time of change.
pub type Stamp = (u64, u64, i64, i64);

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn key_files() -> impl Iterator<Item = PathBuf> {
    providers::key_variables().filter_map(|name| variable(&format!("{name}_FILE"))).map(PathBuf::from)
}

impl Paths {
    pub fn from_environment() -> Result<Self> {
        let absolute = |name: &str| match env::var_os(name).filter(|value| !value.is_empty()) {
            Some(value) => {
                std::path::absolute(value).map(Some).map_err(|cause| Error::setup(format!("{name}: {cause}")))
            }
            None => Ok(None),
        };
        let home =
            absolute("LEVIATH_HOME")?.or(env::var_os("HOME").map(PathBuf::from).filter(|home| home.is_absolute()));
        let root = home.map(|home| home.join(".leviath")).ok_or_else(|| {
            Error::setup("there is nowhere to keep runs: neither LEVIATH_HOME nor HOME names a directory")
                .fix("set LEVIATH_HOME to a directory this user can write")
        })?;
        Ok(Self {
            config: absolute("LEVIATH_CONFIG_PATH")?.unwrap_or_else(|| root.join("config.toml")),
            runs: absolute("LEVIATH_RUNS_DIR")?.unwrap_or_else(|| root.join("runs")),
            root,
        })
    }

    pub fn daemon_socket(&self) -> PathBuf {
        self.root.join("control.sock")
    }

    /// What no tool may read or write, wherever the workdir is.
    pub fn protected(&self) -> Vec<PathBuf> {
        let own = [&self.root, &self.config, &self.runs].map(PathBuf::clone);
        let credentials =
            variable("HOME").into_iter().flat_map(|home| CREDENTIAL_STORES.map(|name| Path::new(&home).join(name)));
        own.into_iter().chain(credentials).chain(key_files()).map(|path| path.canonicalize().unwrap_or(path)).collect()
    }

    /// What changes whenever [`load_config`](Self::load_config) would read something else. `None` for a file that is missing.
    pub fn config_stamps(&self) -> Vec<Option<Stamp>> {
        let stamp = |path: PathBuf| {
            fs::metadata(path).ok().map(|file| (file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
        };
        [self.config.clone()].into_iter().chain(key_files()).map(stamp).collect()
    }

    /// The config file, if there is one, laid over the environment.
    pub fn load_config(&self) -> Result<Config> {
        let mut keys = HashMap::new();
        for name in providers::key_variables() {
            let Some(path) = variable(&format!("{name}_FILE")) else { continue };
            let key = read_text(Path::new(&path)).map_err(|cause| {
                Error::setup(format!("cannot read {name}_FILE {path}: {cause}"))
                    .fix("point it at a file that holds the key")
            })?;
            keys.insert(name, text::as_edited(&key));
        }
        let source = match read_text(&self.config) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => String::new(),
            read => read.map_err(|cause| Error::file("read", &self.config, cause).of_kind(ErrorKind::Setup))?,
        };
        let environment = |name: &str| variable(name).or_else(|| keys.get(name).cloned());
        let mut config = Config::parse(&source, &environment)
            .map_err(|problem| Error::setup(problem.in_file(self.config.display())).fix(problem.fix))?;

        // Not from wherever this process happens to be, which for the daemon means nothing.
        let beside_config = |path: &String| self.config.with_file_name("").join(path).to_string_lossy().into_owned();
        config.agent_paths = config.agent_paths.iter().map(beside_config).collect();

        let is_open =
            fs::metadata(&self.config).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o077 != 0);
        if is_open && fs::set_permissions(&self.config, fs::Permissions::from_mode(0o600)).is_ok() {
            let message = "other users could read this file, so it is now private (0600)".to_owned();
            config.warnings.push(Problem { line: 1, key: String::new(), message, fix: "nothing more to do".into() });
        }
        Ok(config)
    }
}

/// A UTF-8 file of the size that settings and inputs may have.
pub fn read_text(path: &Path) -> io::Result<String> {
    read_limited(fs::File::open(path)?)
}

pub fn read_limited(source: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    if source.take(document::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? > document::MAX_BYTES {
        return Err(io::Error::other(format!("it is larger than the limit of {} MiB", document::MAX_BYTES >> 20)));
    }
    String::from_utf8(bytes)
        .map_err(|cause| io::Error::other(format!("it is not UTF-8 text ({cause}); save it as UTF-8")))
}
