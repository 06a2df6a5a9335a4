//! A stage, and the edges that leave it.

use std::fmt;

use super::{Nudge, OutputSpec, RegionDecl, Sandbox};
use crate::document::{Named, words};
use crate::mime;
use crate::model::Parameters;
use crate::policy::Permissions;
use crate::toolset::{self, Group, Tool};

words! {
    pub enum Mode {
        Autonomous = "autonomous",
        Interactive = "interactive",
        InteractivePoints = "interactive_points",
        FanOut = "fan_out",
        Output = "output",
    }
}

#[derive(Clone, Debug, Default)]
pub struct Stage {
    pub name: String,
    pub line: usize,
    pub declared_mode: Option<Mode>,
    pub system_prompt: String,
    pub model: ModelChoice,
    pub max_iterations: Option<usize>,
    pub max_revisits: Option<usize>,
    /// Names, aliases and groups, with what the mode adds.
    pub tools: Vec<String>,
    pub connectors: Vec<String>,
    pub required_tools: Vec<String>,
    pub allow_blocking_tools: bool,
    /// `None` falls through to the next stage in the file.
    pub transitions: Option<Vec<Edge>>,
    pub transition_prompt: Option<String>,
    pub allow_complete: bool,
    pub require_output: bool,
    pub requires_children: bool,
    pub accepts_messages: bool,
    pub allow_as_worker: bool,
    pub batch_tool_hint: Option<bool>,
    pub nudge: Nudge,
    pub output: Option<OutputSpec>,
    pub sandbox: Sandbox,
    pub taint_tracking: bool,
    pub permissions: Permissions,
    /// Its own layout, in place of the global one.
    pub regions: Option<Vec<RegionDecl>>,
    pub hide: Vec<String>,
    pub reset: Vec<String>,
    pub input_types: Option<Vec<mime::Pattern>>,
    pub as_text: Vec<mime::Pattern>,
    pub tool_accepts: Vec<String>,
    /// Media pattern to region.
    pub output_routing: Named<String>,
    pub tool_routing: Option<ToolRouting>,
    pub points: Vec<Point>,
    pub fan_out: Option<FanOut>,
    /// Hook name to script.
    pub hooks: Named<String>,
}

impl Stage {
    pub fn mode(&self) -> Mode {
        self.declared_mode.unwrap_or(Mode::Autonomous)
    }

    pub fn edges(&self) -> &[Edge] {
        self.transitions.as_deref().unwrap_or_default()
    }

    pub fn edges_on(&self, condition: Condition) -> impl Iterator<Item = &Edge> + Clone {
        self.edges().iter().filter(move |edge| edge.condition == condition)
    }

    pub fn groups(&self) -> impl Iterator<Item = Group> {
        self.tools.iter().filter_map(|name| Group::named(name))
    }

    pub fn grants_group(&self, group: Group) -> bool {
        self.groups().any(|granted| granted == group || granted == Group::All)
    }

    /// Whether `available_tools` has this tool under one of its names.
    pub fn names(&self, tool: &str) -> bool {
        self.tools.iter().any(|name| toolset::canonical(name) == toolset::canonical(tool))
    }

    pub fn grants(&self, tool: Tool) -> bool {
        self.names(tool.name()) || tool.group().is_some_and(|group| self.grants_group(group))
    }

    pub fn requires(&self, tool: Tool) -> bool {
        self.required_tools.iter().any(|name| Tool::named(name) == Some(tool))
    }

    pub fn can_modify_files(&self) -> bool {
        self.grants(Tool::WriteFile) || self.grants(Tool::EditFile)
    }

    pub fn can_write_context(&self) -> bool {
        self.grants(Tool::ContextWrite) || self.grants(Tool::ContextAppend)
    }
}

#[derive(Clone, Debug)]
pub struct ModelChoice {
    /// Best first. Empty leaves the choice to the user's config.
    pub models: Vec<ModelRef>,
    pub allow_user_default: bool,
    pub timeout_secs: Option<usize>,
    pub temperature: Option<f64>,
    pub max_output: Option<OutputCap>,
    pub parameters: Parameters,
}

