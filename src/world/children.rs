//! Carries out what a run asks of other runs. A run reaches only itself and those below it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::held::Run;
use super::settings::Kit;
use super::spawn::{Descent, Prepared, SpawnSpec};
use super::steer::Manner;
use super::{Amendment, Shared};
use crate::blueprint::source::Source;
use crate::blueprint::{Blueprint, FILE_NAME, Mapping, TASK};
use crate::context::{Context, prompt};
use crate::error::{Error, Result};
use crate::interrupt::Interrupt;
use crate::run::{
    self, Agent, ChildSpec, Delegation, Origin, Outcome, Seeded, Start, State, Step, Stop, Terms, ToolOutput, WorkerEnd,
};
use crate::{lock, text};

/// A run as its children need it, copied so that its core can be unlocked.
pub(super) struct Parent<'a> {
    run: &'a Arc<Run>,
    shared: &'a Arc<Shared>,
    interrupt: &'a Interrupt,
    kit: Arc<Kit>,
    start: Arc<Start>,
    terms: Terms,
    context: Context,
    children: Vec<String>,
}

impl<'a> Parent<'a> {
    pub fn new(
        run: &'a Arc<Run>,
        shared: &'a Arc<Shared>,
        interrupt: &'a Interrupt,
        state: &State,
        kit: Arc<Kit>,
    ) -> Self {
        let children = if state.fan.is_some() { Vec::new() } else { state.children.clone() };
        Self {
            run,
            shared,
            interrupt,
            kit,
            start: state.start.clone(),
            terms: state.terms.clone(),
            context: state.context.clone(),
            children,
        }
    }

    /// `None` if it has to wait. The run is then poked when that may be over.
    pub fn perform(&self, step: Step) -> Option<Outcome> {
        match step {
            Step::Delegate(delegation) => {
                self.delegate(delegation).unwrap_or_else(|error| Some(ToolOutput::error(error))).map(Outcome::Delegated)
            }
            Step::Supervise(workers) => {
                let ends: Vec<WorkerEnd> = workers.iter().filter_map(|worker| self.supervise(worker)).collect();
                (!ends.is_empty()).then_some(Outcome::WorkersEnded(ends))
            }
            Step::Join { outstanding } => {
                let left = self.children.iter().filter(|child| self.is_awaited(child)).count();
                (left < outstanding).then_some(Outcome::Joined(left))
            }
            step => unreachable!("{step:?} is not for a parent to perform"),
        }
    }

    /// Whether the run `id` has yet to end. If so, this run is poked when it does.
    fn is_awaited(&self, id: &str) -> bool {
        let mut registry = lock(&self.shared.registry);
        let is_held = registry.held.contains_key(id);
        if is_held {
            let (waiters, waiter) = (registry.waiters.entry(id.to_owned()).or_default(), Arc::downgrade(self.run));
            if !waiters.iter().any(|other| other.ptr_eq(&waiter)) {
                waiters.push(waiter);
            }
        }
        is_held
    }

    fn delegate(&self, delegation: Delegation) -> Result<Option<ToolOutput>> {
        let said = match delegation {
            Delegation::Spawn { child, wait } => {
                let id = &child.run_id;
                let exists = self.shared.held(id).is_some() || self.shared.runs.load_if_any(id)?.is_some();
                match exists || self.start_child(&child)? {
                    true if wait => return self.delegate(Delegation::Wait(child.run_id)),
                    true => format!("Started sub-agent {id}"),
                    false => return Ok(None),
                }
            }
            Delegation::Check(id) => describe(&self.descendant(&id, false)?),
            Delegation::Wait(id) => {
                self.check_reach(&id, false)?;
                if self.is_awaited(&id) {
                    return Ok(None);
                }
                describe(&self.descendant(&id, false)?)
            }
            Delegation::Send { to, message } => {
                let state = self.descendant(&to, true)?;
                if !message.id.as_ref().is_some_and(|id| state.message_ids.contains(id)) {
                    self.shared.reach(&to)?.message(self.shared, message)?;
                }
                format!("The message is queued for {to}")
            }
            Delegation::Kill(id) => {
                self.check_reach(&id, true)?;
                self.shared.stop_tree(
                    &self.run.tree,
                    &id,
                    &Stop::Cancelled(format!("run {} cancelled it", self.run.id)),
                    Manner::AtOnce,
                );
                format!("Sub-agent {id} is {}", self.descendant(&id, true)?.status())
            }
        };
        Ok(Some(ToolOutput::ok(said)))
    }

