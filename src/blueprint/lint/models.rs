//! Findings about a stage's models. None of them calls a provider.

use super::{Linter, Severity};
use crate::blueprint::Stage;
use crate::config::choice::Chooser;
use crate::config::{Capabilities, Config, Dialect};
use crate::context::Kind;
use crate::mime::Pattern;
use crate::model::catalog;
use crate::text;

/// Provider and model.
type Pinned<'a> = (&'a str, &'a str);

impl<'a> Linter<'a> {
    pub(super) fn models(&mut self, stage: &Stage) {
        let entries = stage.model.models.iter();
        let pinned: Vec<Pinned> =
            entries.filter_map(|entry| Some((entry.provider.as_deref()?, entry.model.as_str()))).collect();
        pinned.iter().for_each(|&model| self.catalogued(model));
        self.budgets(stage, &pinned);
        if !pinned.is_empty() && pinned.len() == stage.model.models.len() {
            self.abilities(stage, &pinned);
        }
        let Some(config) = self.surroundings.config else { return };
        match (Chooser { config, listings: &|_| None }).candidates(&stage.model, None) {
            Err(error) => {
                self.warn("no-reachable-provider", error.message, "set up a provider for it, or run with --model")
            }
            Ok(models) if config.zero_retention => {
                let chosen = (models[0].provider.as_str(), models[0].id.as_str());
                if !retains_nothing(config, chosen) {
                    let message = format!("`zero_retention` is on, and {} keeps data", models[0].route());
                    self.error("retention-not-zero", message, "choose another model, or declare its `retention`");
                }
                for (provider, id) in
                    pinned.into_iter().filter(|&model| model != chosen && !retains_nothing(config, model))
                {
                    let message = format!("`zero_retention` is on, so the fallback {provider}/{id} is never used");
                    self.warn("retention-fallback-dropped", message, "remove it, or declare its `retention`");
                }
            }
            Ok(_) => {}
        }
    }

    fn given(&self, (provider, id): Pinned) -> Option<&'a Capabilities> {
        self.surroundings.config?.capabilities_of(provider, id)
    }

    fn catalogued(&mut self, (name, id): Pinned) {
        match self.surroundings.config.and_then(|config| config.provider(name)) {
            Some(provider) if !provider.serves.is_empty() => {
                let served = provider.serves.iter().chain(&provider.models).map(String::as_str);
                if !served.clone().any(|served| catalog::same_model(served, id)) {
                    self.error(
                        "unserved-model",
                        format!("provider `{name}` does not serve `{id}`"),
                        text::suggest(id, served),
                    );
                }
            }
            Some(provider) if provider.dialect == Dialect::Script => {
                let message = format!("script provider `{name}` lists no models, so `{id}` was not checked");
                self.warn("catalog-unchecked", message, format!("add `serves` under `[model_providers.{name}]`"));
            }
            _ if catalog::names(name).next().is_some()
                && catalog::find(id).is_none()
                && self.given((name, id)).is_none() =>
            {
                let message = format!("`{id}` is not among the {name} models that this build knows");
                self.warn("unknown-model", message, text::suggest(id, catalog::names(name)));
            }
            _ => {}
        }
    }

    fn budgets(&mut self, stage: &Stage, pinned: &[Pinned]) {
        let known = |&(provider, id): &Pinned| catalog::find(id).filter(|known| known.vendor == provider);
        let Some((window, known)) = pinned.iter().filter_map(known).find_map(|known| Some((known.window?, known)))
        else {
            return;
        };
        let layout = self.blueprint.layout_of(stage).iter().filter(|region| stage.shows(region.name()));
        let fills = |kind| matches!(kind, Kind::Temporary | Kind::Clearable | Kind::SlidingWindow | Kind::Compacting);
        for region in layout
            .clone()
            .filter(|region| fills(region.kind()) && region.share.is_some() && region.max_tokens.is_none())
        {
            let message =
                format!("`{}` can grow to {} tokens, all sent on every call", region.name(), region.budget(window));
            // A global region is named once, not under every stage that shows it.
            if !self.findings.iter().any(|finding| finding.message == message) {
                self.warn("unbounded-percentage-budget", message, "cap it with `max_tokens`");
            }
        }
        let reach: usize = layout.map(|region| region.budget(window)).sum();
        if let Some((threshold, dear)) = known.price.long_context.filter(|(threshold, _)| reach as u64 >= *threshold) {
            let usual = known.price.rates.input;
            let message = format!(
                "its regions can pass {threshold} tokens, where input costs ${} a million instead of ${usual}",
                dear.input
            );
            self.note("long-context-price", message);
        }
    }

    fn abilities(&mut self, stage: &Stage, pinned: &[Pinned]) {
        let cannot_call = |&model: &Pinned| self.given(model).is_some_and(|given| given.tools == Some(false));
        let hands_back_parts =
            !stage.output_routing.is_empty() && stage.output.iter().any(|output| output.artifacts.is_some());
        if stage.require_output && !hands_back_parts && pinned.iter().all(cannot_call) {
            let message = "it must call `submit_output`, and none of its models can call tools";
            self.error("output-stage-cannot-answer", message, "add a model that can");
        }

        let of_regions = self.blueprint.layout_of(stage).iter().filter(|region| stage.shows(region.name()));
        let wanted: Vec<&Pattern> = match &stage.input_types {
            Some(types) => types.iter().collect(),
            None => of_regions.flat_map(|region| &region.accepts).collect(),
        };
        let is_media = |wanted: &&Pattern| {
            wanted.as_str() != "*/*"
                && !wanted.is_text()
                && !stage.as_text.iter().any(|text| text.overlaps(wanted.as_str()))
        };
        let wanted: Vec<&Pattern> = wanted.into_iter().filter(is_media).collect();
        // A model of which nothing is known may take anything.
        let takes =
            |&model: &Pinned, wanted: &Pattern| match self.given(model).and_then(|given| given.input_types.as_ref()) {
                Some(types) => types.iter().any(|taken| wanted.overlaps(taken.as_str())),
                None => catalog::find(model.1)
                    .is_none_or(|known| known.input_types().iter().any(|taken| wanted.overlaps(taken))),
            };
        let unseen = wanted.iter().filter(|wanted| !pinned.iter().any(|model| takes(model, wanted)));
        let unseen: Vec<&str> = unseen.map(|pattern| pattern.as_str()).collect();
        if !unseen.is_empty() {
            let severity = if unseen.len() == wanted.len() { Severity::Warning } else { Severity::Note };
            let message = format!("none of its models takes {}", unseen.join(", "));
            self.report(severity, "mime-unseen", message, Some("add a model that does".to_owned()));
        }
    }
}

fn retains_nothing(config: &Config, (name, id): Pinned) -> bool {
    let provider = config.provider(name);
    let declared = config.capabilities_of(name, id).and_then(|given| given.retention.as_ref());
    match declared.or(provider.and_then(|provider| provider.retention.as_ref())) {
        Some(retention) => retention == "zero",
        None if id.contains("claude-fable-5") || id.contains("claude-mythos-5") => false,
        None => {
            config.zero_retention_agreements.iter().any(|agreed| agreed == name)
                || provider.is_some_and(|provider| provider.is_local_preset() || provider.is_openrouter())
        }
    }
}
