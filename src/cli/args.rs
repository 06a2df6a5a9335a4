//! Reads a command line against the table.

use std::ffi::OsString;
use std::time::Duration;

use lexopt::{Arg, Parser, ValueExt};

use super::table::{ABSENT, COMMANDS, Command, Flag, GLOBAL, Takes};
use crate::error::{Error, Result};
use crate::{config, text};

#[derive(Clone, Default)]
pub struct Args {
    pub command: Option<&'static Command>,
    pub operands: Vec<String>,
    /// `--name VALUE` pairs that are no flags.
    pub inputs: Vec<(String, String)>,
    flags: Vec<(&'static Flag, String)>,
    /// Reading goes on past a mistake, so that a later `--json` or `--help` is still heard.
    first_mistake: Option<Error>,
}

impl From<lexopt::Error> for Error {
    fn from(error: lexopt::Error) -> Self {
        Self::usage(error.to_string())
    }
}

pub fn find_command(name: &str) -> Result<&'static Command> {
    let name = if name == "kill" { "cancel" } else { name };
    COMMANDS.iter().find(|command| command.name == name).ok_or_else(|| {
        match ABSENT.split(' ').any(|absent| absent == name) {
            true => Error::usage(format!("this version of lev has no `{name}` command"))
                .fix("`lev --help` lists those it has"),
            false => Error::usage(format!("`{name}` is not a command"))
                .fix(text::suggest(name, COMMANDS.iter().map(|command| command.name))),
        }
    })
}

pub fn parse(words: impl IntoIterator<Item = OsString>) -> Result<Args> {
    let (mut parser, mut args) = (Parser::from_args(words), Args::default());
    loop {
        let read = match parser.next() {
            Ok(None) => return Ok(args),
            Ok(Some(Arg::Value(word))) if args.command.is_none() => {
                args.command = Some(find_command(&word.to_string_lossy())?);
                Ok(())
            }
            Ok(Some(Arg::Value(word))) => word.string().map(|operand| args.operands.push(operand)).map_err(Error::from),
            Ok(Some(Arg::Short(letter))) => args.read_flag(&format!("-{letter}"), &mut parser),
            Ok(Some(Arg::Long(name))) => args.read_flag(&format!("--{name}"), &mut parser),
            Err(error) => Err(error.into()),
        };
        args.first_mistake = args.first_mistake.or(read.err());
    }
}

impl Args {
    fn known_flags(&self) -> impl Iterator<Item = &'static Flag> + use<> {
        self.command.into_iter().flat_map(Command::flags).chain(GLOBAL.iter().copied())
    }

    fn flag_spelled(&self, word: &str) -> Option<&'static Flag> {
        let is_short = |flag: &Flag| flag.short.is_some_and(|letter| word == format!("-{letter}"));
        self.known_flags().find(|flag| word.strip_prefix("--") == Some(flag.long) || is_short(flag))
    }

    fn read_flag(&mut self, word: &str, parser: &mut Parser) -> Result<()> {
        let attached = |parser: &mut Parser| parser.optional_value().map(OsString::string).transpose();
        // A value may begin with dashes, as a diff does, but it is never one of the command's own flags.
        let following = |parser: &mut Parser| {
            let is_value = |next: &std::ffi::OsStr| next.to_str().is_none_or(|next| self.flag_spelled(next).is_none());
            parser.try_raw_args().and_then(|mut rest| rest.next_if(is_value)).map(OsString::string).transpose()
        };
        let value = |parser: &mut Parser| attached(parser)?.map_or_else(|| following(parser), |value| Ok(Some(value)));
        let Some(flag) = self.flag_spelled(word) else {
            let name = word.strip_prefix("--").filter(|_| self.command.is_some_and(Command::takes_inputs));
            let input = name.zip(value(parser)?).ok_or_else(|| self.unknown_flag(word))?;
            self.inputs.push((input.0.to_owned(), input.1));
            return Ok(());
        };
        let given = match flag.takes {
            Takes::Nothing => String::new(),
            Takes::Attached => attached(parser)?.unwrap_or_default(),
            Takes::Value(name) => value(parser)?
                .ok_or_else(|| Error::usage(format!("{word} needs a value")).fix(format!("write {word} {name}")))?,
        };
        self.flags.push((flag, given));
        Ok(())
    }

    pub fn nearest_flag(&self, word: &str) -> Option<&'static str> {
        text::nearest(word.trim_start_matches('-'), self.known_flags().map(|flag| flag.long))
    }

    pub fn unknown_flag(&self, word: &str) -> Error {
        let help = || {
            format!(
                "`lev {}--help` lists the flags",
                self.command.map_or(String::new(), |command| format!("{} ", command.name))
            )
        };
        Error::usage(format!("unknown flag {word}"))
            .fix(self.nearest_flag(word).map_or_else(help, |near| format!("did you mean `--{near}`?")))
    }

    /// The first thing wrong with the command line as a whole.
    pub fn check(&self) -> Result<()> {
        self.first_mistake.clone().map_or(Ok(()), Err)?;
        let Some(command) = self.command else { return Ok(()) };
        let usage = || format!("the form is `lev {} {}`", command.name, command.operands.join(" "));
        if let Some(extra) = self.operands.get(command.operands.len()) {
            return Err(Error::usage(format!("unexpected argument `{extra}`")).fix(usage()));
        }
        if let Some(missing) = command.operands.get(self.operands.len()).filter(|operand| !operand.starts_with('[')) {
            return Err(Error::usage(format!("{missing} is missing")).fix(usage()));
        }
        let conflict = command.conflicts.iter().find(|(a, b)| self.has(a) && self.has(b));
        conflict.map_or(Ok(()), |(a, b)| {
            Err(Error::usage(format!("--{} and --{} cannot be used together", a.long, b.long)))
        })
    }

    pub fn operand(&self, index: usize) -> Option<&str> {
        self.operands.get(index).map(String::as_str)
    }

    pub fn all<'a>(&'a self, flag: &'a Flag) -> impl Iterator<Item = &'a str> {
        self.flags.iter().filter(move |(given, _)| given.long == flag.long).map(|(_, value)| value.as_str())
    }

    pub fn has(&self, flag: &Flag) -> bool {
        self.all(flag).next().is_some()
    }

    /// The last one given.
    pub fn value<'a>(&'a self, flag: &'a Flag) -> Option<&'a str> {
        self.all(flag).last()
    }

    /// `wanted` says what `read` accepts.
    pub fn parsed<T>(&self, flag: &Flag, wanted: &str, read: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
        let refuse = |value| Error::usage(format!("--{} cannot be `{value}`", flag.long)).fix(format!("give {wanted}"));
        self.value(flag).map(|value| read(value).ok_or_else(|| refuse(value))).transpose()
    }

    pub fn count<T: std::str::FromStr>(&self, flag: &Flag) -> Result<Option<T>> {
        self.parsed(flag, "a whole number", |value| value.parse().ok())
    }

    pub fn duration(&self, flag: &Flag) -> Result<Option<Duration>> {
        self.parsed(flag, "a duration such as 90s, 15m or 2h", config::parse_duration)
    }

    /// For a flag whose value is one of the words that its help lists, with `meanings` in that order.
    pub fn word<T: Copy>(&self, flag: &Flag, meanings: &[T]) -> Result<Option<T>> {
        let Takes::Value(words) = flag.takes else { return Ok(None) };
        let meaning =
            |value: &str| words.split('|').zip(meanings).find(|(word, _)| *word == value).map(|(_, meaning)| *meaning);
        self.parsed(flag, &format!("one of {}", words.replace('|', ", ")), meaning)
    }
}
