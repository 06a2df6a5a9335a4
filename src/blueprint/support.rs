//! The parts of the format that this version reads and cannot run.
//!
//! A blueprint that needs one is refused: running it without would be another agent under its name.

use super::{Blueprint, Need, Seed, Stage};
use crate::toolset::{self, Group};

/// What could give a blueprint tools beyond the built-in ones.
#[derive(Clone, Debug, Default)]
pub struct Extensions {
    /// The names of the `*.rhai` tools beside the blueprint and in the install.
    pub script_tools: Vec<String>,
    pub has_mcp_servers: bool,
}

pub struct Unsupported<'a> {
    pub stage: Option<&'a Stage>,
    pub feature: &'static str,
    /// The key or name that asks for it.
    pub asked_by: String,
}

impl Unsupported<'_> {
    pub fn message(&self) -> String {
        format!("`{}` needs {}, which this version of lev does not have", self.asked_by, self.feature)
    }
}

const RHAI: &str = "Rhai scripts";
const MCP: &str = "MCP servers";

type Needs = Vec<(&'static str, String)>;

impl Extensions {
    fn feature_of(&self, tool: &str) -> Option<&'static str> {
        let built_in = toolset::UNSUPPORTED.iter().find(|(name, _)| *name == tool).map(|(_, feature)| *feature);
        built_in.or(match Group::named(tool) {
            Some(Group::Scripts | Group::All) if !self.script_tools.is_empty() => Some(RHAI),
            Some(Group::Mcp | Group::All) if self.has_mcp_servers => Some(MCP),
            Some(_) => None,
            None if toolset::Tool::named(tool).is_some() => None,
            None if tool.contains("__") => Some(MCP),
            None if self.script_tools.iter().any(|name| name == tool) => Some(RHAI),
            None => None,
        })
    }
}

impl Blueprint {
    pub fn unsupported(&self, extensions: &Extensions) -> Vec<Unsupported<'_>> {
        let of_stages = self.stages.iter().map(|stage| (Some(stage), stage_needs(stage, extensions)));
        let all = [(None, self.own_needs(extensions))].into_iter().chain(of_stages);
        all.flat_map(|(stage, needs)| {
            needs.into_iter().map(move |(feature, asked_by)| Unsupported { stage, feature, asked_by })
        })
        .collect()
    }

    fn own_needs(&self, extensions: &Extensions) -> Needs {
        let mut needs = flagged([
            (self.sandbox.confines(), "a sandbox", "[sandbox]"),
            (self.taint_tracking, "taint tracking", "[security]"),
            (!self.read_paths.is_empty(), "reading outside the workdir", "[read_paths]"),
            (!self.mcp_servers.is_empty(), MCP, "[[mcp_servers]]"),
            (self.output.as_ref().is_some_and(|output| output.validator.is_some()), RHAI, "output.validator"),
            (self.mime_types.iter().any(|row| row.check.is_some()), RHAI, "mime_types.check"),
        ]);
        let custom = self.all_regions().filter(|region| region.script.is_some());
        needs.extend(custom.map(|region| (RHAI, format!("regions.{}.script", region.name()))));
        for region in &self.regions {
            let feature = match &region.seed {
                Some(Seed::Rhai) => Some(RHAI),
                Some(Seed::Tools { calls, .. }) => calls.iter().find_map(|call| extensions.feature_of(&call.name)),
                _ => None,
            };
            needs.extend(feature.map(|feature| (feature, format!("regions.{}.seed", region.name()))));
        }
        for dependency in self.dependencies.iter().filter(|dependency| dependency.required) {
            let feature = match dependency.need {
                Need::McpServer => MCP,
                Need::Script => RHAI,
                Need::Env(_) | Need::Binary(_) => continue,
            };
            needs.push((feature, format!("dependencies.{}", dependency.name)));
        }
        needs
    }
}

fn stage_needs(stage: &Stage, extensions: &Extensions) -> Needs {
    let is_media =
        |format: &String| ["image", "video", "audio"].iter().any(|kind| format.split('/').next() == Some(kind));
    let output = stage.output.as_ref();
    let mut needs = flagged([
        (!stage.hooks.is_empty(), RHAI, "hooks"),
        (!stage.connectors.is_empty(), MCP, "available_connectors"),
        (stage.sandbox.confines(), "a sandbox", "sandbox"),
        (stage.taint_tracking, "taint tracking", "security"),
        (!stage.output_routing.is_empty(), "media output", "output_routing"),
        (output.and_then(|output| output.format.as_ref()).is_some_and(is_media), "media output", "output.format"),
        (output.is_some_and(|output| output.validator.is_some()), RHAI, "output.validator"),
    ]);
    needs.extend(stage.tools.iter().filter_map(|tool| Some((extensions.feature_of(tool)?, tool.clone()))));
    needs
}

fn flagged<const N: usize>(rows: [(bool, &'static str, &str); N]) -> Needs {
    rows.into_iter().filter(|(applies, ..)| *applies).map(|(_, feature, key)| (feature, key.to_owned())).collect()
}
