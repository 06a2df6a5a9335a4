//! `lev` as its users meet it: the built binary, real files and processes, and a model on loopback.

mod caller;
mod children;
mod context;
mod crash;
mod daemon;
mod inspect;
mod model_server;
mod output;
mod people;
mod providers;
mod real_server;
mod recovery;
mod seeds;
mod sharing;
mod stages;
mod steering;
mod stopping;
#[path = "../support/mod.rs"]
mod support;
mod tools;
mod validate;
