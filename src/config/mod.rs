//! The user's settings: `config.toml` and the environment.
//!
//! Parsing is pure. [`install`] finds the files and reads them.

pub mod choice;
pub mod install;
mod limits;
mod providers;

pub use limits::{Budget, Cap, Caps, Limits, parse_duration};
pub use providers::{Capabilities, Dialect, Provider, RateLimit};

use crate::blueprint::{Nudge, Sandbox};
use crate::document::{Document, Named, Parsed, Problem, Remark, Table};
use crate::policy::secrets::{EnvFilter, Redactor, looks_secret};
use crate::policy::{self, Permission, Permissions, SafeCommands};

/// Looks up an environment variable. A blank one counts as unset.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Clone, Default)]
pub struct Config {
    /// The providers that are set up, and the local presets that need no setup.
    pub providers: Vec<Provider>,
    /// The providers that a bare model name may go to, best first.
    pub order: Vec<String>,
    pub default_provider: Option<String>,
    pub override_model: Option<String>,
    pub fallback_model: Option<String>,
    pub fallback_order: Vec<String>,
    pub capabilities: Named<Capabilities>,
    pub cache_for_an_hour: bool,
    pub zero_retention: bool,
    pub zero_retention_agreements: Vec<String>,
    pub request_timeout_secs: usize,
    pub limits: Limits,
    pub agent_paths: Vec<String>,
    pub batch_tool_hint: bool,
    pub nudge: Nudge,
    pub title: Title,
    pub security: Security,
    /// The largest artifact that is copied into the run.
    pub max_part_bytes: usize,
    /// Of the daemon's log. 0 is no limit.
    pub max_log_bytes: usize,
    pub mcp_servers: Vec<String>,
    /// Keys that have no effect, or an old name.
    pub warnings: Vec<Problem>,
}

#[derive(Clone, Debug, Default)]
pub struct Title {
    pub enabled: bool,
    pub provider: Option<String>,
    pub model: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Security {
    pub permissions: Permissions,
    agent_permissions: Named<Permissions>,
    safe_commands: SafeCommands,
    agent_safe_commands: Named<(SafeCommands, bool)>,
    read_paths: Vec<String>,
    agent_read_paths: Named<Vec<String>>,
    allow_blueprint_safe_commands: bool,
    pub allow_blueprint_permissions: bool,
    pub allow_blueprint_read_paths: bool,
    pub allow_seed_commands: bool,
    pub allowed_workdirs: Vec<String>,
    pub env: EnvFilter,
    pub sandbox: Sandbox,
    pub taint_tracking: bool,
}

impl Security {
    pub fn permission(&self, agent: &str, tool: &str) -> Option<Permission> {
        let for_agent = self.agent_permissions.get(agent).and_then(|table| policy::lookup(table, tool));
        for_agent.or_else(|| policy::lookup(&self.permissions, tool))
    }

    pub fn trusts_safe_commands_of(&self, agent: &str) -> bool {
        self.allow_blueprint_safe_commands || self.agent_safe_commands.get(agent).is_some_and(|(_, trusted)| *trusted)
    }

    /// The user's list for `agent`, with the list that it `declared` if the user trusts that.
    pub fn safe_commands(&self, agent: &str, declared: &SafeCommands) -> SafeCommands {
        let mut safe = self.safe_commands.clone();
        let for_agent = self.agent_safe_commands.get(agent).map(|(list, _)| list);
        for list in for_agent.into_iter().chain(self.trusts_safe_commands_of(agent).then_some(declared)) {
            safe.tools.extend(list.tools.iter().cloned());
            safe.shell.extend(list.shell.iter().cloned());
        }
        safe.shell.retain(|entry| policy::is_command_prefix(entry));
        safe
    }

    pub fn read_grants(&self, agent: &str) -> impl Iterator<Item = &String> {
        self.read_paths.iter().chain(self.agent_read_paths.get(agent).into_iter().flatten())
    }
}

const NOT_YET: &str = "in this version of lev";

impl Config {
    pub fn parse(source: &str, environment: Environment) -> Parsed<Self> {
        let source = crate::text::as_edited(source);
        let document = Document::parse(&source)?;
        let root = document.root().table()?;
        let mut config = Self {
            request_timeout_secs: root.get("request_timeout_secs")?.filter(|&secs| secs > 0).unwrap_or(900),
            limits: section(&root, "limits", Limits::parse)?,
            agent_paths: root.or_default("agent_paths")?,
            batch_tool_hint: root.or("batch_tool_hint", true)?,
            nudge: root.or_default("nudge")?,
            title: section(&root, "title", |title| {
                Ok(Title {
                    enabled: title.or("enabled", true)?,
                    provider: title.get("provider")?,
                    model: title.get("model")?,
                })
            })?,
            security: section(&root, "security", |security| parse_security(&root, security))?,
            max_log_bytes: section(&root, "observability", |table| table.or("log_file_max_bytes", 5usize << 20))?,
            max_part_bytes: section(&root, "mime", |mime| {
                let inert = [
                    "inline_text_bytes",
                    "max_media_bytes_per_request",
                    "provider_file_ttl_secs",
                    "overwrite_artifacts",
                ];
                inert.iter().for_each(|key| drop(mime.find(key)));
                mime.or("max_part_bytes", 32usize << 20)
            })?,
            mcp_servers: crate::blueprint::server_names(&root)?,
            ..Self::default()
        };
        section(&root, "providers", |table| providers::parse(&mut config, &root, table, environment))?;
        note_unused(&root)?;
        root.report_rest(())?;
        config.warnings = document.remarks().into_iter().map(|(_, problem)| problem).collect();
        Ok(config)
    }

