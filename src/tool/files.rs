//! The file tools.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write as _};
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, FileType, OFlags};

use super::workdir::{PathError, Place, Workdir};
use crate::run::{Job, Stamp, ToolOutput};
use crate::text;
use crate::toolset::ReadFile;

const MAX_RESULT_BYTES: usize = 256 << 10;
const MAX_EDITED_BYTES: u64 = 64 << 20;

/// Writes that are thrown away, and reads that are empty.
fn is_null(path: &str) -> bool {
    path == "/dev/null" || path == "NUL"
}

fn refuse_binary(bytes: &[u8]) -> io::Result<()> {
    if bytes.contains(&0) { Err(io::Error::other("it is binary or UTF-16, not UTF-8 text")) } else { Ok(()) }
}

/// At most `max_bytes` of a text file, and the size of all of it.
pub fn text_of(workdir: &Workdir, path: &str, max_bytes: usize) -> Result<(String, u64), PathError> {
    if is_null(path) {
        return Ok(Default::default());
    }
    let file = workdir.open(path)?;
    let size = file.metadata()?.len();
    // A few bytes more, so that a character across the limit is left out whole.
    let wanted = max_bytes as u64 + 3;
    let mut bytes = Vec::with_capacity(size.min(wanted) as usize + 1);
    file.take(wanted).read_to_end(&mut bytes)?;
    refuse_binary(&bytes)?;
    let content = String::from_utf8_lossy(&bytes);
    Ok((if size > max_bytes as u64 { text::head(&content, max_bytes) } else { &content }.to_owned(), size))
}

/// The result for the model, and whether it is the whole file.
fn show(workdir: &Workdir, path: &str, max_bytes: usize) -> Result<(String, bool), PathError> {
    Ok(match text_of(workdir, path, max_bytes)? {
        (_, 0) => ("[The file is empty.]".to_owned(), false),
        (content, size) if size > max_bytes as u64 => {
            let (shown, line) = (content.len(), content.matches('\n').count() + 1);
            (
                format!(
                    "{content}\n[truncated] {shown} of {size} bytes. read_file goes on with offset {line}, or searches with pattern."
                ),
                false,
            )
        }
        (content, _) => (content, true),
    })
}

fn cannot_read(workdir: &Workdir, path: &str, error: PathError) -> ToolOutput {
    match error {
        PathError::Io(cause) if cause.kind() == io::ErrorKind::IsADirectory => {
            let listing = list_dir(workdir, path).unwrap_or_default();
            ToolOutput::error(format!(
                "{path} is a directory. It holds:\n{}",
                listing.lines().take(50).collect::<Vec<_>>().join("\n")
            ))
        }
        error => ToolOutput::error(format!("cannot read {path}: {error}")),
    }
}

pub fn read_file(workdir: &Workdir, read: &ReadFile, wants_files: bool) -> ToolOutput {
    let path = &read.path;
    let shown = match read {
        ReadFile { offset: None, limit: None, pattern: None, .. } => show(workdir, path, MAX_RESULT_BYTES),
        _ => workdir.open(path).and_then(|file| Ok((select_lines(file, read)?, false))),
    };
    match shown {
        Ok((text, true)) if wants_files => {
            ToolOutput { files: vec![(path.clone(), text.clone())], ..ToolOutput::ok(text) }
        }
        Ok((text, _)) => ToolOutput::ok(text),
        Err(error) => cannot_read(workdir, path, error),
    }
}

