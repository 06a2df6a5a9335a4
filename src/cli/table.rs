//! The one table of commands and flags. Parsing and `--help` are both made from it.

use super::args::Args;
use super::{daemon, follow, help, inspect, prune, ps, respond, run, steer, timeline, validate};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takes {
    Nothing,
    Value(&'static str),
    /// Only as `--flag=VALUE`, so that the next word stays an operand.
    Attached,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Flag {
    pub long: &'static str,
    pub short: Option<char>,
    pub takes: Takes,
    pub help: &'static str,
}

const fn switch(long: &'static str, help: &'static str) -> Flag {
    Flag { long, short: None, takes: Takes::Nothing, help }
}

const fn option(long: &'static str, value: &'static str, help: &'static str) -> Flag {
    Flag { takes: Takes::Value(value), ..switch(long, help) }
}

impl Flag {
    const fn or(self, short: char) -> Self {
        Self { short: Some(short), ..self }
    }
}

pub const HELP: Flag = switch("help", "Show this help").or('h');
pub const VERSION: Flag = switch("version", "Show the version").or('V');
pub const VERBOSE: Flag = switch("verbose", "Log each model call on stderr").or('v');
pub const JSON: Flag = switch("json", "Print JSON");

pub const TASK: Flag =
    option("task", "TEXT|FILE|-", "The task: its text, a file that holds it, or - for stdin").or('t');
pub const SEED: Flag = option("seed", "NAME=VALUE", "Give an input whose name is also a flag's; repeatable");
pub const MODEL: Flag = option("model", "MODEL", "Use provider/model, or a bare model name, in every stage").or('m');
pub const WORKDIR: Flag = option("workdir", "DIR", "Where tools work and files are confined (default: here)");
pub const RUN_KEY: Flag = option("run-key", "KEY", "Run at most once: repeating the command resumes or reprints");
pub const NO_SEED_COMMANDS: Flag = switch("no-seed-commands", "Do not run the blueprint's command seeds");
pub const OUTPUT_FORMAT: Flag =
    option("output-format", "LABEL", "The answer's format; json, xml, yaml, toml and csv are checked");
pub const OUTPUT_INSTRUCTIONS: Flag = option("output-instructions", "TEXT", "More about the answer's shape");
pub const OUTPUT_SCHEMA: Flag = option("output-schema", "JSON|@FILE", "A JSON Schema that the answer must fit");
pub const DEMO: Flag = switch("demo", "Run the blueprint's own test case with scripted replies; needs no key");
pub const COUNT: Flag = option("count", "N", "Start this many runs alike");
pub const MAX_DEPTH: Flag = option("max-depth", "N", "How deep sub-agents may nest, in place of the blueprint's limit");
pub const ATTACH: Flag = option("attach", "PATH", "Refused in this version, which attaches no files");

pub const WAIT: Flag = switch("wait", "Run in this process, not the daemon, and print the answer");
pub const EVENTS: Flag = switch("events", "Print events as JSON Lines, the last being the --json object");
pub const PROGRESS: Flag = option("progress", "auto|plain|quiet", "What stderr shows; quiet is silent on success");
pub const YOLO: Flag =
    Flag { takes: Takes::Attached, ..switch("yolo", "Approve all that is not denied, and offer no question tools") };
pub const ALLOW: Flag = option("allow", "TOOL", "Run this tool without asking; repeatable, * for all");
pub const ON_ASK: Flag =
    option("on-ask", "prompt|stop|deny|wait", "When a person is needed (default: prompt on a terminal, else stop)");
pub const STRICT: Flag = switch("strict", "Exit 3 if the run finished by giving something up");
pub const MAX_COST: Flag = option("max-cost", "USD", "Pause at this cost");
pub const MAX_TOKENS: Flag = option("max-tokens", "N", "Pause at this many tokens");
pub const MAX_TURNS: Flag = option("max-turns", "N", "Pause at this many model turns");
pub const MAX_TIME: Flag = option("max-time", "DURATION", "Pause after this much working time, such as 90s or 15m");
pub const LOCK_WAIT: Flag = option("lock-wait", "DURATION", "Wait this long for a run that another process holds");

pub const CHOICE: Flag = option("choice", "N", "Pick an option, counting from 0");
pub const APPROVE: Flag = switch("approve", "Allow the call, or answer yes");
pub const DENY: Flag = switch("deny", "Refuse the call, or answer no");
pub const FEEDBACK: Flag = option("feedback", "TEXT", "With --deny: what the model is told");
pub const SESSION: Flag = switch("session", "With --approve: for the rest of the run");
pub const RUN: Flag = switch("run", "The same as --session");
pub const STAGE: Flag = switch("stage", "With --approve: for the rest of the stage");

pub const DENY_WARNINGS: Flag = switch("deny-warnings", "Fail on warnings too");
pub const GRAPH: Flag = switch("graph", "Draw the stages and their edges");
pub const WIDTH: Flag = option("width", "N", "With --graph: the most columns to use (default: 120)");

pub const RAW: Flag = switch("raw", "Print the answer alone");
pub const ARTIFACT: Flag = option("artifact", "NAME", "Print this artifact's bytes");
pub const REGIONS: Flag = switch("regions", "Add the most that each region held");
pub const VISITS: Flag = switch("visits", "Add a row for each visit");
pub const CALLS: Flag = switch("calls", "Add a row for each model call");
pub const TREE: Flag = switch("tree", "Add the runs below it");
pub const FULL: Flag = switch("full", "Add the text of every entry");
pub const ALL: Flag = switch("all", "Add the runs on disk that no process holds");

pub const FORCE: Flag = switch("force", "Kill the process that holds the run if it does not answer");
pub const SOCKET: Flag = option("socket", "PATH", "Listen here; control.sock becomes a link to it");
pub const DETACHED: Flag = switch("detached", "Log only to daemon.log, and print one JSON line when ready or failed");
pub const OLDER_THAN: Flag =
    option("older-than", "DURATION", "Only runs that ended this long ago (default: 30d, unless --keep is given)");
pub const KEEP: Flag = option("keep", "N", "Spare the N runs that ended last");
pub const DRY_RUN: Flag = switch("dry-run", "List what would be deleted");

pub const GLOBAL: &[&Flag] = &[&VERBOSE, &HELP, &VERSION];

const HOSTING: &[&Flag] = &[
    &WAIT,
    &JSON,
    &EVENTS,
    &PROGRESS,
    &YOLO,
    &ALLOW,
    &ON_ASK,
    &STRICT,
    &MAX_COST,
    &MAX_TOKENS,
    &MAX_TURNS,
    &MAX_TIME,
    &LOCK_WAIT,
];

pub struct Command {
    pub name: &'static str,
    /// Optional ones are in brackets.
    pub operands: &'static [&'static str],
    pub summary: &'static str,
    flags: &'static [&'static [&'static Flag]],
    /// Pairs that cannot be given together.
    pub conflicts: &'static [(&'static Flag, &'static Flag)],
    pub examples: &'static [&'static str],
    pub run: fn(&Args) -> Result<u8>,
}

impl Command {
    pub fn flags(&self) -> impl Iterator<Item = &'static Flag> + Clone + use<> {
        self.flags.iter().copied().flatten().copied()
    }

    /// Whether any other `--name VALUE` is an input of the blueprint.
    pub fn takes_inputs(&self) -> bool {
        self.flags().any(|flag| *flag == SEED)
    }

    /// Whether a bad command line too ends in the command's own closing report.
    pub fn reports_own_errors(&self) -> bool {
        self.flags().any(|flag| *flag == EVENTS)
    }
}

