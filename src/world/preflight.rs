//! What is checked before a run starts, so that nothing is paid for a run that cannot work.

use std::path::Path;

use super::SpawnSpec;
use crate::blueprint::source::Source;
use crate::blueprint::{Blueprint, Dependency, Need, TASK, Workers};
use crate::config::Config;
use crate::config::install::Paths;
use crate::error::{Error, Result};
use crate::run::OutputRequest;
use crate::toolset::Tool;
use crate::{text, tool};

pub(super) fn check_needs(
    paths: &Paths,
    config: &Config,
    blueprint: &Blueprint,
    spec: &SpawnSpec,
    workdir: &Path,
) -> Result<()> {
    let extensions = spec.source.extensions(Some(paths), Some(config));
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
        return Err(Error::setup(format!("`{}` needs what this machine lacks", blueprint.name)).fix(unmet.join("; ")));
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
pub(super) fn doubts(
    paths: &Paths,
    config: &Config,
    blueprint: &Blueprint,
    spec: &SpawnSpec,
    workdir: &Path,
) -> Vec<String> {
    let remarks = blueprint
        .remarks
        .iter()
        .map(|(_, problem)| format!("{}; {}", problem.in_file(spec.source.label()), problem.fix));
    let mut doubts: Vec<String> = remarks.collect();
    for stage in &blueprint.stages {
        if let Some(Workers::Agent(name)) = stage.fan_out.as_ref().and_then(|fan_out| fan_out.workers.first()) {
            let missing = Source::find(name, spec.source.directory(), Some(paths), Some(config)).err();
            doubts.extend(
                missing.map(|error| format!("no worker of stage `{}` can start: {}", stage.name, error.message)),
            );
        }
        let unknown = stage.tools.iter().filter(|name| !name.starts_with('@') && Tool::named(name).is_none());
        let fix = |name| {
            text::nearest(name, Tool::all().map(Tool::name))
                .map_or(String::new(), |near| format!("; did you mean `{near}`?"))
        };
        doubts.extend(
            unknown.map(|name| format!("stage `{}` grants `{name}`, which is no tool{}", stage.name, fix(name))),
        );
    }
    for (name, _) in blueprint
        .permissions
        .iter()
        .chain(config.security.permissions.iter())
        .filter(|(name, _)| Tool::named(name).is_none())
    {
        let near = text::nearest(name, Tool::WORDS.iter().map(|(word, _)| *word));
        doubts.extend(
            near.map(|near| format!("`tool_permissions` names `{name}`, which is no tool; did you mean `{near}`?")),
        );
    }
    let unknown = spec.terms.allow.iter().filter(|name| *name != "*" && Tool::named(name).is_none());
    doubts.extend(
        unknown
            .map(|name| format!("--allow {name} has no effect: {}", text::suggest(name, Tool::all().map(Tool::name)))),
    );
    if spec.output != OutputRequest::default() && !submits(blueprint) {
        doubts.push("--output-format and --output-instructions have no effect: no stage submits an output".to_owned());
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
            .filter(|path| workdir.join(path).is_file())
            .take(1)
            .map(|path| format!("@{path} stays text: this version of lev attaches no files")),
    );
    if is_too_broad(config, workdir) {
        doubts.push(format!("the workdir is all of {}; --workdir narrows what the agent can read", workdir.display()));
    }
    doubts
}

/// Whether it is the user's home or the root, and the config does not allow that.
pub fn is_too_broad(config: &Config, workdir: &Path) -> bool {
    let is_broad = workdir.parent().is_none() || std::env::var_os("HOME").is_some_and(|home| workdir == home);
    is_broad && !config.security.allowed_workdirs.iter().any(|allowed| workdir.starts_with(allowed))
}

fn submits(blueprint: &Blueprint) -> bool {
    blueprint.stages.iter().any(|stage| stage.grants(Tool::SubmitOutput))
}

/// A worker is given its item and nothing else, whatever the blueprint requires of a caller.
pub(super) fn check_inputs(blueprint: &Blueprint, spec: &SpawnSpec, is_worker: bool) -> Result<()> {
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
    if let Some((key, region)) =
        blueprint.inputs().find(|(key, region)| region.required && !is_worker && !is_given(key))
    {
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
