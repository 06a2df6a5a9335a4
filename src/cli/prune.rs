//! `lev prune`.

use std::time::Duration;

use super::args::Args;
use super::daemon::Lifecycle;
use super::out;
use super::table::{DRY_RUN, JSON, KEEP, OLDER_THAN};
use crate::config::install::Paths;
use crate::error::Result;
use crate::store::{Retention, Runs};
use crate::text;

const DEFAULT_AGE: Duration = Duration::from_secs(30 * 86_400);

pub fn prune(args: &Args) -> Result<u8> {
    let (paths, keep) = (Paths::from_environment()?, args.count(&KEEP)?);
    let older_than = args.duration(&OLDER_THAN)?.or(keep.is_none().then_some(DEFAULT_AGE));
    let (runs, is_dry) = (Runs::new(paths.runs.clone()), args.has(&DRY_RUN));
    let _turn = (!is_dry).then(|| Lifecycle::lock(&paths)).transpose()?;
    let ids = runs.prunable(Retention { older_than, keep: keep.unwrap_or(0) }).concat();
    if !is_dry {
        runs.delete(&ids)?;
    }
    if args.has(&JSON) {
        return out::json(&serde_json::json!({ "dry_run": is_dry, "run_ids": ids })).map(|()| 0);
    }
    let summary = format!("{} {}", if is_dry { "would delete" } else { "deleted" }, text::count(ids.len(), "run"));
    out::line(&ids.into_iter().chain([summary]).collect::<Vec<_>>().join("\n")).map(|()| 0)
}
