//! Reads the top-level tables of a blueprint.

mod edge;
mod model;
mod stage;

use super::*;
use crate::context::{CONVERSATION, Kind};
use crate::document::{Named, Node, Parsed, Read, Table};

/// Far above real use. The checks compare stages and regions with each other.
const MAX_STAGES: usize = 1000;
const MAX_REGIONS: usize = 1000;

pub(super) fn blueprint(document: &Document) -> Parsed<Blueprint> {
    let root = document.root().table()?;
    let agent = root.find("agent").ok_or_else(|| {
        let near = root.rest().into_iter().find(|entry| text::nearest(entry.name, ["agent"]).is_some());
        let fix = if near.is_some() { "did you mean `[agent]`?" } else { "begin the file with `[agent]`" };
        near.unwrap_or(root.node.clone()).problem("the `[agent]` table is missing", fix)
    })?;
    let agent = agent.table()?;
    let stages: Vec<Stage> = declarations(&root, "stages", MAX_STAGES)?;
    let stages = if stages.is_empty() {
        vec![Stage { name: "main".into(), line: 1, accepts_messages: true, ..Default::default() }]
    } else {
        stages
    };
    let (regions, file_tracking) = optional(&root, "context", |context| {
        Ok((declarations(context, "regions", MAX_REGIONS)?, optional(context, "file_tracking", file_tracking)?))
    })?
    .unwrap_or_default();
    if let Some(model) = root.find("model") {
        model.remark(
            Remark::AgentModelIgnored,
            "a model is chosen per stage, so this is ignored",
            "move it into each stage",
        );
    }
    check_script_settings(&root, &agent)?;

    let blueprint = Blueprint {
        name: agent.or("name", "unnamed")?,
        version: agent.or("version", "0.1.0")?,
        description: agent.or_default("description")?,
        entry_stage: agent.get("entry_stage")?,
        max_child_depth: agent.get("max_child_depth")?,
        batch_tool_hint: agent.get("batch_tool_hint")?,
        nudge: agent.or_default("nudge")?,
        output: agent.get("output")?,
        stage_indexes: stages.iter().enumerate().map(|(index, stage)| (stage.name.clone(), index)).collect(),
        stages,
        regions: if regions.is_empty() { default_layout() } else { regions },
        file_tracking,
        compaction: optional(&root, "compaction", compaction)?,
        repetition: optional(&root, "repetition_detection", repetition)?.flatten(),
        permissions: root.or_default("tool_permissions")?,
        safe_commands: optional(&root, "safe_commands", |table| {
            Ok(SafeCommands { defaults: false, tools: table.or_default("tools")?, shell: table.or_default("shell")? })
        })?
        .unwrap_or_default(),
        read_paths: optional(&root, "read_paths", |table| list(table, "allow", read_path))?.unwrap_or_default(),
        sandbox: root.or_default("sandbox")?,
        taint_tracking: taint_tracking(&root)?,
        mime_types: declarations(&root, "mime_types", usize::MAX)?,
        mcp_servers: server_names(&root)?,
        transforms: list(&root, "transforms", transform)?,
        dependencies: root.or_default("dependencies")?,
        remarks: Vec::new(),
    };
    agent.report_rest(())?;
    root.report_rest(())?;
    Ok(Blueprint { remarks: document.remarks(), ..blueprint })
}

/// Reads the table `key` if it is there. Keys that `read` leaves are reported.
fn optional<T>(parent: &Table, key: &str, read: impl FnOnce(&Table) -> Parsed<T>) -> Parsed<Option<T>> {
    parent.find(key).map(|node| loosely(&node, read)).transpose()
}

fn loosely<T>(node: &Node, read: impl FnOnce(&Table) -> Parsed<T>) -> Parsed<T> {
    let table = node.table()?;
    table.report_rest(read(&table)?)
}

