//! Runs seeded random blueprints against a seeded model, and crashes each run around every frame.
//!
//! The state machine is the real one, and every frame goes through its stored form. Only the
//! clock, the model and the tools are stand-ins.

use std::cell::{Cell, RefCell};

use fastrand::Rng;
use serde_json::{Value, json};

use super::view::ContextView;
use super::*;
use crate::blueprint::Blueprint;
use crate::config::Config;
use crate::context::{Role, ToolCall, Turn};
use crate::model::{Cause, Finish, Model, Usage};

const STAGES: usize = 4;

fn blueprint(random: &mut Rng) -> String {
    let mut pick = |options: &[&'static str]| options[random.usize(..options.len())];
    let mut toml = format!(
        "[agent]\n[repetition_detection]\n[context.regions]\ntask = {{ kind = 'pinned' }}\ntodo = {{ kind = 'checklist' }}\n\
         notes = {{ kind = '{}', max_tokens = 60, required = {} }}\n\
         conversation = {{ kind = 'sliding_window', max_items = 8, max_tokens = 400 {} }}\n",
        pick(&["pinned", "temporary", "compacting"]),
        pick(&["true", "false"]),
        pick(&["", ", strategy = 'per_item'", ", strategy = 'compact', compact_count = 3"]),
    );
    for stage in 0..STAGES - 1 {
        toml += &format!(
            "[stages.s{stage}]\nmodel.models = ['a', 'b']\nmax_iterations = 5\nmax_revisits = 1\n\
             available_tools = ['@builtin']\n{}\n[stages.s{stage}.transitions]\n\
             s{} = {{ transform = '{}', gate = {{ max_attempts = 1, {} }} }}\n",
            pick(&[
                "",
                "mode = 'interactive'",
                "mode = 'interactive_points'\ninteraction_points = [{ style = 'confirm' }]"
            ]),
            stage + 1,
            pick(&["direct", "clear", "compact"]),
            pick(&[
                "require_modifications = true",
                "require_no_open_items = 'todo'",
                "require_region_updated = 'notes'"
            ]),
        );
        toml += &format!("s{} = {{ {} }}\n", stage.saturating_sub(1), pick(&["", "condition = 'error'"]));
        if stage + 2 < STAGES {
            let escape = pick(&["'dead_end'", "'error'", "'max_iterations'", "'stuck', stuck_after_tool_calls = 4"]);
            toml += &format!("s{} = {{ condition = {escape} }}\n", STAGES - 1);
        }
    }
    toml + &format!(
        "[stages.s{}]\nmodel.models = ['a', 'b']\nmode = 'output'\nmax_iterations = 5\ntransitions = {{}}\n",
        STAGES - 1
    )
}

/// The machine that outlives a crash.
#[derive(Default)]
struct Machine {
    clock: Cell<Millis>,
    /// What has been appended to the one file.
    file: RefCell<Vec<String>>,
    commands: RefCell<Vec<String>>,
}

impl Env for Machine {
    fn now(&self) -> Millis {
        self.clock.replace(self.clock.get() + 1)
    }

    fn workdir_exists(&self) -> bool {
        true
    }

    fn is_readable(&self, _: &str) -> bool {
        true
    }

    fn stamp(&self, _: &str) -> Stamp {
        Stamp { size: self.file.borrow().len() as u64, ..Stamp::default() }
    }
}

impl Machine {
    fn run(&self, job: Job) -> ToolOutput {
        match job.effect {
            Effect::WriteFile { .. } if job.begun_at.is_some_and(|before| before != self.stamp("")) => {}
            Effect::WriteFile { content, .. } => self.file.borrow_mut().push(content),
            Effect::Shell { command } => self.commands.borrow_mut().push(command),
            _ => return ToolOutput::ok("words ".repeat(60)),
        }
        // As long as the result of an interrupted call, so that windows fill alike.
        ToolOutput::ok("x".repeat(ToolOutput::interrupted().text.len()))
    }
}

/// The same point of the same run always gets the same reply.
fn reply(seed: u64, state: &State, request: &Request) -> Result<Reply, Failure> {
    let visits: usize = state.stages.iter().map(|stage| stage.visit_count).sum();
    let point = (state.totals.completion_tokens << 16) + (visits << 4) as u64 + state.model_index() as u64;
    let mut random = Rng::with_seed(seed << 40 | point);
    let turn = state.turns;
    let call = |(index, kind): (usize, usize)| {
        let (name, arguments) = match kind {
            _ if state.visit.stage == STAGES - 1 => {
                ("submit_output", json!({ "content": format!("answer after {turn} turns") }))
            }
            0 => ("shell", json!({ "command": format!("deploy {turn}.{index}") })),
            1 => ("write_file", json!({ "path": "f", "append": true, "content": format!("{turn}.{index}") })),
            2 => ("context_append", json!({ "region": "notes", "content": "note ".repeat(15) })),
            3 => ("todo_add", json!({ "region": "todo", "item": "x" })),
            4 => ("ask_user_confirm", json!({ "prompt": "sure?" })),
            5 => ("no_such_tool", Value::Null),
            _ => ("read_file", json!({ "path": "f" })),
        };
        ToolCall::new(String::new(), name.to_owned(), &arguments.to_string())
    };
    let mut reply = Reply { usage: Usage { completion: 1, estimated: true, ..Usage::default() }, ..Reply::default() };
    match (random.usize(..30), &state.phase) {
        (0, _) => return Err(Failure::new(Cause::Rejected, "rejected")),
        (1 | 2, _) if request.model.id == "a" => return Err(Failure::new(Cause::ServerError, "down")),
        (3, _) => {}
        (4, _) => (reply.text, reply.finish) = ("cut".to_owned(), Finish::CutOff),
        (5..22, Phase::Working) => {
            reply.turn = Turn {
                calls: (0..random.usize(1..4)).map(|_| random.usize(..8)).enumerate().map(call).collect(),
                echo: None,
            }
        }
        _ => reply.text = format!("s{}", random.usize(..STAGES)),
    }
    Ok(reply)
}

fn assert_well_formed(request: &Request) {
    let messages = &request.prompt.messages;
    let asked: Vec<&str> = messages.iter().flat_map(|message| message.calls()).map(|call| call.id.as_str()).collect();
    let answered = messages.iter().filter_map(|message| match &message.role {
        Role::Result { call_id, .. } => Some(call_id.as_str()),
        _ => None,
    });
    assert_eq!(asked, answered.collect::<Vec<_>>());
    assert!(
        [messages.first(), messages.last()]
            .iter()
            .all(|end| end.is_some_and(|end| !matches!(end.role, Role::Assistant(_))))
    );
}

/// Where a process dies: as it is about to store this frame, or just after it has.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Crash {
    Before(usize),
    After(usize),
}

