//! An agent as its `agent.leviath` describes it.
//!
//! A [`Blueprint`] has been parsed and has passed the structural checks, so every name in it refers
//! to something. What is merely unwise is left to [`lint`].

mod check;
pub mod graph;
pub mod layout;
pub mod lint;
mod output;
mod parse;
mod region;
pub mod source;
mod stage;
mod support;

use std::collections::HashMap;

pub use output::{ArtifactSpec, OutputSpec, Schema};
pub use parse::server_names;
pub use region::{RegionDecl, Seed, ToolSeed};
pub use stage::*;
pub use support::Extensions;

use crate::document::{Document, Problem, Remark, words};
use crate::error::Error;
use crate::policy::{Permissions, SafeCommands};
use crate::{mime, text};

pub const FILE_NAME: &str = "agent.leviath";

/// The input key of the task.
pub const TASK: &str = "task";

#[derive(Clone, Debug)]
pub struct Blueprint {
    pub name: String,
    pub version: String,
    pub description: String,
    pub entry_stage: Option<String>,
    pub max_child_depth: Option<usize>,
    pub batch_tool_hint: Option<bool>,
    pub nudge: Nudge,
    pub output: Option<OutputSpec>,
    pub stages: Vec<Stage>,
    /// The global layout.
    pub regions: Vec<RegionDecl>,
    pub file_tracking: Option<FileTracking>,
    pub compaction: Option<Compaction>,
    pub repetition: Option<Repetition>,
    pub permissions: Permissions,
    pub safe_commands: SafeCommands,
    pub read_paths: Vec<String>,
    pub sandbox: Sandbox,
    pub taint_tracking: bool,
    pub mime_types: Vec<mime::Row>,
    pub mcp_servers: Vec<String>,
    pub transforms: Vec<Inheritance>,
    pub dependencies: Vec<Dependency>,
    /// Keys that have no effect, or an old name.
    pub remarks: Vec<(Remark, Problem)>,
    stage_indexes: HashMap<String, usize>,
}

/// Why a file is not a blueprint.
#[derive(Clone, Debug)]
pub enum Invalid {
    Syntax(Problem),
    Structure(Problem),
}

impl Invalid {
    pub fn into_error(self, file: &str) -> Error {
        let (what, problem) = match self {
            Self::Syntax(problem) => ("parse error", problem),
            Self::Structure(problem) => ("validation failed", problem),
        };
        Error::setup(format!("{what}: {}", problem.in_file(file))).fix(problem.fix)
    }
}

impl Blueprint {
    pub fn parse(source: &str) -> Result<Self, Invalid> {
        let source = text::as_edited(source);
        let document = Document::parse(&source).map_err(Invalid::Syntax)?;
        let blueprint = parse::blueprint(&document).map_err(Invalid::Syntax)?;
        check::structure(&blueprint)
            .map_err(|fault| Invalid::Structure(document.problem_at(&fault.path, fault.message, fault.fix)))?;
        Ok(blueprint)
    }

    pub fn stage_index(&self, name: &str) -> Option<usize> {
        self.stage_indexes.get(name).copied()
    }

    pub fn stage(&self, name: &str) -> Option<&Stage> {
        self.stage_index(name).map(|index| &self.stages[index])
    }

    pub fn entry_index(&self) -> usize {
        self.entry_stage.as_ref().and_then(|name| self.stage_index(name)).unwrap_or(0)
    }

    /// The regions that the caller fills, each with its key.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, &RegionDecl)> {
        self.regions.iter().filter_map(|region| Some((region.input_key()?, region)))
    }

    pub fn accepts_task(&self) -> bool {
        self.inputs().any(|(key, _)| key == TASK)
    }

    /// The regions that `stage` declares, or else the global ones.
    pub fn layout_of<'a>(&'a self, stage: &'a Stage) -> &'a [RegionDecl] {
        stage.regions.as_deref().unwrap_or(&self.regions)
    }

    /// Every declaration of a region, in any layout.
    pub fn all_regions(&self) -> impl Iterator<Item = &RegionDecl> {
        self.regions.iter().chain(self.stages.iter().flat_map(|stage| stage.regions.iter().flatten()))
    }

    /// The stage's own permission for `tool`, or else the blueprint's.
    pub fn permission(&self, stage: &Stage, tool: &str) -> Option<crate::policy::Permission> {
        crate::policy::lookup(&stage.permissions, tool).or_else(|| crate::policy::lookup(&self.permissions, tool))
    }
}

/// The reminder for a reply that used no tool. Each field may be left to a wider scope.
#[derive(Clone, Debug, Default)]
pub struct Nudge {
    pub enabled: Option<bool>,
    pub max: Option<usize>,
    pub text: Option<String>,
}

impl Nudge {
    pub fn or(&self, wider: &Self) -> Self {
        let text = self.text.clone().or_else(|| wider.text.clone());
        Self { enabled: self.enabled.or(wider.enabled), max: self.max.or(wider.max), text }
    }
}

#[derive(Clone, Debug)]
pub struct FileTracking {
    pub region: String,
    pub reads: bool,
    pub writes: bool,
    pub max_file_tokens: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct Compaction {
    pub provider: String,
    pub model: String,
    pub system_prompt: Option<String>,
    pub max_summary_tokens: usize,
    pub temperature: f64,
}

impl Compaction {
    pub const MAX_SUMMARY_TOKENS: usize = 2000;
    pub const TEMPERATURE: f64 = 0.2;
}

#[derive(Clone, Copy, Debug)]
pub struct Repetition {
    pub max_repeat_calls: usize,
    pub max_readonly_streak: usize,
}

words! {
    #[derive(Default)]
    pub enum SandboxKind {
        #[default]
        None = "none",
        Workdir = "workdir",
        Namespace = "namespace",
        Container = "container",
    }
}

#[derive(Clone, Debug, Default)]
pub struct Sandbox {
    pub kind: SandboxKind,
    pub cuts_network: bool,
}

impl Sandbox {
    pub fn confines(&self) -> bool {
        self.kind != SandboxKind::None || self.cuts_network
    }
}

/// One `[[transforms]]` entry: what a child of one agent gets from its parent's context.
#[derive(Clone, Debug)]
pub struct Inheritance {
    pub from: String,
    pub to: String,
    pub mappings: Vec<Mapping>,
}

#[derive(Clone, Debug)]
pub struct Mapping {
    pub from: String,
    pub to: String,
    pub summarise: bool,
    /// The top-level fields to keep of a JSON object.
    pub fields: Option<Vec<String>>,
}

#[derive(Clone, Debug)]
pub struct Dependency {
    pub name: String,
    pub need: Need,
    pub required: bool,
    pub remedy: Option<String>,
    pub install: Install,
}

#[derive(Clone, Debug)]
pub enum Need {
    McpServer,
    Env(String),
    Binary(String),
    Script,
}

/// As much of a dependency's `install` as the structural checks read.
#[derive(Clone, Debug, Default)]
pub struct Install {
    pub platforms: Vec<String>,
    /// The `transport` of `install.server`, if there is such a table.
    pub server: Option<Option<String>>,
}
