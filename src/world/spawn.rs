//! Starts a run. All that can be known to be wrong is refused here, before a model is paid or a run is stored.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{AgentWorld, Handle, Shared, driver, seed};
use crate::blueprint::source::Source;
use crate::blueprint::{Blueprint, Dependency, Need, TASK};
use crate::config::choice::Chooser;
use crate::error::{Error, Result};
use crate::interrupt::Interrupt;
use crate::model::Model;
use crate::run::{self, Decision, Outcome, OutputRequest, Plan, Record, StageStart, Start, State, Status, Terms};
use crate::store::{self, Runs};
use crate::tool::{self, Toolbox};
use crate::toolset::Tool;
use crate::{lock, text};

#[derive(Clone, Debug)]
pub struct SpawnSpec {
    pub source: Source,
    /// By input key; the task is under [`TASK`].
    pub inputs: BTreeMap<String, String>,
    pub workdir: PathBuf,
    /// `provider/model` or a bare name, in place of the blueprint's.
    pub model: Option<String>,
    pub output: OutputRequest,
    pub terms: Terms,
    pub run_seed_commands: bool,
    /// With a key, the same spec starts one run however often it is given.
    pub run_key: Option<String>,
}

/// A run that exists only in memory so far.
struct Prepared {
    state: State,
    plan: Plan,
    toolbox: Toolbox,
    first: Decision,
}

impl AgentWorld {
    pub fn spawn(&self, spec: &SpawnSpec) -> Result<Handle> {
        let shared = &self.0;
        let blueprint = spec.source.load()?;
        check_inputs(&blueprint, spec)?;
        let Some(key) = &spec.run_key else { return self.store(shared.prepare(blueprint, spec)?) };
        let earlier = |id: &str| match shared.runs.load_if_any(id)? {
            Some(earlier) if earlier.start.fingerprint != fingerprint(&blueprint, spec) => {
                let message = format!(
                    "run key `{key}` belongs to run {id}, which had another blueprint name, task, inputs or output request"
                );
                Err(Error::usage(message).fix("use a new key for new work"))
            }
            earlier => {
                Ok(earlier.is_some_and(|earlier| !matches!(earlier.status(), Status::Error | Status::Cancelled)))
            }
        };
        let resume = |id: &str| self.resume(id, |terms| *terms = spec.terms.clone());
        let known = shared.runs.run_of_key(key)?;
        if earlier(&known)? {
            return resume(&known);
        }
        // Locked before the seeds run, since a seed can have an effect.
        let lock = shared.runs.lock_key(key)?;
        let latest = shared.runs.run_of_key(key)?;
        if earlier(&latest)? {
            return resume(&latest);
        }
        let prepared = shared.prepare(blueprint, spec)?;
        lock.assign(prepared.state.id())?;
        self.store(prepared)
    }

    fn store(&self, Prepared { state, plan, toolbox, first }: Prepared) -> Result<Handle> {
        let _claiming = lock(&self.0.claiming);
        let writer = self.0.runs.create(&self.0.host, &state, &first)?;
        driver::launch(&self.0, state, plan, toolbox, writer, None, first.events)
    }
}

impl Shared {
    fn prepare(&self, blueprint: Blueprint, spec: &SpawnSpec) -> Result<Prepared> {
        self.check_safeguards()?;
        let toolbox = self.toolbox(&spec.workdir)?;
        self.check_needs(&blueprint, spec, toolbox.workdir.root())?;
        let mut warnings = self.doubts(&blueprint, spec, toolbox.workdir.root());
        let mut start = Start {
            run_id: Runs::new_id(&spec.source.stem()),
            agent_name: blueprint.name.clone(),
            agent_path: spec.source.label(),
            blueprint: spec.source.text.clone(),
            blueprint_digest: text::sha256(&spec.source.text),
            task: spec.inputs.get(TASK).cloned().unwrap_or_default(),
            workdir: toolbox
                .workdir
                .root()
                .to_str()
                .ok_or_else(|| Error::setup("the workdir's path is not UTF-8"))?
                .to_owned(),
            entry: blueprint.entry_index(),
            model_override: spec.model.clone(),
            output_request: spec.output.clone(),
            max_child_depth: blueprint.max_child_depth,
            can_modify_files: blueprint.stages.iter().any(|stage| stage.can_modify_files()),
            fingerprint: fingerprint(&blueprint, spec),
            ..Start::default()
        };
        self.choose_models(&blueprint, &mut start, &mut warnings)?;
        let plan = Plan::new(blueprint, &start, &spec.terms, &self.config)?;

        let mut state = State::default();
        let mut first = run::begin(&mut state, &plan, &toolbox, start, spec.terms.clone());
        let interrupt = Interrupt::default();
        let allows_commands = spec.run_seed_commands && self.config.security.allow_seed_commands;
        let seeds = seed::Seeder::new(&state, &plan, &toolbox, &interrupt).all(spec, allows_commands, &mut warnings)?;
        first.append(run::note(&mut state, Some(&plan), store::now(), warnings.into_iter().map(Record::Logged)));
        first.append(run::decide(&mut state, &plan, &toolbox, Outcome::Seeded(seeds)));
        Ok(Prepared { state, plan, toolbox, first })
    }

