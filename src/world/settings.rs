//! The config in force, and all that is worked out from it once for many runs.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::blueprint::Blueprint;
use crate::config::Config;
use crate::config::install::{Paths, Stamp};
use crate::error::{Error, Result};
use crate::lock;
use crate::provider::{Provider, Providers};
use crate::run::{self, Plan, Start, Terms};
use crate::store::{self, Runs};
use crate::tool::{Toolbox, Workdir};

/// Of blueprints and of plans. A busy world runs few kinds of agent many times.
const CACHED: usize = 64;

pub(super) struct Settings {
    pub config: Arc<Config>,
    pub providers: Providers,
    config_path: PathBuf,
    protected: Vec<PathBuf>,
    /// By digest.
    blueprints: Mutex<HashMap<String, Arc<Blueprint>>>,
    /// By all that a plan depends on.
    plans: Mutex<HashMap<String, Arc<Plan>>>,
}

/// What a run needs in order to work.
pub(super) struct Kit {
    pub settings: Arc<Settings>,
    pub plan: Arc<Plan>,
    pub toolbox: Toolbox,
}

pub(super) struct Current {
    registered: HashMap<String, Arc<dyn Provider>>,
    inner: Mutex<Loaded>,
}

struct Loaded {
    settings: Arc<Settings>,
    /// Of the files as last seen, unless the config was given rather than read.
    stamps: Option<Vec<Option<Stamp>>>,
    /// Why the files as they are now are not in force.
    problem: Option<String>,
}

impl Current {
    pub fn new(paths: &Paths, given: Option<Config>, registered: HashMap<String, Arc<dyn Provider>>) -> Result<Self> {
        let stamps = given.is_none().then(|| paths.config_stamps());
        let settings = Settings::new(paths, given.map_or_else(|| paths.load_config(), Ok)?, &registered, None);
        Ok(Self { registered, inner: Mutex::new(Loaded { settings, stamps, problem: None }) })
    }

    pub fn get(&self) -> Arc<Settings> {
        lock(&self.inner).settings.clone()
    }

    /// Reads the config again if it has changed. One that is broken or gone leaves the last good
    /// one in force, since the defaults would drop every `deny`; that problem is returned.
    pub fn refresh(&self, paths: &Paths) -> Option<String> {
        let mut loaded = lock(&self.inner);
        let stamps = paths.config_stamps();
        if let Some(known) = loaded.stamps.as_ref().filter(|known| **known != stamps) {
            let is_gone = stamps[0].is_none() && (known[0].is_some() || loaded.problem.is_some());
            let read =
                if is_gone { Err(Error::file("read", &paths.config, "it is gone")) } else { paths.load_config() };
            loaded.problem =
                read.as_ref().err().map(|error| format!("{}; the last good settings stay in force", error.message));
            loaded.problem.iter().for_each(|problem| log::warn!("{problem}"));
            if let Ok(config) = read {
                loaded.settings = Settings::new(paths, config, &self.registered, Some(&loaded.settings));
            }
            loaded.stamps = Some(stamps);
        }
        loaded.problem.clone()
    }
}

fn cached<T>(cache: &Mutex<HashMap<String, Arc<T>>>, key: &str, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
    if let Some(known) = lock(cache).get(key) {
        return Ok(known.clone());
    }
    let (made, mut cache) = (Arc::new(make()?), lock(cache));
    if cache.len() >= CACHED {
        cache.clear();
    }
    Ok(cache.entry(key.to_owned()).or_insert(made).clone())
}

impl Settings {
    fn new(
        paths: &Paths,
        config: Config,
        registered: &HashMap<String, Arc<dyn Provider>>,
        previous: Option<&Self>,
    ) -> Arc<Self> {
        let config = Arc::new(config);
        Arc::new(Self {
            providers: Providers::new(config.clone(), registered.clone(), previous.map(|previous| &previous.providers)),
            config,
            config_path: paths.config.clone(),
            protected: paths.protected(),
            blueprints: Mutex::default(),
            plans: Mutex::default(),
        })
    }

    pub fn blueprint(&self, text: &str, digest: &str, label: &str) -> Result<Arc<Blueprint>> {
        cached(&self.blueprints, digest, || Blueprint::parse(text).map_err(|invalid| invalid.into_error(label)))
    }

    pub fn workdir(&self, path: &Path) -> Result<Workdir> {
        let root = path
            .canonicalize()
            .and_then(|root| if root.is_dir() { Ok(root) } else { Err(io::ErrorKind::NotADirectory.into()) });
        let refuse = |cause| {
            Error::setup(format!("cannot work in {}: {cause}", path.display()))
                .fix("the workdir must be a directory that exists")
        };
        Ok(Workdir::new(root.map_err(refuse)?, &self.protected))
    }

    pub fn check_safeguards(&self) -> Result<()> {
        self.config.unsupported_safeguard().map_or(Ok(()), |key| {
            Err(Error::setup(format!(
                "{} sets `{key}`, which this version of lev cannot enforce",
                self.config_path.display()
            ))
            .fix("remove it to run without that safeguard"))
        })
    }

    pub fn kit(self: &Arc<Self>, start: &Start, terms: &Terms) -> Result<Arc<Kit>> {
        self.check_safeguards()?;
        let key = serde_json::to_string(&(
            &start.blueprint_digest,
            start.entry,
            &start.stages,
            &start.models,
            &start.output_request,
            terms,
        ));
        let plan = cached(&self.plans, &key.expect("records are JSON"), || {
            Plan::new(
                self.blueprint(&start.blueprint, &start.blueprint_digest, &start.agent_path)?,
                start,
                terms,
                &self.config,
            )
        })?;
        let toolbox = Toolbox::new(self.workdir(start.workdir.as_ref())?, self.config.clone());
        Ok(Arc::new(Kit { settings: self.clone(), plan, toolbox }))
    }
}

impl run::Env for Kit {
    fn now(&self) -> run::Millis {
        store::now()
    }

    fn workdir_exists(&self) -> bool {
        self.toolbox.workdir.root().is_dir()
    }

    fn is_readable(&self, path: &str) -> bool {
        self.toolbox.workdir.is_readable(path)
    }

    fn stamp(&self, path: &str) -> run::Stamp {
        self.toolbox.workdir.stamp(path)
    }

    fn new_run_id(&self, stem: &str) -> String {
        Runs::new_id(stem)
    }
}
