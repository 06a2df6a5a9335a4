//! Works out what each region starts with.

use std::io;
use std::path::Path;

use super::SpawnSpec;
use super::settings::Kit;
use crate::blueprint::{RegionDecl, Seed, ToolSeed};
use crate::error::{Error, Result};
use crate::interrupt::Interrupt;
use crate::policy::Permission;
use crate::run::{self, Job, Origin, Plan, Seeded, State};
use crate::text;
use crate::tool::{PathError, Toolbox};
use crate::toolset::{Action, Tool};

/// Of one file.
const MAX_BYTES: usize = 900_000;

/// Marks a path as the blueprint's own, not the workdir's.
const IN_BLUEPRINT: &str = "blueprint:";

pub(super) struct Seeder<'a> {
    plan: &'a Plan,
    toolbox: &'a Toolbox,
    allows_commands: bool,
    interrupt: &'a Interrupt,
    moment: Moment,
}

/// What seeds need of a run's state, copied so that they can run without it.
pub(super) struct Moment {
    stage: usize,
    runtime_info: String,
}

impl Moment {
    pub fn of(state: &State, plan: &Plan) -> Self {
        let has_tool_seeds =
            plan.blueprint.regions.iter().any(|region| matches!(region.seed, Some(Seed::Tools { .. })));
        Self {
            stage: state.visit.stage,
            runtime_info: if has_tool_seeds { run::runtime_info(state, plan) } else { String::new() },
        }
    }
}

enum Fault {
    /// The region stays empty, unless it is required.
    Failed(String),
    /// The run does not start.
    Fatal(Error),
}

impl<'a> Seeder<'a> {
    pub fn new(moment: Moment, kit: &'a Kit, interrupt: &'a Interrupt) -> Self {
        Self {
            plan: &kit.plan,
            toolbox: &kit.toolbox,
            allows_commands: kit.settings.config.security.allow_seed_commands,
            interrupt,
            moment,
        }
    }

    /// The seeds of a new run. A worker skips commands by design, and is excused what that leaves empty.
    pub fn all(&self, spec: &SpawnSpec, is_worker: bool, warnings: &mut Vec<String>) -> Result<Vec<Seeded>> {
        let allows_commands = self.allows_commands && spec.run_seed_commands;
        let mut seeds = Vec::new();
        for region in &self.plan.blueprint.regions {
            let name = region.name();
            let content = match &region.seed {
                None | Some(Seed::Rhai) => continue,
                Some(Seed::Caller(key)) => self.input(region, key, spec.inputs.get(key).map_or("", String::as_str)),
                Some(Seed::Literal(literal)) => Ok(literal.clone()),
                Some(Seed::Files(paths)) => self.files(spec, name, paths.iter().cloned(), warnings),
                Some(Seed::Glob(pattern)) => {
                    self.matching(spec, pattern).and_then(|paths| self.files(spec, name, paths, warnings))
                }
                Some(Seed::Command(_)) if !allows_commands => {
                    Err(Fault::Failed("seed commands are turned off".to_owned()))
                }
                Some(Seed::Tools { calls, .. })
                    if !allows_commands && calls.iter().any(|call| Tool::named(&call.name) == Some(Tool::Shell)) =>
                {
                    Err(Fault::Failed("seed commands are turned off".to_owned()))
                }
                Some(Seed::Command(line)) => self.command(line),
                Some(Seed::Tools { calls, .. }) => {
                    self.tools(name, calls, warnings).ok_or(Fault::Failed("none of its tools gave a result".to_owned()))
                }
            };
            let why = match content {
                Ok(content) if !content.trim().is_empty() => {
                    seeds.push(Seeded {
                        region: name.to_owned(),
                        text: self.toolbox.clean(content),
                        origin: Origin::Own,
                    });
                    continue;
                }
                Ok(_) | Err(Fault::Failed(_)) if is_worker => continue,
                Ok(_) if !region.required => continue,
                Ok(_) => "its seed gave nothing".to_owned(),
                Err(Fault::Failed(why)) => why,
                Err(Fault::Fatal(error)) => return Err(error),
            };
            if region.required {
                return Err(Error::setup(format!("the required region `{name}` would start empty: {why}"))
                    .fix("mend its seed, or drop `required`"));
            }
            warnings.push(format!("region `{name}` starts empty: {why}"));
        }
        Ok(seeds)
    }

    /// New content for those of `regions` whose tools gave any.
    pub fn refresh(&self, regions: &[String], warnings: &mut Vec<String>) -> Vec<Seeded> {
        let wanted =
            self.plan.blueprint.regions.iter().filter(|region| regions.iter().any(|name| name == region.name()));
        let refreshed = wanted.filter_map(|region| match &region.seed {
            Some(Seed::Tools { calls, .. }) => Some(Seeded {
                region: region.name().to_owned(),
                text: self.tools(region.name(), calls, warnings)?,
                origin: Origin::Own,
            }),
            _ => None,
        });
        refreshed.collect()
    }

    /// What the caller gave is never cut: half a diff must not pass review.
    fn input(&self, region: &RegionDecl, key: &str, given: &str) -> Result<String, Fault> {
        let (tokens, budget) = (text::tokens(given), self.plan.budgets(region.name()).into_iter().min().unwrap_or(0));
        if tokens <= budget {
            return Ok(given.to_owned());
        }
        let message = format!(
            "--{key} is {tokens} tokens ({} bytes), and its region `{}` holds {budget}",
            given.len(),
            region.name()
        );
        Err(Fault::Fatal(Error::usage(message).fix("give less, or raise the region's budget in the blueprint")))
    }

