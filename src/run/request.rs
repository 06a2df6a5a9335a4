//! Builds the model calls of a run, and measures them against the window.

use std::sync::Arc;

use super::{Plan, State, Summary};
use crate::blueprint::{Compaction, Condition, OutputCap};
use crate::context::prompt::{self, Prompt};
use crate::model::{Request, ToolUse};
use crate::text;
use crate::toolset::ToolDef;

const TEMPERATURE: f64 = 0.7;
const ROUTING_TOKENS: usize = 256;

const SUMMARISE: &str = "You compress part of an agent's working memory. Write a summary that the agent can continue from \
without the original. Keep decisions, findings, open questions, and exact names, paths, numbers and errors. Leave out \
what no longer matters. Reply with the summary alone.";

/// The current model's window, and how full the next prompt makes it.
#[derive(Clone, Copy)]
pub(super) struct Window {
    pub size: usize,
    /// As the provider would count it.
    pub spent: usize,
    /// As we do.
    estimate: usize,
    /// Our count of the latest prompt, and what the provider counted on top. That surplus is taken to
    /// shrink with the prompt but not to grow with it: on a short prompt it is mostly fixed overhead.
    measured: (usize, usize),
}

impl Window {
    pub fn of(state: &State, plan: &Plan) -> Self {
        let tools: usize = plan.stages[state.visit.stage].definitions.iter().map(ToolDef::tokens).sum();
        let estimate = state.context.visible_tokens() + tools;
        let (then, reported) = state.calibration;
        let known = plan.model(state).window;
        let size = state.windows.get(&state.model_index()).map_or(known, |learned| known.min(*learned));
        let window = Self { size, spent: 0, estimate, measured: (then.max(1), reported.saturating_sub(then)) };
        Self { spent: window.spent_without(0), ..window }
    }

    /// What would be spent with `removed` of our tokens gone.
    pub fn spent_without(self, removed: usize) -> usize {
        let (left, (then, surplus)) = (self.estimate.saturating_sub(removed), self.measured);
        left + (surplus as f64 * (left as f64 / then as f64).min(1.0)) as usize
    }

    /// How many of our tokens must go for at most `target` to be spent.
    pub fn excess_over(self, target: usize) -> usize {
        let (then, surplus) = self.measured;
        let in_proportion = (target as f64 * then as f64 / (then + surplus) as f64) as usize;
        self.estimate.saturating_sub(in_proportion.max(target.saturating_sub(surplus)))
    }

    /// What is left for a reply, less a margin for the estimate's error.
    pub fn reply_room(self) -> usize {
        self.size.saturating_sub(self.spent + self.spent / 16)
    }
}

/// The most that the stage's next reply may take.
pub(super) fn reply_limit(state: &State, plan: &Plan) -> usize {
    let (model, window) = (plan.model(state), Window::of(state, plan));
    let cap = match &plan.blueprint.stages[state.visit.stage].model.max_output {
        _ if state.visit.output_cap_raised => None,
        Some(OutputCap::Tokens(tokens)) => Some(*tokens),
        Some(OutputCap::Share(share, None)) => Some(share.of(window.size).min(model.max_output)),
        Some(OutputCap::Share(share, Some(name))) => {
            state.context.region(name).map(|region| share.of(region.spec.budget).min(model.max_output))
        }
        None => None,
    };
    cap.unwrap_or(model.max_output).min(window.reply_room()).max(1)
}

pub(super) fn for_stage(state: &State, plan: &Plan) -> Request {
    in_stage(state, plan, None)
}

/// The stage's own request, tools and all, with one more message: all but that is read from the cache.
pub(super) fn for_routing(state: &State, plan: &Plan, insistent: bool) -> Request {
    let mut request = in_stage(state, plan, Some(&routing_question(state, plan, insistent)));
    request.tool_use = if insistent { ToolUse::Forbidden } else { ToolUse::Unwanted };
    request.stream = false;
    request
        .parameters
        .retain(|name, _| !["response_format", "tool_choice", "stop", "stop_sequences"].contains(&name.as_str()));
    // Thinking needs its own temperature and room. So may a model that gave no answer the first time.
    if !request.parameters.contains_key("thinking") {
        request.temperature = request.temperature.map(|_| 0.0);
        request.max_output = request.max_output.min(if insistent { 16 * ROUTING_TOKENS } else { ROUTING_TOKENS });
    }
    request
}

