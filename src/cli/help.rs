//! `--help`, from the table.

use super::args::{Args, find_command};
use super::out;
use super::table::{COMMANDS, Command, Flag, GLOBAL, Takes};
use crate::error::Result;

pub fn help(args: &Args) -> Result<u8> {
    out::line(&args.operand(0).map(find_command).transpose()?.map_or_else(overview, of_command)).map(|()| 0)
}

pub fn overview() -> String {
    let commands =
        out::columns(COMMANDS.iter().map(|command| vec![format!("  {}", command.name), command.summary.to_owned()]), 2);
    format!(
        "lev runs LLM agents with nobody watching.\n\nUsage: lev COMMAND [FLAGS]\n\nCommands:\n{commands}\n\nFlags:\n{}\n\n\
         Try it, with no key: lev run log-analyzer --demo",
        out::columns(GLOBAL.iter().copied().map(row), 2)
    )
}

pub fn of_command(command: &Command) -> String {
    let inputs = command
        .takes_inputs()
        .then(|| vec!["      --INPUT TEXT|@FILE|@-".to_owned(), "An input that the blueprint declares".to_owned()]);
    let flags = out::columns(inputs.into_iter().chain(command.flags().chain(GLOBAL.iter().copied()).map(row)), 2);
    let usage = [&["lev", command.name], command.operands, &["[FLAGS]"]].concat().join(" ");
    format!(
        "{}\n\nUsage: {usage}\n\nFlags:\n{flags}\n\nExamples:\n  {}",
        command.summary,
        command.examples.join("\n  ")
    )
}

fn row(flag: &Flag) -> Vec<String> {
    let short = flag.short.map_or("   ".to_owned(), |letter| format!("-{letter},"));
    let value = match flag.takes {
        Takes::Value(name) => format!(" {name}"),
        Takes::Nothing | Takes::Attached => String::new(),
    };
    vec![format!("  {short} --{}{value}", flag.long), flag.help.to_owned()]
}