    fn files(
        &self,
        spec: &SpawnSpec,
        region: &str,
        paths: impl IntoIterator<Item = String>,
        warnings: &mut Vec<String>,
    ) -> Result<String, Fault> {
        let enough = self.plan.budgets(region).into_iter().max().unwrap_or(0).saturating_mul(text::BYTES_PER_TOKEN);
        let mut content = String::new();
        for path in paths {
            let read = match path.strip_prefix(IN_BLUEPRINT) {
                Some(inner) if Path::new(inner).is_absolute() || inner.split('/').any(|name| name == "..") => {
                    Err(PathError::Outside)
                }
                Some(inner) => {
                    spec.source.read(inner).map(|text| (text, true)).map_err(|why| io::Error::other(why).into())
                }
                None => self.toolbox.text_of(&path, MAX_BYTES),
            };
            match read {
                Ok((text, is_whole)) => {
                    let (gap, mark) =
                        (if content.is_empty() { "" } else { "\n\n" }, if is_whole { "" } else { "\n[...truncated]" });
                    content += &format!("{gap}--- {path} ---\n{}{mark}", text::as_edited(&text));
                }
                Err(PathError::Outside) => return Err(escapes(&path)),
                // Blueprints list the files that a project may have.
                Err(PathError::Io(cause)) if cause.kind() == io::ErrorKind::NotFound => {}
                Err(why) => warnings.push(format!("region `{region}` is seeded without {path}: {why}")),
            }
            if content.len() > enough {
                break;
            }
        }
        Ok(content)
    }

    /// The files that a glob names, in order, found as they are asked for.
    fn matching(&self, spec: &SpawnSpec, pattern: &str) -> Result<Box<dyn Iterator<Item = String>>, Fault> {
        let (prefix, inner) = pattern.strip_prefix(IN_BLUEPRINT).map_or(("", pattern), |inner| (IN_BLUEPRINT, inner));
        let inner = inner.trim_start_matches("./");
        let glob = globset::GlobBuilder::new(inner)
            .literal_separator(true)
            .build()
            .map_err(|error| Fault::Failed(error.to_string()))?;
        let matcher = glob.compile_matcher();
        let fixed = &inner[..inner.find(['*', '?', '[', '{']).unwrap_or(inner.len())];
        let (base, rest) = inner.split_at(fixed.rfind('/').map_or(0, |slash| slash + 1));
        let paths: Box<dyn Iterator<Item = String>> = if prefix.is_empty() {
            let start = self.toolbox.workdir.resolve(base).map_err(|_| escapes(pattern))?;
            let depth = if rest.contains("**") { usize::MAX } else { rest.split('/').count() };
            let walk = walkdir::WalkDir::new(&start).max_depth(depth).sort_by_file_name().into_iter();
            let entries = walk.filter_entry(|entry| entry.depth() == 0 || entry.file_name() != ".git").flatten();
            let base = base.to_owned();
            Box::new(
                entries
                    .filter(|entry| entry.path().is_file())
                    .filter_map(move |entry| Some(base.clone() + entry.path().strip_prefix(&start).ok()?.to_str()?)),
            )
        } else if Path::new(base).is_absolute() || base.contains("..") {
            return Err(escapes(pattern));
        } else {
            Box::new(spec.source.files_under(base).into_iter())
        };
        Ok(Box::new(paths.filter(move |path| matcher.is_match(path)).map(move |path| format!("{prefix}{path}"))))
    }

    /// A seed command never asks, so it must be one that would not.
    fn command(&self, line: &str) -> Result<String, Fault> {
        if !self.plan.safe_commands.cover(line, &|path| self.toolbox.workdir.is_readable(path)) {
            return Err(Fault::Failed(format!(
                "`{line}` is not a safe command here; list it under `[safe_commands] shell` in config.toml"
            )));
        }
        self.toolbox
            .output_of(line, self.interrupt)
            .map_err(|why| Fault::Failed(format!("`{line}` failed: {}", self.toolbox.clean(why))))
    }

    fn tools(&self, region: &str, calls: &[ToolSeed], warnings: &mut Vec<String>) -> Option<String> {
        let mut sections = Vec::new();
        for call in calls {
            match self.tool(call) {
                Ok(result) => sections.push(format!("--- {} ---\n{result}", call.name)),
                Err(why) => warnings.push(format!("region `{region}` is seeded without {}: {why}", call.name)),
            }
        }
        (!sections.is_empty()).then(|| sections.join("\n\n"))
    }

    fn tool(&self, call: &ToolSeed) -> Result<String, String> {
        let tool = Tool::named(&call.name).ok_or_else(|| text::suggest(&call.name, Tool::all().map(Tool::name)))?;
        if self.plan.permission(self.moment.stage, tool) != Permission::Allow {
            return Err(format!("a seed cannot ask for approval; pass --allow {tool}"));
        }
        match Action::parse(tool, call.arguments.clone())? {
            Action::Effect(effect) => {
                let output = self.toolbox.run(&Job { effect, wants_files: false, begun_at: None }, self.interrupt);
                if output.failed { Err(output.text) } else { Ok(output.text) }
            }
            Action::RuntimeInfo => Ok(self.moment.runtime_info.clone()),
            _ => Err("only a model can call it".to_owned()),
        }
    }
}

fn escapes(path: &str) -> Fault {
    Fault::Fatal(
        Error::setup(format!("the seed `{path}` leads outside its directory"))
            .fix("seed from files inside the workdir, or the blueprint's own"),
    )
}
