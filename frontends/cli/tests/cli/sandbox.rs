//! A folder to run the command in, and assertions about how it ends.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use opweld::{Target, Tensor};
use opweld_driver::tensors::{self, Named};
use tempfile::TempDir;

/// Starts with `scale.ow`, `linear.ow` and their inputs in `scale.npz` and `linear.npz`.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self(TempDir::new().unwrap());
        fs::create_dir(sandbox.path("cache")).unwrap();
        sandbox.set_mode("cache", 0o700);
        sandbox.write("scale.ow", "graph scale(x: f32[..., n]) -> (y) { y = mul(x, 2) }");
        sandbox.save("scale.npz", &[("x", floats(&[2, 2], &[1.0, 2.0, 3.0, 4.0]))]);
        sandbox.write(
            "linear.ow",
            "graph linear(x: f32[m, 2], w: f32[2, n]) -> (y, h) {\n h = matmul(x, w)\n y = relu(h)\n}",
        );
        let x = floats(&[1, 2], &[1.0, 2.0]);
        let w = floats(&[2, 2], &[1.0, -1.0, 3.0, -2.0]);
        sandbox.save("linear.npz", &[("x", x), ("w", w)]);
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn mode(&self, name: &str) -> u32 {
        self.path(name).metadata().unwrap().permissions().mode() & 0o777
    }

    pub fn set_mode(&self, name: &str, mode: u32) {
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn save(&self, name: &str, tensors: &[(&str, Tensor)]) {
        tensors::write(&self.path(name), &owned(tensors)).unwrap();
    }

    pub fn load(&self, name: &str) -> Named {
        tensors::read(&self.path(name)).unwrap()
    }

    /// `arguments` are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_opweld"));
        command.args(arguments.split(' ')).current_dir(&self.0).env("NO_COLOR", "1");
        command.env("OPWELD_CACHE_DIR", self.path("cache"));
        command
    }

    /// Gives stdout, in which each of `expected` must be.
    #[track_caller]
    pub fn succeeds(&self, arguments: &str, expected: &[&str]) -> String {
        let (stdout, stderr) = self.exits(0, arguments);
        assert_eq!(stderr, "", "opweld {arguments}");
        assert_has(&stdout, expected);
        stdout
    }

    /// Gives stdout. Each of `expected` must be in stderr, and no file may have come or gone.
    #[track_caller]
    pub fn fails(&self, status: i32, arguments: &str, expected: &[&str]) -> String {
        let files = || fs::read_dir(&self.0).unwrap().count();
        let before = files();
        let (stdout, stderr) = self.exits(status, arguments);
        assert_has(&stderr, expected);
        assert_eq!(files(), before, "opweld {arguments} left a file behind");
        stdout
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> serde_json::Value {
        serde_json::from_str(&self.succeeds(arguments, &[])).unwrap()
    }

    #[track_caller]
    pub fn exits(&self, status: i32, arguments: &str) -> (String, String) {
        let output = self.command(arguments).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        assert_eq!(output.status.code(), Some(status), "opweld {arguments}\n{stdout}{stderr}");
        (stdout, stderr)
    }
}

#[track_caller]
pub fn assert_has(text: &str, expected: &[&str]) {
    for part in expected {
        assert!(text.contains(part), "expected {part:?} in:\n{text}");
    }
}

/// The option for each CPU target. A test that only inspects a plan goes through them all, and so
/// gives the same verdict on any machine.
pub fn every_cpu() -> impl Iterator<Item = String> {
    Target::ALL.iter().map(|target| format!("--target {target}"))
}

pub fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(shape, values).unwrap()
}

pub fn owned(tensors: &[(&str, Tensor)]) -> Named {
    tensors.iter().map(|(name, tensor)| (name.to_string(), tensor.clone())).collect()
}