/// A range of a file's lines, or those in it that match. Memory stays flat whatever the file's size.
fn select_lines(file: File, read: &ReadFile) -> io::Result<String> {
    let pattern = read.pattern.as_deref().filter(|pattern| !pattern.is_empty());
    let pattern = pattern.map(regex::bytes::Regex::new).transpose().map_err(io::Error::other)?;
    let (first, limit) = (read.offset.unwrap_or(1), read.limit.filter(|&limit| limit > 0).unwrap_or(usize::MAX));
    let mut file = BufReader::with_capacity(64 << 10, file);
    refuse_binary(file.fill_buf()?)?;
    let (mut shown, mut line) = (String::new(), Vec::new());
    let (mut number, mut selected, mut kept, mut is_full) = (0, 0, 0, false);
    while file.by_ref().take(MAX_RESULT_BYTES as u64 / 2).read_until(b'\n', &mut line)? > 0 {
        let is_cut = !line.ends_with(b"\n") && file.skip_until(b'\n')? > 0;
        number += 1;
        if number >= first && pattern.as_ref().is_none_or(|pattern| pattern.is_match(line.trim_ascii_end())) {
            selected += 1;
            is_full |= kept == limit || shown.len() + line.len() > MAX_RESULT_BYTES;
            if is_full && pattern.is_none() {
                return Ok(shown + &format!("[truncated] The file goes on at offset {number}."));
            } else if !is_full {
                kept += 1;
                shown.extend(pattern.as_ref().map(|_| format!("{number}: ")));
                shown.extend([&*String::from_utf8_lossy(&line), if is_cut { " [line truncated]\n" } else { "" }]);
            }
        }
        line.clear();
    }
    Ok(match pattern {
        // First, so that a later cut cannot take the count away.
        Some(_) => format!("[{selected} of {number} lines match; {kept} shown]\n{shown}"),
        None if shown.is_empty() => format!("[The file has {}.]", text::count(number, "line")),
        None => shown,
    })
}

pub fn read_files(workdir: &Workdir, paths: &[String], wants_files: bool) -> ToolOutput {
    if paths.is_empty() {
        return ToolOutput::error("`paths` is empty");
    }
    let (mut sections, mut files, mut room) = (Vec::new(), Vec::new(), MAX_RESULT_BYTES);
    for path in paths {
        let (content, is_whole) =
            show(workdir, path, room).unwrap_or_else(|error| (cannot_read(workdir, path, error).text, false));
        room = room.saturating_sub(content.len());
        sections.push(format!("### [{path}]\n{content}"));
        files.push((is_whole && wants_files).then(|| (path.clone(), content)));
    }
    // Pointers replace the whole result, so they must not hide one file's error.
    ToolOutput {
        files: files.into_iter().collect::<Option<_>>().unwrap_or_default(),
        ..ToolOutput::ok(sections.join("\n\n"))
    }
}

pub fn list_dir(workdir: &Workdir, path: &str) -> Result<String, String> {
    let list = || -> Result<Vec<String>, PathError> {
        let directory = workdir.locate(path, false)?.open(OFlags::DIRECTORY)?;
        let mut lines = Vec::new();
        for entry in rustix::fs::Dir::read_from(&directory)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy();
            let Ok(stat) = rustix::fs::statat(&directory, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW) else {
                continue;
            };
            lines.push(match FileType::from_raw_mode(stat.st_mode) {
                _ if name == "." || name == ".." => continue,
                FileType::Directory => format!("{name}/"),
                FileType::Symlink => format!("{name} (link)"),
                _ => format!("{name} ({}B)", stat.st_size),
            });
        }
        lines.sort();
        Ok(lines)
    };
    let listing = list().map_err(|error| format!("cannot list {path}: {error}"))?.join("\n");
    Ok(if listing.is_empty() {
        "[The directory is empty.]".to_owned()
    } else {
        text::cut(&listing, MAX_RESULT_BYTES / text::BYTES_PER_TOKEN).into_owned()
    })
}