pub(super) fn routing_question(state: &State, plan: &Plan, insistent: bool) -> String {
    let stage = &plan.blueprint.stages[state.visit.stage];
    let mut question =
        stage.transition_prompt.as_deref().map_or("This stage is over. Which comes next?", str::trim).to_owned();
    for edge in plan.open_edges(state, Condition::Normal) {
        question += &format!("\n- {}", edge.target);
        question.extend(edge.hint.iter().map(|hint| format!(": {hint}")));
    }
    question += if stage.allow_complete {
        "\nReply with one of these names, or DONE if the task is finished."
    } else {
        "\nReply with one of these names."
    };
    question
        + if insistent { " Your whole reply must be that one word." } else { " Write nothing else and call no tool." }
}

fn in_stage(state: &State, plan: &Plan, question: Option<&str>) -> Request {
    let (choice, planned) = (&plan.blueprint.stages[state.visit.stage].model, &plan.stages[state.visit.stage]);
    let model = plan.model(state).clone();
    let tools = if model.takes_tools { planned.definitions.clone() } else { Arc::default() };
    let mut prompt = Prompt::of(&state.context, planned.hint.filter(|_| !tools.is_empty()), question);
    if tools.is_empty() {
        prompt.spell_out_calls();
    }
    if !model.takes_system_prompt {
        prompt.fold_system_into_messages();
    }
    // Some models refuse a temperature beside either of these.
    let default_temperature =
        ["thinking", "top_p"].iter().all(|name| !choice.parameters.contains_key(*name)).then_some(TEMPERATURE);
    Request {
        prompt,
        tools,
        tool_use: ToolUse::Allowed,
        max_output: reply_limit(state, plan),
        temperature: choice.temperature.or(default_temperature).filter(|_| model.takes_temperature),
        parameters: choice.parameters.clone(),
        stream: plan.stream && model.streams,
        // Writing to the cache costs extra, and is wasted while every turn rewrites what comes before the messages.
        cache_messages: !(state.visit.churn > 0 && state.context.prefix_changed_since(state.seen)),
        timeout_secs: choice.timeout_secs,
        is_last_resort: state.visit.outages.len() + 1 >= state.start.stages[state.visit.stage].models.len(),
        model,
    }
}

pub(super) fn summariser(state: &State) -> usize {
    state.start.summariser.unwrap_or(state.model_index())
}

pub(super) fn for_summary(state: &State, plan: &Plan, summary: &Summary) -> Request {
    let settings = plan.blueprint.compaction.as_ref();
    let instructions =
        summary.instructions.as_deref().or(settings.and_then(|settings| settings.system_prompt.as_deref()));
    let entries = state
        .context
        .region(&summary.region)
        .into_iter()
        .flat_map(|region| region.entries().skip(summary.index).take(summary.count));
    let labelled = |entry: &crate::context::Entry| {
        entry.key.iter().map(|key| format!("[{key}]\n")).collect::<String>() + &prompt::transcribe(entry)
    };
    let source = entries.map(|entry| labelled(entry)).collect::<Vec<_>>().join("\n\n");
    let (max_output, temperature) = settings
        .map_or((Compaction::MAX_SUMMARY_TOKENS, Compaction::TEMPERATURE), |settings| {
            (settings.max_summary_tokens, settings.temperature)
        });
    let question = format!("Summarise this content of `{}`:\n\n{source}", summary.region);
    let model = plan.models[summariser(state)].clone();
    let room = model.window.saturating_sub(text::tokens(&question) * 17 / 16).max(ROUTING_TOKENS);
    Request::aside(model, instructions.unwrap_or(SUMMARISE), &question, max_output.min(room), temperature)
}
