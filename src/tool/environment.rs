//! The tools that describe the machine. Each gives pretty-printed JSON, with null for what is unknown.

use std::collections::BTreeMap;
use std::env;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::policy::secrets::EnvFilter;
use crate::run::ToolOutput;

fn pretty(value: Value) -> ToolOutput {
    ToolOutput::ok(format!("{value:#}"))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn search_path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect()
}

pub fn current_time() -> ToolOutput {
    let now = jiff::ZonedDateTime::now();
    let local = |format: &str| now.strftime(format).to_string();
    pretty(json!({
        "utc": now.timestamp().strftime("%FT%TZ").to_string(),
        "local": local("%FT%T%:z"),
        "timezone": now.time_zone().iana_name(),
        "utc_offset": local("%:z"),
        "unix": now.timestamp().as_second(),
        "date": local("%F"),
        "time": local("%T"),
        "weekday": local("%A"),
        "iso_week": local("%G-W%V"),
        "day_of_year": now.day_of_year(),
        "hour_24": now.hour(),
    }))
}

pub fn system_info(workdir: &Path) -> ToolOutput {
    let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let field =
        |key: &str| release.lines().find_map(|line| line.strip_prefix(key)).map(|value| value.trim_matches('"'));
    pretty(json!({
        "os": env::consts::OS,
        "os_name": field("NAME="),
        "os_version": field("VERSION_ID="),
        "os_family": env::consts::FAMILY,
        "arch": env::consts::ARCH,
        "cpu_count": std::thread::available_parallelism().ok(),
        "hostname": rustix::system::uname().nodename().to_string_lossy(),
        "path_separator": ":",
        "line_ending": "lf",
        "executable_suffix": env::consts::EXE_SUFFIX,
        "disk": { "available_bytes": fs2::available_space(workdir).ok(), "total_bytes": fs2::total_space(workdir).ok() },
    }))
}

pub fn locale_info() -> ToolOutput {
    let raw = ["LC_ALL", "LC_MESSAGES", "LANG"].into_iter().find_map(variable);
    let name =
        raw.as_deref().and_then(|raw| raw.split(['.', '@']).next()).filter(|name| !["C", "POSIX"].contains(name));
    let part = |index| name.and_then(|name| name.split(['_', '-']).nth(index));
    pretty(
        json!({ "locale": name.map(|name| name.replace('_', "-")), "language": part(0), "region": part(1), "raw": raw }),
    )
}

pub fn environment_info(workdir: &Path, filter: &EnvFilter) -> ToolOutput {
    let all =
        env::vars_os().map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()));
    let (withheld, shown): (BTreeMap<_, _>, BTreeMap<_, _>) = all.partition(|(name, _)| filter.hides_from_model(name));
    let directory = |name, in_home| variable(name).or_else(|| Some(format!("{}/{in_home}", variable("HOME")?)));
    pretty(json!({
        "working_directory": workdir.to_string_lossy(),
        "home_directory": variable("HOME"),
        "temp_directory": env::temp_dir().to_string_lossy(),
        "config_directory": directory("XDG_CONFIG_HOME", ".config"),
        "data_directory": directory("XDG_DATA_HOME", ".local/share"),
        "path_separator": ":",
        "path_entries": search_path().iter().map(|entry| entry.to_string_lossy()).collect::<Vec<_>>(),
        "environment_variables": shown,
        "withheld_variables": withheld.keys().collect::<Vec<_>>(),
    }))
}

/// The program that `command` would run from `workdir`.
pub fn which(workdir: &Path, command: &str) -> Option<PathBuf> {
    let directories = if command.contains('/') { vec![PathBuf::new()] } else { search_path() };
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    directories.iter().map(|directory| workdir.join(directory).join(command)).find(is_program)
}

pub fn which_command(workdir: &Path, command: &str) -> ToolOutput {
    let path = which(workdir, command);
    pretty(json!({ "command": command, "found": path.is_some(), "path": path.as_deref().map(Path::to_string_lossy) }))
}
