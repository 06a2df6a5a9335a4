//! Starts a run. It is put together in memory, and stored only once nothing can refuse it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::held::{Core, Run};
use super::settings::{Kit, Settings};
use super::tree::Tree;
use super::{AgentWorld, Amendment, Role, Shared, preflight, seed};
use crate::blueprint::source::Source;
use crate::blueprint::{Blueprint, TASK};
use crate::config::choice::Chooser;
use crate::error::{Error, ErrorKind, Result};
use crate::interrupt::Interrupt;
use crate::model::Model;
use crate::run::{
    self, Decision, Outcome, OutputRequest, Record, Seeded, StageStart, Start, State, Status, Stop, Terms,
};
use crate::store::{self, Runs};
use crate::{lock, text};

const MAX_CHILD_DEPTH: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SpawnSpec {
    pub source: Source,
    /// By input key; the task is under [`TASK`].
    pub inputs: BTreeMap<String, String>,
    pub workdir: PathBuf,
    /// `provider/model` or a bare name, in place of the blueprint's.
    pub model: Option<String>,
    pub output: OutputRequest,
    pub terms: Amendment,
    /// In place of the blueprint's `max_child_depth`.
    pub max_depth: Option<usize>,
    pub run_seed_commands: bool,
    /// With a key, the same spec starts one run however often it is given.
    pub run_key: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Spawned {
    pub run_ids: Vec<String>,
    /// About the config.
    pub complaints: Vec<String>,
    /// About the first run. They are in its log too.
    pub warnings: Vec<String>,
    /// Why fewer were started than asked for. Those that were keep running.
    pub error: Option<Error>,
}

/// What makes a run a child.
pub(super) struct Descent {
    pub run_id: String,
    pub ancestors: Vec<String>,
    /// In place of the blueprint's entry stage.
    pub entry: Option<usize>,
    pub is_worker: bool,
    pub inherited: Vec<Seeded>,
}

/// A run that exists only in memory so far.
pub(super) struct Prepared {
    state: State,
    kit: Arc<Kit>,
    first: Decision,
}

impl Prepared {
    pub fn stop(&mut self, stop: Stop) {
        self.first.append(run::note(&mut self.state, None, store::now(), [Record::Stopped(stop)]));
    }
}

impl AgentWorld {
    /// Starts `count` runs alike. The daemon has them on disk when this returns.
    pub fn spawn(&self, spec: &SpawnSpec, count: usize) -> Result<Spawned> {
        let shared = &self.0;
        let problem = shared.refresh();
        let settings = shared.settings.get();
        let mut spawned = Spawned {
            complaints: problem.into_iter().chain(settings.config.complaints(&shared.paths.config)).collect(),
            ..Spawned::default()
        };
        while spawned.run_ids.len() < count {
            match self.spawn_one(&settings, spec) {
                Ok((run_id, warnings)) => {
                    if spawned.run_ids.is_empty() {
                        spawned.warnings = warnings;
                    }
                    spawned.run_ids.push(run_id);
                }
                Err(error) if spawned.run_ids.is_empty() => return Err(error),
                Err(error) => {
                    spawned.error = Some(error);
                    break;
                }
            }
        }
        // A foreground caller is told nothing that it could rely on before the run's own first sync.
        if shared.role == Role::Daemon {
            spawned.error = spawned.error.or(shared.runs.sync(spawned.run_ids.iter().map(String::as_str)).err());
        }
        Ok(spawned)
    }

    fn spawn_one(&self, settings: &Arc<Settings>, spec: &SpawnSpec) -> Result<(String, Vec<String>)> {
        let shared = &self.0;
        let mut key_lock = None;
        if let Some(key) = &spec.run_key {
            // Unlocked first, so that callers who only want the stored answer never find each other in the way.
            let mut earlier = self.run_of_key(settings, spec, key)?;
            if earlier.is_none() {
                // Locked before the seeds run, since a seed can have an effect.
                key_lock = Some(shared.runs.lock_key(key)?);
                earlier = self.run_of_key(settings, spec, key)?;
            }
            if let Some(id) = earlier {
                let resumed = match shared.held(&id) {
                    Some(run) if run.is_working() => Ok(false),
                    _ => self.resume(&id, &Amendment { replaces: true, ..spec.terms.clone() }),
                };
                return match resumed {
                    // Whoever has it, it is running, which is all that a detached caller asks.
                    Err(error) if error.kind != ErrorKind::Busy || shared.role != Role::Daemon => Err(error),
                    _ => Ok((id, Vec::new())),
                };
            }
        }
        let prepared = shared.prepare(settings, spec, None, &Interrupt::default())?;
        let id = prepared.state.id().to_owned();
        let logged = prepared
            .first
            .records
            .iter()
            .filter_map(|record| if let Record::Logged(line) = record { Some(line.clone()) } else { None });
        let (warnings, tree) = (logged.collect(), Tree::new(&id));
        key_lock.iter().try_for_each(|key| key.assign(&id))?;
        tree.grow(None);
        tree.set_budget(shared, prepared.kit.plan.budget);
        shared.launch(&tree, prepared).map(|()| (id, warnings))
    }

    /// The run that `key` stands for, unless a new attempt is due.
    fn run_of_key(&self, settings: &Settings, spec: &SpawnSpec, key: &str) -> Result<Option<String>> {
        let id = self.0.runs.run_of_key(key)?;
        let Some(earlier) = self.0.runs.load_if_any(&id)? else { return Ok(None) };
        let blueprint =
            settings.blueprint(&spec.source.text, &text::sha256(&spec.source.text), &spec.source.label())?;
        if earlier.start.fingerprint != fingerprint(&blueprint, spec) {
            let message = format!(
                "run key `{key}` belongs to run {id}, which had another blueprint name, task, inputs or output request"
            );
            return Err(Error::usage(message).fix("use a new key for new work"));
        }
        Ok((!matches!(earlier.status(), Status::Error | Status::Cancelled)).then_some(id))
    }
}

impl Shared {
    pub(super) fn prepare(
        &self,
        settings: &Arc<Settings>,
        spec: &SpawnSpec,
        descent: Option<Descent>,
        interrupt: &Interrupt,
    ) -> Result<Prepared> {
        let (config, digest) = (&*settings.config, text::sha256(&spec.source.text));
        let blueprint = settings.blueprint(&spec.source.text, &digest, &spec.source.label())?;
        let Descent { run_id, ancestors, entry, is_worker, inherited } = descent.unwrap_or_else(|| Descent {
            run_id: Runs::new_id(&spec.source.stem()),
            ancestors: Vec::new(),
            entry: None,
            is_worker: false,
            inherited: Vec::new(),
        });
        preflight::check_inputs(&blueprint, spec, is_worker)?;
        settings.check_safeguards()?;
        let workdir = settings.workdir(&spec.workdir)?;
        preflight::check_needs(&self.paths, config, &blueprint, spec, workdir.root())?;
        let mut warnings = preflight::doubts(&self.paths, config, &blueprint, spec, workdir.root());
        let mut start = Start {
            run_id,
            agent_name: blueprint.name.clone(),
            agent_path: spec.source.label(),
            blueprint: spec.source.text.clone(),
            blueprint_digest: digest,
            task: spec.inputs.get(TASK).cloned().unwrap_or_default(),
            workdir: workdir.root().to_str().ok_or_else(|| Error::setup("the workdir's path is not UTF-8"))?.to_owned(),
            entry: entry.unwrap_or(blueprint.entry_index()),
            model_override: spec.model.clone(),
            output_request: spec.output.clone(),
            ancestors,
            max_child_depth: spec.max_depth.or(blueprint.max_child_depth).unwrap_or(MAX_CHILD_DEPTH),
            skips_seed_commands: !spec.run_seed_commands,
            can_modify_files: blueprint.stages.iter().any(|stage| stage.can_modify_files()),
            fingerprint: spec.run_key.as_ref().map(|_| fingerprint(&blueprint, spec)).unwrap_or_default(),
            ..Start::default()
        };
        settings.choose_models(&blueprint, &mut start, &mut warnings)?;
        // Its parent has been told all this of the same blueprint.
        if entry.is_some() {
            warnings.clear();
        }
        let terms = spec.terms.apply(&Terms::default(), self.role);
        let kit = settings.kit(&start, &terms)?;

        let mut state = State::default();
        let mut first = run::begin(&mut state, &kit.plan, &*kit, start, terms);
        let seeder = seed::Seeder::new(seed::Moment::of(&state, &kit.plan), &kit, interrupt);
        let seeds = seeder.all(spec, is_worker, &mut warnings)?.into_iter().chain(inherited).collect();
        first.append(run::note(&mut state, Some(&kit.plan), store::now(), warnings.into_iter().map(Record::Logged)));
        first.append(run::decide(&mut state, &kit.plan, &*kit, Outcome::Seeded(seeds)));
        Ok(Prepared { state, kit, first })
    }

    pub(super) fn launch(self: &Arc<Self>, tree: &Arc<Tree>, Prepared { state, kit, first }: Prepared) -> Result<()> {
        if !self.sets_runs_to_work() {
            return Err(Error::new(ErrorKind::Busy, "this process is shutting down"));
        }
        // Held before it is stored, so that nothing here can take it for a run left on the disk.
        let run = Run::hold(self, tree, &state);
        let mut slot = lock(&run.core);
        let writer = self.runs.create(&self.host, &state, &first).inspect_err(|_| run.release(self))?;
        log::info!("run {} has started", run.id);
        run.announce(self, &state, first);
        *slot = Some(Core { kit: Some(kit), ..Core::new(state, writer) });
        run.settle(self, &mut slot);
        Ok(())
    }
}

impl Settings {
    fn choose_models(&self, blueprint: &Blueprint, start: &mut Start, warnings: &mut Vec<String>) -> Result<()> {
        let config = &*self.config;
        let chooser = Chooser { config, listings: &|provider| self.providers.listing(provider) };
        let mut models: Vec<Model> = Vec::new();
        let mut index_of = |model: Model| {
            models.iter().position(|known| *known == model).unwrap_or_else(|| {
                models.push(model);
                models.len() - 1
            })
        };
        for stage in &blueprint.stages {
            let candidates = chooser.candidates(&stage.model, start.model_override.as_deref());
            let candidates = candidates.map_err(|error| Error {
                message: format!("stage `{}` has no model: {}", stage.name, error.message),
                ..error
            })?;
            let first = &candidates[0];
            let is_users =
                [&config.override_model, &config.fallback_model].into_iter().flatten().any(|name| *name == first.id);
            if is_users
                && start.model_override.is_none()
                && stage.model.models.first().is_some_and(|own| own.model != first.id)
            {
                warnings.push(format!(
                    "stage `{}` runs on {}, from config.toml, in place of its own model",
                    stage.name,
                    first.route()
                ));
            }
            let models = candidates.into_iter().map(&mut index_of).collect();
            start.stages.push(StageStart {
                name: stage.name.clone(),
                models,
                accepts_messages: stage.accepts_messages,
            });
        }
        if let Some(compaction) = &blueprint.compaction {
            start.summariser = chooser.exactly(&compaction.provider, &compaction.model).map(&mut index_of);
            if start.summariser.is_none() && start.model_override.is_none() {
                warnings.push(format!(
                    "provider `{}` of `[compaction]` is not set up, so each stage's own model summarises",
                    compaction.provider
                ));
            }
        }
        if config.title.enabled && start.ancestors.is_empty() && !start.task.trim().is_empty() {
            let own = &start.stages[start.entry].models;
            let own_provider = chooser
                .candidates(&blueprint.stages[start.entry].model, start.model_override.as_deref())?
                .remove(0)
                .provider;
            let chosen = config
                .title
                .model
                .as_ref()
                .and_then(|model| chooser.exactly(config.title.provider.as_ref().unwrap_or(&own_provider), model));
            start.titlers = chosen.map(&mut index_of).into_iter().chain(own.iter().copied()).collect();
        }
        for model in models.iter().filter(|model| chooser.guesses_window(model)) {
            let fix = format!("set `max_context_tokens` under `[model_capabilities.{:?}]`", model.id);
            warnings.push(format!(
                "the window of {} is not known, and is taken to be {} tokens; {fix}",
                model.route(),
                model.window
            ));
        }
        start.models = models;
        Ok(())
    }
}

fn fingerprint(blueprint: &Blueprint, spec: &SpawnSpec) -> String {
    text::sha256(serde_json::json!([blueprint.name, spec.inputs, spec.output]).to_string())
}
