//! What a run's blueprint, models, terms and the user's config come to, worked out once per wake.
//!
//! A plan is never stored. Only new decisions read it.

use std::sync::Arc;

use super::{Start, State, Terms};
use crate::blueprint::graph::Way;
use crate::blueprint::layout::{self, Layouts};
use crate::blueprint::{Blueprint, Condition, Edge, OutputSpec, Schema, Stage};
use crate::config::{Budget, Config};
use crate::context::{RegionSpec, STAGE_INSTRUCTIONS};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::policy::{Permission, Rules, SafeCommands, WriteLimits};
use crate::text;
use crate::toolset::{self, Tool, ToolDef};

const NUDGE: &str = "You have not used a tool in this stage. Use your tools to do the work; do not only describe it.";
const BATCH_HINT: &str = "When tool calls do not depend on each other's results, make them all in one reply.";

pub struct Plan {
    pub blueprint: Arc<Blueprint>,
    pub models: Vec<Arc<Model>>,
    pub budget: Budget,
    pub safe_commands: SafeCommands,
    pub(super) global_layout: Vec<RegionSpec>,
    pub(super) stages: Vec<StagePlan>,
    pub(super) stream: bool,
    pub(super) write_limits: WriteLimits,
    /// The run is not complete without a submitted output.
    pub(super) owes_output: bool,
    pub(super) notify_spend_usd: Vec<f64>,
}

pub(super) struct StagePlan {
    pub layout: Vec<RegionSpec>,
    pub instructions: String,
    pub hint: Option<&'static str>,
    /// What is offered, in order.
    pub tools: Vec<Tool>,
    pub definitions: Arc<[ToolDef]>,
    /// For every tool, offered or not: seeds may use any.
    permissions: Vec<(Tool, Permission)>,
    pub max_iterations: Option<usize>,
    /// The reminder, and how often it is sent.
    pub nudge: (String, usize),
    pub output: OutputSpec,
}

impl Plan {
    pub fn new(blueprint: Arc<Blueprint>, start: &Start, terms: &Terms, config: &Config) -> Result<Self> {
        let request = &start.output_request;
        let schema = request.schema.clone().map(Schema::compile).transpose();
        let requested = OutputSpec {
            format: request.format.clone().or(request.schema.as_ref().map(|_| "json".to_owned())),
            instructions: request.instructions.clone(),
            schema: schema.map_err(|why| Error::usage(format!("--output-schema is not a JSON Schema: {why}")))?,
            ..OutputSpec::default()
        };
        let plan_stage = |stage| StagePlan::new(&blueprint, stage, &requested, terms, config);
        let mut stages: Vec<StagePlan> = blueprint.stages.iter().map(plan_stage).collect();

        // From the stored windows: budgets hold for the whole run, whatever the config says later.
        let windows: Vec<usize> = start.stages.iter().map(|stage| start.models[stage.models[0]].window).collect();
        let longest = stages.iter().map(|stage| text::tokens(&stage.instructions)).max().unwrap_or(0);
        let layouts = Layouts::new(&blueprint, &windows, longest);
        for (index, (stage, planned)) in blueprint.stages.iter().zip(&mut stages).enumerate() {
            planned.layout = layouts.of_stage(index);
            planned.check_fit(stage, windows[index])?;
        }
        // A stage that only workers enter is theirs to answer for.
        let reached = blueprint.reachable(start.entry, |way| !matches!(way, Way::Worker));
        let own_stages =
            || blueprint.stages.iter().zip(&reached).filter(|(_, reached)| **reached).map(|(stage, _)| stage);
        let plan = Self {
            models: start.models.iter().map(|model| Arc::new(config.refine(model.clone()))).collect(),
            budget: terms.budget.or(config.limits.budget),
            safe_commands: config.security.safe_commands(&blueprint.name, &blueprint.safe_commands),
            global_layout: layouts.global,
            stages,
            stream: config.limits.stream,
            write_limits: config.limits.writes,
            owes_output: own_stages()
                .any(|stage| stage.require_output || requested.schema.is_some() && stage.grants(Tool::SubmitOutput)),
            notify_spend_usd: config.limits.notify_spend_usd.clone(),
            blueprint,
        };
        match plan.models.iter().find(|model| model.price.is_none() && plan.budget.max_cost_usd.is_some()) {
            Some(model) => {
                Err(Error::setup(format!("a cost limit is set, and the price of {} is not known", model.route())).fix(
                    format!(
                        "set `input_per_mtok` and `output_per_mtok` under `[model_capabilities.{:?}]` in config.toml",
                        model.id
                    ),
                ))
            }
            None => Ok(plan),
        }
    }

    pub fn permission(&self, stage: usize, tool: Tool) -> Permission {
        let entry = self.stages[stage].permissions.iter().find(|(known, _)| *known == tool);
        entry.map_or(Permission::Deny, |(_, permission)| *permission)
    }

    /// The budgets that the stages give the region `name`.
    pub fn budgets(&self, name: &str) -> Vec<usize> {
        let named = |layout: &[RegionSpec]| layout.iter().find(|spec| spec.name == name).map(|spec| spec.budget);
        let mut budgets: Vec<usize> = self.stages.iter().filter_map(|stage| named(&stage.layout)).collect();
        // It holds until a stage says otherwise.
        if named(&self.stages[self.blueprint.entry_index()].layout).is_none() {
            budgets.extend(named(&self.global_layout));
        }
        budgets
    }

