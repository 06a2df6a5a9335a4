//! Calls models. The dialects are codecs over bytes; only `http` sees a socket.

mod cache;
mod chat;
mod classify;
mod codec;
mod gate;
mod http;
mod listing;
mod messages;
mod retry;
mod sse;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use codec::{Decoder, Outgoing, Quirks};
pub use gate::Down;

use crate::config::{self, Capabilities, Config, Dialect};
use crate::document::Named;
use crate::interrupt::Interrupt;
use crate::model::{Cause, Failure, Reply, Request, Usage};
use crate::policy::secrets::Redactor;
use crate::{lock, text};

/// A source of replies other than HTTP.
pub trait Provider: Send + Sync {
    fn infer(&self, request: &Request) -> Result<Reply, Failure>;
}

type Listing = Arc<Named<Capabilities>>;

/// The providers of one world, and what has been learned about them.
pub struct Providers {
    config: Arc<Config>,
    redactor: Redactor,
    registered: HashMap<String, Arc<dyn Provider>>,
    /// Each with the time when it goes stale.
    listings: Mutex<HashMap<String, (Option<Listing>, Instant)>>,
    gates: HashMap<String, Arc<Mutex<gate::Gate>>>,
    /// By `provider/model`.
    quirks: Mutex<HashMap<String, Quirks>>,
}

/// A failed try that is about to be repeated.
pub struct Retrying<'a> {
    pub attempt: usize,
    pub delay: Duration,
    pub failure: &'a Failure,
}

impl Providers {
    /// A provider that is the same as in `previous` keeps its rate limit's count and its breaker.
    pub fn new(config: Arc<Config>, registered: HashMap<String, Arc<dyn Provider>>, previous: Option<&Self>) -> Self {
        let gate = |provider: &config::Provider| {
            let is_same = |old: &config::Provider| {
                (&old.base_url, &old.api_key, &old.headers.0)
                    == (&provider.base_url, &provider.api_key, &provider.headers.0)
            };
            let kept = previous.filter(|previous| previous.config.provider(&provider.name).is_some_and(is_same));
            (
                provider.name.clone(),
                kept.and_then(|previous| previous.gates.get(&provider.name).cloned()).unwrap_or_default(),
            )
        };
        Self {
            gates: config.providers.iter().map(gate).collect(),
            redactor: config.redactor(),
            config,
            registered,
            listings: Mutex::default(),
            quirks: Mutex::default(),
        }
    }

    /// What `provider` says it serves. An answer is kept for ten minutes, and the lack of one for ten seconds.
    pub fn listing(&self, provider: &config::Provider) -> Option<Listing> {
        let ask = || {
            let body =
                http::get(provider, "/models").inspect_err(|failure| log::debug!("no model list: {}", failure.message));
            listing::parse(&body.ok()?).map(Arc::new)
        };
        let mut listings = lock(&self.listings);
        listings.retain(|_, (_, stale_at)| *stale_at > Instant::now());
        let dated = |listing: Option<Listing>| {
            (listing.clone(), Instant::now() + Duration::from_secs(if listing.is_some() { 600 } else { 10 }))
        };
        listings.entry(provider.name.clone()).or_insert_with(|| dated(ask())).0.clone()
    }

    fn gate<T>(&self, provider: &str, action: impl FnOnce(&mut gate::Gate) -> T) -> T {
        action(&mut lock(&self.gates.get(provider).cloned().unwrap_or_default()))
    }

    /// The providers that are out of service.
    pub fn down(&self) -> Vec<Down> {
        self.gates.iter().filter_map(|(name, gate)| lock(gate).down(name, Instant::now())).collect()
    }

    /// Gives every provider a new chance.
    pub fn forgive(&self) {
        self.gates.values().for_each(|gate| lock(gate).succeeded());
    }

    pub(crate) fn session<'a>(&'a self, interrupt: &'a Interrupt, connections: &'a mut Connections) -> Session<'a> {
        Session { providers: self, interrupt, connections }
    }
}

/// One thread's connections by address, which its run's interrupt closes. With each, whether it is made for large prompts.
pub(crate) type Connections = HashMap<String, (ureq::Agent, bool)>;

const LARGE_PROMPT_TOKENS: usize = 16_000;

pub(crate) struct Session<'a> {
    providers: &'a Providers,
    interrupt: &'a Interrupt,
    connections: &'a mut Connections,
}

