//! Which providers are set up, and what the user says about their models.

use super::{Config, Environment};
use crate::document::{Named, Node, Parsed, Read, Table, words};
use crate::mime;
use crate::model::{Model, Price, Rates};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    /// OpenAI-compatible chat completions.
    #[default]
    Chat,
    /// Anthropic Messages.
    Messages,
    /// Set up by the user, and not spoken by this version.
    Unsupported,
    Script,
}

/// Not `Debug`: it holds a key.
#[derive(Clone, Default)]
pub struct Provider {
    pub name: String,
    pub dialect: Dialect,
    pub base_url: String,
    pub api_key: Option<String>,
    /// The header that carries the bare key, in place of the dialect's own.
    pub auth_header: Option<String>,
    pub headers: Named<String>,
    /// Ids that it is known to serve, without asking it.
    pub models: Vec<String>,
    /// The ids that the user says are all it has.
    pub serves: Vec<String>,
    pub retention: Option<String>,
    pub rate_limit: Option<RateLimit>,
    /// A local preset that the user has not asked for. Only `--model` reaches it.
    pub dormant: bool,
}

/// Over any 60 seconds. 0 is no limit.
#[derive(Clone, Copy, Debug)]
pub struct RateLimit {
    pub requests: usize,
    pub tokens: usize,
}

impl Read for RateLimit {
    fn read(node: &Node) -> Parsed<Self> {
        let table = node.table()?;
        table.report_rest(Self {
            requests: table.need("requests_per_minute")?,
            tokens: table.need("tokens_per_minute")?,
        })
    }
}

impl Provider {
    pub fn is_usable(&self) -> bool {
        matches!(self.dialect, Dialect::Chat | Dialect::Messages)
    }

    pub fn is_openrouter(&self) -> bool {
        self.name == "openrouter"
    }

    pub fn is_local_preset(&self) -> bool {
        LOCAL.iter().any(|(name, _)| *name == self.name)
    }
}

/// Name, prefix of its environment variables, dialect and address.
const HOSTED: &[(&str, &str, Dialect, &str)] = &[
    ("anthropic", "ANTHROPIC", Dialect::Messages, "https://api.anthropic.com/v1"),
    ("openai", "OPENAI", Dialect::Unsupported, ""),
    ("google", "GOOGLE", Dialect::Unsupported, ""),
    ("openrouter", "OPENROUTER", Dialect::Chat, "https://openrouter.ai/api/v1"),
    ("xai", "XAI", Dialect::Unsupported, ""),
    ("meta", "META_AI", Dialect::Unsupported, ""),
    ("bedrock", "BEDROCK", Dialect::Unsupported, ""),
    ("meshy", "MESHY", Dialect::Unsupported, ""),
];

const LOCAL: &[(&str, &str)] = &[
    ("ollama", "http://localhost:11434/v1"),
    ("llama-cpp", "http://localhost:8080/v1"),
    ("lm-studio", "http://localhost:1234/v1"),
];

/// The environment variables that hold a hosted provider's key.
pub(super) fn key_variables() -> impl Iterator<Item = String> {
    HOSTED.iter().map(|(_, prefix, ..)| format!("{prefix}_API_KEY"))
}

pub(super) fn is_built_in(name: &str) -> bool {
    HOSTED.iter().any(|(known, ..)| *known == name) || ["codex", "grok"].contains(&name)
}

