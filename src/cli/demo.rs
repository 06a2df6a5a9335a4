//! `--demo`: a blueprint's own whole-run test case, with its replies in place of a model's.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use crate::blueprint::TASK;
use crate::blueprint::source::Source;
use crate::config::{self, Capabilities, Config};
use crate::context::{ToolCall, Turn};
use crate::document::{Document, Named, Node, Parsed, Read};
use crate::error::{Error, Result};
use crate::model::{Cause, Failure, Reply, Request};
use crate::provider::Provider;
use crate::world::SpawnSpec;
use crate::{lock, text};

const PROVIDER: &str = "scripted";
const MODEL: &str = "replies";
const TESTS: &str = "tests";

pub struct Demo {
    script: Arc<Script>,
    /// Removed when the demo is dropped.
    _workdir: tempfile::TempDir,
}

struct Script(Mutex<VecDeque<Reply>>);

impl Provider for Script {
    fn infer(&self, _: &Request) -> Result<Reply, Failure> {
        lock(&self.0).pop_front().ok_or_else(|| Failure::new(Cause::Rejected, "the test case has no more `replies`"))
    }
}

struct Case {
    task: String,
    inputs: Named<String>,
    /// A directory, relative to `tests/`.
    files: Option<String>,
    replies: Vec<Reply>,
}

impl Demo {
    /// Points `spec` and `config` at the case's files and replies. The user's permissions still hold.
    pub fn set_up(spec: &mut SpawnSpec, config: &mut Config) -> Result<Self> {
        let case = first_case(&spec.source)?;
        let workdir = tempfile::Builder::new().prefix("lev-demo-").tempdir();
        let workdir = workdir
            .map_err(|cause| Error::setup(format!("cannot make a temporary directory: {cause}")).fix("set TMPDIR"))?;
        let directory = case.files.map(|files| format!("{TESTS}/{files}"));
        directory.iter().try_for_each(|directory| copy(&spec.source, directory, workdir.path()))?;

        for (key, value) in case.inputs.0.into_iter().chain([(TASK.to_owned(), case.task)]) {
            spec.inputs.entry(key).or_insert(value);
        }
        spec.workdir = workdir.path().to_owned();
        spec.model = Some(format!("{PROVIDER}/{MODEL}"));
        config.providers = vec![config::Provider { name: PROVIDER.into(), ..Default::default() }];
        let free =
            Capabilities { window: Some(200_000), input_usd: Some(0.0), output_usd: Some(0.0), ..Default::default() };
        config.capabilities = Named(vec![(MODEL.into(), free)]);
        config.title.enabled = false;
        Ok(Self { script: Arc::new(Script(Mutex::new(case.replies.into()))), _workdir: workdir })
    }

    pub fn providers(&self) -> HashMap<String, Arc<dyn Provider>> {
        HashMap::from([(PROVIDER.to_owned(), self.script.clone() as Arc<dyn Provider>)])
    }
}

fn first_case(source: &Source) -> Result<Case> {
    for path in
        source.files_under(TESTS).into_iter().filter(|path| path.ends_with(".toml") && path.matches('/').count() == 1)
    {
        let content =
            text::as_edited(&source.read(&path).map_err(|why| Error::setup(format!("cannot read {path}: {why}")))?);
        let cases =
            Document::parse(&content).and_then(|document| document.root().table()?.or_default::<Vec<Case>>("test"));
        let cases = cases.map_err(|problem| Error::setup(problem.in_file(&path)).fix(problem.fix))?;
        if let Some(case) = cases.into_iter().find(|case| !case.replies.is_empty()) {
            return Ok(case);
        }
    }
    Err(Error::setup(format!("{} has no scripted test case to show", source.label()))
        .fix("add a `[[test]]` with `replies` to a .toml file in its tests/ directory"))
}

fn copy(source: &Source, directory: &str, workdir: &Path) -> Result<()> {
    source.files_under(directory).iter().try_for_each(|path| {
        let target = workdir.join(Path::new(path).strip_prefix(directory).unwrap_or(Path::new(path)));
        let content =
            source.read(path).map_err(|why| Error::setup(format!("cannot read the sample file {path}: {why}")))?;
        let written = target.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&target, content));
        written.map_err(|cause| Error::file("write", &target, cause))
    })
}

impl Read for Case {
    fn read(node: &Node) -> Parsed<Self> {
        let table = node.table()?;
        let files: Option<String> = table.get("files")?;
        if files.as_ref().is_some_and(|files| files.starts_with('/') || files.contains("..")) {
            return Err(node.problem("`files` leads outside tests/", "name a directory inside it"));
        }
        Ok(Self {
            task: table.or_default("input")?,
            inputs: table.or_default("inputs")?,
            files,
            replies: table.or_default("replies")?,
        })
    }
}

impl Read for Reply {
    fn read(node: &Node) -> Parsed<Self> {
        let table = node.table()?;
        let turn = Turn { calls: table.or_default("calls")?, echo: None };
        table.refuse_rest(Self { text: table.or_default("text")?, turn, ..Self::default() })
    }
}

impl Read for ToolCall {
    fn read(node: &Node) -> Parsed<Self> {
        let table = node.table()?;
        let arguments: serde_json::Value = table.or_default("args")?;
        table.refuse_rest(Self::new(String::new(), table.need("tool")?, &arguments.to_string()))
    }
}
