//! An HTTP server that answers chat completions from a script.
//!
//! It tells callers apart by markers in their blueprints, never by `lev`'s own wording: a request is
//! filed under its stage's name, under `route_<stage>`, or else under `aside`.

use std::collections::{HashMap, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

pub const PATIENCE: Duration = Duration::from_secs(30);

pub trait Connection: Read + Write {}
impl<T: Read + Write> Connection for T {}

type Raw = Arc<dyn Fn(&mut dyn Connection) -> io::Result<()> + Send + Sync>;

#[derive(Clone, Default)]
pub struct Reply {
    text: String,
    calls: Vec<(String, Value)>,
    finish: Option<&'static str>,
    /// Writes the whole response, after which the connection is closed.
    raw: Option<Raw>,
    /// The reply waits for a message on this, or for its end.
    gate: Option<crossbeam_channel::Receiver<()>>,
}

pub fn say(text: &str) -> Reply {
    Reply { text: text.to_owned(), ..Reply::default() }
}

pub fn call(tool: &str, arguments: Value) -> Reply {
    call_with(tool, arguments.to_string().into())
}

/// `arguments` goes on the wire as it is.
pub fn call_with(tool: &str, arguments: Value) -> Reply {
    Reply { calls: vec![(tool.to_owned(), arguments)], ..Reply::default() }
}

pub fn read(path: &str) -> Reply {
    call("read_file", json!({ "path": path }))
}

pub fn write(path: &str, content: &str) -> Reply {
    call("write_file", json!({ "path": path, "content": content }))
}

pub fn shell(command: &str) -> Reply {
    call("shell", json!({ "command": command }))
}

pub fn submit(content: &str) -> Reply {
    call("submit_output", json!({ "content": content }))
}

/// Items `i0`, `i1` and so on.
pub fn split(count: usize) -> Reply {
    call(
        "fan_out",
        json!({ "items": (0..count).map(|n| json!({ "id": format!("i{n}"), "context": { "n": n } })).collect::<Vec<_>>() }),
    )
}

pub fn raw(respond: impl Fn(&mut dyn Connection) -> io::Result<()> + Send + Sync + 'static) -> Reply {
    Reply { raw: Some(Arc::new(respond)), ..Reply::default() }
}

pub fn respond(status: u16, headers: &str, body: Value) -> Reply {
    let response = response(status, &format!("{headers}Connection: close\r\n"), "application/json", &body.to_string());
    raw(move |connection| connection.write_all(response.as_bytes()))
}

pub fn fail(status: u16, message: &str) -> Reply {
    respond(status, "", json!({ "error": { "message": message } }))
}

pub const STREAM_HEAD: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n";

/// These events and then the end of the connection. A string is sent bare, as `[DONE]` is.
pub fn stream(events: impl IntoIterator<Item = Value>) -> Reply {
    let body = frames(events);
    raw(move |connection| connection.write_all(&[STREAM_HEAD, body.as_bytes()].concat()))
}

pub fn delta(delta: Value) -> Value {
    json!({ "choices": [{ "index": 0, "delta": delta }] })
}

pub fn finish(reason: &str) -> Value {
    json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": reason }] })
}

pub fn frames(events: impl IntoIterator<Item = Value>) -> String {
    events
        .into_iter()
        .map(|event| format!("data: {}\n\n", event.as_str().map_or(event.to_string(), str::to_owned)))
        .collect()
}

/// Says nothing until the caller hangs up.
pub fn silence() -> Reply {
    raw(|connection| connection.read(&mut [0]).map(drop))
}

impl Reply {
    /// Held back until the sender is dropped.
    pub fn held(self) -> (Self, crossbeam_channel::Sender<()>) {
        let (release, gate) = crossbeam_channel::unbounded();
        (Self { gate: Some(gate), ..self }, release)
    }

    pub fn cut_off(self) -> Self {
        Self { finish: Some("length"), ..self }
    }
}

impl std::ops::Add for Reply {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { text: self.text + &other.text, calls: [self.calls, other.calls].concat(), ..self }
    }
}