#[derive(Clone, Copy)]
pub enum Write<'a> {
    Replace(&'a str),
    Append(&'a str),
    Edit { old: &'a str, new: &'a str },
}

pub fn modify(workdir: &Workdir, path: &str, write: Write, job: &Job) -> ToolOutput {
    let done = match job.begun_at {
        _ if is_null(path) => Ok(()),
        // A file that looks as it did was not written. One that does not must show this very write.
        Some(before) if before != workdir.stamp(path) => match has_landed(workdir, path, write, before) {
            Ok(true) => Ok(()),
            _ => return ToolOutput::interrupted(),
        },
        _ => perform(workdir, path, write),
    };
    if let Err(error) = done {
        return ToolOutput::error(format!("cannot change {path}: {error}"));
    }
    let receipt = match write {
        Write::Replace(content) => format!("Wrote {} bytes to {path}", content.len()),
        Write::Append(content) => format!("Appended {} bytes to {path}", content.len()),
        Write::Edit { .. } => format!("Edited {path}"),
    };
    let files = job.wants_files.then(|| show(workdir, path, MAX_RESULT_BYTES).ok()).flatten();
    ToolOutput {
        files: Vec::from_iter(files.map(|(content, _)| (path.to_owned(), content))),
        ..ToolOutput::ok(receipt)
    }
}

fn perform(workdir: &Workdir, path: &str, write: Write) -> Result<(), PathError> {
    let place = workdir.locate(path, !matches!(write, Write::Edit { .. }))?;
    match write {
        Write::Replace(content) => replace(&place, content)?,
        Write::Append(content) => {
            let mut file = place.open_file(OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE)?;
            file.write_all(content.as_bytes())?;
            file.sync_data()?;
        }
        Write::Edit { old, new } => {
            replace(&place, &edited(&whole_text(place.open_file(OFlags::RDONLY)?)?, old, new)?)?
        }
    }
    Ok(())
}

fn whole_text(file: File) -> io::Result<String> {
    if file.metadata()?.len() > MAX_EDITED_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_EDITED_BYTES >> 20)));
    }
    io::read_to_string(file)
}

fn edited(content: &str, old: &str, new: &str) -> io::Result<String> {
    let overlaps = |at: usize| content[content.ceil_char_boundary(at + 1)..].contains(old);
    match content.find(old) {
        _ if old.is_empty() => Err(io::Error::other("old_str is empty")),
        None if content.contains("\r\n") && old.contains('\n') && !old.contains('\r') => {
            Err(io::Error::other("old_str does not occur in it; its lines end in \\r\\n"))
        }
        None => Err(io::Error::other("old_str does not occur in it")),
        Some(at) if overlaps(at) => Err(io::Error::other(format!(
            "old_str occurs {} times; give more of the text around it",
            content.matches(old).count().max(2)
        ))),
        Some(_) => Ok(content.replacen(old, new, 1)),
    }
}

/// By way of a new file, so that a crash or a full disk leaves the old content whole.
fn replace(place: &Place, content: &str) -> io::Result<()> {
    // Opened for writing, so that a file which may not be written is not replaced either.
    let old = match place.open_file(OFlags::WRONLY) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
        opened => Some(opened?.metadata()?),
    };
    let name = format!(".lev-{}.tmp", crate::store::random_hex::<6>());
    let draft = Place { directory: place.directory.try_clone()?, name: name.into() };
    let mut file = draft.open(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
    let mut commit = || {
        if let Some(old) = &old {
            // Only root may give a file away, and anyone else's own file needs no such change.
            let _ = std::os::unix::fs::fchown(&file, Some(old.uid()), Some(old.gid()));
            file.set_permissions(old.permissions())?;
        }
        file.write_all(content.as_bytes())?;
        file.sync_data()?;
        Ok(rustix::fs::renameat(&place.directory, &draft.name, &place.directory, &place.name)?)
    };
    commit().inspect_err(|_| {
        let _ = rustix::fs::unlinkat(&place.directory, &draft.name, AtFlags::empty());
    })
}

fn has_landed(workdir: &Workdir, path: &str, write: Write, before: Stamp) -> Result<bool, PathError> {
    let mut file = workdir.open(path)?;
    Ok(match write {
        Write::Replace(content) => whole_text(file)? == content,
        Write::Append(content) => {
            file.seek(SeekFrom::Start(before.size))?;
            io::read_to_string(file.take(content.len() as u64))? == content
        }
        Write::Edit { old, new } => {
            let content = whole_text(file)?;
            (content.len() + old.len()) as u64 == before.size + new.len() as u64
                && content.contains(new)
                && (new.contains(old) || !content.contains(old))
        }
    })
}