/// Reads the table `key` if it is there. Keys that `read` leaves are refused.
fn strict<T>(parent: &Table, key: &str, read: impl FnOnce(&Table) -> Parsed<T>) -> Parsed<Option<T>> {
    let table = parent.find(key).map(|node| node.table()).transpose()?;
    table.map(|table| table.refuse_rest(read(&table)?)).transpose()
}

fn list<T>(parent: &Table, key: &str, read: impl Fn(&Node) -> Parsed<T>) -> Parsed<Vec<T>> {
    parent.find(key).map_or(Ok(Vec::new()), |node| node.items()?.iter().map(read).collect())
}

/// The things that the table `key` declares, each under its own name.
fn declarations<T: Read>(parent: &Table, key: &str, limit: usize) -> Parsed<Vec<T>> {
    let Some(node) = parent.find(key) else { return Ok(Vec::new()) };
    let entries = node.entries()?;
    if entries.len() > limit {
        return Err(node.problem(format!("has {} entries; the limit is {limit}", entries.len()), "declare fewer"));
    }
    entries.iter().map(T::read).collect()
}

fn default_layout() -> Vec<RegionDecl> {
    vec![
        RegionDecl::fixed_size("system", Kind::Pinned, 8000, None),
        RegionDecl::fixed_size(TASK, Kind::Pinned, 4000, None),
        RegionDecl::fixed_size(CONVERSATION, Kind::SlidingWindow, 10_000, Some(10)),
    ]
}

/// Settings that matter only to scripts, or on Windows.
fn check_script_settings(root: &Table, agent: &Table) -> Parsed<()> {
    let word = |node: Node, words: &[&str]| node.word(&words.iter().map(|word| (*word, ())).collect::<Vec<_>>());
    agent.find("tool_rescan").map(|node| word(node, &["at_spawn", "after_writes", "before_dispatch"])).transpose()?;
    agent.check::<bool>("dynamic_tools")?;
    agent.check::<bool>("shell_hint")?;
    optional(root, "tool_script_permissions", |table| {
        let functions = ["http_get", "http_post", "shell", "read_file", "write_file", "env_var"];
        functions
            .iter()
            .filter_map(|key| table.find(key))
            .try_for_each(|node| word(node, &["allow", "inherit", "deny"]))
    })
    .map(drop)
}

fn taint_tracking(parent: &Table) -> Parsed<bool> {
    Ok(optional(parent, "security", |table| table.or("taint_tracking", true))?.unwrap_or(false))
}

fn file_tracking(table: &Table) -> Parsed<FileTracking> {
    Ok(FileTracking {
        region: table.or("region", "files")?,
        reads: table.or("track_reads", true)?,
        writes: table.or("track_writes", true)?,
        max_file_tokens: table.get("max_file_tokens")?,
    })
}

fn compaction(table: &Table) -> Parsed<Compaction> {
    Ok(Compaction {
        provider: table.or("provider", model::DEFAULT_PROVIDER)?,
        model: table.or("model", model::DEFAULT_MODEL)?,
        system_prompt: table.get("system_prompt")?,
        max_summary_tokens: table.or("max_summary_tokens", Compaction::MAX_SUMMARY_TOKENS)?,
        temperature: table.or("temperature", Compaction::TEMPERATURE)?,
    })
}

fn repetition(table: &Table) -> Parsed<Option<Repetition>> {
    let limits = Repetition {
        max_repeat_calls: table.or("max_repeat_calls", 3usize)?,
        max_readonly_streak: table.or("max_readonly_streak", 10usize)?,
    };
    Ok(table.or::<bool>("enabled", true)?.then_some(limits))
}

fn read_path(node: &Node) -> Parsed<String> {
    let entry: String = node.read()?;
    lint::check_read_path(&entry)
        .map_err(|why| node.problem(why, "write a path, `glob:PATTERN` or `regex:/PATTERN`"))?;
    Ok(entry)
}

/// The names in `[[mcp_servers]]`, which config and blueprint spell alike.
pub fn server_names(root: &Table) -> Parsed<Vec<String>> {
    list(root, "mcp_servers", |node| {
        loosely(node, |table| {
            check_server(table)?;
            table.find("transport").map(|node| node.word(&[("stdio", ()), ("http", ())])).transpose()?;
            table.need("name")
        })
    })
}

