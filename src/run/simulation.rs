//! Runs seeded random blueprints against a seeded model, and crashes each tree of runs around every frame.
//!
//! The state machine is the real one, and every frame goes through its stored form. Only the
//! clock, the model, the tools and the host, which runs one child at a time, are stand-ins.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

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
             available_tools = ['@builtin', 'fan_out', 'spawn_agent']\n{}\n[stages.s{stage}.transitions]\n\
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

    fn new_run_id(&self, _: &str) -> String {
        format!("run-{:08}", self.now())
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
    let salt = u64::from(crc32fast::hash(state.start.task.as_bytes()));
    let mut random = Rng::with_seed((seed << 40 | point) ^ salt << 24);
    let turn = format!("{salt:08x}.{}", state.turns);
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
            6 if index == 1 => ("spawn_agent", json!({ "blueprint": "kid", "task": turn, "wait": true })),
            8 => {
                let items = ["x", "y", "z"].map(|item| json!({ "id": format!("{turn}{item}") }));
                ("fan_out", json!({ "agent": "kid", "items": items, "max_workers": 2 }))
            }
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
        (5, Phase::Working) => reply.turn.calls = vec![call((0, 8))],
        (6..22, Phase::Working) => {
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
    /// Of the root, and of any child.
    kinds: &'a [(Start, Plan); 2],
    machine: Machine,
    journals: BTreeMap<String, Vec<String>>,
    frames: usize,
}

const ROOT: &str = "root";

impl Simulation<'_> {
    fn frames(&self, id: &str) -> impl Iterator<Item = (Millis, Vec<Record>)> {
        self.journals.get(id).into_iter().flatten().map(|frame| serde_json::from_str(frame).unwrap())
    }

    fn reload(&self, id: &str) -> State {
        let mut state = State::default();
        self.frames(id).for_each(|(at, records)| records.iter().for_each(|record| state.apply(record, at)));
        state
    }

    /// One run in one process, which starts it if it does not exist. It gives the final state, unless it crashes first.
    fn process(&mut self, id: &str, task: &str, crash: Option<Crash>) -> Option<State> {
        let (mut state, (start, plan)) = (self.reload(id), &self.kinds[usize::from(id != ROOT)]);
        let mut is_new = true;
        while !state.stop.as_ref().is_some_and(Stop::is_final) {
            let mut outside = None;
            let outcome = match if is_new { Step::Stopped } else { next(&state, plan) } {
                Step::Infer(request) => {
                    assert_well_formed(&request);
                    let message = Message { text: "hurry".into(), region: None, id: Some("only".into()) };
                    outside = (state.turns == 2 && state.message_ids.is_empty()).then_some(Record::Messaged(message));
                    Outcome::Inferred(Inference {
                        result: reply(self.seed, &state, &request),
                        elapsed: Duration::ZERO,
                        estimate: 0,
                    })
                }
                Step::Admit => Outcome::Admitted,
                Step::Deliver => Outcome::Delivering,
                Step::Run(job) => Outcome::Ran(self.machine.run(job)),
                Step::Delegate(Delegation::Spawn { child, .. }) => Outcome::Delegated(ToolOutput::ok(
                    self.process(&child.run_id, &child.task, crash)?.answer().unwrap_or_default(),
                )),
                Step::Supervise(mut workers) => {
                    assert!(workers.len() <= 2);
                    let ChildSpec { run_id, task, .. } = workers.pop().unwrap();
                    let result = self.process(&run_id, &task, crash)?.answer().ok_or("it failed".to_owned());
                    Outcome::WorkersEnded(vec![WorkerEnd { run_id, result, exists: true, sources: Vec::new() }])
                }
                Step::Stopped => {
                    let answer =
                        |open: &Interaction| open.accept(Answer::Choice(0)).unwrap_or(Answer::Text("go on".into()));
                    outside = state.open_interaction().map(answer).map(Record::Answered);
                    Outcome::Resumed(Terms::default())
                }
                step => panic!("{step:?} is not expected"),
            };
            is_new = false;
            let decision = if !self.journals.contains_key(id) {
                let start = Start { run_id: id.into(), task: task.into(), ..start.clone() };
                let mut first = begin(&mut state, plan, &self.machine, start, Terms::default());
                let seed = Seeded { region: "task".into(), text: task.into(), origin: Origin::Own };
                first.append(decide(&mut state, plan, &self.machine, Outcome::Seeded(vec![seed])));
                first
            } else if let Some(record) = outside {
                note(&mut state, None, self.machine.now(), [record])
            } else {
                decide(&mut state, plan, &self.machine, outcome)
            };
            let frame = self.frames;
            assert!(frame < 5000, "the run does not end");
            if crash == Some(Crash::Before(frame)) {
                return None;
            }
            self.journals
                .entry(id.into())
                .or_default()
                .push(serde_json::to_string(&(decision.at, decision.records)).unwrap());
            self.frames += 1;
            if crash == Some(Crash::After(frame)) {
                return None;
            }
        }
        Some(state)
    }

    /// All that must not depend on a crash, of a run and those below it.
    fn facts(&self, id: &str) -> Vec<String> {
        let (state, records) = (self.reload(id), self.frames(id).flat_map(|(_, records)| records));
        let path: Vec<usize> = records
            .filter_map(|record| if let Record::Entered { stage } = record { Some(stage) } else { None })
            .collect();
        let answer = state.output.as_ref().map(|output| &output.content);
        let own = format!(
            "{:?}",
            (path, &state.stop, answer, state.turns, state.tool_calls, state.totals, &state.flags, state.inbox.len())
        );
        [own].into_iter().chain(state.children.iter().flat_map(|child| self.facts(child))).collect()
    }
}

