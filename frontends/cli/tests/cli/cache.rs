//! Whatever state the cache is in, a compilation gives the same artifact.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::sandbox::Sandbox;

const COMPILE: &str = "compile three.ow -o three.owa";

/// A graph of three kernels, and its artifact.
fn three_kernels() -> (Sandbox, Vec<u8>) {
    let sandbox = Sandbox::new();
    sandbox.write(
        "three.ow",
        "graph three(x: f32[m, n]) -> (y) { y = cumsum(softmax(cumsum(x, axis=0))) }",
    );
    sandbox.succeeds(&format!("{COMPILE} --no-cache"), &["3 kernels"]);
    sandbox.succeeds("cache info", &["0 entries"]);
    let expected = sandbox.read("three.owa");
    (sandbox, expected)
}

fn entries(sandbox: &Sandbox) -> Vec<PathBuf> {
    let inside =
        |folder| fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    inside(sandbox.path("cache")).flat_map(inside).collect()
}

#[test]
#[cfg_attr(not(feature = "llvm"), ignore = "only LLVM's code is cached")]
fn damage_costs_a_recompilation_and_is_repaired() {
    let (sandbox, expected) = three_kernels();
    let damages: [fn(&[PathBuf]); 7] = [
        |_| (),
        |_| (),
        |paths| fs::remove_file(&paths[0]).unwrap(),
        |paths| fs::write(&paths[0], b"").unwrap(),
        |paths| fs::write(&paths[1], &fs::read(&paths[1]).unwrap()[..200]).unwrap(),
        |paths| _ = fs::copy(&paths[0], &paths[1]).unwrap(),
        |paths| {
            let mut bytes = fs::read(&paths[2]).unwrap();
            bytes[150] ^= 1;
            fs::write(&paths[2], bytes).unwrap();
        },
    ];
    let mut sound = None;
    for (number, damage) in damages.into_iter().enumerate() {
        damage(&entries(&sandbox));
        sandbox.succeeds(COMPILE, &[]);
        assert!(sandbox.read("three.owa") == expected, "damage {number}");
        let mut contents: Vec<_> =
            entries(&sandbox).iter().map(|path| fs::read(path).unwrap()).collect();
        contents.sort();
        assert!(
            contents.len() == 3 && *sound.get_or_insert(contents.clone()) == contents,
            "damage {number}"
        );
    }
}

#[test]
#[cfg_attr(not(feature = "llvm"), ignore = "only LLVM's code is cached")]
fn a_hit_writes_nothing_and_another_target_misses() {
    use std::os::unix::fs::MetadataExt;

    let (sandbox, _) = three_kernels();
    let files = |options: &str| {
        sandbox.succeeds(&format!("{COMPILE} --target {options}"), &[]);
        let mut inodes: Vec<_> =
            entries(&sandbox).iter().map(|path| path.metadata().unwrap().ino()).collect();
        inodes.sort();
        inodes
    };
    assert_eq!(files("cpu:x86-64-v3"), files("cpu:x86-64-v3"));
    assert_eq!(files("cpu:aarch64").len(), 6);
}

#[test]
#[cfg_attr(not(feature = "llvm"), ignore = "only LLVM's code is cached")]
fn eight_processes_share_it_while_others_are_killed_and_it_is_cleared() {
    let (sandbox, expected) = three_kernels();
    let start = |name: String| {
        sandbox
            .command(&format!("compile three.ow -o {name}.owa"))
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };
    let workers: Vec<_> = (0..8).map(|number| start(number.to_string())).collect();
    for milliseconds in [5, 20, 60, 150] {
        let mut doomed = start("doomed".into());
        std::thread::sleep(std::time::Duration::from_millis(milliseconds));
        doomed.kill().and_then(|()| doomed.wait()).unwrap();
        sandbox.succeeds("cache clear", &["removed"]);
    }
    for (number, mut worker) in workers.into_iter().enumerate() {
        assert!(
            worker.wait().unwrap().success() && sandbox.read(&format!("{number}.owa")) == expected
        );
    }
}

#[test]
#[cfg_attr(not(feature = "llvm"), ignore = "only LLVM's code is cached")]
fn a_folder_that_cannot_be_written_is_no_obstacle() {
    let (sandbox, expected) = three_kernels();
    // Permissions would not stop root.
    for folder in [sandbox.path("three.ow"), "/proc/opweld".into()] {
        assert!(
            sandbox
                .command(COMPILE)
                .env("OPWELD_CACHE_DIR", folder)
                .output()
                .unwrap()
                .status
                .success()
        );
        assert!(sandbox.read("three.owa") == expected);
    }
}