fn check_server(table: &Table) -> Parsed<()> {
    ["command", "url"].iter().try_for_each(|key| table.check::<String>(key))?;
    ["env", "headers"].iter().try_for_each(|key| table.check::<Named<String>>(key))?;
    table.check::<Vec<String>>("args")
}

fn transform(node: &Node) -> Parsed<Inheritance> {
    const KINDS: [&str; 3] = ["direct", "summarize", "extract"];
    let mapping = |table: &Table| {
        let (kind, fields): (String, Vec<String>) = (table.or("transform", "direct")?, table.or_default("fields")?);
        if !KINDS.contains(&kind.as_str()) {
            table.node.remark(
                Remark::NoEffect,
                format!("transform `{kind}` is read as `direct`"),
                text::suggest(&kind, KINDS),
            );
        }
        if kind != "extract" {
            table.no_effect(&["fields"], "unless `transform` is `extract`");
        }
        Ok(Mapping {
            to: table.need("to_region")?,
            from: table.or_default("from_region")?,
            summarise: kind == "summarize",
            fields: (kind == "extract").then_some(fields),
        })
    };
    loosely(node, |table| {
        let mappings = list(table, "mappings", |node| loosely(node, mapping))?;
        Ok(Inheritance { from: table.or_default("from_blueprint")?, to: table.or_default("to_blueprint")?, mappings })
    })
}

impl Read for Nudge {
    fn read(node: &Node) -> Parsed<Self> {
        loosely(node, |table| {
            Ok(Self { enabled: table.get("enabled")?, max: table.get("max")?, text: table.get("text")? })
        })
    }
}

impl Read for Sandbox {
    fn read(node: &Node) -> Parsed<Self> {
        let table = node.table()?;
        ["image", "engine"].iter().try_for_each(|key| table.check::<String>(key))?;
        let (mounts, mount) = (table.get::<Vec<String>>("mounts")?, table.get::<Vec<String>>("mount")?);
        if mounts.zip(mount).is_some_and(|(mounts, mount)| mounts != mount) {
            return Err(node.problem("`mount` and `mounts` differ", "keep only `mounts`"));
        }
        table.renamed::<bool>("keep_warm", "persist")?;
        table.find("on_unavailable").map(|node| node.word(&[("error", ()), ("warn", ())])).transpose()?;
        table.refuse_rest(Self { kind: table.or_default("kind")?, cuts_network: !table.or::<bool>("network", true)? })
    }
}

impl Read for Dependency {
    fn read(node: &Node) -> Parsed<Self> {
        type ReadNeed = fn(&Table) -> Parsed<Need>;
        let kinds: [(&str, ReadNeed); 4] = [
            ("mcp_server", |table| {
                table.check::<Vec<String>>("env").and(table.need::<String>("server")).map(|_| Need::McpServer)
            }),
            ("env", |table| table.need("var").map(Need::Env)),
            ("binary", |table| table.need("command").map(Need::Binary)),
            ("script", |table| table.need::<String>("check").map(|_| Need::Script)),
        ];
        let install = |table: &Table| {
            ["command", "script"].iter().try_for_each(|key| table.check::<String>(key))?;
            let commands: Named<String> = table.or_default("commands")?;
            let server = optional(table, "server", |server| check_server(server).and(server.get("transport")))?;
            Ok(Install { platforms: commands.iter().map(|(platform, _)| platform.to_owned()).collect(), server })
        };
        loosely(node, |table| {
            table.check::<String>("description")?;
            let kind = table.find("kind").ok_or_else(|| node.problem("`kind` is missing", "add `kind`"))?;
            Ok(Self {
                name: table.need("name")?,
                need: kind.word(&kinds)?(table)?,
                required: table.or("required", true)?,
                remedy: table.get("remedy")?,
                install: optional(table, "install", install)?.unwrap_or_default(),
            })
        })
    }
}
