//! The tools that reach the machine: files, the shell and facts about the environment.

mod environment;
mod files;
mod process;
mod shell;
mod workdir;

use std::sync::Arc;

pub use environment::which;
pub use process::raise_file_limit;
#[cfg(feature = "cli")]
pub use process::{THRIFTY_MALLOC, detach, withhold_descriptors};
pub use workdir::{PathError, Workdir};

use crate::config::Config;
use crate::interrupt::Interrupt;
use crate::policy::secrets::Redactor;
use crate::run::{Job, ToolOutput};
use crate::toolset::Effect;

pub struct Toolbox {
    pub workdir: Workdir,
    config: Arc<Config>,
    redactor: Redactor,
}

impl Toolbox {
    pub fn new(workdir: Workdir, config: Arc<Config>) -> Self {
        Self { workdir, redactor: config.redactor(), config }
    }

    pub fn run(&self, job: &Job, interrupt: &Interrupt) -> ToolOutput {
        let workdir = &self.workdir;
        let mut output = match &job.effect {
            Effect::ReadFile(read) => files::read_file(workdir, read, job.wants_files),
            Effect::ReadFiles { paths } => files::read_files(workdir, paths, job.wants_files),
            Effect::ListDir { path } => files::list_dir(workdir, path.as_deref().unwrap_or(".")).into(),
            Effect::WriteFile { path, content, append: None | Some(false) }
                if content.contains(Redactor::MARK) && self.holds_key(path) =>
            {
                ToolOutput::error(format!(
                    "{path} holds a key that you were shown as {}, and this would overwrite it; use edit_file",
                    Redactor::MARK
                ))
            }
            Effect::WriteFile { path, content, append } => files::modify(
                workdir,
                path,
                if *append == Some(true) { files::Write::Append(content) } else { files::Write::Replace(content) },
                job,
            ),
            Effect::EditFile { path, old_str, new_str } => {
                files::modify(workdir, path, files::Write::Edit { old: old_str, new: new_str }, job)
            }
            Effect::Shell { command } => {
                let timeout = self.config.limits.shell_timeout;
                shell::run(command, workdir.root(), &self.config.security.env, timeout, interrupt)
                    .map(|ran| ran.report(command, timeout))
                    .unwrap_or_else(ToolOutput::error)
            }
            Effect::CurrentTime {} => environment::current_time(),
            Effect::SystemInfo {} => environment::system_info(workdir.root()),
            Effect::LocaleInfo {} => environment::locale_info(),
            Effect::EnvironmentInfo {} => environment::environment_info(workdir.root(), &self.config.security.env),
            Effect::WhichCommand { command } => environment::which_command(workdir.root(), command),
        };
        for text in output.files.iter_mut().map(|(_, content)| content).chain([&mut output.text]) {
            *text = self.clean(std::mem::take(text));
        }
        output
    }

    /// What a seed command prints, if it succeeds.
    pub fn output_of(&self, command: &str, interrupt: &Interrupt) -> Result<String, String> {
        let timeout = self.config.limits.seed_command_timeout;
        shell::run(command, self.workdir.root(), &self.config.security.env, timeout, interrupt)?.into_output()
    }

    /// At most `max_bytes` of a text file, and whether that is all of it.
    pub fn text_of(&self, path: &str, max_bytes: usize) -> Result<(String, bool), PathError> {
        files::text_of(&self.workdir, path, max_bytes).map(|(text, size)| (text, size <= max_bytes as u64))
    }

    fn holds_key(&self, path: &str) -> bool {
        self.text_of(path, 1 << 20).is_ok_and(|(text, _)| self.clean(text.clone()) != text)
    }

    pub fn clean(&self, text: String) -> String {
        self.redactor.clean(text)
    }
}
