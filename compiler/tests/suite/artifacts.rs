//! Artifacts as files.

use opweld::{Artifact, ArtifactError, Module, Options, Stage, Target, compile, emit};

use crate::harness::{compare, inputs, parse, random};

const BLOCK: &str = "graph block(x: f32[..., 24], w: f32[24, 50], g: f32[50]) -> (y) { y = rms_norm(gelu(matmul(x, w)), g) }";

fn graph() -> opweld::Graph {
    let weights = random(&mut fastrand::Rng::with_seed(1), opweld::DType::F32, &[24, 50]);
    parse(BLOCK).with_constants(&[("w", &weights)]).unwrap()
}

fn bytes() -> Vec<u8> {
    let mut bytes = Vec::new();
    let options =
        Target::ALL.iter().fold(Options::default(), |options, &target| options.target(target));
    compile(&graph(), &options).unwrap().write(&mut bytes).unwrap();
    bytes
}

#[test]
fn compiling_again_gives_the_same_bytes() {
    assert!(bytes() == bytes());
}

#[test]
fn a_saved_artifact_runs_on_the_best_target() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("block.owa");
    Artifact::from_bytes(bytes()).unwrap().save(&path).unwrap();
    assert!(std::fs::read(&path).unwrap() == bytes());
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);

    let module = Module::load(&path).unwrap();
    assert_eq!(module.target(), Target::host());
    compare(&graph(), &[("loaded".into(), module)], &inputs(&graph(), &[5]));
}

#[test]
fn any_damage_is_refused() {
    let whole = bytes();
    for position in (0..40).chain((40..whole.len()).step_by(97)) {
        let mut changed = whole.clone();
        changed[position] ^= 0x10;
        assert!(Artifact::from_bytes(changed).is_err(), "a change at {position}");
        assert!(Artifact::from_bytes(whole[..position].to_vec()).is_err(), "a cut at {position}");
    }
    let mut newer = whole;
    newer[8] = 2;
    assert!(matches!(
        Artifact::from_bytes(newer),
        Err(ArtifactError::Version { newest: 1, found: 2, .. })
    ));
}

#[test]
fn register_tiles_do_not_spill() {
    let graph = parse(
        "graph g(x: f32[3, 128, 64], w: f32[64, 200]) -> (y) {
            turned = concat(neg(slice(x, axis=2, start=32, len=32)), slice(x, axis=2, len=32), axis=2)
            y = gelu(matmul(attention(add(turned, x), mul(turned, x), x, causal=true), w))
        }",
    );
    for &target in Target::ALL {
        let assembly = emit(&graph, &Options::default().target(target), Stage::Assembly).unwrap();
        let blocks = assembly.split("\n.LBB").flat_map(|block| block.split("\n\tj").next());
        let tiles: Vec<_> =
            blocks.filter(|block| block.matches("vfmadd231ps").count() >= 48).collect();
        let spills =
            |block: &&str| block.lines().any(|line| line.contains("mm") && line.contains("(%rsp)"));
        assert!(tiles.len() >= 3 && !tiles.iter().any(spills), "{target}");
    }
}

#[test]
fn each_target_gets_its_own_vectors() {
    for (target, wanted, unwanted) in
        [(Target::X86_64V3, "%ymm", "%zmm"), (Target::X86_64V4, "%zmm", "call")]
    {
        let assembly = emit(&graph(), &Options::default().target(target), Stage::Assembly).unwrap();
        let products =
            assembly.lines().filter(|line| line.contains("vfmadd231ps") && line.contains(wanted));
        assert!(products.count() >= 48 && !assembly.contains(unwanted), "{target}");
    }
}
