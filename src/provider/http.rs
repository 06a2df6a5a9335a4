//! The one HTTP transport. Every read is bounded in time and size.

use std::io::{self, BufReader, Read};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ureq::http::{Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{Connector, RustlsConnector, TcpConnector};
use ureq::{Agent, Body, RequestBuilder, SendBody};

use super::codec::{Decoder, Progress};
use super::{classify, sse};
use crate::config::{Dialect, Provider};
use crate::model::{Cause, Failure};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const LISTING_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BODY_BYTES: u64 = 64 << 20;
const MAX_ERROR_BYTES: u64 = 64 << 10;
const MAX_REDIRECTS: usize = 5;

#[derive(Clone, Copy)]
pub struct Timeouts {
    pub total: Duration,
    /// Without output from the model.
    pub idle: Duration,
}

/// Reading the system's roots takes milliseconds, so it waits for the first HTTPS address.
fn tls() -> TlsConfig {
    static TLS: OnceLock<TlsConfig> = OnceLock::new();
    let load = || {
        let roots = rustls_native_certs::load_native_certs();
        roots.errors.iter().for_each(|error| log::warn!("cannot read root certificates: {error}"));
        let roots: Vec<Certificate> = roots.certs.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, and is a fraction of the size of aws-lc")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        TlsConfig::builder()
            .root_certs(RootCerts::Specific(Arc::new(roots)))
            .unversioned_rustls_crypto_provider(crypto)
            .build()
    };
    TLS.get_or_init(load).clone()
}

fn host(provider: &Provider) -> String {
    provider.base_url.parse::<Uri>().ok().and_then(|uri| uri.host().map(str::to_owned)).unwrap_or_default()
}

/// A waiting run holds its buffers, so only a large prompt gets a large one to be sent through.
pub fn agent(provider: &Provider, for_large_prompts: bool) -> Agent {
    let headers: usize =
        provider.headers.iter().map(|(_, value)| value).chain(&provider.api_key).map(String::len).sum();
    let mut config = Agent::config_builder()
        .http_status_as_error(false)
        // Followed by hand: a key in a custom header would go along to any host.
        .max_redirects(0)
        .user_agent(concat!("lev/", env!("CARGO_PKG_VERSION")))
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .input_buffer_size(10 << 10)
        .output_buffer_size(headers + provider.base_url.len() + if for_large_prompts { 32 << 10 } else { 4 << 10 });
    let host = host(provider);
    if host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback()) {
        config = config.proxy(None);
    }
    let is_tls = provider.base_url.starts_with("https:");
    let config = if is_tls { config.tls_config(tls()) } else { config }.build();
    // Each link of ureq's own chain of connectors takes kilobytes of the thread's stack, for good.
    match config.proxy() {
        Some(_) => config.into(),
        None if is_tls => Agent::with_parts(
            config,
            Connector::<()>::chain(TcpConnector::default(), RustlsConnector::default()),
            DefaultResolver::default(),
        ),
        None => Agent::with_parts(config, TcpConnector::default(), DefaultResolver::default()),
    }
}

/// `path` goes between the base address and its query, if it has one.
fn address(provider: &Provider, path: &str) -> String {
    let (base, query) = provider.base_url.split_at(provider.base_url.find('?').unwrap_or(provider.base_url.len()));
    format!("{}{path}{query}", base.trim_end_matches('/'))
}

fn authorised<B>(mut request: RequestBuilder<B>, provider: &Provider) -> RequestBuilder<B> {
    let is_messages = provider.dialect == Dialect::Messages;
    let credential = provider.api_key.as_ref().map(|key| match &provider.auth_header {
        Some(header) => (header.as_str(), key.clone()),
        None if is_messages => ("x-api-key", key.clone()),
        None => ("authorization", format!("Bearer {key}")),
    });
    let ours = credential.into_iter().chain(is_messages.then(|| ("anthropic-version", "2023-06-01".to_owned())));
    for (name, value) in
        ours.filter(|(name, _)| !provider.headers.iter().any(|(given, _)| given.eq_ignore_ascii_case(name)))
    {
        request = request.header(name, value);
    }
    provider.headers.iter().fold(request, |request, (name, value)| request.header(name, value))
}

