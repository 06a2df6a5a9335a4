//! Finds a blueprint by path or name, and reads the files beside it.

use std::fs;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Blueprint, Extensions, FILE_NAME};
use crate::config::Config;
use crate::config::install::{Paths, read_text};
use crate::error::{Error, ErrorKind, Result};
use crate::text;

macro_rules! bundled {
    ($($path:literal),+ $(,)?) => {
        &[$(($path, include_str!(concat!("../../blueprints/", $path)))),+]
    };
}

/// Every file under `blueprints/`.
const BUNDLED: &[(&str, &str)] = bundled![
    "log-analyzer/agent.leviath",
    "log-analyzer/tests/outage.toml",
    "log-analyzer/tests/outage/api.log",
    "log-analyzer/tests/outage/deploy.log",
    "log-analyzer/tests/outage/postgres.log",
];

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Origin {
    /// The canonical path of the manifest.
    Disk(PathBuf),
    Bundled(String),
}

/// The text of a blueprint, and where it came from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    pub text: String,
    origin: Origin,
}

impl Source {
    /// The blueprint that a run stored, with the [`label`](Self::label) that it had.
    pub fn stored(text: String, label: &str) -> Self {
        let bundled = label.strip_prefix("bundled:").and_then(|rest| rest.split('/').next());
        Self {
            text,
            origin: bundled.map_or_else(|| Origin::Disk(label.into()), |name| Origin::Bundled(name.to_owned())),
        }
    }

    /// The names of the installed agents and then the bundled ones.
    pub fn names(paths: Option<&Paths>, config: Option<&Config>) -> Vec<String> {
        let mut names: Vec<String> = shelves(paths, config).iter().flat_map(|shelf| file_names(shelf)).collect();
        names.sort();
        names.extend(
            BUNDLED.iter().filter_map(|(path, _)| Some(path.strip_suffix(FILE_NAME)?.trim_end_matches('/').to_owned())),
        );
        names
    }

    /// `target` is a manifest, a directory that holds one, or the name of an installed or bundled
    /// agent. A relative path starts at `base`; without one, only a name will do.
    pub fn find(target: &str, base: Option<&Path>, paths: Option<&Paths>, config: Option<&Config>) -> Result<Self> {
        let is_name = matches!(Path::new(target).components().collect::<Vec<_>>()[..], [Component::Normal(_)]);
        let as_path = base.map(|base| base.join(target));
        let on_shelf = |shelf: PathBuf| {
            if shelf.ends_with(target) && shelf.join(FILE_NAME).is_file() { shelf } else { shelf.join(target) }
        };
        let directories =
            as_path.clone().into_iter().chain(shelves(paths, config).into_iter().filter(|_| is_name).map(on_shelf));
        // A file that only shares an agent's name, such as its saved output, is not that agent.
        let as_file = as_path.filter(|path| !is_name || path.extension().is_some());
        let mut manifests = as_file.into_iter().chain(directories.map(|directory| directory.join(FILE_NAME)));
        if let Some(path) = manifests.find(|path| path.is_file()) {
            let read = || Ok(Self { text: read_text(&path)?, origin: Origin::Disk(path.canonicalize()?) });
            return read().map_err(|cause: std::io::Error| Error::file("read", &path, cause).of_kind(ErrorKind::Setup));
        }
        if let Some((_, text)) = BUNDLED.iter().find(|(path, _)| *path == format!("{target}/{FILE_NAME}")) {
            return Ok(Self { text: (*text).to_owned(), origin: Origin::Bundled(target.to_owned()) });
        }
        let names = Self::names(paths, config);
        let fix = format!(
            "give the path of an {FILE_NAME}, or an agent's name: {}",
            text::suggest(target, names.iter().map(String::as_str))
        );
        Err(Error::setup(format!("there is no blueprint at `{target}`")).fix(fix))
    }

    /// The manifest's path, as messages and `meta.json` show it.
    pub fn label(&self) -> String {
        match &self.origin {
            Origin::Disk(path) => path.display().to_string(),
            Origin::Bundled(name) => format!("bundled:{name}/{FILE_NAME}"),
        }
    }

    pub fn directory(&self) -> Option<&Path> {
        match &self.origin {
            Origin::Disk(path) => path.parent(),
            Origin::Bundled(_) => None,
        }
    }

