//! Keeps credentials away from child processes and out of stored text.

use crate::document::words;

words! {
    /// `[security] shell_env`.
    #[derive(Default)]
    pub enum EnvMode {
        #[default]
        Filtered = "filtered",
        Strict = "strict",
        Custom = "custom",
        Inherit = "inherit",
    }
}

/// Which environment variables tools may see.
#[derive(Clone, Debug, Default)]
pub struct EnvFilter {
    pub mode: EnvMode,
    pub allow: Vec<String>,
    pub withhold: Vec<String>,
}

impl EnvFilter {
    pub fn hides_from_shell(&self, name: &str) -> bool {
        let by_mode = match self.mode {
            EnvMode::Filtered => looks_secret(name) && name != "SSH_AUTH_SOCK",
            EnvMode::Strict => looks_secret(name),
            EnvMode::Custom | EnvMode::Inherit => false,
        };
        self.hides(name, by_mode)
    }

    pub fn hides_from_model(&self, name: &str) -> bool {
        self.hides(name, looks_secret(name))
    }

    fn hides(&self, name: &str, by_default: bool) -> bool {
        let lists = |names: &[String]| names.iter().any(|listed| listed.eq_ignore_ascii_case(name));
        (by_default || lists(&self.withhold)) && !lists(&self.allow)
    }
}

pub fn looks_secret(name: &str) -> bool {
    const PARTS: &str = "TOKEN SECRET PASSWORD PASSWD PASSPHRASE CREDENTIAL KEY SESSION COOKIE AUTH BEARER SIGNATURE SIGNING DSN NETRC KUBECONFIG";
    let name = name.to_uppercase();
    PARTS.split(' ').any(|part| name.contains(part))
        || name.split('_').any(|word| word == "PAT")
        || ["LEVIATH_", "AWS_", "AZURE_", "GOOGLE_", "GCP_"].iter().any(|prefix| name.starts_with(prefix))
        || ["DATABASE_URL", "REDIS_URL", "MONGO_URL", "MONGODB_URI", "AMQP_URL"].contains(&name.as_str())
}

/// Replaces the providers' keys wherever a tool or a server repeats one.
#[derive(Clone, Default)]
pub struct Redactor(Vec<String>);

impl Redactor {
    pub const MARK: &str = "[redacted]";

    /// Local servers take any word as a key, and such a word would be struck from ordinary text.
    const SHORTEST_KEY: usize = 12;

    pub fn new<'a>(keys: impl IntoIterator<Item = &'a str>) -> Self {
        Self(keys.into_iter().filter(|key| key.len() >= Self::SHORTEST_KEY).map(str::to_owned).collect())
    }

    pub fn clean(&self, text: String) -> String {
        self.0.iter().fold(text, |text, key| if text.contains(key) { text.replace(key, Self::MARK) } else { text })
    }
}