pub fn get(provider: &Provider, path: &str) -> Result<Vec<u8>, Failure> {
    let request = authorised(agent(provider, false).get(address(provider, path)), provider);
    let response = request.config().timeout_global(Some(LISTING_TIMEOUT)).build().call();
    let mut response = successful(response.map_err(|error| transport(provider, error))?)?;
    response.body_mut().with_config().limit(MAX_BODY_BYTES).read_to_vec().map_err(|error| transport(provider, error))
}

/// Sends what `encode` makes, and feeds the reply to `decoder` until it is whole.
pub fn post(
    agent: &Agent,
    provider: &Provider,
    path: &str,
    encode: &dyn Fn() -> Vec<u8>,
    timeouts: Timeouts,
    decoder: &mut dyn Decoder,
) -> Result<(), Failure> {
    let (begun, mut url) = (Instant::now(), address(provider, path));
    for _ in 0..=MAX_REDIRECTS {
        let request = authorised(agent.post(&url), provider).content_type("application/json").config();
        let request = request.timeout_per_read(Some(timeouts.idle)).timeout_per_write(Some(timeouts.idle));
        let request = request.timeout_recv_response(Some(timeouts.total)).timeout_recv_body(Some(timeouts.total));
        let body = Sent(io::Cursor::new(encode()));
        let request = request.build().header("content-length", body.0.get_ref().len());
        let response = request.send(SendBody::from_owned_reader(body)).map_err(|error| transport(provider, error))?;
        if let Some(target) = same_origin_redirect(&url, &response) {
            url = target;
            continue;
        }
        let mut body = successful(response)?.into_body();
        if body.mime_type().is_some_and(|mime_type| mime_type.ends_with("json")) {
            let whole = body.with_config().limit(MAX_BODY_BYTES).read_to_vec();
            return decoder.whole(&whole.map_err(|error| transport(provider, error))?);
        }
        return stream(body, provider, begun, timeouts, decoder);
    }
    Err(Failure::new(Cause::Rejected, format!("{} redirects without end", host(provider))))
}

/// A request body that is freed with its last byte. Held through the wait for the reply, it would double a run's context.
struct Sent(io::Cursor<Vec<u8>>);

impl Read for Sent {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        if self.0.position() == self.0.get_ref().len() as u64 {
            self.0 = io::Cursor::default();
        }
        Ok(length)
    }
}

fn same_origin_redirect(url: &str, response: &Response<Body>) -> Option<String> {
    let location = response
        .headers()
        .get("location")
        .filter(|_| matches!(response.status().as_u16(), 307 | 308))?
        .to_str()
        .ok()?;
    let from: Uri = url.parse().ok()?;
    let origin = format!("{}://{}", from.scheme()?, from.authority()?);
    let path = location.strip_prefix(&origin).unwrap_or(location);
    (path.starts_with('/') && !path.starts_with("//")).then(|| origin + path)
}

fn successful(response: Response<Body>) -> Result<Response<Body>, Failure> {
    if response.status().is_success() {
        return Ok(response);
    }
    let (head, body) = response.into_parts();
    let header = |name: &str| Some(head.headers.get(name)?.to_str().ok()?.to_owned());
    if let Some(location) = header("location").filter(|_| head.status.is_redirection()) {
        return Err(Failure::new(
            Cause::Rejected,
            format!("HTTP {} to {location} was not followed; set that as the base URL if it is right", head.status),
        ));
    }
    // The status says enough if the body cannot be read.
    let mut bytes = Vec::new();
    drop(body.into_reader().take(MAX_ERROR_BYTES).read_to_end(&mut bytes));
    Err(classify::of_body(Some(head.status.as_u16()), &bytes, classify::retry_after(header)))
}

