//! A throwaway install of `lev`, and a scripted model on loopback.

#![allow(dead_code, unused_imports, reason = "the tests and the benchmark each use a part")]

mod install;
mod model;

pub use install::*;
pub use model::*;
pub use serde_json::{Value, json};

#[track_caller]
pub fn assert_has(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "`{part}` is not in:\n{}", text.as_ref());
}

#[track_caller]
pub fn assert_lacks(text: impl AsRef<str>, part: &str) {
    assert!(!text.as_ref().contains(part), "`{part}` is in:\n{}", text.as_ref());
}
