//! Writing a file whole or not at all.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

/// Makes `path` hold all that `fill` writes, or leaves it alone. A file that is replaced passes on
/// its permissions, and its owner and group where the system allows that.
pub fn replace_file(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let fill = |file: &File| {
        let mut writer = BufWriter::new(file);
        fill(&mut writer)?;
        writer.flush()
    };
    let old = path.metadata().ok();
    // A device or a pipe is written to, never replaced.
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return fill(&File::create(path)?);
    }
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    // The old file may be private, so no one else can open the new one until it has the old mode.
    let mode = if old.is_some() { 0o600 } else { 0o666 };
    let create = |name: &Path| File::options().write(true).create_new(true).mode(mode).open(name);
    let temporary = tempfile::Builder::new().make_in(path.parent().unwrap_or(&path), create)?;
    fill(temporary.as_file())?;
    if let Some(old) = &old {
        pass_on_access(old, temporary.as_file())?;
    }
    temporary.persist(&path)?;
    Ok(())
}

fn pass_on_access(old: &Metadata, new: &File) -> io::Result<()> {
    let mut mode = old.mode() & 0o777;
    if fchown(new, None, Some(old.gid())).is_err() && new.metadata()?.gid() != old.gid() {
        // The writer's own group is to get no more than everyone had.
        let others = mode & 0o007;
        mode &= 0o707 | others << 3;
    }
    // Some file systems have one mode for all their files, and refuse to set any.
    if new.metadata()?.mode() & 0o777 != mode {
        new.set_permissions(Permissions::from_mode(mode))?;
    }
    // Only root can give a file away.
    _ = fchown(new, Some(old.uid()), None);
    Ok(())
}