/// Fills in the provider settings of `config`. `table` is `[providers]`.
pub(super) fn parse(config: &mut Config, root: &Table, table: &Table, environment: Environment) -> Parsed<()> {
    let setting = |table: &Table, key: &str, variable: &str| -> Parsed<Option<String>> {
        let written = table.get::<String>(key)?.filter(|value| !value.trim().is_empty());
        Ok(written.or_else(|| environment(variable)).map(|value| value.trim().to_owned()))
    };
    let mut providers: Vec<Provider> = Vec::new();
    for &(name, prefix, dialect, default_url) in HOSTED {
        let key_table = if name == "openrouter" { root } else { table };
        let api_key = setting(key_table, &format!("{name}_api_key"), &format!("{prefix}_API_KEY"))?;
        let base_url = setting(table, &format!("{name}_base_url"), &format!("{prefix}_BASE_URL"))?;
        let base_url = base_url.unwrap_or_else(|| default_url.to_owned());
        let headers = table.or_default(&format!("{name}_headers"))?;
        if api_key.is_some() {
            providers.push(Provider { name: name.into(), dialect, base_url, api_key, headers, ..Default::default() });
        }
    }
    for name in ["codex", "grok"] {
        if table.or_default(&format!("{name}_enabled"))? {
            providers.push(Provider { name: name.into(), dialect: Dialect::Unsupported, ..Default::default() });
        }
    }
    let mut keyed: Vec<String> = providers.iter().map(|provider| provider.name.clone()).collect();
    for entry in root.find("model_providers").map_or(Ok(Vec::new()), |node| node.entries())? {
        providers.retain(|provider| provider.name != entry.name);
        providers.push(entry.read()?);
    }

    config.default_provider = root.get("default_provider")?;
    config.order = table.or_default("provider_order")?;
    if config.order.is_empty() {
        config.order.extend(config.default_provider.clone());
    }
    config.fallback_order = table.or_default("fallback_order")?;

    let ollama_url = setting(root, "ollama_base_url", "OLLAMA_HOST")?.map(|host| ollama_url(&host));
    let ollama_enabled = table.or_default::<bool>("ollama_enabled")? || ollama_url.is_some();
    for &(name, url) in LOCAL {
        let is_named = |route: &String| route.split('/').next() == Some(name);
        let wanted = config.order.iter().chain(&config.default_provider).chain(&config.fallback_order).any(is_named);
        let base_url = ollama_url.clone().filter(|_| name == "ollama").unwrap_or_else(|| url.to_owned());
        let dormant = !(wanted || name == "ollama" && ollama_enabled);
        if providers.iter().all(|provider| provider.name != name) {
            providers.push(Provider { name: name.into(), base_url, dormant, ..Default::default() });
        }
    }
    if config.order.is_empty() {
        if keyed.is_empty() {
            keyed.extend(providers.iter().filter(|provider| !provider.dormant).map(|provider| provider.name.clone()));
        }
        config.order = keyed;
    }
    for entry in root.find("rate_limits").map_or(Ok(Vec::new()), |node| node.entries())? {
        match providers.iter_mut().find(|provider| provider.name == entry.name) {
            Some(provider) => provider.rate_limit = Some(entry.read()?),
            None if is_built_in(entry.name) => {}
            None => entry.no_effect("since there is no such provider"),
        }
    }
    config.providers = providers;

    let own_prefix = format!("{}/", config.default_provider.as_deref().unwrap_or("anthropic"));
    let bare = |name: String| name.strip_prefix(&own_prefix).map(str::to_owned).unwrap_or(name);
    config.override_model = root.get("override_model")?.map(bare);
    config.fallback_model = root.renamed("fallback_model", "default_model")?.map(bare);
    config.capabilities = root.or_default("model_capabilities")?;
    let ttl = table.find("anthropic_cache_ttl").map(|node| node.word(&[("5m", false), ("1h", true)]));
    config.cache_for_an_hour = ttl.transpose()?.unwrap_or(false);
    config.zero_retention = table.or_default("zero_retention")?;
    config.zero_retention_agreements = table.or_default("zero_retention_agreements")?;

    // Settings of providers that are refused by name when a run reaches for them.
    const UNREACHED: &str =
        "bedrock_region codex_originator codex_reasoning_effort codex_verbosity codex_client_id grok_client_id";
    UNREACHED.split(' ').try_for_each(|key| table.check::<String>(key))?;
    ["codex_replay_reasoning", "file_uploads"].iter().try_for_each(|key| table.check::<bool>(key))
}

/// `OLLAMA_HOST` may leave out the scheme, and then the port too.
fn ollama_url(host: &str) -> String {
    let host = host.trim_end_matches('/').trim_end_matches("/v1");
    match (host.contains("://"), host.contains(':')) {
        (true, _) => format!("{host}/v1"),
        (false, true) => format!("http://{host}/v1"),
        (false, false) => format!("http://{host}:11434/v1"),
    }
}

words! {
    enum Kind {
        Script = "script",
        Compatible = "openai-compatible",
        Responses = "openai",
    }
}