    pub fn provider(&self, name: &str) -> Option<&Provider> {
        self.providers.iter().find(|provider| provider.name == name)
    }

    /// [`warnings`](Self::warnings) as lines for a person.
    pub fn complaints(&self, file: &std::path::Path) -> impl Iterator<Item = String> {
        self.warnings.iter().map(move |problem| format!("{}; {}", problem.in_file(file.display()), problem.fix))
    }

    /// Strikes the providers' keys, and the credentials among their headers, from text.
    pub fn redactor(&self) -> Redactor {
        let headers = self.providers.iter().flat_map(|provider| provider.headers.iter());
        let in_headers =
            headers.filter(|(name, _)| looks_secret(name)).filter_map(|(_, value)| value.split(' ').next_back());
        Redactor::new(self.providers.iter().filter_map(|provider| provider.api_key.as_deref()).chain(in_headers))
    }

    /// A safeguard that the user asked for and this version cannot give. No run starts without it.
    pub fn unsupported_safeguard(&self) -> Option<&'static str> {
        let wanted = [
            (self.security.sandbox.confines(), "[sandbox]"),
            (self.security.taint_tracking, "taint_tracking"),
            (self.zero_retention, "[providers] zero_retention"),
        ];
        wanted.into_iter().find(|(on, _)| *on).map(|(_, key)| key)
    }
}

/// Reads the table `key`, or an empty one in its place, so that each default is stated once.
fn section<T>(root: &Table, key: &str, read: impl FnOnce(&Table) -> Parsed<T>) -> Parsed<T> {
    let empty = Document::parse("")?;
    let table = root.find(key).unwrap_or_else(|| empty.root()).table()?;
    table.report_rest(read(&table)?)
}

fn per_agent<T>(root: &Table, key: &str, read: impl Fn(&Table) -> Parsed<T>) -> Parsed<Named<T>> {
    let agents = root.find(key).map_or(Ok(Vec::new()), |node| node.entries())?;
    let entry = |agent: &crate::document::Node| {
        let table = agent.table()?;
        Ok((agent.name.to_owned(), table.report_rest(read(&table)?)?))
    };
    agents.iter().map(entry).collect::<Parsed<_>>().map(Named)
}

fn parse_security(root: &Table, security: &Table) -> Parsed<Security> {
    let lists = |table: &Table| {
        let shell: Vec<String> = table.or_default("shell")?;
        for entry in shell.iter().filter(|entry| !policy::is_command_prefix(entry)) {
            let message = format!("`{entry}` is more than a program and a subcommand, and never matches");
            table.node.remark(Remark::NoEffect, message, "write it like `rg` or `cargo test`");
        }
        Ok(SafeCommands { defaults: false, tools: table.or_default("tools")?, shell })
    };
    security.check::<bool>("allow_local_network")?;
    if let Some(node) = security.find("lock_permission_files").filter(|node| node.read() != Ok(true)) {
        node.no_effect("since file tools never reach lev's own files");
    }
    if let Some(node) = security.find("credential_store").filter(|node| node.value.as_str() != Some("file")) {
        node.no_effect(NOT_YET);
    }
    Ok(Security {
        permissions: root.or_default("tool_permissions")?,
        agent_permissions: root.or_default("agent_tool_permissions")?,
        safe_commands: section(root, "safe_commands", |table| {
            Ok(SafeCommands { defaults: table.or("defaults", true)?, ..lists(table)? })
        })?,
        agent_safe_commands: per_agent(root, "agent_safe_commands", |table| {
            Ok((lists(table)?, table.or_default("allow_blueprint")?))
        })?,
        read_paths: security.or_default("read_paths")?,
        agent_read_paths: per_agent(root, "agent_read_paths", |table| table.or_default("allow"))?,
        allow_blueprint_safe_commands: security.or_default("allow_blueprint_safe_commands")?,
        allow_blueprint_permissions: security.or_default("allow_blueprint_permissions")?,
        allow_blueprint_read_paths: security.or_default("allow_blueprint_read_paths")?,
        allow_seed_commands: security.or("allow_seed_commands", true)?,
        allowed_workdirs: security.or_default("allowed_workdirs")?,
        env: EnvFilter {
            mode: security.or_default("shell_env")?,
            allow: security.or_default("allow_env_vars")?,
            withhold: security.or_default("shell_env_withhold")?,
        },
        sandbox: root.or_default("sandbox")?,
        taint_tracking: root.or_default("taint_tracking")?,
    })
}

/// Keys of the format that nothing here acts on. One that would change a run says so; one that
/// belongs to a command or platform that is absent changes nothing either way.
fn note_unused(root: &Table) -> Parsed<()> {
    root.no_effect(&["mime_types"], NOT_YET);
    if root.get("load_dotenv")? == Some(true) {
        root.no_effect(&["load_dotenv"], NOT_YET);
    }
    if root.find("observability").map(|node| node.table()?.get("enabled")).transpose()? == Some(Some(true)) {
        root.no_effect(&["observability"], NOT_YET);
    }
    root.check::<bool>("update_check")?;
    root.check::<bool>("shell_hint")?;
    ["serve", "webhook", "tool_script_permissions"]
        .iter()
        .filter_map(|key| root.find(key))
        .try_for_each(|node| node.table().map(drop))
}
