//! Everything that asks a person: approvals, the model's questions, a stage's opening input and its checkpoints.
//!
//! Asking stops the run. The code that asked is entered again on resume, and then finds the answer.

use super::Draft;
use crate::blueprint::{Mode, Point, PointStyle};
use crate::context::{Entry, Role, ToolCall};
use crate::run::interaction::BodyFormat;
use crate::run::interaction::same_answer;
use crate::run::record::*;
use crate::run::{Answer, Interaction, InteractionKind, Scope, ToolOutput};
use crate::text;
use crate::toolset::{Question, Tool};

const NOBODY: &str = "Nobody is there to answer";

impl Draft<'_> {
    /// The answer, or `None` if the run has stopped to wait for it.
    fn consult(&mut self, label: &str, interaction: Interaction) -> Option<Answer> {
        if self.state.question.is_none() {
            let id = format!("{}-{label}-{}", self.state.id(), self.state.questions_asked + 1);
            let stage_name = if interaction.stage_name.is_empty() {
                self.stage().name.clone()
            } else {
                interaction.stage_name.clone()
            };
            self.record(Record::Asked(Box::new(Interaction { id, stage_name, ..interaction })));
        }
        if let Some(open) = self.state.open_interaction().filter(|_| self.state.terms.refuse_questions) {
            self.log(format!("refused, as nobody is there to ask: {}", text::one_line(&open.prompt, 200)));
            self.record(Record::Answered(Answer::Absent));
        }
        let answer = self.state.question.as_ref()?.answer.clone();
        self.record(if answer.is_some() { Record::Settled } else { Record::Stopped(Stop::NeedsPerson) });
        answer
    }

    /// `key` is what an approval for the stage or the run is remembered under.
    pub(super) fn seek_approval(&mut self, tool: Tool, call: &ToolCall, key: String) -> Option<Result<(), ToolOutput>> {
        let interaction = Interaction {
            tool_name: Some(call.name.clone()),
            tool_arguments: Some(call.parsed_arguments()),
            ..Interaction::new(InteractionKind::ToolApproval, format!("Allow {tool}?"))
        };
        let why = match self.consult("approve", interaction)? {
            Answer::Approve(scope) => {
                self.record(Record::ToolApproved);
                if scope != Scope::Once {
                    self.note(Note::Granted { key, whole_run: scope == Scope::Run });
                }
                return Some(Ok(()));
            }
            Answer::Absent => format!("`{tool}` needs approval. {NOBODY}, so it was not run."),
            Answer::Deny { feedback: Some(feedback) } => format!("The user refused this call: {feedback}"),
            _ => "The user refused this call.".to_owned(),
        };
        Some(Err(ToolOutput::refused("denied", why)))
    }

    pub(super) fn question(&mut self, question: Question) -> Option<ToolOutput> {
        use InteractionKind::{Confirm, EditText, FreeText, MultipleChoice};
        let interaction = match &question {
            Question::AskUserChoice { options, .. } if options.len() < 2 => {
                return Some(ToolOutput::error("Give at least two options."));
            }
            Question::AskUserChoice { prompt, options } => {
                Interaction { options: options.clone(), ..Interaction::new(MultipleChoice, prompt) }
            }
            Question::AskUserText { prompt } => Interaction::new(FreeText, prompt),
            Question::AskUserConfirm { prompt } => Interaction::new(Confirm, prompt),
            Question::PresentForReview { title, markdown } => Interaction {
                required: false,
                ..Interaction::new(FreeText, title).showing(markdown, BodyFormat::Markdown)
            },
            Question::EditDocument { content, prompt } => {
                Interaction::new(EditText, prompt.as_deref().unwrap_or("Edit this text."))
                    .showing(content, BodyFormat::Plain)
            }
        };
        let said = match (self.consult("ask", interaction)?, question) {
            (Answer::Absent, _) => {
                return Some(ToolOutput::refused("denied", format!("{NOBODY}. Go on without an answer.")));
            }
            (Answer::Approve(_), _) => "User answered: Yes".to_owned(),
            (Answer::Deny { feedback }, Question::AskUserConfirm { .. }) => {
                "User answered: No".to_owned() + &feedback.map_or(String::new(), |feedback| format!("\n{feedback}"))
            }
            (Answer::Deny { feedback }, _) => {
                return Some(ToolOutput::refused(
                    "denied",
                    format!("The user declined to answer. {}", feedback.unwrap_or_default()),
                ));
            }
            (Answer::Text(text), question) if !text.trim().is_empty() => match question {
                Question::AskUserChoice { .. } => format!("User chose: {text}"),
                Question::PresentForReview { .. } => format!("User feedback: {text}"),
                _ => text,
            },
            (_, Question::EditDocument { content, .. }) => format!("[unchanged]\n{content}"),
            (_, Question::PresentForReview { .. }) => "The user has seen it and left no feedback.".to_owned(),
            _ => "The user's answer was blank.".to_owned(),
        };
        Some(ToolOutput::ok(said))
    }

    /// An interactive stage hears from the user before its first call.
    pub(super) fn open_stage(&mut self) {
        if self.stage().mode() == Mode::Interactive && (!self.state.terms.yolo || self.state.question.is_some()) {
            self.wait_for(Phase::Opening);
            let prompt = format!("Stage `{}` waits for your input.", self.stage().name);
            match self.consult(
                "input",
                Interaction { required: false, ..Interaction::new(InteractionKind::FreeText, prompt) },
            ) {
                Some(Answer::Text(input)) if !input.trim().is_empty() => self.converse(Entry::new(Role::User, &input)),
                Some(_) => {}
                None => return,
            }
        }
        self.prepare_turn();
    }

    /// Goes through the stage's checkpoints, and on to the next stage once all have passed.
    pub(super) fn review(&mut self, mut editing: bool) {
        while let Some(point) = self.stage().points.get(self.state.visit.points_passed) {
            let said = self.state.visit.document.as_ref().map(|document| document.decode().into_owned());
            if let Some((name, said)) =
                point.document_region.as_ref().zip(said.as_ref()).filter(|_| self.state.question.is_none())
            {
                self.edit(name, |region| region.rewrite_cut(said));
                self.touch(name);
            }
            // A stage that said nothing may have written the document to its region itself.
            let written =
                point.document_region.iter().filter_map(|name| self.region(name)).flat_map(|region| region.entries());
            let document =
                said.unwrap_or_else(|| written.map(|entry| entry.text.decode()).collect::<Vec<_>>().join("\n\n"));
            if self.state.terms.yolo && !point.holds_unattended && self.state.question.is_none() {
                self.note(Note::PointPassed);
                continue;
            }
            self.wait_for(Phase::Reviewing { editing });
            let label: String =
                point.name.chars().map(|c| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' }).collect();
            let Some(answer) = self.consult(&format!("point-{label}"), checkpoint(point, &document, editing)) else {
                return;
            };
            if std::mem::take(&mut editing) {
                if let Answer::Text(edit) = answer
                    && !edit.trim().is_empty()
                {
                    self.converse(Entry::new(
                        Role::User,
                        &format!("[{}] The user edited the text to:\n{edit}", point.name),
                    ));
                    self.note(Note::Revised(edit));
                }
                continue;
            }
            let said = match answer {
                Answer::Text(said) => said,
                Answer::Approve(_) => "Yes".to_owned(),
                Answer::Deny { feedback } if directive(point, "No").is_some() => {
                    feedback.into_iter().for_each(|feedback| self.converse(Entry::new(Role::User, &feedback)));
                    "No".to_owned()
                }
                Answer::Absent if !self.state.terms.refuse_questions => {
                    return self.stop(Stop::Failed(format!(
                        "checkpoint `{}` needs a person, and nobody answered",
                        point.name
                    )));
                }
                _ => return self.stop(Stop::Cancelled(format!("checkpoint `{}` was refused", point.name))),
            };
            if point.abort_options.iter().any(|option| same_answer(option, &said)) {
                return self.stop(Stop::Cancelled(format!("checkpoint `{}` was answered with `{said}`", point.name)));
            }
            if said.trim().is_empty() && point.holds_unattended {
                return self
                    .stop(Stop::Failed(format!("checkpoint `{}` needs an answer, and got a blank one", point.name)));
            }
            editing = point.edit_options.iter().any(|option| same_answer(option, &said));
            if !editing && !said.trim().is_empty() {
                self.converse(Entry::new(Role::User, &format!("[{}] {said}", point.name)));
            }
            match directive(point, &said) {
                _ if editing => {}
                Some(directive) => {
                    self.note(Note::Redirected);
                    return self.remind(directive);
                }
                None => self.note(Note::PointPassed),
            }
        }
        self.choose_next();
    }
}

fn checkpoint(point: &Point, document: &str, editing: bool) -> Interaction {
    let interaction = match point.style {
        _ if editing => Interaction::new(InteractionKind::EditText, &point.prompt),
        PointStyle::FreeText => {
            Interaction { required: point.required, ..Interaction::new(InteractionKind::FreeText, &point.prompt) }
        }
        PointStyle::Confirm => Interaction::new(InteractionKind::Confirm, &point.prompt),
        PointStyle::MultipleChoice => Interaction {
            options: point.options.clone(),
            only_options: !point.options.is_empty(),
            ..Interaction::new(InteractionKind::MultipleChoice, &point.prompt)
        },
    };
    Interaction { stage_name: point.name.clone(), ..interaction.showing(document, BodyFormat::Markdown) }
}

fn directive<'a>(point: &'a Point, said: &str) -> Option<&'a String> {
    point.directives.iter().find(|(answer, _)| same_answer(answer, said)).map(|(_, directive)| directive)
}
