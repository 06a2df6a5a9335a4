//! `lev`, a runtime for LLM agents that run with nobody watching.
//!
//! The supported interface is the `lev` command. These modules are its rooms, from the pure ones at
//! the bottom to the front door; `docs/architecture.md` maps them.

pub mod blueprint;
#[cfg(feature = "cli")]
pub mod cli;
pub mod config;
pub mod context;
pub mod control;
pub mod document;
pub mod error;
mod interrupt;
pub mod json_text;
pub mod mime;
pub mod model;
pub mod policy;
pub mod provider;
pub mod run;
pub mod store;
pub mod text;
mod tool;
pub mod toolset;
pub mod world;

/// For `skip_serializing_if`.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A panic ends one run, so a lock that it poisoned must not end the others.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
