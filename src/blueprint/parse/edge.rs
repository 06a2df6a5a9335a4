//! Reads `[stages.<name>.transitions.<target>]`.

use super::{optional, strict};
use crate::blueprint::{Condition, Edge, Gate, Thresholds, Transform};
use crate::document::{Node, Parsed, Read, Table, words};

words! {
    enum TransformKind {
        Direct = "direct",
        Clear = "clear",
        Compact = "compact" | "summarize",
        Custom = "custom",
    }
}

impl Read for Edge {
    fn read(node: &Node) -> Parsed<Self> {
        let Ok(table) = node.table() else {
            if node.value.as_bool() != Some(true) {
                let fix = "write `{}`, or remove the edge";
                node.remark(
                    crate::document::Remark::NoEffect,
                    "the value has no effect: this is an edge with all defaults",
                    fix,
                );
            }
            return Ok(Self::plain(node.name));
        };
        let condition = table.or("condition", Condition::Normal)?;
        let threshold = |key| Ok(table.get::<usize>(key)?.filter(|&count| count > 0));
        let stuck = Thresholds {
            iterations: threshold("stuck_after_iterations")?,
            minutes: threshold("stuck_after_minutes")?,
            tool_calls: threshold("stuck_after_tool_calls")?,
            same_file_edits: threshold("stuck_after_same_file_edits")?,
        };
        let (transform, compact_prompt) = transform(&table)?;
        let gate = strict(&table, "gate", gate)?;
        let hint = table.get("hint")?;
        table.refuse_rest(())?;
        match (condition == Condition::Stuck, stuck == Thresholds::default()) {
            (true, true) => {
                return Err(node.problem("a `stuck` edge needs a threshold", "add `stuck_after_iterations = 10`"));
            }
            (false, false) => {
                return Err(node.problem("only a `stuck` edge takes a threshold", "add `condition = \"stuck\"`"));
            }
            _ => {}
        }
        if condition != Condition::Normal {
            table.no_effect(&["gate"], &format!("on an edge whose condition is `{condition}`"));
        }
        Ok(Self { target: node.name.to_owned(), condition, hint, transform, compact_prompt, stuck, gate })
    }
}

fn transform(table: &Table) -> Parsed<(Transform, Option<String>)> {
    let kind = table.or("transform", TransformKind::Direct)?;
    let config = optional(table, "transform_config", |config| {
        let (carry, compact, clear) =
            (config.or_default("carry")?, config.or_default("compact")?, config.or_default("clear")?);
        if kind != TransformKind::Custom {
            config.no_effect(&["carry", "compact", "clear"], "unless `transform` is `custom`");
        }
        if matches!(kind, TransformKind::Direct | TransformKind::Clear) {
            config.no_effect(&["compact_prompt"], "on an edge that summarises nothing");
        }
        Ok((Transform::Custom { carry, compact, clear }, config.get("compact_prompt")?))
    })?;
    if config.is_none() && kind == TransformKind::Custom {
        table.no_effect(&["transform"], "without `transform_config`");
    }
    let (custom, prompt) = config.unwrap_or((Transform::Direct, None));
    let transform = match kind {
        TransformKind::Direct => Transform::Direct,
        TransformKind::Clear => Transform::Clear,
        TransformKind::Compact => Transform::Compact,
        TransformKind::Custom => custom,
    };
    Ok((transform, prompt))
}

fn gate(table: &Table) -> Parsed<Gate> {
    let modifications: bool = table.or_default("require_modifications")?;
    if !modifications {
        table.no_effect(&["tools", "region"], "without `require_modifications = true`");
    }
    let region_entries = strict(table, "require_region_entries", |entries| match entries.need("at_least")? {
        0 => Err(entries.node.problem("`at_least` is 0, which always holds", "use 1 or more")),
        at_least => Ok((entries.need("region")?, at_least)),
    })?;
    Ok(Gate {
        region_updated: table.get("require_region_updated")?,
        region_entries,
        no_open_items: table.get("require_no_open_items")?,
        regions: table.or_default("require_regions")?,
        modifications,
        tools: table.or_default("tools")?,
        region: table.get("region")?,
        message: table.get("message")?,
        max_attempts: table.or("max_attempts", 3usize)?,
    })
}