    pub(super) fn model(&self, state: &State) -> &Arc<Model> {
        &self.models[state.model_index()]
    }

    /// The edges of the current stage on `condition` whose targets may still be entered, in file order.
    pub(super) fn open_edges(&self, state: &State, condition: Condition) -> Vec<&Edge> {
        let is_open = |edge: &&Edge| {
            self.blueprint.stage_index(&edge.target).is_some_and(|target| {
                self.blueprint.stages[target].max_revisits.is_none_or(|max| state.stages[target].visit_count <= max)
            })
        };
        self.blueprint.stages[state.visit.stage].edges_on(condition).filter(is_open).collect()
    }
}

impl StagePlan {
    fn new(blueprint: &Blueprint, stage: &Stage, requested: &OutputSpec, terms: &Terms, config: &Config) -> Self {
        let declared = stage.output.clone().unwrap_or_default().or(blueprint.output.clone().unwrap_or_default());
        let output = if requested.replaces(&declared) { requested.clone() } else { requested.clone().or(declared) };
        let shape = output.describe();

        let withheld = |tool: &Tool| terms.yolo && tool.asks_a_person() && !stage.requires(*tool);
        let tools: Vec<Tool> = Tool::all().filter(|tool| stage.grants(*tool) && !withheld(tool)).collect();
        let define = |tool: &Tool| {
            let mut definition = tool.definition();
            // A stage that must answer has the shape in its instructions, and is not billed for it twice.
            if *tool == Tool::SubmitOutput && !stage.require_output && !shape.is_empty() {
                definition.description += &format!("\n{shape}");
            }
            definition
        };
        let permission = |tool: Tool| {
            let rules = Rules {
                user: config.security.permission(&blueprint.name, tool.name()),
                blueprint: blueprint.permission(stage, tool.name()),
                blueprint_may_loosen: config.security.allow_blueprint_permissions,
                waived: terms.yolo
                    || terms.allow.iter().any(|name| name == "*" || toolset::canonical(name) == tool.name()),
            };
            (tool, rules.permission(tool.name()))
        };

        let mut instructions = stage.system_prompt.clone();
        if let Some(fan_out) = &stage.fan_out {
            instructions +=
                &format!("\n\n{}\nEnd this stage by calling fan_out with the work items.", fan_out.split_prompt);
        }
        if stage.require_output {
            instructions =
                format!("{instructions}\n\nEnd this stage by calling submit_output with the final answer.\n{shape}");
        }
        let nudge = stage.nudge.or(&blueprint.nudge).or(&config.nudge);
        let nudges = nudge.enabled.unwrap_or(stage.points.is_empty() && stage.fan_out.is_none()) && !tools.is_empty();
        let required: Vec<&str> =
            blueprint.layout_of(stage).iter().filter(|region| region.required).map(|region| region.name()).collect();
        let reminder = nudge
            .text
            .as_deref()
            .unwrap_or(NUDGE)
            .replace("{stage}", &stage.name)
            .replace("{regions}", &required.join(", "));
        let batches = stage.batch_tool_hint.or(blueprint.batch_tool_hint).unwrap_or(config.batch_tool_hint);
        Self {
            layout: Vec::new(),
            instructions: if instructions.is_empty() {
                instructions
            } else {
                format!("[Stage instructions: {}]", instructions.trim())
            },
            hint: (batches && tools.iter().any(|tool| tool.group().is_some())).then_some(BATCH_HINT),
            definitions: tools.iter().map(define).collect(),
            permissions: Tool::all().map(permission).collect(),
            // A fan-out stage has reminders of its own, and keeps the user's cap only so that it cannot go on for ever.
            max_iterations: match stage.max_iterations.filter(|&cap| cap > 0) {
                Some(own) if stage.fan_out.is_some() => config.limits.max_iterations.map(|users| users.max(own)),
                own => own.or(config.limits.max_iterations),
            },
            nudge: (reminder, if nudges { nudge.max.unwrap_or(3) } else { 0 }),
            tools,
            output,
        }
    }

    fn check_fit(&self, stage: &Stage, window: usize) -> Result<()> {
        let refuse = |why: String| Error::setup(format!("stage `{}`: {why}", stage.name));
        let needed = text::tokens(&self.instructions);
        let budget = self.layout.iter().find(|spec| spec.name == STAGE_INSTRUCTIONS).map_or(0, |spec| spec.budget);
        if needed > budget {
            return Err(refuse(format!(
                "its instructions are {needed} tokens, and `{STAGE_INSTRUCTIONS}` holds {budget}"
            ))
            .fix("shorten `system_prompt`, or declare that region with a larger budget"));
        }
        let fixed = self
            .layout
            .iter()
            .filter(|spec| spec.kind.is_fixed() && stage.shows(&spec.name))
            .map(|spec| spec.budget)
            .sum();
        layout::crowding(fixed, window).map_or(Ok(()), |why| Err(refuse(why).fix(layout::CROWDING_FIX)))
    }
}
