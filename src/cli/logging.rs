//! Where log lines go: stderr, and for the daemon a file of bounded size.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Mutex;

use log::LevelFilter;

use super::out;
use crate::error::{Error, Result};
use crate::{lock, store, text};

static FILE: Mutex<Option<LogFile>> = Mutex::new(None);

pub struct LogFile {
    path: PathBuf,
    file: File,
    /// Past this the file becomes `<name>.1`. 0 is never.
    max_bytes: u64,
    /// Whether its lines go to stderr as well.
    is_echoed: bool,
}

impl LogFile {
    pub fn open(path: PathBuf, max_bytes: u64, is_echoed: bool) -> Result<Self> {
        let file = store::private_file()
            .create(true)
            .append(true)
            .open(&path)
            .map_err(|cause| Error::file("open", &path, cause))?;
        Ok(Self { path, file, max_bytes, is_echoed })
    }

    /// From here on it gets every line, those of level info included.
    pub fn install(self) {
        *lock(&FILE) = Some(self);
        log::set_max_level(log::max_level().max(LevelFilter::Info));
    }

    fn append(&mut self, line: &[u8]) -> io::Result<()> {
        if self.max_bytes > 0 && self.file.metadata()?.len() >= self.max_bytes {
            let _ = fs::rename(&self.path, self.path.with_added_extension("1"));
            self.file = store::private_file().create(true).append(true).open(&self.path)?;
        }
        self.file.write_all(line)
    }
}

struct Sink;

impl Write for Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let is_echoed = lock(&FILE).as_mut().is_none_or(|file| file.append(line).is_err() || file.is_echoed);
        if is_echoed {
            out::draw(&String::from_utf8_lossy(line));
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn init(is_verbose: bool) {
    env_logger::Builder::new()
        .filter_module("leviath", LevelFilter::Debug)
        .format(|line, record| {
            writeln!(
                line,
                "{:.3} {} {}",
                jiff::Timestamp::now(),
                record.level(),
                text::printable(&text::one_line(&record.args().to_string(), 2000))
            )
        })
        .target(env_logger::Target::Pipe(Box::new(Sink)))
        .init();
    log::set_max_level(if is_verbose { LevelFilter::Debug } else { LevelFilter::Warn });
}