    fn check_reach(&self, id: &str, may_be_self: bool) -> Result<()> {
        let is_held_below = self.shared.held(id).is_some_and(|run| run.ancestors.contains(&self.run.id));
        if is_held_below { Ok(()) } else { self.descendant(id, may_be_self).map(drop) }
    }

    /// The same error for a run that does not exist and one that is another's.
    fn descendant(&self, id: &str, may_be_self: bool) -> Result<State> {
        let in_reach = |state: &State| state.start.ancestors.contains(&self.run.id) || may_be_self && id == self.run.id;
        let found = self
            .shared
            .runs
            .load_if_any(id)
            .or_else(|error| if self.children.iter().any(|child| child == id) { Err(error) } else { Ok(None) })?;
        found.filter(in_reach).ok_or_else(|| Error::failure(format!("`{id}` is not a sub-agent of this run")))
    }

    /// Starts the worker if it does not exist. `None` until it has ended.
    fn supervise(&self, worker: &ChildSpec) -> Option<WorkerEnd> {
        let run_id = worker.run_id.clone();
        if self.is_awaited(&run_id) {
            return None;
        }
        let failed = |why: String, exists| {
            Some(WorkerEnd { run_id: run_id.clone(), result: Err(why), exists, sources: Vec::new() })
        };
        let state = match self.shared.runs.load_if_any(&run_id) {
            Ok(Some(state)) => state,
            Ok(None) => {
                return match self.start_child(worker) {
                    Ok(started) => started.then(|| self.supervise(worker)).flatten(),
                    Err(error) => failed(format!("it could not start: {}", error.message), false),
                };
            }
            Err(error) => return failed(error.message, true),
        };
        let result = match &state.stop {
            Some(Stop::Complete) => {
                state.answer().ok_or_else(|| "it gave no answer".to_owned()).map(|answer| answer + &artifacts(&state))
            }
            Some(Stop::Failed(why)) => Err(why.clone()),
            _ => Err(format!("it is {}", state.status())),
        };
        let index = state.context.region(run::SOURCES_INDEX).into_iter().flat_map(|region| region.entries());
        let sources =
            index.flat_map(|entry| entry.text.decode().lines().map(str::to_owned).collect::<Vec<_>>()).collect();
        Some(WorkerEnd { run_id, result, exists: true, sources })
    }

    /// False if this run was stopped first.
    fn start_child(&self, child: &ChildSpec) -> Result<bool> {
        let (settings, start) = (&self.kit.settings, &self.start);
        let source = self.source(&child.agent)?;
        let blueprint = settings.blueprint(&source.text, &text::sha256(&source.text), &source.label())?;
        let submits = blueprint.stages.iter().any(|stage| stage.grants(crate::toolset::Tool::SubmitOutput));
        let spec = SpawnSpec {
            source,
            inputs: BTreeMap::from([(TASK.to_owned(), child.task.clone())]),
            workdir: start.workdir.clone().into(),
            model: start.model_override.clone(),
            output: if submits { child.output.clone() } else { Default::default() },
            terms: Amendment {
                budget: self.terms.budget,
                yolo: self.terms.yolo,
                refuse_questions: Some(self.terms.refuse_questions),
                strict: self.terms.strict,
                ..Amendment::default()
            },
            max_depth: [
                Some(start.max_child_depth),
                child.max_depth,
                blueprint.max_child_depth.filter(|_| blueprint.name != start.agent_name),
            ]
            .into_iter()
            .flatten()
            .min(),
            run_seed_commands: !start.skips_seed_commands && !child.is_worker,
            run_key: None,
        };
        let descent = Descent {
            run_id: child.run_id.clone(),
            ancestors: start.ancestors.iter().chain([&self.run.id]).cloned().collect(),
            entry: if let Agent::Stage(name) = &child.agent { blueprint.stage_index(name) } else { None },
            is_worker: child.is_worker,
            inherited: self.inheritance(&blueprint),
        };
        // Before its seeds, which may run commands.
        if !self.run.tree.grow(settings.config.limits.max_agents_per_run) {
            return Err(Error::failure(run::TREE_IS_FULL));
        }
        self.run.tree.set_running(self.shared, &child.run_id, true);
        let prepared = self.shared.prepare(settings, &spec, Some(descent), self.interrupt);
        self.run.tree.set_running(self.shared, &child.run_id, false);
        let launched = match prepared.and_then(|prepared| self.launch(prepared)) {
            // That this process is leaving is no fault of the child, which the next one will start.
            Err(_) if !self.shared.sets_runs_to_work() => Ok(false),
            launched => launched,
        };
        if !matches!(launched, Ok(true)) {
            self.run.tree.shrink();
        }
        launched
    }