#[test]
fn a_crash_around_any_frame_changes_nothing() {
    let (mut completed, mut crashes, mut children) = (0, 0, 0);
    let thorough = std::env::var("LEV_SIMULATION_SEEDS").ok().map(|seeds| seeds.parse().unwrap());
    let seeds = thorough.unwrap_or(16);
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
        let start = Start {
            stages: stages.collect(),
            models: vec![model("a"), model("b")],
            max_child_depth: 1,
            ..Start::default()
        };
        let blueprint = Arc::new(Blueprint::parse(&blueprint(&mut Rng::with_seed(seed))).unwrap());
        let kinds = [start.clone(), Start { entry: STAGES - 2, ancestors: vec![ROOT.into()], ..start }].map(|start| {
            let plan = Plan::new(blueprint.clone(), &start, &Terms::default(), &Config::parse("", &|_| None).unwrap());
            (start, plan.unwrap())
        });
        let simulation =
            || Simulation { seed, kinds: &kinds, machine: Machine::default(), journals: BTreeMap::new(), frames: 0 };

        let mut whole = simulation();
        let end = whole.process(ROOT, "work", None).unwrap();
        let context = |state: &State| serde_json::to_string(&ContextView::of(state)).unwrap();
        assert_eq!(context(&whole.reload(ROOT)), context(&end), "seed {seed}");
        completed += usize::from(end.stop == Some(Stop::Complete));
        children += end.children.len();
        let facts = whole.facts(ROOT);

        // Every frame of a small tree, and a spread of those of a large one.
        let stride = if thorough.is_some() { 1 } else { (whole.frames * whole.frames).div_ceil(3000) };
        for crash in (0..whole.frames).step_by(stride).flat_map(|frame| [Crash::Before(frame), Crash::After(frame)]) {
            let mut crashed = simulation();
            assert!(crashed.process(ROOT, "work", Some(crash)).is_none());
            crashed.process(ROOT, "work", None).unwrap();
            assert_eq!((&crashed.facts(ROOT), crashed.journals.len()), (&facts, facts.len()), "seed {seed}, {crash:?}");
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
    assert!(children * 2 > seeds as usize, "{children} children");
}