pub const COMMANDS: &[Command] = &[
    Command {
        name: "run",
        operands: &["[PATH]"],
        summary: "Run an agent: a blueprint's directory or file, or an installed or bundled name",
        flags: &[
            &[&TASK, &SEED, &MODEL, &WORKDIR, &RUN_KEY, &DEMO],
            HOSTING,
            &[&OUTPUT_FORMAT, &OUTPUT_INSTRUCTIONS, &OUTPUT_SCHEMA, &NO_SEED_COMMANDS, &COUNT, &MAX_DEPTH, &ATTACH],
        ],
        conflicts: &[(&JSON, &EVENTS), (&DEMO, &MODEL), (&DEMO, &WORKDIR), (&DEMO, &TASK), (&DEMO, &RUN_KEY)],
        examples: &[
            "lev run log-analyzer --demo",
            "lev run ./triage -t tickets.md --yolo --max-time 1h",
            "lev run log-analyzer --wait --workdir /var/log/app -t 'Why did checkout fail?' --max-cost 1",
            "git diff | lev run ./reviewer --wait --diff @- --run-key \"review-$(git rev-parse HEAD)\"",
        ],
        run: run::run,
    },
    Command {
        name: "resume",
        operands: &["RUN_ID"],
        summary: "Go on with a run that paused, waits for an answer, or whose process died",
        flags: &[HOSTING],
        conflicts: &[(&JSON, &EVENTS)],
        examples: &["lev resume RUN_ID", "lev resume RUN_ID --wait --max-cost 5"],
        run: run::resume,
    },
    Command {
        name: "watch",
        operands: &["RUN_ID"],
        summary: "Follow a run until it stops, and exit as --wait would",
        flags: &[&[&JSON, &EVENTS, &PROGRESS, &ON_ASK]],
        conflicts: &[(&JSON, &EVENTS)],
        examples: &["lev watch RUN_ID --on-ask wait"],
        run: follow::watch,
    },
    Command {
        name: "msg",
        operands: &["RUN_ID", "TEXT"],
        summary: "Give a run a message for its next model call",
        flags: &[&[&ATTACH]],
        conflicts: &[],
        examples: &["lev msg RUN_ID 'Leave the migrations alone'"],
        run: steer::msg,
    },
    Command {
        name: "pause",
        operands: &["RUN_ID"],
        summary: "Pause a run and those below it, after the steps under way",
        flags: &[],
        conflicts: &[],
        examples: &["lev pause RUN_ID"],
        run: steer::pause,
    },
    Command {
        name: "cancel",
        operands: &["RUN_ID"],
        summary: "Cancel a run and those below it (also: kill)",
        flags: &[&[&FORCE]],
        conflicts: &[],
        examples: &["lev cancel RUN_ID"],
        run: steer::cancel,
    },
    Command {
        name: "respond",
        operands: &["[REQUEST_ID]", "[VALUE]"],
        summary: "Answer a run's request, or list the open ones",
        flags: &[&[&APPROVE, &DENY, &FEEDBACK, &CHOICE, &STAGE, &SESSION, &RUN, &JSON]],
        conflicts: &[(&APPROVE, &DENY), (&STAGE, &SESSION), (&STAGE, &RUN)],
        examples: &["lev respond", "lev respond REQUEST_ID --deny --feedback 'Use the staging database'"],
        run: respond::respond,
    },
    Command {
        name: "validate",
        operands: &["[PATH]"],
        summary: "Check a blueprint",
        flags: &[&[&DENY_WARNINGS, &GRAPH, &WIDTH, &JSON]],
        conflicts: &[],
        examples: &["lev validate log-analyzer --graph", "lev validate ./my-agent --deny-warnings"],
        run: validate::validate,
    },
    Command {
        name: "ps",
        operands: &[],
        summary: "List runs",
        flags: &[&[&ALL, &JSON]],
        conflicts: &[],
        examples: &["lev ps --all"],
        run: ps::ps,
    },
    Command {
        name: "result",
        operands: &["RUN_ID"],
        summary: "Print the answer that a run submitted",
        flags: &[&[&RAW, &ARTIFACT, &JSON]],
        conflicts: &[(&RAW, &JSON), (&ARTIFACT, &JSON), (&ARTIFACT, &RAW)],
        examples: &["lev result RUN_ID --raw > answer.md"],
        run: inspect::result,
    },
    Command {
        name: "stages",
        operands: &["RUN_ID"],
        summary: "Show what each stage of a run cost",
        flags: &[&[&REGIONS, &VISITS, &JSON]],
        conflicts: &[],
        examples: &["lev stages RUN_ID --regions"],
        run: inspect::stages,
    },
    Command {
        name: "timeline",
        operands: &["RUN_ID"],
        summary: "Show where a run's time went",
        flags: &[&[&CALLS, &TREE, &JSON]],
        conflicts: &[],
        examples: &["lev timeline RUN_ID --calls"],
        run: timeline::timeline,
    },
    Command {
        name: "context",
        operands: &["RUN_ID"],
        summary: "Show how a run's context changed, and what it holds now",
        flags: &[&[&FULL, &JSON]],
        conflicts: &[],
        examples: &["lev context RUN_ID --full"],
        run: inspect::context,
    },
    Command {
        name: "daemon",
        operands: &["[start|stop|restart|status]"],
        summary: "Host detached runs; with no action, in the foreground",
        flags: &[&[&SOCKET, &DETACHED]],
        conflicts: &[],
        examples: &["lev daemon status", "lev daemon restart"],
        run: daemon::daemon,
    },
    Command {
        name: "prune",
        operands: &[],
        summary: "Delete finished runs, never one that can be resumed",
        flags: &[&[&OLDER_THAN, &KEEP, &DRY_RUN, &JSON]],
        conflicts: &[],
        examples: &["lev prune --older-than 7d --keep 100 --dry-run"],
        run: prune::prune,
    },
    Command {
        name: "help",
        operands: &["[COMMAND]"],
        summary: "Show the help of a command",
        flags: &[],
        conflicts: &[],
        examples: &["lev help run"],
        run: help::help,
    },
];