    fn check_needs(&self, blueprint: &Blueprint, spec: &SpawnSpec, workdir: &Path) -> Result<()> {
        let extensions = spec.source.extensions(Some(&self.paths), Some(&self.config));
        if let Some(needed) = blueprint.unsupported(&extensions).first() {
            let place = needed.stage.map_or(String::new(), |stage| format!(":{}: stage `{}`", stage.line, stage.name));
            return Err(Error::setup(format!("{}{place}: {}", spec.source.label(), needed.message()))
                .fix("remove it; `lev validate` lists all that this version cannot run"));
        }
        let required = blueprint.dependencies.iter().filter(|dependency| dependency.required);
        let unmet: Vec<String> = required
            .filter_map(|needed| Some(format!("{}: {}", needed.name, unmet_dependency(needed, workdir)?)))
            .collect();
        if !unmet.is_empty() {
            return Err(
                Error::setup(format!("`{}` needs what this machine lacks", blueprint.name)).fix(unmet.join("; "))
            );
        }
        if spec.output.schema.is_some() && !submits(blueprint) {
            return Err(Error::usage(format!(
                "--output-schema cannot be met: no stage of `{}` submits an output",
                blueprint.name
            ))
            .fix("give its last stage `mode = \"output\"`"));
        }
        Ok(())
    }