fn response(status: u16, headers: &str, content_type: &str, body: &str) -> String {
    format!(
        "HTTP/1.1 {status} X\r\n{headers}Content-Type: {content_type}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

#[derive(Clone, Debug)]
pub struct Request {
    pub key: String,
    /// The request line and headers, in lower case.
    pub head: String,
    pub body: Value,
}

fn text_in(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(text_in).collect::<Vec<_>>().join("\n"),
        Value::Object(part) => part.get("text").or(part.get("content")).map(text_in).unwrap_or_default(),
        _ => String::new(),
    }
}

impl Request {
    fn new(head: String, body: Value) -> Self {
        let mut request = Self { key: String::new(), head, body };
        let marked = |text: String, marker: &str| Some(text.rsplit_once(marker)?.1.split_once(">>")?.0.to_owned());
        let route = marked(request.last(), "<<route:").map(|stage| format!("route_{stage}"));
        request.key = route.or_else(|| marked(request.system(), "<<stage:")).unwrap_or_else(|| "aside".to_owned());
        request
    }

    pub fn messages(&self) -> &[Value] {
        self.body["messages"].as_array().unwrap()
    }

    /// The system prompt, or the first message where there is none.
    pub fn system(&self) -> String {
        text_in(self.body.get("system").unwrap_or(&self.messages()[0]))
    }

    pub fn text(&self) -> String {
        text_in(&self.body["system"]) + &text_in(&self.body["messages"])
    }

    pub fn last(&self) -> String {
        text_in(self.messages().last().unwrap())
    }

    pub fn results(&self) -> Vec<String> {
        self.messages().iter().filter(|message| message["role"] == "tool").map(text_in).collect()
    }

    /// The id of a worker's item.
    pub fn item(&self) -> String {
        self.text().split_once("Work item id: ").unwrap().1.lines().next().unwrap().to_owned()
    }

    pub fn tools(&self) -> Vec<&str> {
        self.body["tools"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|tool| tool["function"]["name"].as_str().unwrap())
            .collect()
    }
}

type Answerer = Box<dyn FnMut(&Request) -> Reply + Send>;

#[derive(Default)]
struct Script {
    answerers: HashMap<String, Answerer>,
    requests: Vec<Request>,
    count: usize,
    listing: Value,
    forgets: bool,
}

#[derive(Clone)]
pub struct Model {
    pub port: u16,
    script: Arc<(Mutex<Script>, Condvar)>,
}

impl Model {
    pub fn start() -> Self {
        Self::start_with(|socket| Box::new(socket))
    }

    /// `wrap` can put TLS around each connection.
    pub fn start_with(wrap: impl Fn(TcpStream) -> Box<dyn Connection + Send> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let model = Self { port: listener.local_addr().unwrap().port(), script: Arc::default() };
        let server = model.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                socket.set_nodelay(true).unwrap();
                let (server, connection) = (server.clone(), wrap(socket));
                std::thread::spawn(move || server.serve(connection));
            }
        });
        model
    }

    fn script(&self) -> std::sync::MutexGuard<'_, Script> {
        self.script.0.lock().unwrap()
    }

    /// These replies in order, and then plain text.
    pub fn on(&self, key: &str, replies: impl IntoIterator<Item = Reply>) {
        let mut replies: VecDeque<Reply> = replies.into_iter().collect();
        self.answer(key, move |_| replies.pop_front().unwrap_or_else(|| say("finished")));
    }

    pub fn always(&self, key: &str, reply: Reply) {
        self.answer(key, move |_| reply.clone());
    }

    pub fn answer(&self, key: &str, answerer: impl FnMut(&Request) -> Reply + Send + 'static) {
        self.script().answerers.insert(key.to_owned(), Box::new(answerer));
    }

    pub fn list(&self, models: Value) {
        self.script().listing = json!({ "data": models });
    }

    /// Keeps no requests from here on.
    pub fn forget(&self) {
        self.script().forgets = true;
    }

    pub fn requests(&self) -> Vec<Request> {
        self.script().requests.clone()
    }

    pub fn seen(&self, key: &str) -> Vec<Request> {
        self.script().requests.iter().filter(|request| request.key == key).cloned().collect()
    }

    pub fn last(&self) -> Request {
        self.script().requests.last().unwrap().clone()
    }

    pub fn count(&self) -> usize {
        self.script().count
    }

    /// The stages that called, in order, without repeats.
    pub fn path(&self) -> Vec<String> {
        let mut path: Vec<String> = self.script().requests.iter().map(|request| request.key.clone()).collect();
        path.retain(|key| key != "aside" && !key.starts_with("route_"));
        path.dedup();
        path
    }

    #[track_caller]
    pub fn wait_for_requests(&self, count: usize) {
        let waited =
            self.script.1.wait_timeout_while(self.script(), PATIENCE, |script| script.count < count).unwrap().1;
        assert!(!waited.timed_out(), "request {count} never came");
    }

    fn serve(&self, connection: Box<dyn Connection + Send>) -> io::Result<()> {
        let mut connection = BufReader::new(connection);
        loop {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                if connection.read_line(&mut head)? == 0 {
                    return Ok(());
                }
            }
            let head = head.to_lowercase();
            let Some(length) = head.lines().find_map(|line| line.strip_prefix("content-length: ")) else {
                let listing = self.script().listing.to_string();
                connection.get_mut().write_all(response(200, "", "application/json", &listing).as_bytes())?;
                continue;
            };
            let mut body = vec![0; length.parse().unwrap()];
            connection.read_exact(&mut body)?;
            let request = Request::new(head, serde_json::from_slice(&body)?);
            let streams = request.body["stream"] == true;
            let (reply, number) = self.take(request);
            let _ = reply.gate.as_ref().map(|gate| gate.recv());
            match &reply.raw {
                Some(raw) => return raw(&mut **connection.get_mut()),
                None => connection.get_mut().write_all(completion(&reply, number, streams).as_bytes())?,
            }
        }
    }

    fn take(&self, request: Request) -> (Reply, usize) {
        let mut script = self.script();
        let reply =
            script.answerers.get_mut(&request.key).map_or_else(|| say("finished"), |answerer| answerer(&request));
        script.count += 1;
        if !script.forgets {
            script.requests.push(request);
        }
        self.script.1.notify_all();
        (reply, script.count)
    }
}

fn completion(reply: &Reply, number: usize, streams: bool) -> String {
    let calls = reply.calls.iter().enumerate().map(|(index, (name, arguments))| {
        json!({ "index": index, "id": format!("call_{number:05}_{index}"), "function": { "name": name, "arguments": arguments } })
    });
    let message = json!({ "role": "assistant", "content": reply.text, "tool_calls": calls.collect::<Vec<_>>() });
    let reason = reply.finish.unwrap_or(if reply.calls.is_empty() { "stop" } else { "tool_calls" });
    let usage = json!({ "prompt_tokens": 100, "completion_tokens": 10 });
    if streams {
        let events = [delta(message), finish(reason), json!({ "choices": [], "usage": usage }), json!("[DONE]")];
        return response(200, "", "text/event-stream", &frames(events));
    }
    response(
        200,
        "",
        "application/json",
        &json!({ "choices": [{ "message": message, "finish_reason": reason }], "usage": usage }).to_string(),
    )
}
