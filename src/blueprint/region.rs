//! A region as a blueprint declares it, before its budget is resolved against a model's window.

use super::{Percent, TASK};
use crate::context::{Kind, RegionSpec, Strategy};
use crate::document::{Node, Parsed, Read, Remark, Table};
use crate::{mime, text};

const DEFAULT_BUDGET: usize = 5000;

#[derive(Clone, Debug, Default)]
pub struct RegionDecl {
    /// Everything but the sizes.
    rules: RegionSpec,
    pub max_tokens: Option<usize>,
    pub share: Option<Percent>,
    min_tokens: usize,
    compact_at: Option<Percent>,
    threshold_tokens: Option<usize>,
    pub required: bool,
    pub required_message: Option<String>,
    pub seed: Option<Seed>,
    pub accepts: Vec<mime::Pattern>,
    /// Of a `custom` region, with whether it is pinned.
    pub script: Option<(String, bool)>,
}

#[derive(Clone, Debug)]
pub enum Seed {
    Caller(String),
    Literal(String),
    Files(Vec<String>),
    Glob(String),
    Rhai,
    Command(String),
    Tools { calls: Vec<ToolSeed>, each_stage: bool },
}

#[derive(Clone, Debug)]
pub struct ToolSeed {
    pub name: String,
    pub arguments: serde_json::Value,
}

impl RegionDecl {
    pub(super) fn fixed_size(name: &str, kind: Kind, max_tokens: usize, max_entries: Option<usize>) -> Self {
        let rules = RegionSpec { name: name.to_owned(), kind, max_entries, ..Default::default() };
        let seed = (name == TASK).then(|| Seed::Caller(TASK.into()));
        Self { rules, max_tokens: Some(max_tokens), seed, ..Default::default() }
    }

    pub fn name(&self) -> &str {
        &self.rules.name
    }

    pub fn kind(&self) -> Kind {
        self.rules.kind
    }

    pub fn source(&self) -> &str {
        &self.rules.source
    }

    pub fn is_summarizable(&self) -> bool {
        !self.rules.never_summarised
    }

    pub fn is_fixed(&self) -> bool {
        self.kind().is_fixed() || self.script.as_ref().is_some_and(|(_, pinned)| *pinned)
    }

    pub fn input_key(&self) -> Option<&str> {
        match &self.seed {
            Some(Seed::Caller(key)) => Some(key),
            _ => None,
        }
    }

    pub fn budget(&self, window: usize) -> usize {
        match self.share {
            Some(share) => share.of(window).min(self.max_tokens.unwrap_or(usize::MAX)).max(self.min_tokens),
            None => self.max_tokens.unwrap_or(DEFAULT_BUDGET),
        }
    }

    pub fn resolve(&self, window: usize) -> RegionSpec {
        let budget = self.budget(window);
        let thresholds = self.compact_at.map(|share| share.of(budget)).into_iter().chain(self.threshold_tokens);
        let threshold = thresholds.min().unwrap_or(Percent(80.0).of(budget)).min(budget);
        RegionSpec {
            budget,
            threshold: if self.kind() == Kind::Compacting { threshold } else { 0 },
            ..self.rules.clone()
        }
    }
}

impl Read for Percent {
    fn read(node: &Node) -> Parsed<Self> {
        Self::parse(node, &node.read::<String>()?)
    }
}

impl Percent {
    pub(super) fn parse(node: &Node, text: &str) -> Parsed<Self> {
        Self::checked(node, text.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok()))
    }

    pub(super) fn checked(node: &Node, number: Option<f64>) -> Parsed<Self> {
        let share = number.filter(|number| *number > 0.0 && *number <= 100.0).map(Self);
        share.ok_or_else(|| node.problem("not a percentage above 0 and at most 100", "write it like \"35%\""))
    }
}

