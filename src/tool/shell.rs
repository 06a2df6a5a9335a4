//! The shell tool: which shell, in what environment, and how its outcome is worded.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::process;
use crate::interrupt::Interrupt;
use crate::policy::secrets::EnvFilter;
use crate::run::ToolOutput;

/// Whatever would wait for a person returns at once.
const UNATTENDED: [(&str, &str); 7] = [
    ("PAGER", "cat"),
    ("GIT_PAGER", "cat"),
    ("EDITOR", "true"),
    ("VISUAL", "true"),
    ("GIT_EDITOR", "true"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("DEBIAN_FRONTEND", "noninteractive"),
];

fn shell() -> PathBuf {
    let preferred = env::var_os("SHELL")
        .map(PathBuf::from)
        .filter(|path| ["zsh", "bash", "sh"].iter().any(|name| path.ends_with(name)));
    let usual = ["/bin/bash", "/usr/bin/bash", "/bin/zsh", "/usr/bin/zsh"].map(PathBuf::from);
    preferred
        .into_iter()
        .chain(usual)
        .find(|path| path.is_absolute() && path.is_file())
        .unwrap_or_else(|| "/bin/sh".into())
}

pub struct Ran {
    /// `None` if it ran out of time; -1 if a signal ended it.
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

pub fn run(
    line: &str,
    workdir: &Path,
    filter: &EnvFilter,
    timeout: Duration,
    interrupt: &Interrupt,
) -> Result<Ran, String> {
    let mut command = process::command(shell());
    command.args(["-c", "--", line]).current_dir(workdir).envs(UNATTENDED);
    for (name, _) in env::vars_os().filter(|(name, _)| filter.hides_from_shell(&name.to_string_lossy())) {
        command.env_remove(name);
    }
    // A repository can name a program here, which even `git ls-files` would run.
    let git_settings = env::var("GIT_CONFIG_PARAMETERS").unwrap_or_default();
    command.env("GIT_CONFIG_PARAMETERS", format!("{git_settings} 'core.fsmonitor=false'").trim_start());
    let finished =
        process::run(command, timeout, interrupt).map_err(|cause| format!("cannot run the command: {cause}"))?;
    Ok(Ran {
        code: finished.status.map(|status| status.code().unwrap_or(-1)),
        stdout: finished.stdout.into_text("stdout"),
        stderr: finished.stderr.into_text("stderr"),
    })
}

impl Ran {
    pub fn report(self, line: &str, timeout: Duration) -> ToolOutput {
        let section =
            |name: &str, text: &str| if text.trim().is_empty() { String::new() } else { format!("\n{name}:\n{text}") };
        let streams = section("stdout", &self.stdout) + &section("stderr", &self.stderr);
        let text = match self.code {
            Some(0) if streams.is_empty() => "[The command succeeded and printed nothing.]".to_owned(),
            Some(0) => self.stdout + &section("stderr", &self.stderr),
            Some(code) => format!("[exit code {code}]{streams}"),
            None => format!("[timed out] after {} s (`shell_timeout_secs`): {line}{streams}", timeout.as_secs()),
        };
        ToolOutput { fell_short: self.code != Some(0), ..ToolOutput::ok(text) }
    }

    pub fn into_output(self) -> Result<String, String> {
        match self.code {
            Some(0) => Ok(self.stdout + &self.stderr),
            Some(code) => Err(format!("it exited with {code}: {}", crate::text::one_line(&self.stderr, 200))),
            None => Err("it timed out (`script_shell_timeout_secs`)".to_owned()),
        }
    }
}