impl Default for ModelChoice {
    fn default() -> Self {
        Self {
            models: Vec::new(),
            allow_user_default: true,
            timeout_secs: None,
            temperature: None,
            max_output: None,
            parameters: Parameters::new(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct ModelRef {
    pub provider: Option<String>,
    pub model: String,
}

impl fmt::Display for ModelRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.provider.iter().try_for_each(|provider| write!(f, "{provider}/"))?;
        f.write_str(&self.model)
    }
}

/// A share above 0 and at most 100.
#[derive(Clone, Copy, Debug)]
pub struct Percent(pub f64);

impl Percent {
    pub fn of(self, whole: usize) -> usize {
        (whole as f64 * self.0 / 100.0).round() as usize
    }
}

#[derive(Clone, Debug)]
pub enum OutputCap {
    Tokens(usize),
    /// Of a region's budget, or else of the window.
    Share(Percent, Option<String>),
}

#[derive(Clone, Debug)]
pub struct ToolRouting {
    pub default_region: String,
    pub keep_results: bool,
    pub max_result_tokens: Option<usize>,
    /// By canonical tool name.
    pub regions: Named<String>,
    /// By canonical tool name; the first entry for a tool wins.
    pub caps: Named<usize>,
}

impl ToolRouting {
    pub fn destinations(&self) -> impl Iterator<Item = &String> {
        [&self.default_region].into_iter().chain(self.regions.iter().map(|(_, region)| region))
    }
}

words! {
    pub enum PointStyle {
        FreeText = "free_text",
        MultipleChoice = "multiple_choice",
        Confirm = "confirm",
    }
}

/// A checkpoint at the end of a stage.
#[derive(Clone, Debug)]
pub struct Point {
    pub name: String,
    pub prompt: String,
    pub style: PointStyle,
    pub required: bool,
    /// It is asked under `--yolo` too.
    pub holds_unattended: bool,
    pub options: Vec<String>,
    /// Answers that send the stage back to work, each with what the model is told.
    pub directives: Named<String>,
    pub abort_options: Vec<String>,
    pub edit_options: Vec<String>,
    pub document_region: Option<String>,
}

#[derive(Clone, Debug)]
pub struct FanOut {
    /// A checked blueprint has exactly one.
    pub workers: Vec<Workers>,
    pub merge_stage: Option<String>,
    pub split_prompt: String,
    /// At once. `None`, here and below, is no limit.
    pub max_workers: Option<usize>,
    pub max_items: Option<usize>,
    /// Reminders to call `fan_out`.
    pub max_attempts: usize,
    pub fails_together: bool,
    pub results_region: Option<String>,
}

#[derive(Clone, Debug)]
pub enum Workers {
    Agent(String),
    Stage(String),
    Query(String),
}

impl FanOut {
    pub fn worker_stage(&self) -> Option<&String> {
        self.workers.iter().find_map(|workers| if let Workers::Stage(name) = workers { Some(name) } else { None })
    }
}

words! {
    pub enum Condition {
        Normal = "always" | "llm_choice",
        Error = "error",
        MaxIterations = "max_iterations",
        Stuck = "stuck",
        DeadEnd = "dead_end",
    }
}

#[derive(Clone, Debug)]
pub struct Edge {
    pub target: String,
    pub condition: Condition,
    pub hint: Option<String>,
    pub transform: Transform,
    pub compact_prompt: Option<String>,
    pub stuck: Thresholds,
    pub gate: Option<Gate>,
}

impl Edge {
    pub fn plain(target: &str) -> Self {
        Self {
            target: target.to_owned(),
            condition: Condition::Normal,
            hint: None,
            transform: Transform::Direct,
            compact_prompt: None,
            stuck: Thresholds::default(),
            gate: None,
        }
    }
}

/// What happens to the context when an edge is taken.
#[derive(Clone, Debug, PartialEq)]
pub enum Transform {
    Direct,
    Clear,
    Compact,
    Custom { carry: Vec<String>, compact: Vec<String>, clear: Vec<String> },
}

/// A stage is stuck when any one is reached.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Thresholds {
    pub iterations: Option<usize>,
    pub minutes: Option<usize>,
    pub tool_calls: Option<usize>,
    pub same_file_edits: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct Gate {
    pub region_updated: Option<String>,
    pub region_entries: Option<(String, usize)>,
    pub no_open_items: Option<String>,
    pub regions: Vec<String>,
    pub modifications: bool,
    /// More tools whose success counts as a modification.
    pub tools: Vec<String>,
    /// A region whose being filled counts as a modification.
    pub region: Option<String>,
    pub message: Option<String>,
    pub max_attempts: usize,
}