#[test]
#[cfg_attr(not(feature = "llvm"), ignore = "only LLVM's code is cached")]
fn what_others_can_write_to_is_not_used() {
    let sandbox = Sandbox::new();
    let compile = "compile scale.ow -o scale.owa";
    fs::remove_dir(sandbox.path("cache")).unwrap();
    sandbox.succeeds(compile, &[]);
    assert_eq!(sandbox.mode("cache"), 0o700);

    // Reading an entry renews its time, and so does writing it.
    let entry = entries(&sandbox).remove(0);
    let is_used = || {
        fs::File::open(&entry).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        sandbox.exits(0, compile);
        entry.metadata().unwrap().modified().unwrap() != std::time::UNIX_EPOCH
    };
    assert!(is_used());
    for mode in [0o770, 0o707] {
        sandbox.set_mode("cache", mode);
        assert!(!is_used());
    }
    assert!(sandbox.exits(0, compile).1.contains("other users can write to it"));
    sandbox.succeeds("cache info", &["is not used"]);
    sandbox.set_mode("cache", 0o755);
    assert!(is_used());

    let name = entry.to_str().unwrap();
    sandbox.set_mode(name, 0o666);
    sandbox.succeeds(compile, &[]);
    assert_eq!(sandbox.mode(name), 0o600, "the entry was not written anew");
    sandbox.set_mode(entry.parent().unwrap().to_str().unwrap(), 0o777);
    assert!(!is_used());
}

#[test]
#[cfg_attr(not(feature = "llvm"), ignore = "only LLVM's code is cached")]
fn writes_that_fail_halfway_leave_nothing_behind() {
    let (sandbox, expected) = three_kernels();
    // As on a full disk, files can be made but hold only a little. The artifact goes down a pipe.
    let script = "trap '' XFSZ; ulimit -f 1; exec \"$0\" compile three.ow -o /dev/stdout";
    let output = Command::new("sh")
        .args(["-c", script, env!("CARGO_BIN_EXE_opweld")])
        .current_dir(sandbox.path("."))
        .env("OPWELD_CACHE_DIR", sandbox.path("cache"))
        .output()
        .unwrap();
    assert!(output.status.success() && output.stdout.starts_with(&expected));
    assert_eq!(entries(&sandbox), [] as [PathBuf; 0]);
}

#[test]
#[cfg_attr(not(feature = "llvm"), ignore = "only LLVM's code is cached")]
fn eviction_and_clearing_take_only_the_caches_own_files() {
    let (sandbox, _) = three_kernels();
    sandbox.succeeds(COMPILE, &[]);
    let shards: Vec<_> =
        entries(&sandbox).iter().map(|path| path.parent().unwrap().to_owned()).collect();
    sandbox.succeeds("cache clear", &["removed 3 entries"]);
    for shard in &shards {
        fs::write(shard.join("notes.txt"), "mine").unwrap();
        // As a killed writer would leave it, but large enough to fill the shard.
        let stale = fs::File::create(shard.join("opweld-a1b2c3")).unwrap();
        stale.set_len(1 << 20).and_then(|()| stale.set_modified(std::time::UNIX_EPOCH)).unwrap();
    }
    assert!(
        sandbox.command(COMPILE).env("OPWELD_CACHE_MB", "16").output().unwrap().status.success()
    );
    sandbox.succeeds("cache clear", &["removed 3 entries"]);
    assert!(shards.iter().all(|shard| shard.join("notes.txt").exists()));
}

#[test]
fn a_tuned_choice_is_found_again_and_its_code_made_anew() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "layer.ow",
        "graph layer(x: f32[..., 90], w: f32[90, 70]) -> (y) { y = softmax(matmul(x, w)) }",
    );
    let tuned = "compile layer.ow -o layer.owa --backend cranelift --tune --tune-seconds 1000";
    let (_, progress) = sandbox.exits(0, tuned);
    assert!(progress.contains("tuning: kernel 0 of"), "{progress}");
    let first = sandbox.read("layer.owa");
    // Success includes a silent stderr: nothing is timed again.
    sandbox.succeeds(tuned, &[]);
    assert!(sandbox.read("layer.owa") == first);
    sandbox.exits(0, "check layer.ow --tune --tune-seconds 1");
    let foreign = if cfg!(target_arch = "aarch64") { "cpu:x86-64-v3" } else { "cpu:aarch64" };
    sandbox.fails(
        1,
        &format!("compile layer.ow -o no.owa --tune --target {foreign}"),
        &["tune where the code is to run"],
    );
}
