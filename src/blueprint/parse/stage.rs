//! Reads `[stages.<name>]`.

use super::{MAX_REGIONS, declarations, loosely, strict, taint_tracking};
use crate::blueprint::{FanOut, Mode, Point, PointStyle, RegionDecl, Stage, ToolRouting, Workers};
use crate::context::TOOL_RESULTS;
use crate::document::{Named, Node, Parsed, Read, Table};
use crate::mime::Pattern;
use crate::toolset::{self, Tool};

const HOOKS: [&str; 7] = [
    "on_stage_enter",
    "on_stage_exit",
    "before_inference",
    "after_inference",
    "on_tool_call",
    "on_completion",
    "on_error",
];

const FAN_OUT_KEYS: [&str; 10] = [
    "worker_agent",
    "worker_stage",
    "worker_query",
    "merge_stage",
    "split_prompt",
    "max_workers",
    "max_items",
    "max_attempts",
    "on_worker_failure",
    "results_region",
];

impl Read for Stage {
    fn read(node: &Node) -> Parsed<Self> {
        let table = node.table()?;
        let declared_mode = table.get("mode")?;
        let is = |mode| declared_mode == Some(mode);
        table.check::<String>("description")?;
        table.check::<bool>("shell_hint")?;

        let (fan_out, points) = (fan_out(&table)?, table.or_default("interaction_points")?);
        if !is(Mode::FanOut) {
            table.no_effect(&FAN_OUT_KEYS, "unless `mode` is `fan_out`");
        }
        if !is(Mode::InteractivePoints) {
            table.no_effect(&["interaction_points"], "unless `mode` is `interactive_points`");
        }
        let (regions, hide, reset) = strict(&table, "context", context)?.unwrap_or_default();
        let input = strict(&table, "input", |input| Ok((input.get("accepts")?, input.or_default("as_text")?)))?;
        let (input_types, as_text) = input.unwrap_or_default();
        let transitions = table.find("transitions").map(|node| node.entries()?.iter().map(Node::read).collect());

        let mut stage = Self {
            name: node.name.to_owned(),
            line: node.line(),
            declared_mode,
            system_prompt: table.or_default::<String>("system_prompt")?.trim().to_owned(),
            model: table.or_default("model")?,
            max_iterations: table.get("max_iterations")?,
            max_revisits: table.get("max_revisits")?,
            tools: table.or_default("available_tools")?,
            connectors: table.or_default("available_connectors")?,
            required_tools: table.or_default("required_tools")?,
            allow_blocking_tools: table.or_default("allow_blocking_tools")?,
            transitions: transitions.transpose()?,
            transition_prompt: table.get("transition_prompt")?,
            allow_complete: table.or("allow_complete", is(Mode::Output))?,
            require_output: table.or_default::<bool>("require_output")? || is(Mode::Output),
            requires_children: table.or_default("requires_children")?,
            accepts_messages: table.or("accepts_messages", true)?,
            allow_as_worker: table.or_default("allow_as_worker")?,
            batch_tool_hint: table.get("batch_tool_hint")?,
            nudge: table.or_default("nudge")?,
            output: table.get("output")?,
            sandbox: table.or_default("sandbox")?,
            taint_tracking: taint_tracking(&table)?,
            permissions: table.or_default("tool_permissions")?,
            regions,
            hide,
            reset,
            input_types,
            as_text,
            tool_accepts: tool_accepts(&table)?,
            output_routing: output_routing(&table)?,
            tool_routing: strict(&table, "tool_routing", tool_routing)?,
            points: if is(Mode::InteractivePoints) { points } else { Vec::new() },
            fan_out: is(Mode::FanOut).then_some(fan_out),
            hooks: strict(&table, "hooks", hooks)?.unwrap_or_default(),
        };
        for (mode, tool) in [(Mode::Output, Tool::SubmitOutput), (Mode::FanOut, Tool::FanOut)] {
            if is(mode) && !stage.grants(tool) {
                stage.tools.push(tool.name().to_owned());
            }
        }
        if is(Mode::Output) && table.get("require_output")? == Some(false) {
            table.no_effect(&["require_output"], "in an output stage, which always requires one");
        }
        if stage.transitions.is_none() {
            table.no_effect(&["transition_prompt"], "without `transitions`");
        }
        table.refuse_rest(stage)
    }
}

type StageContext = (Option<Vec<RegionDecl>>, Vec<String>, Vec<String>);

