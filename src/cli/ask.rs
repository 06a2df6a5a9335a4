//! Shows a run's request to a person, and reads the answer from the terminal.

use std::io::IsTerminal;
use std::sync::OnceLock;

use crossbeam_channel::Receiver;

use super::out;
use crate::run::{Answer, Interaction, InteractionKind, Scope};
use crate::text;

/// The request as a person reads it. A call's arguments are shown whole: they are what gets approved.
pub fn describe(request: &Interaction) -> String {
    let indented = |text: &str| text.lines().map(|line| format!("\n    {line}")).collect::<String>();
    let mut shown = format!("  {}", request.prompt.replace('\n', "\n  "));
    shown.extend(request.body.as_deref().map(indented));
    for (name, value) in request.tool_arguments.iter().filter_map(|arguments| arguments.as_object()).flatten() {
        shown += &indented(&format!(
            "{name}: {}",
            value.as_str().map_or_else(|| value.to_string(), |text| text.replace('\n', "\n  "))
        ));
    }
    // What has scrolled away must not be approved unseen.
    if let Some(arguments) = request.tool_arguments.as_ref().filter(|_| shown.lines().count() > 12 || shown.len() > 800)
    {
        let main = arguments["command"].as_str().or(arguments["path"].as_str()).unwrap_or_default();
        shown += &format!(
            "\n  {} It is shown whole above, in {} bytes: {}",
            request.prompt,
            shown.len(),
            text::one_line(main, 200)
        );
    }
    if request.kind == InteractionKind::MultipleChoice {
        shown.extend(request.options.iter().enumerate().map(|(index, option)| format!("\n    [{index}] {option}")));
    }
    shown
}

/// Whether a person can be asked here. A background job that read its terminal would be suspended.
pub fn has_terminal() -> bool {
    let is_in_background =
        rustix::termios::tcgetpgrp(std::io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp());
    std::io::stdin().is_terminal() && std::io::stderr().is_terminal() && !is_in_background
}

/// Lines from stdin, which is first touched here. The channel ends when stdin does.
pub fn typed_lines() -> Receiver<String> {
    static LINES: OnceLock<Receiver<String>> = OnceLock::new();
    let listen = || {
        let (sender, lines) = crossbeam_channel::unbounded();
        let read = move || std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line));
        drop(std::thread::Builder::new().name("stdin".into()).spawn(read));
        lines
    };
    LINES.get_or_init(listen).clone()
}

pub fn confirm(question: &str) -> bool {
    out::draw(&format!("{} [y/N] ", text::printable(question)));
    let mut line = String::new();
    std::io::stdin().read_line(&mut line).is_ok() && matches!(line.trim().to_lowercase().as_str(), "y" | "yes")
}

pub struct Dialogue {
    pub request: Interaction,
    /// The lines of an edited text so far.
    lines: Vec<String>,
}

impl Dialogue {
    pub fn open(request: Interaction) -> Self {
        // What was typed before the question was shown is no answer to it.
        let _ = rustix::termios::tcflush(std::io::stdin(), rustix::termios::QueueSelector::IFlush);
        typed_lines().try_iter().for_each(drop);
        out::note(&describe(&request));
        let dialogue = Self { request, lines: Vec::new() };
        dialogue.invite();
        dialogue
    }

    fn invite(&self) {
        out::draw(match self.request.kind {
            InteractionKind::ToolApproval => {
                "  [y] once  [s] for this stage  [r] for this run  [n] no, with any reason after it > "
            }
            InteractionKind::Confirm => "  [y] yes  [n] no > ",
            InteractionKind::MultipleChoice => "  number > ",
            InteractionKind::FreeText => "  > ",
            InteractionKind::EditText => {
                "  Type the new text and end it with a line holding only a dot. Just the dot keeps it.\n"
            }
        });
    }

    /// The answer, once `line` completes one.
    pub fn hear(&mut self, line: &str) -> Option<Answer> {
        let (word, rest) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
        let answer = match (self.request.kind, word.to_lowercase().as_str()) {
            (InteractionKind::FreeText, _) => Some(Answer::Text(line.to_owned())),
            (InteractionKind::EditText, _) if line == "." => Some(Answer::Text(self.lines.join("\n"))),
            (InteractionKind::EditText, _) => {
                self.lines.push(line.to_owned());
                return None;
            }
            (InteractionKind::MultipleChoice, number) => number.parse().ok().map(Answer::Choice),
            (_, "n" | "no") => {
                Some(Answer::Deny { feedback: Some(rest.trim().to_owned()).filter(|reason| !reason.is_empty()) })
            }
            _ if !rest.is_empty() => None,
            (_, "y" | "yes") => Some(Answer::Approve(Scope::Once)),
            (InteractionKind::ToolApproval, "s") => Some(Answer::Approve(Scope::Stage)),
            (InteractionKind::ToolApproval, "r") => Some(Answer::Approve(Scope::Run)),
            _ => None,
        };
        let answer = answer.and_then(|answer| self.request.accept(answer).ok());
        if answer.is_none() {
            self.invite();
        }
        answer
    }
}
