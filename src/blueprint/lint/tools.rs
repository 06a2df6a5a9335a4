//! Findings about what a stage may call, and what a blueprint asks to be trusted with.

use super::Linter;
use crate::blueprint::{Mode, Stage};
use crate::policy::{self, Permission};
use crate::text;
use crate::toolset::{self, Group, Tool};

/// Why `entry` is not a read path, if it is not.
pub fn check_read_path(entry: &str) -> Result<(), String> {
    match entry.split_once(':') {
        _ if entry.trim().is_empty() => Err("the entry is empty".to_owned()),
        Some(("glob", pattern)) => globset::Glob::new(pattern).map(drop).map_err(|error| error.to_string()),
        Some(("regex", pattern)) if !pattern.starts_with('/') && !pattern.starts_with("~/") => {
            Err("a regex must start with `/` or `~/`".to_owned())
        }
        Some(("regex", pattern)) => {
            regex::Regex::new(pattern).map(drop).map_err(|error| text::one_line(&error.to_string(), 200))
        }
        _ => Ok(()),
    }
}

impl Linter<'_> {
    /// Whether the stage grants `tool` by name or through a group.
    fn covers(&self, stage: &Stage, tool: &str) -> bool {
        let group = match Tool::named(tool) {
            Some(tool) => tool.group(),
            None if toolset::UNSUPPORTED.iter().any(|(name, _)| *name == tool) => Some(Group::Builtin),
            None if tool.contains("__") => Some(Group::Mcp),
            None => self.surroundings.extensions.script_tools.iter().any(|name| name == tool).then_some(Group::Scripts),
        };
        stage.names(tool) || group.is_some_and(|group| stage.grants_group(group))
    }

    /// The fix, if nothing could be the tool `name`.
    fn unknown_tool(&self, name: &str) -> Option<String> {
        let scripts = self.surroundings.extensions.script_tools.iter().map(String::as_str);
        let built_in =
            Tool::WORDS.iter().map(|(name, _)| *name).chain(toolset::UNSUPPORTED.iter().map(|(name, _)| *name));
        let known = built_in.chain(scripts);
        (!name.contains("__") && known.clone().all(|known| known != name)).then(|| text::suggest(name, known))
    }

    fn settings_for_no_tool<'n>(&mut self, key: &str, names: impl Iterator<Item = &'n str>) {
        for name in names {
            if let Some(fix) = self.unknown_tool(name) {
                self.warn("key-has-no-effect", format!("`{key}` names `{name}`, which is no tool"), fix);
            }
        }
    }

    pub(super) fn grants(&mut self, stage: &Stage) {
        for name in stage.tools.iter().filter(|name| !name.starts_with('@')) {
            if let Some(fix) = self.unknown_tool(name) {
                self.error("unknown-tool", format!("there is no tool `{name}`"), fix);
            }
        }
        if let Some(routing) = &stage.tool_routing {
            self.settings_for_no_tool(
                "tool_routing",
                routing.regions.iter().map(|(name, _)| name).chain(routing.caps.iter().map(|(name, _)| name)),
            );
        }
        let gates = stage.edges().iter().filter_map(|edge| edge.gate.as_ref());
        self.settings_for_no_tool("gate.tools", gates.flat_map(|gate| &gate.tools).map(String::as_str));
        for name in &stage.required_tools {
            if !self.covers(stage, name) {
                let message = format!("`{name}` is in `required_tools`, and no granted group has it");
                self.error("required-tool-not-granted", message, "add it to `available_tools`");
            }
        }
        for name in stage.tool_accepts.iter().filter(|name| !stage.names(name) && stage.groups().next().is_none()) {
            let message = format!("`tool_accepts` names `{name}`, which the stage does not grant");
            self.warn("tool-accepts-ungranted", message, "grant the tool, or remove the entry");
        }
    }

    pub(super) fn permissions(&mut self, stage: &Stage) {
        for (name, _) in stage.permissions.iter() {
            if !self.covers(stage, name) && stage.connectors.is_empty() {
                let message = format!("it sets a permission for `{name}`, which it does not grant");
                self.error(
                    "orphan-stage-permission",
                    message,
                    "add the tool to `available_tools`, or remove the permission",
                );
            }
        }
        if stage.grants(Tool::Shell) && self.blueprint.permission(stage, "shell").is_none() {
            let message = "it grants the shell, which asks before each command unless the user allows it";
            self.warn("implicit-shell-policy", message, "say so with `shell = \"ask\"` under `[tool_permissions]`");
        }
        for name in stage.tools.iter().filter(|name| !["web_search", "web_fetch"].contains(&name.as_str())) {
            if self.blueprint.permission(stage, name) == Some(Permission::Allow)
                && policy::default_for(name) > Permission::Allow
            {
                let message = format!("a blueprint cannot allow itself `{name}`; it still asks");
                self.warn(
                    "blueprint-permission-clamped",
                    message,
                    format!("write `ask`, and run with `--allow {name}`"),
                );
            }
        }
    }

    pub(super) fn people(&mut self, stage: &Stage) {
        let (required, optional): (Vec<Tool>, Vec<Tool>) = Tool::all()
            .filter(|tool| tool.asks_a_person() && stage.grants(*tool))
            .partition(|tool| stage.requires(*tool));
        if stage.mode() == Mode::Autonomous && !stage.allow_blocking_tools && !optional.is_empty() {
            let names: Vec<&str> = optional.iter().map(|tool| tool.name()).collect();
            let message = format!("{} can stop an autonomous stage until a person answers", names.join(", "));
            self.warn(
                "blocking-tool-in-autonomous-stage",
                message,
                "remove the grant, or set `allow_blocking_tools = true`",
            );
        }
        for tool in required {
            self.note(
                "holds-under-yolo",
                format!("`{tool}` is in `required_tools`, so it waits for a person under --yolo too"),
            );
        }
        for point in stage.points.iter().filter(|point| point.holds_unattended) {
            self.note("holds-under-yolo", format!("checkpoint `{}` waits for a person under --yolo too", point.name));
        }
    }

    pub(super) fn access(&mut self) {
        let blueprint = self.blueprint;
        self.settings_for_no_tool("tool_permissions", blueprint.permissions.iter().map(|(name, _)| name));
        let security = self.surroundings.config.map(|config| &config.security);
        for entry in blueprint.safe_commands.shell.iter().filter(|entry| !policy::is_command_prefix(entry)) {
            let message = format!("safe command `{entry}` is more than a program and a subcommand, and never matches");
            self.error("unparseable-safe-command", message, "write it like `rg` or `cargo test`");
        }
        let declares_safe = !blueprint.safe_commands.shell.is_empty() || !blueprint.safe_commands.tools.is_empty();
        if declares_safe && !security.is_some_and(|security| security.trusts_safe_commands_of(&blueprint.name)) {
            let opt_in = format!("`allow_blueprint = true` under `[agent_safe_commands.{}]`", blueprint.name);
            self.note("safe-commands-declared", format!("`[safe_commands]` applies only with {opt_in} in config.toml"));
        }
        if blueprint.read_paths.is_empty() {
            return;
        }
        self.note(
            "read-paths-declared",
            format!("it asks to read outside the workdir: {}", blueprint.read_paths.join(", ")),
        );
        let grants: Vec<&String> = security.iter().flat_map(|security| security.read_grants(&blueprint.name)).collect();
        for (grant, why) in grants.iter().filter_map(|grant| Some((grant, check_read_path(grant).err()?))) {
            self.warn(
                "read-paths-grant-invalid",
                format!("the grant `{grant}` does not compile: {why}"),
                "correct config.toml",
            );
        }
        for entry in &blueprint.read_paths {
            let pattern = entry.trim_start_matches("glob:").trim_start_matches("regex:");
            if ["~", "/", "/**", "/.+"].contains(&pattern) || pattern.starts_with("**") || pattern.starts_with("/.*") {
                self.warn(
                    "broad-read-path",
                    format!("`{entry}` reaches nearly every file"),
                    "name the directory that is needed",
                );
            }
            let is_granted = |grant: &&String| *grant == entry || std::path::Path::new(pattern).starts_with(grant);
            if security.is_some_and(|security| !security.allow_blueprint_read_paths) && !grants.iter().any(is_granted) {
                let fix =
                    format!("add `allow = [{entry:?}]` under `[agent_read_paths.{}]` in config.toml", blueprint.name);
                self.warn("read-paths-not-granted", format!("config.toml does not grant `{entry}`"), fix);
            }
        }
    }
}
