//! Shows a run's request to a person, and reads the answer from the terminal.

use std::sync::OnceLock;

use crossbeam_channel::Receiver;

use super::out;
use crate::run::{Answer, Interaction, InteractionKind, Scope};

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
    if request.kind == InteractionKind::MultipleChoice {
        shown.extend(request.options.iter().enumerate().map(|(index, option)| format!("\n    [{index}] {option}")));
    }
    shown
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

pub struct Dialogue<'a> {
    request: &'a Interaction,
    /// The lines of an edited text so far.
    lines: Vec<String>,
}

impl<'a> Dialogue<'a> {
    pub fn open(request: &'a Interaction) -> Self {
        // What was typed before the question was shown is no answer to it.
        let _ = rustix::termios::tcflush(std::io::stdin(), rustix::termios::QueueSelector::IFlush);
        typed_lines().try_iter().for_each(drop);
        out::note(&describe(request));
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
