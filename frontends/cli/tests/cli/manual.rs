//! The README and the manual, held to the command, the op table and the tree.

use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use opweld::{Graph, Op, PrecisionPlan, Tensor};
use opweld_stand_in::{Model, equip};

use crate::sandbox::{Sandbox, floats};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

fn pages() -> Vec<PathBuf> {
    let files = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let manual = files.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    manual.chain([root().join("README.md")]).collect()
}

fn whole_manual() -> String {
    pages().into_iter().map(read).collect()
}

/// What lies between each pair of marks.
fn within<'t>(text: &'t str, mark: &'t str) -> impl Iterator<Item = &'t str> {
    text.split(mark).skip(1).step_by(2)
}

fn blocks<'t>(text: &'t str, language: &str) -> Vec<&'t str> {
    let fenced = within(text, "```").filter_map(|block| block.split_once('\n'));
    fenced.filter(|(own, _)| *own == language).map(|(_, text)| text).collect()
}

/// The words of a text that start so.
fn names<'t>(text: &'t str, prefix: &'t str) -> impl Iterator<Item = &'t str> {
    let words = text.split(|letter: char| !letter.is_alphanumeric() && !"_-".contains(letter));
    words.filter(move |word| word.starts_with(prefix)).unique()
}

#[test]
fn every_graph_and_plan_works() {
    let manual = whole_manual();
    let sandbox = Sandbox::new();
    assert!(blocks(&manual, "ow").len() >= 5);
    for text in blocks(&manual, "ow") {
        sandbox.write("graph.ow", text);
        sandbox.succeeds("check graph.ow", &["ok"]);
    }
    Graph::from_json(blocks(&read("docs/ir.md"), "json")[0]).unwrap();
    PrecisionPlan::from_json(blocks(&read("docs/precision.md"), "json")[0]).unwrap();
}

/// With what the manual takes to be the reader's own files.
fn readers_folder() -> Sandbox {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink(root().join("examples"), sandbox.path("examples")).unwrap();
    sandbox.write("block.ow", blocks(&read("README.md"), "ow")[0]);
    sandbox.write("mine.ow", read("examples/scale_norm.ow"));
    sandbox.write("model.onnx", include_bytes!("../fixtures/model.onnx"));
    let [ids, mask] = [[1i64, 3], [1, 1]].map(|row| Tensor::new(&[1, 2], &row).unwrap());
    for name in ["real.npz", "typical.npz"] {
        sandbox.save(name, &[("input_ids", ids.clone()), ("attention_mask", mask.clone())]);
    }
    let input = |name, shape: &[usize]| (name, floats(shape, &[0.25; 512]));
    sandbox.save(
        "sample.npz",
        &[
            input("x", &[1, 512]),
            input("res", &[1, 512]),
            input("g", &[512]),
            input("w", &[512, 1]),
        ],
    );
    sandbox
}

#[test]
fn every_command_runs() {
    let runs = run_commands(|page| !page.starts_with("# CUDA"));
    assert!(runs >= 20, "{runs}");
}

#[test]
#[cfg_attr(not(all(feature = "llvm", feature = "cuda")), ignore = "this build serves no GPU")]
fn every_command_for_a_gpu_runs() {
    assert!(run_commands(|page| page.starts_with("# CUDA")) > 0);
}

/// Gives how many the chosen pages have.
fn run_commands(is_chosen: fn(&str) -> bool) -> usize {
    let mut runs = 0;
    for page in pages().into_iter().map(read).filter(|page| is_chosen(page)) {
        let sandbox = readers_folder();
        let script = blocks(&page, "sh").concat().replace("\\\n", "");
        for line in script.lines().filter_map(|line| line.strip_prefix("opweld ")) {
            let words = line.split_whitespace().take_while(|word| *word != "#").join(" ");
            let mut command =
                sandbox.command(&words.replace("--tune ", "--tune --tune-seconds 1 "));
            let output = equip(&mut command, &[Model::new(90)]).output().unwrap();
            assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
            runs += 1;
        }
    }
    runs
}

#[test]
fn all_the_rust_is_compiled_somewhere() {
    let sources = [
        "frontends/cli/tests/snippets.rs",
        "ir/src/op/named/activation.rs",
        "compiler/src/passes/rewrite/rules.rs",
        "compiler/src/passes/rewrite/tests.rs",
    ];
    let packed = |text: &str| text.split_whitespace().collect::<String>();
    let compiled = packed(&sources.map(read).concat());
    for block in blocks(&whole_manual(), "rust") {
        assert!(compiled.contains(&packed(block)), "none of {sources:?} has\n{block}");
    }
}

#[test]
fn the_reference_has_every_op() {
    let page = read("docs/ir.md");
    let rows = page.lines().filter_map(|line| line.strip_prefix("| ")?.split('|').next());
    let listed = rows.flat_map(|cell| within(cell, "`")).collect_vec();
    let missing = Op::names().filter(|op| *op != "constant" && !listed.contains(op)).collect_vec();
    assert!(missing.is_empty(), "{missing:?}");
}

#[test]
fn every_option_is_described() {
    let manual = whole_manual();
    let sandbox = Sandbox::new();
    let described = names(&manual, "--").chain(["--help"]).collect_vec();
    for command in ["compile", "run", "bench", "check", "explain", "grad"] {
        for option in names(&sandbox.succeeds(&format!("{command} --help"), &[]), "--") {
            assert!(described.contains(&option), "{command} {option}");
        }
    }
}

#[test]
fn the_c_functions_and_make_targets_exist() {
    let header = read("runtime/c/include/opweld.h");
    let makefile = read("Makefile");
    for function in names(&read("docs/c.md"), "opweld_") {
        assert!(header.contains(&format!("{function}(")), "{function}");
    }
    let manual = whole_manual();
    let code = within(&manual, "`").flat_map(str::lines);
    let rules = makefile.lines().filter(|line| !line.starts_with(['#', '\t']));
    let targets = rules.filter_map(|line| line.split_once(':')).map(|(targets, _)| targets);
    let targets = targets.flat_map(str::split_whitespace).collect_vec();
    for target in code.filter_map(|line| line.strip_prefix("make ")?.split(' ').next()) {
        assert!(targets.contains(&target), "make {target}");
    }
}

#[test]
fn every_link_and_path_leads_somewhere() {
    let anchor = |heading: &str| {
        let kept = |letter: &char| letter.is_alphanumeric() || " -".contains(*letter);
        heading.to_lowercase().chars().filter(kept).collect::<String>().trim().replace(' ', "-")
    };
    for page in pages() {
        let prose: String = read(&page).split("```").step_by(2).collect();
        for link in prose.split("](").skip(1).filter_map(|rest| rest.split(')').next()) {
            let (file, place) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_place = |line: &str| line.starts_with('#') && anchor(line) == place;
            let leads = target.exists() && (place.is_empty() || read(target).lines().any(is_place));
            assert!(leads || link.starts_with("https://"), "{}: {link}", page.display());
        }
        for path in within(&prose, "`").filter(|code| !code.contains(' ')) {
            let top = path.split_once('/').map(|(top, _)| top).filter(|top| *top != "target");
            let is_in_tree = top.is_some_and(|top| !top.is_empty() && root().join(top).is_dir());
            assert!(!is_in_tree || root().join(path).exists(), "{}: {path}", page.display());
        }
    }
}