fn context(table: &Table) -> Parsed<StageContext> {
    let regions: Vec<RegionDecl> = declarations(table, "regions", MAX_REGIONS)?;
    Ok(((!regions.is_empty()).then_some(regions), table.or_default("hide")?, table.or_default("reset")?))
}

fn hooks(table: &Table) -> Parsed<Named<String>> {
    let set = HOOKS.iter().filter_map(|hook| table.find(hook));
    set.map(|node| Ok((node.name.to_owned(), node.read()?))).collect::<Parsed<_>>().map(Named)
}

fn entries<'a>(table: &Table<'a>, key: &str) -> Parsed<Vec<Node<'a>>> {
    table.find(key).map_or(Ok(Vec::new()), |node| node.entries())
}

fn tool_accepts(table: &Table) -> Parsed<Vec<String>> {
    let tool = |node: &Node| match node.read::<Vec<Pattern>>()?.as_slice() {
        [] => Err(node.problem("the list is empty", "name a media type, or remove the key")),
        _ => Ok(node.name.to_owned()),
    };
    entries(table, "tool_accepts")?.iter().map(tool).collect()
}

fn output_routing(table: &Table) -> Parsed<Named<String>> {
    let route = |node: &Node| Ok((Pattern::of_key(node)?.to_string(), node.read()?));
    entries(table, "output_routing")?.iter().map(route).collect::<Parsed<_>>().map(Named)
}

fn tool_routing(table: &Table) -> Parsed<ToolRouting> {
    let (mut regions, mut caps) = (Vec::new(), Vec::new());
    let tool = |node: &Node| toolset::canonical(node.name).to_owned();
    for node in entries(table, "max_result_tokens_per_tool")? {
        caps.push((tool(&node), node.read()?));
    }
    for node in entries(table, "overrides")? {
        if let Some(region) = node.value.as_str() {
            regions.push((tool(&node), region.to_owned()));
            continue;
        }
        let rule = node.table().map_err(|_| node.mistyped("a region's name or a table", "\"notes\""))?;
        let (region, cap): (Option<String>, Option<usize>) = (rule.get("region")?, rule.get("max_result_tokens")?);
        rule.refuse_rest(())?;
        if region.is_none() && cap.is_none() {
            return Err(node.problem("the table is empty", "set `region` or `max_result_tokens`"));
        }
        regions.extend(region.map(|region| (tool(&node), region)));
        caps.extend(cap.map(|cap| (tool(&node), cap)));
    }
    Ok(ToolRouting {
        default_region: table.or("default_region", TOOL_RESULTS)?,
        keep_results: table.renamed("keep_results", "persist")?.unwrap_or(true),
        max_result_tokens: table.get("max_result_tokens")?,
        regions: Named(regions),
        caps: Named(caps),
    })
}

fn fan_out(table: &Table) -> Parsed<FanOut> {
    let sources = FAN_OUT_KEYS.iter().zip([Workers::Agent, Workers::Stage, Workers::Query]);
    let workers =
        sources.filter_map(|(key, source)| Some(table.get(key).transpose()?.map(source))).collect::<Parsed<_>>()?;
    let on_failure = table.find("on_worker_failure").map(|node| node.word(&[("continue", false), ("fail_all", true)]));
    Ok(FanOut {
        workers,
        split_prompt: table.or_default::<String>("split_prompt")?.trim().to_owned(),
        max_workers: Some(table.or("max_workers", 30usize)?).filter(|&max| max > 0),
        max_items: table.get("max_items")?.filter(|&max| max > 0),
        max_attempts: table.or("max_attempts", 3usize)?,
        merge_stage: table.get("merge_stage")?,
        fails_together: on_failure.transpose()?.unwrap_or(false),
        results_region: table.get("results_region")?,
    })
}

impl Read for Point {
    fn read(node: &Node) -> Parsed<Self> {
        loosely(node, |table| {
            let unattended = table.find("unattended").map(|node| node.word(&[("auto_approve", false), ("ask", true)]));
            Ok(Self {
                name: table.or_default("name")?,
                prompt: table.or_default("prompt")?,
                style: table.or("style", PointStyle::FreeText)?,
                required: table.or("required", true)?,
                holds_unattended: unattended.transpose()?.unwrap_or(false),
                options: table.either("options", "choices")?.unwrap_or_default(),
                directives: table.either("directives", "followups")?.unwrap_or_default(),
                abort_options: table.or_default("abort_options")?,
                edit_options: table.or_default("edit_options")?,
                document_region: table.get("document_region")?,
            })
        })
    }
}