fn stream(
    body: Body,
    provider: &Provider,
    begun: Instant,
    timeouts: Timeouts,
    decoder: &mut dyn Decoder,
) -> Result<(), Failure> {
    let has_length = body.content_length().is_some();
    let mut events = sse::Events::new(BufReader::new(body.into_with_config().limit(MAX_BODY_BYTES).reader()));
    let mut heard = Instant::now();
    let failure = loop {
        let progress = match events.advance() {
            Ok(sse::Item::Data(data)) => decoder.frame(data),
            Ok(sse::Item::Error(error)) => return Err(classify::of_body(None, error.as_bytes(), None)),
            Ok(sse::Item::Other) => Ok(Progress::Idle),
            Ok(sse::Item::End) => break Failure::new(Cause::Dropped, "the reply ended before it was whole"),
            Err(error) => break transport(provider, error.into()),
        };
        match progress {
            Ok(Progress::Output) => heard = Instant::now(),
            Ok(Progress::Idle) if heard.elapsed() < timeouts.idle => {}
            Ok(Progress::Idle) => {
                let message =
                    format!("no output from the model for {} s (`stream_idle_timeout_secs`)", timeouts.idle.as_secs());
                break Failure::new(Cause::TimedOut, message);
            }
            Ok(Progress::End) => {
                drain(events.into_inner(), has_length);
                return Ok(());
            }
            Err(failure) if failure.cause == Cause::Dropped => break failure,
            Err(failure) => return Err(failure),
        }
        if begun.elapsed() > timeouts.total {
            break Failure::new(Cause::TimedOut, format!("no whole reply within {} s", timeouts.total.as_secs()));
        }
    };
    // A stream that gave its finish reason has lost at most its usage.
    if decoder.is_finished() { Ok(()) } else { Err(failure) }
}

/// Reads to the end of a finished stream, so that its connection can be used again. A server may
/// hold a stream of no stated length open for ever, so that end is waited for only briefly.
fn drain(mut rest: impl Read + Send + 'static, has_length: bool) {
    let mut discard = move || drop(io::copy(&mut rest, &mut io::sink()));
    if has_length {
        return discard();
    }
    let (done, finished) = crossbeam_channel::bounded::<()>(0);
    let drainer = std::thread::Builder::new().name("drain".into()).spawn(move || {
        discard();
        drop(done);
    });
    if drainer.is_ok() {
        let _ = finished.recv_timeout(Duration::from_millis(20));
    }
}

fn transport(provider: &Provider, error: ureq::Error) -> Failure {
    use io::ErrorKind::*;
    use ureq::{Error, Timeout};
    let tls = match &error {
        Error::Rustls(tls) => Some(tls),
        Error::Io(cause) => cause.get_ref().and_then(|inner| inner.downcast_ref()),
        _ => None,
    };
    if let Some(why @ rustls::Error::InvalidCertificate(_)) = tls {
        let message = format!(
            "the certificate of {} is not trusted by the system's roots or SSL_CERT_FILE: {why}",
            host(provider)
        );
        return Failure::new(Cause::Untrusted, message);
    }
    let cause = match &error {
        Error::Timeout(Timeout::Connect | Timeout::Resolve) => Cause::Unreachable,
        Error::Timeout(_) => Cause::TimedOut,
        Error::HostNotFound | Error::ConnectionFailed | Error::ConnectProxyFailed(_) => Cause::Unreachable,
        Error::Io(cause) => match cause.kind() {
            ConnectionReset | ConnectionAborted | BrokenPipe | UnexpectedEof | NotConnected => Cause::Dropped,
            TimedOut => Cause::TimedOut,
            InvalidData if tls.is_none() => Cause::Rejected,
            _ => Cause::Unreachable,
        },
        Error::Protocol(_) => Cause::Dropped,
        Error::Http(_) | Error::BadUri(_) | Error::InvalidProxyUrl => {
            return Failure::new(Cause::Missing, format!("its address, key or headers cannot be sent: {error}"));
        }
        _ => Cause::Rejected,
    };
    let what = if cause == Cause::Unreachable { "cannot reach" } else { "no reply from" };
    let authority = provider
        .base_url
        .parse::<Uri>()
        .ok()
        .and_then(|uri| uri.port_u16())
        .map_or(String::new(), |port| format!(":{port}"));
    Failure::new(cause, format!("{what} {}{authority}: {error}", host(provider)))
}
