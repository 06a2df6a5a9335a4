//! Turns the models that a stage names into the ones this install can call, best first.

use super::{Capabilities, Config, Dialect, Provider, providers};
use crate::blueprint::{ModelChoice, ModelRef};
use crate::document::Named;
use crate::error::{Error, Result};
use crate::model::{Model, catalog};

const DEFAULT_MODEL: &str = "claude-sonnet-4-6";

/// What a provider says it serves, or `None` if that cannot be had.
pub type Listings<'a> = &'a dyn Fn(&Provider) -> Option<std::sync::Arc<Named<Capabilities>>>;

pub struct Chooser<'a> {
    pub config: &'a Config,
    pub listings: Listings<'a>,
}

type Route<'a> = (&'a Provider, String);

impl<'a> Chooser<'a> {
    /// `requested` is `--model`. The list is never empty.
    pub fn candidates(&self, choice: &ModelChoice, requested: Option<&str>) -> Result<Vec<Model>> {
        let mut routes = match requested.and_then(|name| self.split(name)) {
            Some((provider, id)) => self.config.provider(provider).map(|at| (at, id.to_owned())).into_iter().collect(),
            None => self.routes(choice, requested),
        };
        let unusable: Vec<Route> = routes.extract_if(.., |(provider, _)| !provider.is_usable()).collect();
        let mut models: Vec<Model> = Vec::new();
        for (provider, id) in routes {
            if !models.iter().any(|model| model.provider == provider.name && model.id == id) {
                models.push(self.describe(provider, &id));
            }
        }
        if !models.is_empty() {
            return Ok(models);
        }
        let named: Vec<String> = choice.models.iter().map(ModelRef::to_string).collect();
        let named = requested.map_or(named.join(", "), str::to_owned);
        let message = match unusable.first() {
            Some((provider, _)) => format!("this version of lev cannot talk to provider `{}`", provider.name),
            None if named.is_empty() => "no model is named, and no provider with a default one is set up".to_owned(),
            None => format!("no provider that is set up here serves {named}"),
        };
        Err(Error::setup(message).fix(
            "any one of these gives lev a model:\n    \
             export ANTHROPIC_API_KEY=...\n    \
             export OPENROUTER_API_KEY=...\n    \
             add --model llama-cpp/NAME (or ollama/NAME, lm-studio/NAME) for a server on this machine",
        ))
    }

    /// One model by provider and name, if that provider can be called.
    pub fn exactly(&self, provider: &str, id: &str) -> Option<Model> {
        self.awake(provider).filter(|provider| provider.is_usable()).map(|provider| self.describe(provider, id))
    }

    /// Whether nobody has given the size of `model`'s window.
    pub fn guesses_window(&self, model: &Model) -> bool {
        let listed = self.config.provider(&model.provider).and_then(|provider| self.listed(provider, &model.id));
        !self.knows_window(&model.provider, &model.id) && listed.is_none_or(|listed| listed.window.is_none())
    }

    /// What the provider says of the model, where that could add anything.
    fn listed(&self, provider: &Provider, id: &str) -> Option<Capabilities> {
        let worth_asking =
            provider.dialect == Dialect::Chat && (provider.is_openrouter() || !self.knows_window(&provider.name, id));
        worth_asking.then(|| (self.listings)(provider))??.get(id).cloned()
    }

    fn knows_window(&self, provider: &str, id: &str) -> bool {
        catalog::find(id).is_some_and(|known| known.window.is_some())
            || self.config.capabilities_of(provider, id).is_some_and(|given| given.window.is_some())
    }