/// Commands of Leviath 0.6.4 that this version lacks, so that they are not taken for typing mistakes.
pub const ABSENT: &str = "add agent-client approvals auth blobs create dash deps doctor list mcp mime models pack policy \
    providers rage remove serve setup test tools update yolo";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_command_is_described_and_its_flags_are_distinct() {
        for command in COMMANDS {
            let flags: Vec<&Flag> = command.flags().chain(GLOBAL.iter().copied()).collect();
            for (index, flag) in flags.iter().enumerate() {
                let clashes =
                    |other: &&Flag| other.long == flag.long || other.short.is_some() && other.short == flag.short;
                assert!(!flags[..index].iter().any(clashes), "lev {} --{}", command.name, flag.long);
                assert!(help::of_command(command).contains(flag.help));
            }
            assert!(
                command.conflicts.iter().all(|(a, b)| flags.contains(a) && flags.contains(b)),
                "lev {}",
                command.name
            );
            assert!(!command.examples.is_empty() && !ABSENT.split(' ').any(|name| name == command.name));
        }
    }

    #[test]
    fn the_manual_names_every_flag() {
        let manual = include_str!("../../docs/cli.md");
        for flag in COMMANDS.iter().flat_map(Command::flags) {
            assert!(manual.contains(&format!("--{}", flag.long)), "--{}", flag.long);
        }
    }
}