    /// The name of the blueprint's directory.
    pub fn stem(&self) -> String {
        match &self.origin {
            Origin::Disk(_) => {
                self.directory().and_then(Path::file_name).unwrap_or_default().to_string_lossy().into_owned()
            }
            Origin::Bundled(name) => name.clone(),
        }
    }

    /// Parses the text and checks that its scripts are there.
    pub fn load(&self) -> Result<Blueprint> {
        let blueprint = Blueprint::parse(&self.text).map_err(|invalid| invalid.into_error(&self.label()))?;
        let outputs = blueprint.stages.iter().filter_map(|stage| stage.output.as_ref()).chain(&blueprint.output);
        let hooks = blueprint.stages.iter().flat_map(|stage| stage.hooks.iter().map(|(_, script)| script));
        let renderers = blueprint.all_regions().filter_map(|region| region.script.as_ref().map(|(script, _)| script));
        for script in hooks.chain(renderers).chain(outputs.filter_map(|output| output.validator.as_ref())) {
            self.read(script).map_err(|why| {
                let message = format!("validation failed: {}: cannot read the script `{script}`: {why}", self.label());
                Error::setup(message).fix("keep scripts in the blueprint's directory and name them relative to it")
            })?;
        }
        Ok(blueprint)
    }

    /// A text file inside the blueprint's directory.
    pub fn read(&self, relative: &str) -> Result<String, String> {
        let Some(directory) = self.directory() else {
            let wanted = format!("{}/{relative}", self.stem());
            let found = BUNDLED.iter().find(|(path, _)| *path == wanted);
            return found.map(|(_, text)| (*text).to_owned()).ok_or_else(|| "there is no such file".to_owned());
        };
        let path = directory.join(relative).canonicalize().map_err(|cause| cause.to_string())?;
        if !path.starts_with(directory) || !path.is_file() {
            return Err("it is not a file inside the blueprint's directory".to_owned());
        }
        read_text(&path).map_err(|cause| cause.to_string())
    }

    /// The files at any depth under `relative`, as sorted paths from the blueprint's directory.
    pub fn files_under(&self, relative: &str) -> Vec<String> {
        let Some(directory) = self.directory() else {
            let inside = BUNDLED.iter().filter_map(|(path, _)| Path::new(path).strip_prefix(self.stem()).ok());
            return inside.filter(|path| path.starts_with(relative)).map(|path| path.display().to_string()).collect();
        };
        let walk = walkdir::WalkDir::new(directory.join(relative)).sort_by_file_name().into_iter().flatten();
        let files = walk.filter(|entry| entry.file_type().is_file());
        files.filter_map(|entry| Some(entry.path().strip_prefix(directory).ok()?.to_str()?.to_owned())).collect()
    }

    pub fn extensions(&self, paths: Option<&Paths>, config: Option<&Config>) -> Extensions {
        let directories =
            self.directory().into_iter().chain(paths.map(|paths| paths.root.as_path())).map(|base| base.join("tools"));
        let mut script_tools = Vec::new();
        for directory in directories {
            for file in file_names(&directory) {
                let Some(stem) = file.strip_suffix(".rhai") else { continue };
                let script = read_text(&directory.join(&file)).unwrap_or_default();
                let declared = script.lines().find_map(|line| line.split_once("@tool ")).map(|(_, name)| name.trim());
                script_tools.push(declared.unwrap_or(stem).to_owned());
            }
        }
        Extensions { script_tools, has_mcp_servers: config.is_some_and(|config| !config.mcp_servers.is_empty()) }
    }
}

/// The directories that hold installed agents.
fn shelves(paths: Option<&Paths>, config: Option<&Config>) -> Vec<PathBuf> {
    let configured = config.iter().flat_map(|config| &config.agent_paths).map(PathBuf::from);
    paths.map(|paths| paths.root.join("agents")).into_iter().chain(configured).collect()
}

fn file_names(directory: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_under_blueprints_is_compiled_in() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("blueprints");
        let on_disk = Source { text: String::new(), origin: Origin::Disk(root.join(FILE_NAME)) }.files_under("");
        let mut compiled: Vec<&Path> = BUNDLED.iter().map(|(path, _)| Path::new(path)).collect();
        compiled.sort();
        assert_eq!(on_disk.iter().map(Path::new).collect::<Vec<_>>(), compiled);
    }
}
