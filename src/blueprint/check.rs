//! The structural checks: what must hold for a blueprint to be run at all. The first fault is reported.

use std::collections::BTreeMap;

use super::graph::Way;
use super::{Blueprint, Edge, Need, RegionDecl, Stage, Transform, layout};
use crate::context::{IMPLICIT, Kind};
use crate::text;
use crate::toolset::{Group, Tool};

pub(super) struct Fault {
    /// The key to blame.
    pub path: Vec<String>,
    pub message: String,
    pub fix: String,
}

type Checked = Result<(), Fault>;

fn fault(path: &[&str], message: impl Into<String>, fix: impl Into<String>) -> Checked {
    Err(Fault { path: path.iter().map(|key| (*key).to_owned()).collect(), message: message.into(), fix: fix.into() })
}

/// Puts `prefix` ahead of a fault's path.
fn under(prefix: &[&str], checked: Checked) -> Checked {
    checked.map_err(|fault| Fault {
        path: prefix.iter().map(|key| (*key).to_owned()).chain(fault.path).collect(),
        ..fault
    })
}

pub(super) fn structure(blueprint: &Blueprint) -> Checked {
    let mut regions: BTreeMap<&str, Vec<Kind>> = IMPLICIT.map(|name| (name, Vec::new())).into();
    blueprint.all_regions().for_each(|region| regions.entry(region.name()).or_default().push(region.kind()));
    let checker = Checker { blueprint, regions };

    under(&["context", "regions"], checker.layout(&blueprint.regions))?;
    checker.stage_exists(&["agent", "entry_stage"], blueprint.entry_stage.as_ref())?;
    for stage in &blueprint.stages {
        under(&["stages", &stage.name], checker.stage(stage))?;
    }
    checker.run_can_end()?;
    checker.file_tracking()?;
    for name in blueprint.transforms.iter().flat_map(|transform| &transform.mappings).map(|mapping| &mapping.to) {
        if blueprint.regions.iter().all(|region| region.name() != name) {
            let fix = text::suggest(name, blueprint.regions.iter().map(RegionDecl::name));
            return fault(&["transforms"], format!("`to_region` `{name}` is not in `[context.regions]`"), fix);
        }
    }
    dependencies(blueprint)
}

struct Checker<'a> {
    blueprint: &'a Blueprint,
    /// Every region of any layout, with the kinds that it is declared as.
    regions: BTreeMap<&'a str, Vec<Kind>>,
}