    fn routes(&self, choice: &ModelChoice, requested: Option<&str>) -> Vec<Route<'a>> {
        let config = self.config;
        let user_default = |name: Option<&str>| {
            let name = name.filter(|_| choice.allow_user_default)?;
            let provider = config.default_provider.as_ref().or(config.order.first())?;
            self.qualified(name).or_else(|| Some((self.awake(provider)?, name.to_owned())))
        };
        let mut routes = Vec::new();
        if let Some(name) = requested {
            let pinned = choice.models.iter().filter_map(|entry| self.awake(entry.provider.as_ref()?));
            routes.extend(pinned.clone().filter_map(|provider| Some((provider, self.served(provider, name)?))));
            routes.extend(self.bare(name));
            if routes.is_empty() {
                routes.extend(pinned.map(|provider| (provider, name.to_owned())).chain(user_default(Some(name))));
            }
        } else {
            routes.extend(user_default(config.override_model.as_deref()));
            for entry in &choice.models {
                match &entry.provider {
                    Some(provider) => {
                        routes.extend(self.awake(provider).map(|provider| (provider, entry.model.clone())))
                    }
                    None => routes
                        .extend(self.qualified(&entry.model).map_or_else(|| self.bare(&entry.model), |at| vec![at])),
                }
            }
        }
        routes.extend(user_default(config.fallback_model.as_deref()));
        if routes.is_empty() && choice.models.is_empty() && requested.is_none() {
            routes.extend(self.bare(DEFAULT_MODEL));
        }
        routes.extend(config.fallback_order.iter().filter_map(|name| self.qualified(name)));

        if choice.allow_user_default {
            // The same model at another provider comes before a different model.
            let first_of = |id: &str| routes.iter().position(|(_, other)| catalog::same_model(id, other));
            let rank =
                |provider: &Provider| config.order.iter().position(|name| *name == provider.name).unwrap_or(usize::MAX);
            let mut sorted = routes.clone();
            sorted.sort_by_cached_key(|(provider, id)| (first_of(id), rank(provider)));
            routes = sorted;
        }
        routes
    }

    fn awake(&self, name: &str) -> Option<&'a Provider> {
        self.config.provider(name).filter(|provider| !provider.dormant)
    }

    /// `provider/model`, where the first part is the name of a provider, set up or not.
    fn split<'n>(&self, name: &'n str) -> Option<(&'n str, &'n str)> {
        name.split_once('/')
            .filter(|(provider, _)| self.config.provider(provider).is_some() || providers::is_built_in(provider))
    }

    /// `provider/model`, where that provider is set up.
    fn qualified(&self, name: &str) -> Option<Route<'a>> {
        let (provider, id) = name.split_once('/')?;
        Some((self.awake(provider)?, id.to_owned()))
    }

    fn bare(&self, name: &str) -> Vec<Route<'a>> {
        let providers = self.config.order.iter().filter_map(|provider| self.awake(provider));
        providers.filter_map(|provider| Some((provider, self.served(provider, name)?))).collect()
    }

    /// The id under which `provider` serves `name`. One that cannot be asked is given the benefit of the doubt.
    fn served(&self, provider: &Provider, name: &str) -> Option<String> {
        let among = |ids: Vec<&str>| {
            let exact = ids.iter().find(|id| **id == name);
            exact.or_else(|| ids.iter().find(|id| catalog::same_model(id, name))).map(|id| (*id).to_owned())
        };
        let declared: Vec<&str> = provider.serves.iter().chain(&provider.models).map(String::as_str).collect();
        let vendor = catalog::find(name).map(|known| known.vendor);
        let unprefixed = name.rsplit('/').next().unwrap_or(name);
        among(declared.clone()).or_else(|| match provider.dialect {
            Dialect::Chat => match (self.listings)(provider) {
                Some(listing) => among(listing.iter().map(|(id, _)| id).collect()),
                None if !declared.is_empty() => None,
                None if provider.is_openrouter() && !name.contains('/') => {
                    vendor.map(|vendor| format!("{vendor}/{name}"))
                }
                None => Some(name.to_owned()),
            },
            Dialect::Messages => unprefixed.starts_with("claude").then(|| unprefixed.replace('.', "-")),
            Dialect::Unsupported | Dialect::Script => (vendor == Some(&provider.name)).then(|| unprefixed.to_owned()),
        })
    }

    /// The built-in table, under the provider's listing, under the user's own word.
    fn describe(&self, provider: &Provider, id: &str) -> Model {
        let known = catalog::find(id);
        let (window, max_output) =
            if provider.dialect == Dialect::Messages { (200_000, 8192) } else { (128_000, 8192) };
        let mut model = Model {
            provider: provider.name.clone(),
            id: id.to_owned(),
            window: known.and_then(|known| known.window).unwrap_or(window),
            max_output: known.and_then(|known| known.max_output).unwrap_or(max_output),
            price: known.map(|known| known.price),
            takes_temperature: known.is_none_or(|known| known.takes_temperature),
            takes_tools: true,
            takes_system_prompt: true,
            streams: true,
        };
        if let Some(listed) = self.listed(provider, id) {
            listed.apply(&mut model);
        }
        self.config.refine(model)
    }
}

