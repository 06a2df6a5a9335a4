//! Whether a tool call runs, asks first, or is refused.
//!
//! A blueprint can only tighten; only the user, in the config or on the command line, can loosen.

mod safe_commands;
pub mod secrets;

pub use safe_commands::{SafeCommands, is_command_prefix};

use crate::document::{Named, Node, Parsed, Read};
use crate::text;
use crate::toolset::{self, Tool};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Permission {
    Allow,
    Ask,
    Deny,
}

impl Read for Permission {
    fn read(node: &Node) -> Parsed<Self> {
        let word: String = node.read()?;
        match word.to_lowercase().as_str() {
            "allow" => Ok(Self::Allow),
            "ask" => Ok(Self::Ask),
            "deny" => Ok(Self::Deny),
            _ => {
                Err(node
                    .problem(format!("unknown permission `{word}`"), text::suggest(&word, ["allow", "ask", "deny"])))
            }
        }
    }
}

/// A `tool_permissions` table.
pub type Permissions = Named<Permission>;

/// The entry for `tool` under any of its names; the strictest, if there are several.
pub fn lookup(table: &Permissions, tool: &str) -> Option<Permission> {
    let tool = toolset::canonical(tool);
    table.iter().filter(|(name, _)| toolset::canonical(name) == tool).map(|(_, permission)| *permission).max()
}

/// What holds for a tool that nobody has set a permission for.
pub fn default_for(tool: &str) -> Permission {
    let harmless = match Tool::named(tool) {
        Some(tool) => !tool.modifies_files() && tool != Tool::Shell,
        None => toolset::UNSUPPORTED.iter().any(|(name, _)| *name == tool && !name.starts_with("install_")),
    };
    if harmless { Permission::Allow } else { Permission::Ask }
}

/// The settings that bear on one tool in one stage.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rules {
    pub user: Option<Permission>,
    pub blueprint: Option<Permission>,
    /// `[security] allow_blueprint_permissions`.
    pub blueprint_may_loosen: bool,
    /// `--allow` names the tool, or `--yolo` is on.
    pub waived: bool,
}

impl Rules {
    pub fn permission(self, tool: &str) -> Permission {
        let configured = match (self.user, self.blueprint) {
            (None, Some(blueprint)) if self.blueprint_may_loosen => blueprint,
            (user, blueprint) => user.unwrap_or(default_for(tool)).max(blueprint.unwrap_or(Permission::Allow)),
        };
        if configured == Permission::Ask && self.waived { Permission::Allow } else { configured }
    }
}

/// The most bytes that file tools may write.
#[derive(Clone, Copy, Debug, Default)]
pub struct WriteLimits {
    pub per_call: Option<usize>,
    pub per_run: Option<usize>,
}

impl WriteLimits {
    /// Why `bytes` may not be written by a run that has written `so_far`.
    pub fn refusal(self, bytes: usize, so_far: usize) -> Option<String> {
        let limits = [
            ("max_tool_call_write_bytes", self.per_call, bytes),
            ("max_run_write_bytes", self.per_run, so_far + bytes),
        ];
        let passed = limits
            .into_iter()
            .find_map(|(key, max, total)| Some((key, max.filter(|max| bytes > 0 && total > *max)?, total)));
        passed.map(|(key, max, total)| format!("this write would make {total} bytes, and `{key}` is {max}"))
    }
}

#[cfg(test)]
mod tests {
    use super::Permission::{Allow, Ask, Deny};
    use super::*;

    #[test]
    fn only_the_user_loosens() {
        #[track_caller]
        fn check(tool: &str, rules: Rules, want: Permission) {
            assert_eq!(rules.permission(tool), want);
        }
        let none = Rules::default();
        check("read_file", none, Allow);
        check("shell", none, Ask);
        check("shell", Rules { blueprint: Some(Allow), ..none }, Ask);
        check("shell", Rules { blueprint: Some(Allow), blueprint_may_loosen: true, ..none }, Allow);
        check("shell", Rules { user: Some(Ask), blueprint: Some(Allow), blueprint_may_loosen: true, ..none }, Ask);
        check("shell", Rules { user: Some(Allow), ..none }, Allow);
        check("shell", Rules { user: Some(Allow), blueprint: Some(Deny), ..none }, Deny);
        check("shell", Rules { waived: true, ..none }, Allow);
        check("shell", Rules { user: Some(Deny), waived: true, ..none }, Deny);
        check("context_write", Rules { blueprint: Some(Ask), ..none }, Ask);
    }
}
