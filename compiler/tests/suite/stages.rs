//! The compiler's folders are its stages, and none imports a later one.

use std::fs;
use std::path::{Path, PathBuf};

/// Each may use those before it.
const STAGES: [&str; 14] = [
    "error", "target", "analysis", "cost", "search", "passes", "fuse", "schedule", "assemble",
    "options", "pipeline", "tune", "report", "compile",
];

fn sources(path: &Path) -> Vec<PathBuf> {
    if path.is_file() {
        return vec![path.into()];
    }
    fs::read_dir(path).unwrap().flat_map(|entry| sources(&entry.unwrap().path())).collect()
}

/// The first name of each path that starts with `crate::`, outside comments.
fn imports(code: &str) -> impl Iterator<Item = &str> {
    let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    let paths = lines.flat_map(|line| line.split("crate::").skip(1));
    paths.map(|path| path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap())
}

#[test]
fn no_stage_imports_a_later_one() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let rank = |name: &str| STAGES.iter().position(|stage| *stage == name);
    for entry in fs::read_dir(&root).unwrap() {
        let path = entry.unwrap().path();
        let stage = path.file_stem().unwrap().to_str().unwrap();
        if stage == "lib" {
            continue;
        }
        let own = rank(stage).unwrap_or_else(|| panic!("`{stage}` has no place among the stages"));
        for file in sources(&path) {
            for used in imports(&fs::read_to_string(&file).unwrap()) {
                // A name at the crate's root would hide the stage that it comes from.
                assert!(
                    rank(used).is_some_and(|used| used <= own),
                    "{} uses `crate::{used}`",
                    file.display()
                );
            }
        }
    }
}