impl Config {
    pub fn capabilities_of(&self, provider: &str, id: &str) -> Option<&Capabilities> {
        self.capabilities.get(&format!("{provider}/{id}")).or_else(|| self.capabilities.get(id))
    }

    /// `model` with what `[model_capabilities]` says of it.
    pub fn refine(&self, mut model: Model) -> Model {
        if let Some(given) = self.capabilities_of(&model.provider, &model.id) {
            given.apply(&mut model);
        }
        model
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::blueprint::Blueprint;

    const LOCAL: &str =
        "model_providers.local = { kind = 'openai-compatible', base_url = 'http://x', models = ['org/m1', 'm2'] }\n";

    #[track_caller]
    fn check(config: &str, keys: &[&str], model: &str, requested: Option<&str>, want: &str) {
        let config = Config::parse(config, &|name| keys.contains(&name).then(|| "key".to_owned())).unwrap();
        let blueprint = Blueprint::parse(&format!("[agent]\n[stages.a]\n{model}")).unwrap();
        let chosen = Chooser { config: &config, listings: &|_| None }.candidates(&blueprint.stages[0].model, requested);
        let routes = chosen.map(|models| models.iter().map(Model::route).collect::<Vec<_>>().join(" "));
        assert_eq!(routes.unwrap_or_else(|error| error.message), want);
    }

    #[test]
    fn keys_in_the_environment_are_enough() {
        let both = ["OPENROUTER_API_KEY", "ANTHROPIC_API_KEY"];
        check("", &both, "model = 'claude-opus-5'", None, "anthropic/claude-opus-5 openrouter/anthropic/claude-opus-5");
        check("", &both[1..], "", None, "anthropic/claude-sonnet-4-6");
        check("", &[], "", Some("llama-cpp/tiny"), "llama-cpp/tiny");
        check("", &[], "model = 'claude-opus-5'", None, "no provider that is set up here serves claude-opus-5");
        check(
            "",
            &["OPENAI_API_KEY"],
            "model = 'gpt-5.5'",
            None,
            "this version of lev cannot talk to provider `openai`",
        );
    }

    #[test]
    fn a_bare_name_goes_only_to_providers_in_the_order() {
        let key = ["ANTHROPIC_API_KEY"];
        let names = "model.models = ['m1', 'claude-opus-5']";
        check(&format!("default_provider = 'anthropic'\n{LOCAL}"), &key, names, None, "anthropic/claude-opus-5");
        check(&format!("default_provider = 'local'\n{LOCAL}"), &key, names, None, "local/org/m1");
        check(&format!("default_provider = 'anthropic'\n{LOCAL}"), &key, "model = 'local/m2'", None, "local/m2");
    }

    #[test]
    fn the_users_models_surround_the_stages_unless_it_opts_out() {
        let config =
            format!("default_provider = 'local'\noverride_model = 'local/first'\nfallback_model = 'last'\n{LOCAL}");
        check(&config, &[], "model = 'm2'", None, "local/first local/m2 local/last");
        check(&config, &[], "model = { model = 'm2', allow_user_default = false }", None, "local/m2");
        check(&config, &[], "model = 'm2'", Some("m1"), "local/org/m1 local/last");
        check(&config, &[], "model = 'm2'", Some("local/other"), "local/other");
    }
}
