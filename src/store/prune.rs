//! Deletes finished run trees. A tree that is live, or could be resumed, is never touched.

use std::fs::{self, File};
use std::time::Duration;

use fs2::FileExt;

use super::{Runs, make_directory, now};
use crate::error::{Error, Result};
use crate::run::{State, Stop};

const TRASH: &str = ".trash";

/// A tree is kept if either rule that is set keeps it.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// Since it ended.
    pub older_than: Option<Duration>,
    /// The newest of the finished trees.
    pub keep: usize,
}

impl Runs {
    /// Keeps the run's tree from being pruned for as long as the file is open, so that its answer can still be read.
    pub fn pin(&self, id: &str) -> Option<File> {
        File::open(self.path(id)).ok().filter(|directory| FileExt::try_lock_shared(directory).is_ok())
    }

    fn is_pinned(&self, id: &str) -> bool {
        let lock = File::open(self.path(id)).and_then(|directory| directory.try_lock_exclusive());
        lock.is_err_and(|cause| cause.kind() == std::io::ErrorKind::WouldBlock)
    }

    /// The trees to delete, each as its run ids with the root first.
    pub fn prunable(&self, retention: Retention) -> Vec<Vec<String>> {
        let is_over = |state: &State| state.has_ended() && !self.is_marked(state.id()) && !self.is_pinned(state.id());
        let finished = self.ids().into_iter().filter_map(|id| {
            let root = self.load_if_any(&id).ok()??;
            // One whose parent is gone is what a prune left when it was cut short.
            let is_orphan = root.start.ancestors.last().is_some_and(|parent| !self.path(parent).exists());
            let is_root = root.start.ancestors.is_empty() && root.stop.as_ref().is_some_and(Stop::is_final);
            let tree = if root.children.is_empty() {
                vec![root]
            } else {
                self.load_tree(&id).ok().filter(|_| is_root || is_orphan)?
            };
            let ended_at = tree.iter().map(|state| state.updated_at).max()?;
            ((is_root || is_orphan) && tree.iter().all(is_over))
                .then(|| (ended_at, tree.iter().map(|state| state.id().to_owned()).collect()))
        });
        let mut finished: Vec<(u64, Vec<String>)> = finished.collect();
        finished.sort_by_key(|(ended_at, _)| std::cmp::Reverse(*ended_at));
        let is_old = |ended_at: u64| {
            retention.older_than.is_none_or(|age| Duration::from_millis(now().saturating_sub(ended_at)) >= age)
        };
        finished
            .into_iter()
            .skip(retention.keep)
            .filter(|(ended_at, _)| is_old(*ended_at))
            .map(|(_, ids)| ids)
            .collect()
    }

    /// Each run leaves in one step, so that nobody ever sees half of one. Its run key is free afterwards.
    pub fn delete(&self, ids: &[String]) -> Result<()> {
        let trash = self.directory.join(TRASH);
        make_directory(&trash).map_err(|cause| Error::file("create", &trash, cause))?;
        ids.iter().try_for_each(|id| {
            fs::rename(self.path(id), trash.join(id)).map_err(|cause| Error::file("delete", &self.path(id), cause))
        })?;
        self.forget_keys(&ids.iter().map(String::as_str).collect());
        fs::remove_dir_all(&trash).map_err(|cause| Error::file("delete", &trash, cause))
    }
}