struct Simulation<'a> {
    seed: u64,
    start: &'a Start,
    plan: &'a Plan,
    machine: Machine,
    journal: Vec<String>,
}

impl Simulation<'_> {
    fn reload(&self) -> State {
        let mut state = State::default();
        for frame in &self.journal {
            let (at, records): (Millis, Vec<Record>) = serde_json::from_str(frame).unwrap();
            records.iter().for_each(|record| state.apply(record, at));
        }
        state
    }

    /// One process. It gives the final state, unless it crashes first.
    fn process(&mut self, crash: Option<Crash>) -> Option<State> {
        let mut state = self.reload();
        let mut is_new = true;
        while !state.stop.as_ref().is_some_and(Stop::is_final) {
            let outcome = match if is_new { Step::Stopped } else { next(&state, self.plan) } {
                Step::Infer(request) => {
                    assert_well_formed(&request);
                    Outcome::Inferred(Inference {
                        result: reply(self.seed, &state, &request),
                        elapsed: Duration::ZERO,
                        estimate: 0,
                    })
                }
                Step::Run(job) => Outcome::Ran(self.machine.run(job)),
                Step::Stopped => Outcome::Resumed(Terms::default()),
                step => panic!("{step:?} is not expected"),
            };
            is_new = false;
            let decision = if self.journal.is_empty() {
                let mut first = begin(&mut state, self.plan, &self.machine, self.start.clone(), Terms::default());
                first.append(decide(
                    &mut state,
                    self.plan,
                    &self.machine,
                    Outcome::Seeded(vec![("task".into(), "work".into())]),
                ));
                first
            } else if let Some(open) = state.open_interaction() {
                let answer = open.accept(Answer::Choice(0)).unwrap_or(Answer::Text("go on".into()));
                note(&mut state, None, self.machine.now(), [Record::Answered(answer)])
            } else {
                decide(&mut state, self.plan, &self.machine, outcome)
            };
            let frame = self.journal.len();
            assert!(frame < 2000, "the run does not end");
            if crash == Some(Crash::Before(frame)) {
                return None;
            }
            self.journal.push(serde_json::to_string(&(decision.at, decision.records)).unwrap());
            if crash == Some(Crash::After(frame)) {
                return None;
            }
        }
        Some(state)
    }

    fn path(&self) -> Vec<usize> {
        let records =
            self.journal.iter().flat_map(|frame| serde_json::from_str::<(Millis, Vec<Record>)>(frame).unwrap().1);
        records.filter_map(|record| if let Record::Entered { stage } = record { Some(stage) } else { None }).collect()
    }
}

