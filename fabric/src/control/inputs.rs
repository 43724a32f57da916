//! Variables and small files, which hold settings and secrets. Each kind is read only here.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::Path,
};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A variable that holds a path or a password, in which spaces count. One that is blank is unset.
///
/// Line ends at its end are dropped: they come from a file of variables that Windows saved, or from a
/// secret that was made with `echo`.
pub fn variable(name: &str) -> Option<OsString> {
    let value = env::var_os(name).filter(|it| !it.as_bytes().trim_ascii().is_empty())?;
    let last = value.as_bytes().iter().rposition(|it| !b"\r\n".contains(it))?;
    Some(OsStr::from_bytes(&value.as_bytes()[..=last]).to_owned())
}

/// Any other [`variable`], without the space around it.
pub fn text_variable(name: &str) -> Option<String> {
    variable(name).map(|it| it.to_string_lossy().trim().to_owned())
}

/// The lines of a [small file](read_text) that are not blank, each with its number and without the space
/// around it.
pub fn read_lines(path: &Path) -> io::Result<Vec<(usize, String)>> {
    // Files that were joined with `cat` have a byte order mark in the middle.
    let is_space = |it: char| it.is_whitespace() || it == '\u{feff}';
    let text = read_text(path)?;
    let lines =
        text.lines().flat_map(|it| it.split('\r')).map(|it| it.trim_matches(is_space).to_owned());
    Ok((1..).zip(lines).filter(|it| !it.1.is_empty()).collect())
}

/// A small file in UTF-8 or, with a byte order mark, UTF-16.
pub fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("it has over 1 MiB"));
    }
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit))
            .collect::<Result<_, _>>()
            .ok()
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    text.ok_or_else(|| io::Error::other("it is not text"))
}