impl Session<'_> {
    /// Calls the model, unless its provider has failed so often that it is left alone for a while.
    pub fn infer(&mut self, request: &Request, on_retry: &dyn Fn(Retrying)) -> Result<Reply, Failure> {
        let (providers, name) = (self.providers, &request.model.provider);
        let limits = &providers.config.limits;
        let mut patience =
            if request.is_last_resort { limits.stall_timeout.unwrap_or(Duration::MAX) } else { Duration::ZERO };
        while let Some((failure, delay)) = providers.gate(name, |gate| gate.admit(Instant::now())) {
            if delay > patience {
                return Err(failure);
            }
            on_retry(Retrying { attempt: 0, delay, failure: &failure });
            if !self.interrupt.sleep(delay) {
                return Err(failure);
            }
            patience -= delay;
        }
        let result = self.infer_with_retries(request, on_retry);
        match &result {
            Ok(_) => providers.gate(name, gate::Gate::succeeded),
            // Our own interrupt says nothing about the provider.
            Err(_) if self.interrupt.has_fired() => {}
            Err(failure) => providers.gate(name, |gate| gate.failed(failure, limits, Instant::now())),
        }
        result
    }

    /// Tries again, within bounds, while the failure is one that may pass.
    fn infer_with_retries(&mut self, request: &Request, on_retry: &dyn Fn(Retrying)) -> Result<Reply, Failure> {
        let (limits, mut waited) = (&self.providers.config.limits, Duration::ZERO);
        let mut attempt = 0;
        loop {
            attempt += 1;
            let failure = match self.infer_once(request) {
                Ok(reply) => return Ok(reply),
                Err(failure) => failure,
            };
            let delay = retry::delay(failure.cause, attempt, waited, limits, retry::jitter());
            let Some(delay) = delay.filter(|_| !self.interrupt.has_fired()) else { return Err(failure) };
            on_retry(Retrying { attempt, delay, failure: &failure });
            if !self.interrupt.sleep(delay) {
                return Err(failure);
            }
            waited += delay;
        }
    }

    pub fn infer_once(&mut self, request: &Request) -> Result<Reply, Failure> {
        let name = &request.model.provider;
        if let Some(limit) = self.providers.config.provider(name).and_then(|provider| provider.rate_limit)
            && !self
                .interrupt
                .sleep(self.providers.gate(name, |gate| gate.reserve(limit, request.tokens(), Instant::now())))
        {
            return Err(Failure::new(Cause::Dropped, "the run was stopped"));
        }
        let begun = Instant::now();
        let result = match self.providers.registered.get(&request.model.provider) {
            Some(provider) => provider.infer(request),
            None => self.over_http(request),
        };
        log::debug!("{} took {:?} for about {} tokens", request.model.route(), begun.elapsed(), request.tokens());
        let clean = |message: String| text::one_line(&self.providers.redactor.clean(message), 1000);
        result
            .map(|reply| account(request, reply))
            .map_err(|failure| Failure { message: clean(failure.message), ..failure })
    }

    fn over_http(&mut self, request: &Request) -> Result<Reply, Failure> {
        let (config, name, route) = (&self.providers.config, &request.model.provider, request.model.route());
        let provider = config.provider(name).filter(|provider| provider.is_usable());
        let provider =
            provider.ok_or_else(|| Failure::new(Cause::Missing, format!("provider `{name}` is not set up")))?;
        let is_large = request.tokens() > LARGE_PROMPT_TOKENS;
        if self.connections.get(&provider.base_url).is_none_or(|(_, takes_large)| is_large && !takes_large) {
            self.connections.insert(provider.base_url.clone(), (http::agent(provider, is_large), is_large));
        }
        let agent = self.connections[&provider.base_url].0.clone();
        let total =
            Duration::from_secs(request.timeout_secs.unwrap_or(config.request_timeout_secs).min(1 << 30) as u64);
        let idle = config.limits.stream_idle_timeout.unwrap_or(total.min(total / 3 + Duration::from_secs(10)));
        let timeouts = http::Timeouts { total, idle: if request.stream { idle.min(total) } else { total } };
        let closer = agent.clone();
        let _watch = self.interrupt.watch(move || closer.shutdown());
        loop {
            let quirks = lock(&self.providers.quirks).get(&route).copied().unwrap_or_default();
            let outgoing = Outgoing { request, provider, quirks, cache_for_an_hour: config.cache_for_an_hour };
            let (path, encode, mut decoder): (_, fn(&Outgoing) -> _, Box<dyn Decoder>) = match provider.dialect {
                Dialect::Messages => ("/messages", messages::encode, Box::<messages::Decoder>::default()),
                _ => ("/chat/completions", chat::encode, Box::<chat::Decoder>::default()),
            };
            match http::post(&agent, provider, path, &|| encode(&outgoing), timeouts, &mut *decoder) {
                Ok(()) => return Ok(decoder.reply(route)),
                Err(failure) if failure.cause == Cause::Rejected && quirks.after(&failure.message) != quirks => {
                    lock(&self.providers.quirks).insert(route.clone(), quirks.after(&failure.message));
                }
                Err(failure) => return Err(failure),
            }
        }
    }
}

/// Estimates the usage that the provider left out, and prices what it did not.
fn account(request: &Request, mut reply: Reply) -> Reply {
    let usage = &mut reply.usage;
    if usage.input() == 0 {
        *usage = Usage { prompt: request.tokens() as u64, estimated: true, ..*usage };
    }
    let arguments: usize = reply.turn.calls.iter().map(|call| text::tokens(call.arguments.escaped())).sum();
    let written = (text::tokens(&reply.text) + arguments) as u64;
    if usage.completion == 0 && written > 0 {
        *usage = Usage { completion: written, estimated: true, ..*usage };
    }
    usage.exact = usage.cost.is_some();
    usage.cost = usage.cost.or_else(|| request.model.price.map(|price| price.of(usage)));
    reply
}