    fn launch(&self, mut child: Prepared) -> Result<bool> {
        // Under this run's lock, so that a stop of the tree either comes first or finds the child.
        let slot = lock(&self.run.core);
        let Some(core) = slot.as_ref().filter(|_| !self.interrupt.has_fired()) else { return Ok(false) };
        core.state.stop.iter().for_each(|stop| child.stop(stop.clone()));
        self.shared.launch(&self.run.tree, child).map(|()| true)
    }

    fn source(&self, agent: &Agent) -> Result<Source> {
        let own = Source::stored(self.start.blueprint.clone(), &self.start.agent_path);
        let (paths, config, workdir) =
            (Some(&self.shared.paths), Some(&*self.kit.settings.config), Path::new(&self.start.workdir));
        match agent {
            Agent::Stage(_) => Ok(own),
            Agent::Declared(name) => Source::find(name, own.directory(), paths, config),
            Agent::Query(query) => {
                let holds = |text: &str| text.to_lowercase().contains(&query.to_lowercase());
                let describes = |source: &Source| {
                    Blueprint::parse(&source.text).is_ok_and(|blueprint| holds(&blueprint.description))
                };
                let mut installed = Source::names(paths, config)
                    .into_iter()
                    .filter_map(|name| Source::find(&name, None, paths, config).ok());
                installed
                    .find(|source| holds(&source.stem()) || describes(source))
                    .ok_or_else(|| Error::setup(format!("no installed agent matches `{query}`")))
            }
            // The model can write in the workdir, and must not get to run what it wrote as an agent.
            Agent::Chosen(name) => match Source::find(name, name.contains('/').then_some(workdir), paths, config)? {
                source
                    if source.directory().is_some_and(|directory| {
                        self.kit.toolbox.workdir.resolve(&directory.join(FILE_NAME).to_string_lossy()).is_ok()
                    }) =>
                {
                    Err(Error::setup(format!("the blueprint `{name}` is inside the working directory"))
                        .fix("name an installed agent"))
                }
                source => Ok(source),
            },
        }
    }

    /// What the first `[[transforms]]` entry for this pair of agents hands on.
    fn inheritance(&self, child: &Blueprint) -> Vec<Seeded> {
        let own = &self.kit.plan.blueprint;
        let matching = own
            .transforms
            .iter()
            .chain(&child.transforms)
            .find(|transform| transform.from == own.name && transform.to == child.name);
        let seed = |mapping: &Mapping| {
            let region = self.context.region(&mapping.from).filter(|region| !region.is_empty())?;
            let whole = region.entries().map(|entry| prompt::transcribe(entry)).collect::<Vec<_>>().join("\n\n");
            let extracted = mapping.fields.as_ref().and_then(|fields| {
                let mut object: serde_json::Map<String, serde_json::Value> =
                    serde_json::from_str(whole.get(whole.find('{')?..=whole.rfind('}')?)?).ok()?;
                object.retain(|name, _| fields.contains(name));
                Some(serde_json::Value::Object(object).to_string())
            });
            Some(Seeded {
                region: mapping.to.clone(),
                text: extracted.unwrap_or(whole),
                origin: Origin::Parent { summarise: mapping.summarise },
            })
        };
        matching
            .filter(|_| own.name != child.name)
            .iter()
            .flat_map(|transform| &transform.mappings)
            .filter_map(seed)
            .collect()
    }
}

fn artifacts(state: &State) -> String {
    let files = state.output.iter().flat_map(|output| &output.artifacts);
    files
        .map(|file| format!("\n[artifact {}: {} ({}, {} bytes)]", file.name, file.path, file.mime_type, file.size))
        .collect()
}

fn describe(state: &State) -> String {
    let status = format!("Sub-agent {} is {}", state.id(), state.status());
    let status = status + &run::view::error(state).map_or(String::new(), |why| format!(": {why}"));
    match (&state.output, state.answer()) {
        _ if !state.has_ended() => format!("{status}, in stage `{}`", state.stage_name()),
        (Some(output), _) => format!(
            "{status}\n--- final output ({}) ---\n{}{}",
            output.format.as_deref().unwrap_or("text"),
            output.content,
            artifacts(state)
        ),
        (None, Some(reply)) => format!("{status}\nIt submitted no final output. Its last reply:\n{reply}"),
        (None, None) => format!("{status}\nIt submitted no final output."),
    }
}
