//! Why a model call failed, and what that means for trying again.

use std::time::Duration;

use crate::document::words;

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub cause: Cause,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// No connection was made.
    Unreachable,
    /// The connection broke before the reply was whole.
    Dropped,
    TimedOut,
    ServerError,
    RateLimited {
        retry_after: Option<Duration>,
    },
    /// The provider is not set up here.
    Missing,
    /// The server's certificate is not trusted.
    Untrusted,
    BadKey,
    Forbidden,
    NoCredit,
    /// The prompt does not fit. The sizes are the server's, where it gave them.
    Overflow {
        window: Option<usize>,
        prompt: Option<usize>,
    },
    /// The request or the reply is wrong, and would be again.
    Rejected,
}

words! {
    /// What keeps a paused run from a model.
    pub enum Blocker {
        ProviderMissing = "provider_missing",
        CreditsExhausted = "credits_exhausted",
        AuthFailed = "auth_failed",
        Forbidden = "forbidden",
        ProvidersUnavailable = "providers_unavailable",
        ProviderUnreachable = "provider_unreachable",
        ProviderTimedOut = "provider_timed_out",
        ProviderFailed = "provider_failed",
    }
}

impl Failure {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into() }
    }
}

impl Cause {
    /// Whether the same request may work later with nothing changed here.
    pub fn is_transient(self) -> bool {
        matches!(
            self,
            Self::Unreachable | Self::Dropped | Self::TimedOut | Self::ServerError | Self::RateLimited { .. }
        )
    }

    /// `None` when the fault lies with the request, so that neither another provider nor a pause would help.
    pub fn blocker(self) -> Option<(Blocker, &'static str)> {
        const LATER: &str = "try again later";
        Some(match self {
            Self::Unreachable => {
                (Blocker::ProviderUnreachable, "check the address and that the server is up, or try later")
            }
            Self::Dropped | Self::ServerError => (Blocker::ProviderFailed, LATER),
            Self::TimedOut => (Blocker::ProviderTimedOut, "try again later, or raise `request_timeout_secs`"),
            Self::RateLimited { .. } => (Blocker::ProvidersUnavailable, LATER),
            Self::Missing => (Blocker::ProviderMissing, "set the provider up again in config.toml or the environment"),
            Self::Untrusted => {
                (Blocker::ProviderUnreachable, "set SSL_CERT_FILE to a PEM file with the issuer's certificate")
            }
            Self::BadKey => (Blocker::AuthFailed, "correct the provider's API key"),
            Self::Forbidden => (Blocker::Forbidden, "give the key access to this model"),
            Self::NoCredit => (Blocker::CreditsExhausted, "add credit to the provider account"),
            Self::Overflow { .. } | Self::Rejected => return None,
        })
    }
}