impl Read for Provider {
    fn read(node: &Node) -> Parsed<Self> {
        let table = node.table()?;
        let dialect = match table.or("kind", Kind::Script)? {
            Kind::Script => Dialect::Script,
            Kind::Compatible => Dialect::Chat,
            Kind::Responses => Dialect::Unsupported,
        };
        let provider = Self {
            name: node.name.to_owned(),
            dialect,
            base_url: if dialect == Dialect::Script { String::new() } else { table.need("base_url")? },
            api_key: table.get::<String>("api_key")?.map(|key| key.trim().to_owned()).filter(|key| !key.is_empty()),
            auth_header: table.get("auth_header")?,
            headers: table.or_default("headers")?,
            models: table.or_default("models")?,
            serves: table.or_default("serves")?,
            retention: table.get("retention")?,
            rate_limit: table.get("rate_limit")?,
            dormant: false,
        };
        if dialect == Dialect::Script {
            return Ok(provider);
        }
        if let Some(url) = table.find("base_url").filter(|_| !provider.base_url.starts_with("http")) {
            return Err(url.problem("not an http or https address", "write it like \"http://localhost:8000/v1\""));
        }
        table.check::<String>("zero_retention_request")?;
        table.refuse_rest(provider)
    }
}

/// What is known of a model from one source: the user, or a provider's listing.
#[derive(Clone, Debug, Default)]
pub struct Capabilities {
    pub window: Option<usize>,
    pub max_output: Option<usize>,
    pub temperature: Option<bool>,
    pub tools: Option<bool>,
    pub system_prompt: Option<bool>,
    pub streaming: Option<bool>,
    pub input_usd: Option<f64>,
    pub cache_read_usd: Option<f64>,
    pub cache_write_usd: Option<f64>,
    pub output_usd: Option<f64>,
    pub input_types: Option<Vec<mime::Pattern>>,
    pub retention: Option<String>,
}

impl Capabilities {
    /// Lays what is known here over `model`.
    pub fn apply(&self, model: &mut Model) {
        model.window = self.window.filter(|&tokens| tokens > 0).unwrap_or(model.window);
        model.max_output = self.max_output.filter(|&tokens| tokens > 0).unwrap_or(model.max_output);
        model.takes_temperature = self.temperature.unwrap_or(model.takes_temperature);
        model.takes_tools = self.tools.unwrap_or(model.takes_tools);
        model.takes_system_prompt = self.system_prompt.unwrap_or(model.takes_system_prompt);
        model.streams = self.streaming.unwrap_or(model.streams);

        let known = model.price.map(|price| price.rates);
        let input = self.input_usd.or(known.map(|rates| rates.input));
        let output = self.output_usd.or(known.map(|rates| rates.output));
        if let Some((input, output)) = input.zip(output) {
            // A new input price makes the old cache prices and tier meaningless.
            let same = model.price.filter(|price| price.rates.input == input);
            let cache_read = self.cache_read_usd.or(same.map(|price| price.rates.cache_read)).unwrap_or(input);
            let cache_write = self.cache_write_usd.or(same.map(|price| price.rates.cache_write)).unwrap_or(input);
            let long_context = same.and_then(|price| price.long_context);
            model.price = Some(Price { rates: Rates { input, cache_read, cache_write, output }, long_context });
        }
    }
}

impl Read for Capabilities {
    fn read(node: &Node) -> Parsed<Self> {
        let table = node.table()?;
        let price = |key| match table.get::<f64>(key)? {
            Some(usd) if usd < 0.0 => Err(node.problem(format!("`{key}` cannot be negative"), "use 0 or more")),
            usd => Ok(usd),
        };
        table.check::<Vec<mime::Pattern>>("output_types")?;
        table.refuse_rest(Self {
            window: table.get("max_context_tokens")?,
            max_output: table.get("max_output_tokens")?,
            temperature: table.get("supports_temperature")?,
            tools: table.get("supports_tools")?,
            system_prompt: table.get("supports_system_prompt")?,
            streaming: table.get("supports_streaming")?,
            input_usd: price("input_per_mtok")?,
            cache_read_usd: price("cached_input_per_mtok")?,
            cache_write_usd: price("cache_write_per_mtok")?,
            output_usd: price("output_per_mtok")?,
            input_types: table.get("input_types")?,
            retention: table.get("retention")?,
        })
    }
}
