//! The built binary with a home, an agent directory and a workdir of its own.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{Pid, Signal};
use rustix::pty::{self, OpenptFlags};
use serde_json::Value;

use super::{Model, PATIENCE};

pub const KEY: &str = "sk-test-0123456789abcdefghijklmnop";

pub struct Lev {
    pub model: Model,
    pub root: PathBuf,
    pub work: PathBuf,
    pub env: Vec<(&'static str, String)>,
    _directory: tempfile::TempDir,
}

#[derive(Debug)]
pub struct Done {
    /// Minus the signal, if one ended it.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Done {
    fn from(output: Output) -> Self {
        let code = output.status.code().unwrap_or_else(|| -output.status.signal().unwrap());
        Self {
            code,
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Done {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    pub fn events(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// A process that is killed if the test ends first.
pub struct Running(pub Option<Child>);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(Some(command.spawn().unwrap()))
    }

    pub fn child(&mut self) -> &mut Child {
        self.0.as_mut().unwrap()
    }

    pub fn signal(mut self, signal: Signal) -> Done {
        rustix::process::kill_process(Pid::from_child(self.child()), signal).unwrap();
        self.finish()
    }

    /// Reads stdout up to the first event that `is_wanted` accepts. A byte at a time, so that no later one is lost.
    #[track_caller]
    pub fn until_event(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        let lines = BufReader::with_capacity(1, self.child().stdout.as_mut().unwrap()).lines();
        lines.map(|line| serde_json::from_str(&line.unwrap()).unwrap()).find(is_wanted).expect("the event never came")
    }

    #[track_caller]
    pub fn until_stderr(&mut self, part: &str) {
        let mut lines = BufReader::with_capacity(1, self.child().stderr.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains(part)), "`{part}` never came");
    }

    /// Fails the test if the process hangs.
    pub fn finish(mut self) -> Done {
        let child = self.0.take().unwrap();
        let (pid, (sender, output)) = (Pid::from_child(&child), crossbeam_channel::bounded(1));
        std::thread::spawn(move || sender.send(child.wait_with_output().unwrap()));
        output.recv_timeout(2 * PATIENCE).map(Done::from).unwrap_or_else(|_| {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
            panic!("lev hung: {:?}", output.recv_timeout(PATIENCE).map(Done::from))
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// The side of a pseudo-terminal that a person sits at.
pub struct Terminal(pub File);

impl Terminal {
    const FLAGS: OpenptFlags = OpenptFlags::RDWR.union(OpenptFlags::NOCTTY).union(OpenptFlags::CLOEXEC);

    pub fn open() -> Self {
        let outside = File::from(pty::openpt(Self::FLAGS).unwrap());
        pty::unlockpt(&outside).unwrap();
        Self(outside)
    }

    pub fn inside(&self) -> File {
        File::from(pty::ioctl_tiocgptpeer(&self.0, Self::FLAGS).unwrap())
    }
}

pub fn put(path: &Path, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

impl Lev {
    /// `blueprint` is as for [`Lev::define`].
    pub fn new(blueprint: &str) -> Self {
        Self::with_model(Model::start(), blueprint)
    }

    pub fn with_model(model: Model, blueprint: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        let env = vec![("PATH", std::env::var("PATH").unwrap()), ("HOME", root.join("home").display().to_string())];
        let lev = Self { model, work: root.join("work"), root, env, _directory: directory };
        fs::create_dir(&lev.work).unwrap();
        lev.configure("");
        lev.define(blueprint);
        lev
    }

    pub fn data(&self) -> PathBuf {
        self.root.join("home/.leviath")
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/v1", self.model.port)
    }

    /// The mock as the default provider, and `settings` as dotted keys. A call costs $0.11.
    pub fn configure(&self, settings: &str) {
        let defaults = [
            "default_provider = 'mock'",
            "fallback_model = 'm1'",
            "title.enabled = false",
            "nudge.enabled = false",
            "limits.inference_retry_base_ms = 1",
            "model_providers.mock.kind = 'openai-compatible'",
            &format!("model_providers.mock.base_url = '{}'", self.url()),
            &format!("model_providers.mock.api_key = '{KEY}'"),
            "model_providers.mock.models = ['m1', 'm2']",
            "model_capabilities.m1.max_context_tokens = 200000",
            "model_capabilities.m1.input_per_mtok = 1000",
            "model_capabilities.m1.output_per_mtok = 1000",
            "model_capabilities.m2.max_context_tokens = 200000",
        ];
        let kept = defaults.iter().filter(|line| !settings.contains(&line[..=line.find('=').unwrap()]));
        self.set_config(&(kept.map(|line| format!("{line}\n")).collect::<String>() + settings));
    }

    pub fn set_config(&self, config: &str) {
        let path = self.data().join("config.toml");
        put(&path, config);
        fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
    }

    /// Writes a blueprint from its regions, as lines before the first table, and its tables. It gets
    /// a task and a conversation if it has none, and each stage gets the markers that the model reads.
    pub fn define(&self, blueprint: &str) {
        self.set_manifest(manifest("probe", blueprint));
    }

    pub fn set_manifest(&self, manifest: impl AsRef<[u8]>) {
        put(&self.root.join("probe/agent.leviath"), manifest);
    }

    pub fn put(&self, name: &str, content: impl AsRef<[u8]>) {
        put(&self.work.join(name), content);
    }

    pub fn get(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.work.join(name)).ok()
    }

    /// A FIFO in the workdir. Opening it waits for the other end, which makes it a meeting point with a tool.
    pub fn fifo(&self, name: &str) -> PathBuf {
        let path = self.work.join(name);
        rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::from_raw_mode(0o600)).unwrap();
        path
    }

    pub fn command(&self, args: &[&str]) -> Command {
        self.command_of(env!("CARGO_BIN_EXE_lev"), args)
    }

    pub fn command_of(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(args).current_dir(&self.work).env_clear().envs(self.env.iter().cloned());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn exec(&self, args: &[&str]) -> Done {
        Running::start(&mut self.command(args)).finish()
    }

    pub fn run_command(&self, flags: &[&str]) -> Command {
        self.command(&[&["run", "../probe", "--wait", "--task", "the task"], flags].concat())
    }

    pub fn start(&self, flags: &[&str]) -> Running {
        Running::start(&mut self.run_command(flags))
    }

    pub fn run(&self, flags: &[&str]) -> Done {
        self.start(flags).finish()
    }

    /// The closing object of a run that must exit with `code`.
    #[track_caller]
    pub fn report(&self, flags: &[&str], code: i32) -> Value {
        let report = self.run(&[flags, &["--json"]].concat()).exits(code).json();
        assert_eq!(report["exit_code"], code);
        report
    }

    /// A daemon that has taken up its runs, and is killed when this is dropped.
    #[track_caller]
    pub fn daemon(&self) -> Running {
        self.daemon_of(&mut self.command(&["daemon", "--detached"]))
    }

    #[track_caller]
    pub fn daemon_of(&self, command: &mut Command) -> Running {
        let mut daemon = Running::start(command);
        assert_eq!(daemon.until_event(|_| true), serde_json::json!({ "Ok": null }));
        daemon
    }

    /// Hands a run to the daemon.
    #[track_caller]
    pub fn spawn(&self, flags: &[&str]) -> Value {
        self.exec(&[&["run", "../probe", "--task", "the task", "--json"], flags].concat()).exits(0).json()
    }

    /// The closing object of a watcher, which must exit with `code`.
    #[track_caller]
    pub fn outcome(&self, run: &Value, code: i32) -> Value {
        self.on("watch", run, &["--json"]).exits(code).json()
    }

    /// Waits for the run to ask, and gives the request's id.
    #[track_caller]
    pub fn question(&self, run: &Value) -> String {
        self.outcome(run, 4)["interactions"][0]["id"].as_str().unwrap().to_owned()
    }

    pub fn install(&self, name: &str, blueprint: &str) {
        put(&self.data().join("agents").join(name).join("agent.leviath"), manifest(name, blueprint));
    }

    /// A command on the run that `report` is of.
    pub fn on(&self, command: &str, report: &Value, flags: &[&str]) -> Done {
        self.exec(&[&[command, report["run_id"].as_str().unwrap()], flags].concat())
    }

    pub fn run_directories(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.data().join("runs")).into_iter().flatten().map(|entry| entry.unwrap().path());
        entries.filter(|path| !path.file_name().unwrap().to_string_lossy().starts_with('.')).collect()
    }

    pub fn run_file(&self, report: &Value, name: &str) -> PathBuf {
        self.data().join("runs").join(report["run_id"].as_str().unwrap()).join(name)
    }

    pub fn view(&self, report: &Value, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.run_file(report, name)).unwrap()).unwrap()
    }

    /// Every byte that has been stored about runs.
    pub fn stored(&self) -> String {
        let files = walkdir::WalkDir::new(self.data().join("runs"))
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_file());
        files.map(|file| String::from_utf8_lossy(&fs::read(file.path()).unwrap()).into_owned()).collect()
    }
}

impl Drop for Lev {
    fn drop(&mut self) {
        if self.data().join("daemon.pid").exists() {
            let _ = self.command(&["daemon", "stop"]).output();
        }
    }
}

pub fn manifest(name: &str, blueprint: &str) -> String {
    let mut manifest = format!("[agent]\nname = '{name}'\n[context.regions]\n");
    for region in [
        "task = { kind = 'pinned' }",
        "conversation = { kind = 'sliding_window', max_items = 200, max_tokens = 50000 }",
    ] {
        if !blueprint.contains(&region[..region.find('{').unwrap()]) {
            manifest += &format!("{region}\n");
        }
    }
    let mut last_stage = None;
    for line in blueprint.lines().map(str::trim) {
        manifest += &format!("{line}\n");
        if let Some(stage) =
            line.strip_prefix("[stages.").and_then(|rest| rest.strip_suffix(']')).filter(|stage| !stage.contains('.'))
        {
            manifest += &format!("system_prompt = '<<stage:{stage}>>'\n");
            last_stage = Some(stage);
        } else if let Some(stage) = last_stage.take_if(|_| line.starts_with("transitions")) {
            manifest += &format!("transition_prompt = '<<route:{stage}>>'\n");
        }
    }
    manifest
}

/// Waits until every process that holds the other end of `fifo` is gone.
#[track_caller]
pub fn assert_all_writers_end(mut fifo: File) {
    let (sender, ended) = crossbeam_channel::bounded(1);
    std::thread::spawn(move || sender.send(fifo.read_to_end(&mut Vec::new()).is_ok()));
    assert_eq!(ended.recv_timeout(PATIENCE), Ok(true), "a process is still alive");
}
