//! Reads a stage's `model`.

use super::{list, loosely, optional};
use crate::blueprint::{ModelChoice, ModelRef, OutputCap, Percent};
use crate::document::{Node, Parsed, Read, Table};

pub(super) const DEFAULT_PROVIDER: &str = "anthropic";
pub(super) const DEFAULT_MODEL: &str = "claude-sonnet-4-6";

fn bare(model: &str) -> ModelRef {
    ModelRef { provider: None, model: model.to_owned() }
}

impl Read for ModelChoice {
    fn read(node: &Node) -> Parsed<Self> {
        if let Some(name) = node.value.as_str() {
            return Ok(Self { models: vec![bare(name)], ..Self::default() });
        }
        node.table().map_err(|_| node.mistyped("a name or a table", "{ models = [\"claude-sonnet-5\"] }"))?;
        loosely(node, |table| {
            table.no_effect(&["system_prompt"], "inside `model`; it belongs to the stage");
            let mut choice = Self {
                models: models(table)?,
                allow_user_default: table.or("allow_user_default", true)?,
                timeout_secs: table.get("request_timeout_secs")?.filter(|&secs| secs > 0),
                ..Self::default()
            };
            optional(table, "parameters", |parameters| {
                choice.temperature = parameters.get("temperature")?;
                choice.max_output = parameters.get("max_output_tokens")?;
                for other in parameters.rest() {
                    if ["model", "messages", "system", "tools", "stream"].contains(&other.name) {
                        return Err(other.problem("lev sets this part of the request itself", "remove it"));
                    }
                    choice.parameters.insert(other.name.to_owned(), parameters.need(other.name)?);
                }
                Ok(())
            })?;
            Ok(choice)
        })
    }
}

fn models(table: &Table) -> Parsed<Vec<ModelRef>> {
    let listed: Vec<ModelRef> = list(table, "models", listed)?.into_iter().flatten().collect();
    let (provider, model): (Option<String>, Option<String>) = (table.get("provider")?, table.get("model")?);
    let fallbacks = list(table, "fallbacks", |node| {
        loosely(node, |entry| {
            Ok(ModelRef {
                provider: Some(entry.or("provider", DEFAULT_PROVIDER)?),
                model: entry.or("model", DEFAULT_MODEL)?,
            })
        })
    })?;
    if !listed.is_empty() {
        table.no_effect(&["provider", "model", "fallbacks"], "beside `models`");
        return Ok(listed);
    }
    let model = model.or_else(|| provider.as_ref().map(|_| DEFAULT_MODEL.to_owned()));
    Ok(model.map(|model| ModelRef { provider, model }).into_iter().chain(fallbacks).collect())
}

fn listed(node: &Node) -> Parsed<Option<ModelRef>> {
    if let Some(name) = node.value.as_str() {
        return Ok(Some(bare(name)));
    }
    loosely(node, |table| {
        let (provider, model) = (table.get("provider")?, table.get("model")?);
        if model.is_none() {
            node.no_effect("without `model`");
        }
        Ok(model.map(|model| ModelRef { provider, model }))
    })
}

impl Read for OutputCap {
    fn read(node: &Node) -> Parsed<Self> {
        if let Some(text) = node.value.as_str() {
            let (share, region) = text.split_once(" of ").map_or((text, None), |(share, region)| (share, Some(region)));
            return Ok(Self::Share(Percent::parse(node, share)?, region.map(|region| region.trim().to_owned())));
        }
        let Ok(table) = node.table() else {
            let tokens = Some(node.read()?).filter(|&tokens| tokens > 0).map(Self::Tokens);
            return tokens
                .ok_or_else(|| node.problem("must be above 0", "write a count, \"40%\" or \"40% of REGION\""));
        };
        let percent =
            table.find("percent").ok_or_else(|| node.problem("`percent` is missing", "add `percent = 40`"))?;
        let share =
            if percent.value.is_str() { percent.read()? } else { Percent::checked(&percent, Some(percent.read()?))? };
        table.refuse_rest(Self::Share(share, table.get("of")?))
    }
}