impl Checker<'_> {
    fn stage_exists(&self, path: &[&str], name: Option<&String>) -> Checked {
        let Some(name) = name.filter(|name| self.blueprint.stage(name).is_none()) else { return Ok(()) };
        let stages = self.blueprint.stages.iter().map(|stage| stage.name.as_str());
        fault(path, format!("there is no stage `{name}`"), text::suggest(name, stages))
    }

    fn regions_exist<'n>(&self, path: &[&str], names: impl IntoIterator<Item = &'n String>) -> Checked {
        let Some(name) = names.into_iter().find(|name| !self.regions.contains_key(name.as_str())) else {
            return Ok(());
        };
        fault(path, format!("there is no region `{name}`"), text::suggest(name, self.regions.keys().copied()))
    }

    fn region_is(&self, path: &[&str], name: &str, kind: Kind) -> Checked {
        if self.regions.get(name).is_some_and(|kinds| kinds.contains(&kind)) {
            return Ok(());
        }
        fault(path, format!("`{name}` is not a {kind} region"), format!("declare `{name} = {{ kind = \"{kind}\" }}`"))
    }

    fn layout(&self, regions: &[RegionDecl]) -> Checked {
        if regions.iter().all(|region| region.share.is_none()) {
            let fixed = regions.iter().filter(|region| region.is_fixed()).map(|region| region.budget(0)).sum();
            if let Some(message) = layout::crowding(fixed, regions.iter().map(|region| region.budget(0)).sum()) {
                return fault(&[], message, layout::CROWDING_FIX);
            }
        }
        for history in
            regions.iter().filter(|region| region.kind() == Kind::CompactHistory && !region.source().is_empty())
        {
            self.regions_exist(&[history.name(), "source_region"], [&history.source().to_owned()])?;
        }
        Ok(())
    }

    fn stage(&self, stage: &Stage) -> Checked {
        if stage.name.trim().is_empty() {
            return fault(&[], "a stage needs a name", "write it like `[stages.main]`");
        }
        under(&["context", "regions"], self.layout(stage.regions.as_deref().unwrap_or_default()))?;
        tools(stage)?;
        self.fan_out(stage)?;
        for edge in stage.edges() {
            under(&["transitions", &edge.target], self.edge(stage, edge))?;
        }
        if stage.max_revisits.is_none() && stage.edges().iter().any(|edge| edge.target == stage.name) {
            return fault(
                &["transitions", &stage.name],
                "an edge to the stage itself could loop for ever",
                "set `max_revisits`",
            );
        }
        self.regions_exist(&["context", "hide"], &stage.hide)?;
        self.regions_exist(&["context", "reset"], &stage.reset)?;
        self.regions_exist(&["output_routing"], stage.output_routing.iter().map(|(_, region)| region))?;
        self.regions_exist(
            &["interaction_points"],
            stage.points.iter().filter_map(|point| point.document_region.as_ref()),
        )?;
        if let Some(name) = stage.hide.iter().find(|name| IMPLICIT.contains(&name.as_str())) {
            return fault(
                &["context", "hide"],
                format!("`{name}` is always visible"),
                "take it out of `hide`; `reset` can empty it",
            );
        }
        let destinations = || stage.tool_routing.iter().flat_map(|routing| routing.destinations());
        self.regions_exist(&["tool_routing"], destinations())?;
        match destinations().find(|name| !stage.shows(name)) {
            Some(name) => fault(
                &["tool_routing"],
                format!("this stage cannot see region `{name}`"),
                "add it to the stage's layout",
            ),
            None => Ok(()),
        }
    }

    fn fan_out(&self, stage: &Stage) -> Checked {
        let Some(fan_out) = &stage.fan_out else { return Ok(()) };
        if fan_out.workers.len() != 1 {
            let fix = "set exactly one of `worker_agent`, `worker_stage` and `worker_query`";
            return fault(
                &["mode"],
                format!("a fan-out stage needs one source of workers, not {}", fan_out.workers.len()),
                fix,
            );
        }
        self.stage_exists(&["worker_stage"], fan_out.worker_stage())?;
        self.stage_exists(&["merge_stage"], fan_out.merge_stage.as_ref())?;
        self.regions_exist(&["results_region"], &fan_out.results_region)?;
        match fan_out.worker_stage().and_then(|name| self.blueprint.stage(name)) {
            Some(worker) if !worker.allow_as_worker => fault(
                &["worker_stage"],
                format!("stage `{}` is not a worker", worker.name),
                "set `allow_as_worker = true` there",
            ),
            _ => Ok(()),
        }
    }

    fn edge(&self, stage: &Stage, edge: &Edge) -> Checked {
        self.stage_exists(&[], Some(&edge.target))?;
        if let Transform::Custom { carry, compact, clear } = &edge.transform {
            for (key, names) in [("carry", carry), ("compact", compact), ("clear", clear)] {
                self.regions_exist(&["transform_config", key], names)?;
            }
        }
        let Some(gate) = &edge.gate else { return Ok(()) };
        self.regions_exist(&["gate", "region"], &gate.region)?;
        self.regions_exist(&["gate", "require_region_updated"], &gate.region_updated)?;
        self.regions_exist(&["gate", "require_region_entries"], gate.region_entries.iter().map(|(region, _)| region))?;
        self.regions_exist(&["gate", "require_regions"], &gate.regions)?;
        self.regions_exist(&["gate", "require_no_open_items"], &gate.no_open_items)?;
        gate.no_open_items
            .iter()
            .try_for_each(|name| self.region_is(&["gate", "require_no_open_items"], name, Kind::Checklist))?;
        if gate.modifications && !stage.can_modify_files() && !gate.tools.iter().any(|tool| stage.names(tool)) {
            let fix = "grant `write_file`, `edit_file` or one of the gate's `tools`";
            return fault(&["gate", "require_modifications"], "the stage has no tool that modifies files", fix);
        }
        Ok(())
    }

    fn run_can_end(&self) -> Checked {
        let reached = self.blueprint.reachable(self.blueprint.entry_index(), |way| !matches!(way, Way::Worker));
        if (0..reached.len()).any(|index| reached[index] && self.blueprint.is_terminal(index)) {
            return Ok(());
        }
        let entry = &self.blueprint.stages[self.blueprint.entry_index()].name;
        let fix = "add an edge to a stage that has `transitions = {}`";
        fault(&["stages", entry], "no terminal stage can be reached from the entry", fix)
    }

    fn file_tracking(&self) -> Checked {
        let mut tracking = self.blueprint.file_tracking.iter();
        tracking.try_for_each(|tracking| self.region_is(&["context", "file_tracking"], &tracking.region, Kind::Hashmap))
    }
}

fn tools(stage: &Stage) -> Checked {
    if let Some(name) = stage.tools.iter().find(|name| name.starts_with('@') && Group::named(name).is_none()) {
        let fix = text::suggest(name, Group::WORDS.iter().map(|(word, _)| *word));
        return fault(&["available_tools"], format!("there is no tool group `{name}`"), fix);
    }
    if let Some(name) = stage.required_tools.iter().find(|name| !stage.names(name) && stage.groups().next().is_none()) {
        return fault(
            &["required_tools"],
            format!("`{name}` is required and not granted"),
            "add it to `available_tools`",
        );
    }
    if stage.require_output && !stage.grants(Tool::SubmitOutput) {
        let fix = "add `submit_output` to `available_tools`, or set `mode = \"output\"`";
        return fault(
            &["require_output"],
            "the stage must submit an output and has no `submit_output` [output-missing-submit-tool]",
            fix,
        );
    }
    Ok(())
}

fn dependencies(blueprint: &Blueprint) -> Checked {
    const PLATFORMS: [&str; 3] = ["macos", "linux", "windows"];
    let mut names = std::collections::HashSet::new();
    for dependency in &blueprint.dependencies {
        let wrong =
            |what: &str, fix: &str| fault(&["dependencies"], format!("dependency `{}` {what}", dependency.name), fix);
        if !names.insert(&dependency.name) {
            return wrong("is declared twice", "give each its own name");
        }
        match &dependency.install.server {
            Some(_) if !matches!(dependency.need, Need::McpServer) => {
                return wrong("has `install.server` and is no `mcp_server`", "remove `install.server`");
            }
            Some(Some(transport)) if transport != "stdio" && transport != "http" => {
                return wrong(&format!("has the unknown transport `{transport}`"), "use `stdio` or `http`");
            }
            _ => {}
        }
        if let Some(platform) = dependency.install.platforms.iter().find(|name| !PLATFORMS.contains(&name.as_str())) {
            return wrong(&format!("has an install command for `{platform}`"), &text::suggest(platform, PLATFORMS));
        }
    }
    Ok(())
}
