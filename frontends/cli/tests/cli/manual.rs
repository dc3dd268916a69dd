//! The README and the manual, held to the command and to the op table.

use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use opweld::{Graph, Op};

use crate::sandbox::Sandbox;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

fn pages() -> Vec<String> {
    let files = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let manual = files.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    manual.chain(["README.md".into()]).map(read).collect()
}

fn blocks<'p>(page: &'p str, language: &str) -> Vec<&'p str> {
    let fenced = page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    fenced.filter(|(own, _)| *own == language).map(|(_, text)| text).collect()
}

fn graphs(page: &str) -> Vec<&str> {
    let is_graph = |text: &&str| {
        text.lines().any(|line| line.starts_with("graph ") && line.contains(") -> ("))
    };
    blocks(page, "").into_iter().filter(is_graph).collect()
}

#[test]
fn every_graph_parses() {
    let pages = pages();
    let graphs = pages.iter().flat_map(|page| graphs(page)).collect_vec();
    assert!(graphs.len() >= 3);
    for text in graphs {
        text.parse::<Graph>().unwrap_or_else(|error| panic!("{error} in\n{text}"));
    }
}

/// A command that needs a GPU, or the reader's own files, has only its options checked.
#[test]
fn every_command_runs() {
    let mut runs = 0;
    for page in pages() {
        let sandbox = Sandbox::new();
        sandbox.write("block.ow", graphs(&read("README.md"))[0]);
        std::os::unix::fs::symlink(root().join("examples"), sandbox.path("examples")).unwrap();
        let script = blocks(&page, "sh").concat().replace("\\\n", "");
        for line in script.lines().filter_map(|line| line.strip_prefix("opweld ")) {
            let words = line.split_whitespace().take_while(|word| *word != "#").collect_vec();
            let is_missing = |pair: &[&str]| {
                let is_read = pair[0] == words[0] || ["--inputs", "--weights"].contains(&pair[0]);
                is_read && !sandbox.path(pair[1]).exists()
            };
            let can_run = !line.contains("cuda:") && !words.windows(2).any(is_missing);
            sandbox.exits(0, &(words.join(" ") + if can_run { "" } else { " --help" }));
            runs += usize::from(can_run);
        }
    }
    assert!(runs >= 12, "{runs}");
}

#[test]
fn the_reference_has_every_op() {
    let page = read("docs/ir.md");
    let rows = page.lines().filter_map(|line| line.strip_prefix("| ")?.split('|').next());
    let listed = rows.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect_vec();
    let missing = Op::names().filter(|op| *op != "constant" && !listed.contains(op)).collect_vec();
    assert!(missing.is_empty(), "{missing:?}");
}