impl Read for RegionDecl {
    fn read(node: &Node) -> Parsed<Self> {
        let table = node.table()?;
        let kind: Kind = table.or_default("kind")?;
        let owned_keys: [(Kind, &[&str]); 5] = [
            (Kind::SlidingWindow, &["max_items", "strategy", "overflow", "compact_count"]),
            (Kind::Compacting, &["compact_at", "threshold_tokens"]),
            (Kind::CompactHistory, &["source_region"]),
            (Kind::Hashmap, &["max_entries"]),
            (Kind::Custom, &["script", "pinned", "persistent"]),
        ];
        for (owner, keys) in owned_keys.into_iter().filter(|(owner, _)| *owner != kind) {
            table.no_effect(keys, &format!("unless `kind` is `{owner}`"));
        }
        let share = table.get("budget")?;
        if share.is_none() {
            table.no_effect(&["min_tokens"], "without `budget`");
        }
        let (max_items, max_entries) = (table.or::<usize>("max_items", 10usize)?, table.get::<usize>("max_entries")?);
        let admission = table.find("admission").map(|node| node.word(&[("evict", false), ("reject", true)]));
        let rules = RegionSpec {
            name: node.name.to_owned(),
            kind,
            max_entries: match kind {
                Kind::SlidingWindow => Some(max_items),
                Kind::Hashmap => max_entries,
                _ => None,
            },
            strategy: Some(strategy(&table)?).filter(|_| kind == Kind::SlidingWindow).unwrap_or_default(),
            source: table.or_default("source_region")?,
            rejects: admission.transpose()?.unwrap_or(false),
            never_summarised: !table.or::<bool>("summarizable", true)?,
            volatility: table.or_default("volatility")?,
            description: table.get("description")?,
            describe_in_prompt: table.or_default("describe_in_prompt")?,
            ..Default::default()
        };
        if table.get("required")? != Some(true) {
            table.no_effect(&["required_message"], "without `required = true`");
        }
        if rules.describe_in_prompt && (rules.is_dialogue() || rules.description.is_none()) {
            table.no_effect(&["describe_in_prompt"], "on a sliding window, or without `description`");
        }
        let script = || Ok((table.need("script")?, table.renamed("pinned", "persistent")?.unwrap_or(false)));
        table.report_rest(Self {
            rules,
            max_tokens: table.get("max_tokens")?,
            share,
            min_tokens: table.or_default("min_tokens")?,
            compact_at: table.get("compact_at")?,
            threshold_tokens: table.get("threshold_tokens")?,
            required: table.or_default("required")?,
            required_message: table.get("required_message")?,
            seed: match table.find("seed") {
                Some(seed) => self::seed(&seed, node.name)?,
                None => (node.name == TASK).then(|| Seed::Caller(TASK.into())),
            },
            accepts: table.or_default("accepts")?,
            script: (kind == Kind::Custom).then(script).transpose()?,
        })
    }
}

fn strategy(table: &Table) -> Parsed<Strategy> {
    let bulk = Strategy::Bulk { overflow: table.or("overflow", 10usize)? };
    let compact = Strategy::Compact { count: table.or("compact_count", 10usize)? };
    let named = table
        .find("strategy")
        .map(|node| node.word(&[("per_item", Strategy::PerItem), ("bulk", bulk), ("compact", compact)]));
    let strategy = named.transpose()?.unwrap_or_default();
    for (key, owner, name) in [("overflow", bulk, "bulk"), ("compact_count", compact, "compact")] {
        if strategy != owner {
            table.no_effect(&[key], &format!("unless `strategy` is `{name}`"));
        }
    }
    Ok(strategy)
}

fn seed(node: &Node, region: &str) -> Parsed<Option<Seed>> {
    const FORMS: [&str; 8] = ["glob", "files", "literal", "rhai", "command", "tool", "tools", "caller"];
    let caller = |key: &str| match key {
        "input" => Seed::Caller(region.to_owned()),
        "task_input" => Seed::Caller(TASK.to_owned()),
        key => Seed::Caller(key.to_owned()),
    };
    if let Some(key) = node.value.as_str() {
        return Ok(Some(caller(key)));
    }
    let table =
        node.table().map_err(|_| node.mistyped("a string or a table", "\"input\" or { files = [\"README.md\"] }"))?;
    let mut forms = FORMS.iter().filter_map(|form| table.find(form));
    let Some(form) = forms.next() else {
        let fix = table.rest().first().map_or("remove it".to_owned(), |first| text::suggest(first.name, FORMS));
        node.remark(Remark::SeedNotUnderstood, "fits no form of seed, so the region starts empty", fix);
        return Ok(None);
    };
    forms.for_each(|other| other.no_effect(&format!("beside `{}`", form.name)));
    let tools = |calls| Ok(Seed::Tools { calls, each_stage: refreshes(&table)? });
    let seed = match form.name {
        "glob" => {
            let glob: String = form.read()?;
            globset::Glob::new(&glob)
                .map_err(|error| form.problem(error.to_string(), "write it like \"src/**/*.rs\""))?;
            Seed::Glob(glob)
        }
        "files" => Seed::Files(form.read()?),
        "literal" => Seed::Literal(form.read()?),
        "rhai" => form.read::<String>().map(|_| Seed::Rhai)?,
        "command" => Seed::Command(form.read()?),
        "tool" => tools(vec![ToolSeed { name: form.read()?, arguments: arguments(&table)? }])?,
        "tools" => tools(form.read()?)?,
        _ => caller(&form.read::<String>()?),
    };
    table.report_rest(Some(seed))
}

fn refreshes(table: &Table) -> Parsed<bool> {
    let Some(node) = table.find("refresh") else { return Ok(false) };
    let word = node.read::<String>()?.to_lowercase();
    if !["once", "spawn", "each_stage", "stage"].contains(&word.as_str()) {
        node.remark(
            Remark::NoEffect,
            format!("`{word}` is read as `once`"),
            text::suggest(&word, ["once", "each_stage"]),
        );
    }
    Ok(word == "each_stage" || word == "stage")
}

fn arguments(table: &Table) -> Parsed<serde_json::Value> {
    table.find("args").map_or(Ok(serde_json::json!({})), |node| node.table().and_then(|_| node.read()))
}

impl Read for ToolSeed {
    fn read(node: &Node) -> Parsed<Self> {
        if let Some(name) = node.value.as_str() {
            return Ok(Self { name: name.to_owned(), arguments: serde_json::json!({}) });
        }
        let table = node.table()?;
        table.report_rest(Self { name: table.need("name")?, arguments: arguments(&table)? })
    }
}
