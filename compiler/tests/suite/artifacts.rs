//! Artifacts as files.

use opweld::{
    Artifact, ArtifactError, Backend, Device, Module, Options, Stage, Target, Tensor, compile, emit,
};

use crate::harness::{artifact_bytes, compare, inputs, parse, random};

const BLOCK: &str = "graph block(x: f32[..., 24], w: f32[24, 50], g: f32[50]) -> (y) { y = rms_norm(gelu(matmul(x, w)), g) }";

fn graph() -> opweld::Graph {
    let weights = random(&mut fastrand::Rng::with_seed(1), opweld::DType::F32, &[24, 50]);
    parse(BLOCK).with_constants(&[("w", &weights)]).unwrap()
}

fn bytes_from(backend: Backend) -> Vec<u8> {
    let options = Target::ALL.iter().copied().fold(Options::default(), Options::target);
    artifact_bytes(&graph(), &options.backend(backend))
}

fn bytes() -> Vec<u8> {
    bytes_from(Backend::default())
}

#[test]
fn compiling_again_gives_the_same_bytes() {
    for &backend in Backend::AVAILABLE {
        assert!(bytes_from(backend) == bytes_from(backend), "{backend}");
    }
}

const VERSION_1: &[u8] = include_bytes!("../fixtures/version_1.owa");

fn check_version_1(device: Device) {
    let graph = parse(include_str!("../fixtures/version_1.ow"));
    let module = Module::on(Artifact::from_bytes(VERSION_1).unwrap(), device).unwrap();
    let modules = [("stored".into(), module)];
    for sizes in [[3, 1], [7, 20_000]] {
        compare(&graph, &modules, &inputs(&graph, &sizes));
    }
    let [table, rows] = [inputs(&graph, &[3, 1]).remove(0), Tensor::new(&[1], &[3i64]).unwrap()];
    assert_eq!(
        modules[0].1.run(&[&table, &rows]).unwrap_err().to_string(),
        "`y`: an index is out of range; the axis has 3 entries, so an index must be at least -3 and below 3"
    );
}

#[test]
fn an_artifact_of_version_1_still_runs() {
    check_version_1(Device::Cpu);
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "this build serves no GPU")]
fn an_artifact_of_version_1_still_runs_on_a_gpu() {
    check_version_1(Device::Cuda(opweld_stand_in::Gpu::new(80).ordinal()));
}

#[test]
fn a_json_graph_of_version_1_still_opens() {
    let stored = opweld::Graph::from_json(include_str!("../fixtures/version_1.json")).unwrap();
    assert_eq!(stored.to_string(), parse(include_str!("../fixtures/version_1.ow")).to_string());
}

#[test]
fn another_architecture_is_refused_by_name() {
    let foreign = if Target::Aarch64.runs_here() { Target::X86_64V3 } else { Target::Aarch64 };
    let artifact = compile(&graph(), &Options::default().target(foreign)).unwrap();
    let error = Module::new(artifact).unwrap_err();
    assert!(matches!(error, ArtifactError::Unsupported { .. }));
    let message = error.to_string();
    assert!(
        message.contains(&foreign.to_string()) && message.contains("instruction set"),
        "{message}"
    );
}

#[test]
#[cfg(not(feature = "llvm"))]
fn asking_for_llvm_without_it_is_an_error() {
    let result = compile(&graph(), &Options::default().backend(Backend::Llvm));
    assert!(matches!(result, Err(opweld::Error::NoLlvm)));
}

#[test]
fn a_saved_artifact_runs_on_the_best_target() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("block.owa");
    Artifact::from_bytes(bytes()).unwrap().save(&path).unwrap();
    assert!(std::fs::read(&path).unwrap() == bytes());
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);

    let module = Module::load(&path).unwrap();
    // Nothing in it needs the bf16 extension.
    let plain =
        if Target::host() == Target::X86_64V4Bf16 { Target::X86_64V4 } else { Target::host() };
    assert_eq!(module.target(), plain);
    compare(&graph(), &[("loaded".into(), module)], &inputs(&graph(), &[5]));
}

#[test]
fn only_a_mapped_artifact_needs_its_file_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("block.owa");
    let written = |artifact: &Artifact| {
        let mut bytes = Vec::new();
        artifact.write(&mut bytes).unwrap();
        bytes
    };
    let whole = bytes();
    std::fs::write(&path, &whole).unwrap();
    // SAFETY: the artifact is dropped before the file changes.
    assert!(written(&unsafe { Artifact::map(&path) }.unwrap()) == whole);

    let loaded = Artifact::load(&path).unwrap();
    std::fs::write(&path, []).unwrap();
    assert!(written(&loaded) == whole);
}

#[test]
fn any_damage_is_refused() {
    let graph = parse("graph g(x: f32[n]) -> (y) { y = neg(x) }");
    let whole = artifact_bytes(&graph, &Options::default());
    for position in 0..whole.len() {
        let mut changed = whole.clone();
        changed[position] ^= 1 << (position % 8);
        assert!(Artifact::from_bytes(changed).is_err(), "a change at {position}");
        assert!(Artifact::from_bytes(whole[..position].to_vec()).is_err(), "a cut at {position}");
        let gapped = [&whole[..position], &whole[position + 1..]].concat();
        assert!(Artifact::from_bytes(gapped).is_err(), "a gap at {position}");
    }
    let mut newer = whole;
    newer[8] = 3;
    assert!(matches!(
        Artifact::from_bytes(newer),
        Err(ArtifactError::Version { newest: 2, found: 3, .. })
    ));
}

#[test]
#[cfg(feature = "llvm")]
fn register_tiles_do_not_spill() {
    let graph = parse(
        "graph g(x: f32[3, 128, 64], w: f32[64, 200]) -> (y) {
            turned = concat(neg(slice(x, axis=2, start=32, len=32)), slice(x, axis=2, len=32), axis=2)
            y = gelu(matmul(attention(add(turned, x), mul(turned, x), x, causal=true), w))
        }",
    );
    for target in [Target::X86_64V3, Target::X86_64V4] {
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
    let cases = [
        (Backend::Llvm, Target::X86_64V3, "vfmadd231ps", "%ymm", "%zmm", 48),
        (Backend::Llvm, Target::X86_64V4, "vfmadd231ps", "%zmm", "call", 48),
        (Backend::Llvm, Target::Aarch64, "fmla", ".4s", "\tbl\t", 48),
        (Backend::Cranelift, Target::X86_64V3, "vfmadd", "%xmm", "%ymm", 32),
        (Backend::Cranelift, Target::Aarch64, "fmla", ".4s", " bl ", 32),
    ];
    for (backend, target, fma, wanted, unwanted, least) in cases {
        if Backend::AVAILABLE.contains(&backend) {
            let options = Options::default().backend(backend).target(target);
            let assembly = emit(&graph(), &options, Stage::Assembly).unwrap();
            let products =
                assembly.lines().filter(|line| line.contains(fma) && line.contains(wanted));
            assert!(
                products.count() >= least && !assembly.contains(unwanted),
                "{backend}, {target}"
            );
        }
    }
}