    /// What the caller may expect and will not get.
    fn doubts(&self, blueprint: &Blueprint, spec: &SpawnSpec, workdir: &Path) -> Vec<String> {
        let remarks = blueprint
            .remarks
            .iter()
            .map(|(_, problem)| format!("{}; {}", problem.in_file(spec.source.label()), problem.fix));
        let mut doubts: Vec<String> = remarks.collect();
        for stage in &blueprint.stages {
            let unknown = stage.tools.iter().filter(|name| !name.starts_with('@') && Tool::named(name).is_none());
            let fix = |name| {
                text::nearest(name, Tool::all().map(Tool::name))
                    .map_or(String::new(), |near| format!("; did you mean `{near}`?"))
            };
            doubts.extend(
                unknown.map(|name| format!("stage `{}` grants `{name}`, which is no tool{}", stage.name, fix(name))),
            );
        }
        if blueprint.stages.iter().any(|stage| stage.names("@all")) {
            doubts.push("`@all` grants only the built-in tools: this version of lev has no sub-agents".to_owned());
        }
        for (name, _) in blueprint
            .permissions
            .iter()
            .chain(self.config.security.permissions.iter())
            .filter(|(name, _)| Tool::named(name).is_none())
        {
            let near = text::nearest(name, Tool::WORDS.iter().map(|(word, _)| *word));
            doubts.extend(
                near.map(|near| format!("`tool_permissions` names `{name}`, which is no tool; did you mean `{near}`?")),
            );
        }
        let unknown = spec.terms.allow.iter().filter(|name| *name != "*" && Tool::named(name).is_none());
        doubts.extend(
            unknown.map(|name| {
                format!("--allow {name} has no effect: {}", text::suggest(name, Tool::all().map(Tool::name)))
            }),
        );
        if spec.output != OutputRequest::default() && !submits(blueprint) {
            doubts.push(
                "--output-format and --output-instructions have no effect: no stage submits an output".to_owned(),
            );
        }
        let declared = blueprint.stages.iter().filter_map(|stage| stage.output.as_ref()).chain(&blueprint.output);
        if let Some((wanted, declared)) =
            spec.output.format.as_ref().zip(declared.filter_map(|output| output.format.as_ref()).next())
            && !wanted.eq_ignore_ascii_case(declared)
        {
            doubts.push(format!(
                "the output is asked for as {wanted}, so the blueprint's checks for {declared} do not apply"
            ));
        }
        let words = spec.inputs.get(TASK).into_iter().flat_map(|task| task.split_whitespace());
        let mentioned = words
            .filter_map(|word| word.strip_prefix('@'))
            .map(|path| path.trim_end_matches(['.', ',', ':', '?', '!', ')']));
        doubts.extend(
            mentioned
                .filter(|path| Path::new(path).is_file())
                .take(1)
                .map(|path| format!("@{path} stays text: this version of lev attaches no files")),
        );
        let is_broad = workdir.parent().is_none() || std::env::var_os("HOME").is_some_and(|home| workdir == home);
        if is_broad && !self.config.security.allowed_workdirs.iter().any(|allowed| workdir.starts_with(allowed)) {
            doubts.push(format!(
                "the workdir is all of {}; --workdir narrows what the agent can read",
                workdir.display()
            ));
        }
        doubts
    }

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
        if config.title.enabled && !start.task.trim().is_empty() {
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

fn submits(blueprint: &Blueprint) -> bool {
    blueprint.stages.iter().any(|stage| stage.grants(Tool::SubmitOutput))
}

fn fingerprint(blueprint: &Blueprint, spec: &SpawnSpec) -> String {
    text::sha256(serde_json::json!([blueprint.name, spec.inputs, spec.output]).to_string())
}

fn check_inputs(blueprint: &Blueprint, spec: &SpawnSpec) -> Result<()> {
    let keys = || blueprint.inputs().map(|(key, _)| key);
    let is_given = |key: &str| spec.inputs.get(key).is_some_and(|value| !value.trim().is_empty());
    let flags = || keys().map(|key| format!("--{key}")).collect::<Vec<_>>().join(", ");
    if let Some(key) =
        spec.inputs.keys().find(|key| !keys().any(|known| known == *key) && (*key != TASK || is_given(key)))
    {
        let fix = match text::nearest(key, keys()) {
            Some(near) => format!("did you mean `--{near}`?"),
            None if keys().next().is_none() => {
                "it takes no input at all; add a region with `seed = \"task\"` to give it a task".to_owned()
            }
            None => format!("it takes {}", flags()),
        };
        return Err(
            Error::usage(format!("`--{key}` is neither a flag of lev nor an input of `{}`", blueprint.name)).fix(fix)
        );
    }
    if let Some((key, region)) = blueprint.inputs().find(|(key, region)| region.required && !is_given(key)) {
        let fix = region
            .required_message
            .as_ref()
            .map_or(format!("give it with --{key}"), |message| message.replace("{region}", region.name()));
        return Err(Error::usage(format!("`{}` needs the input `--{key}`", blueprint.name)).fix(fix));
    }
    if blueprint.accepts_task() && !keys().any(is_given) {
        return Err(Error::usage(format!("`{}` has been given nothing to do", blueprint.name))
            .fix("give it a task: --task TEXT, --task FILE, or --task - for stdin"));
    }
    Ok(())
}

/// What to do, if this machine lacks `dependency`. The kinds that this version cannot check count as lacking.
pub fn unmet_dependency(dependency: &Dependency, workdir: &Path) -> Option<String> {
    let advice = match &dependency.need {
        Need::Env(name) => {
            std::env::var(name).ok().is_none_or(|value| value.trim().is_empty()).then(|| format!("set {name}"))
        }
        Need::Binary(name) => tool::which(workdir, name).is_none().then(|| format!("put `{name}` on PATH")),
        Need::McpServer | Need::Script => Some("this version of lev cannot check it".to_owned()),
    };
    advice.map(|advice| dependency.remedy.clone().unwrap_or(advice))
}