#[test]
fn a_crash_around_any_frame_changes_nothing() {
    let (mut completed, mut crashes) = (0, 0);
    let seeds = std::env::var("LEV_SIMULATION_SEEDS").map_or(16, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let model = |id: &str| Model {
            provider: "p".into(),
            id: id.into(),
            window: 100_000,
            max_output: 1000,
            price: None,
            takes_temperature: true,
            takes_tools: true,
            takes_system_prompt: true,
            streams: true,
        };
        let stages = (0..STAGES).map(|stage| StageStart {
            name: format!("s{stage}"),
            models: vec![0, 1],
            accepts_messages: true,
        });
        let start = Start { stages: stages.collect(), models: vec![model("a"), model("b")], ..Start::default() };
        let blueprint = Blueprint::parse(&blueprint(&mut Rng::with_seed(seed))).unwrap();
        let plan = Plan::new(blueprint, &start, &Terms::default(), &Config::parse("", &|_| None).unwrap()).unwrap();
        let simulation =
            || Simulation { seed, start: &start, plan: &plan, machine: Machine::default(), journal: Vec::new() };
        let facts = |simulation: &Simulation, state: &State| {
            let answer = state.output.as_ref().map(|output| output.content.clone());
            (
                simulation.path(),
                state.stop.clone(),
                answer,
                state.turns,
                state.tool_calls,
                state.totals,
                state.flags.clone(),
            )
        };

        let mut whole = simulation();
        let end = whole.process(None).unwrap();
        let context = |state: &State| serde_json::to_string(&ContextView::of(state)).unwrap();
        assert_eq!(context(&whole.reload()), context(&end), "seed {seed}");
        completed += usize::from(end.stop == Some(Stop::Complete));

        for crash in (0..whole.journal.len()).flat_map(|frame| [Crash::Before(frame), Crash::After(frame)]) {
            let mut crashed = simulation();
            assert!(crashed.process(Some(crash)).is_none());
            let resumed = crashed.process(None).unwrap();
            assert_eq!(facts(&crashed, &resumed), facts(&whole, &end), "seed {seed}, {crash:?}");
            assert_eq!(crashed.machine.file, whole.machine.file, "seed {seed}, {crash:?}");
            // A command that was recorded and not yet begun is never run, since nobody can know that.
            let (mut ran, meant) =
                (crashed.machine.commands.take().into_iter().peekable(), whole.machine.commands.borrow());
            let missed = meant.iter().filter(|command| ran.next_if_eq(*command).is_none()).count();
            assert!(
                ran.next().is_none() && missed <= usize::from(matches!(crash, Crash::After(_))),
                "seed {seed}, {crash:?}"
            );
            crashes += 1;
        }
    }
    assert!(completed * 3 > seeds as usize && crashes > 40 * seeds, "{completed} runs completed, {crashes} crashes");
}
