//! Goldens: a graph's expected outputs and fusion, in files beside it. See `docs/goldens.md`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use opweld::{Graph, Options, PrecisionPlan, Signature, Target, Tensor};
use serde::{Deserialize, Serialize};
use similar::TextDiff;

use crate::compare::{Expected, Verdict};
use crate::engine::Engine;
use opweld_driver::files::{read_text, read_with, write_with};
use opweld_driver::source::{Fixed, Source};
use opweld_driver::tensors::safetensors::{self, Notes};
use opweld_driver::tensors::{Named, borrowed};

const VERSION: u32 = 1;
/// The header is one entry of the metadata, because several would be written in no fixed order.
const HEADER_KEY: &str = "opweld.golden";
/// Fusion follows the target's costs, so the same target must be used on every machine.
const FUSION_TARGET: Target = Target::X86_64V4;

/// Raised by each release that fuses differently, so that an upgrade fails nobody's check.
const FUSION_REVISION: u32 = 6;

/// The values that a graph is called with, and those that it must give.
pub struct Golden {
    /// What computed the outputs.
    pub origin: String,
    pub fixed: Fixed,
    pub cases: Vec<Case>,
    /// Whether a release that fuses differently blessed it.
    pub is_fusion_outdated: bool,
}

/// One call.
pub struct Case {
    pub inputs: Named,
    pub outputs: Vec<Expected>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    origin: String,
    #[serde(default)]
    sizes: BTreeMap<String, usize>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    wrt: Vec<String>,
    /// By the name of the output's tensor.
    tolerances: BTreeMap<String, f64>,
    /// Only `--bless` writes one.
    fusion_revision: Option<u32>,
}

impl Golden {
    /// The origin of what `opweld check --bless` writes.
    pub const INTERPRETER: &str = "the opweld interpreter";

    pub fn interpreted(fixed: Fixed, cases: Vec<Case>) -> Self {
        Self { origin: Self::INTERPRETER.into(), fixed, cases, is_fusion_outdated: false }
    }

    pub fn path(graph: &Path) -> PathBuf {
        graph.with_extension("golden.safetensors")
    }

    /// A golden that cannot be opened, such as a link to nothing, still exists.
    pub fn exists(graph: &Path) -> bool {
        Self::path(graph).symlink_metadata().is_ok()
    }

    pub fn is_interpreted(&self) -> bool {
        self.origin == Self::INTERPRETER
    }

    /// The graph at `path`, with the golden's sizes, weights and gradients.
    pub fn graph(&self, path: &Path) -> Result<Graph> {
        // They may override an ONNX model's initializers.
        let mut inputs = self.cases.first().map(|case| case.inputs.clone()).unwrap_or_default();
        Ok(Source::load(path, self.fixed.clone(), &mut inputs)?.graph)
    }

    pub fn read(graph: &Path) -> Result<Self> {
        read_with(&Self::path(graph), |file| {
            let (tensors, notes) = safetensors::read(&file)?;
            Self::decode(Header::decode(&notes)?, tensors)
        })
    }

    fn decode(header: Header, mut tensors: Named) -> Result<Self> {
        let mut take = |folder: &str| -> Named {
            let inside = tensors.extract_if(.., |(name, _)| name.starts_with(folder));
            inside.map(|(name, tensor)| (name[folder.len()..].into(), tensor)).collect()
        };
        let fixed = Fixed {
            sizes: header.sizes.into_iter().collect(),
            weights: take("weights/"),
            wrt: header.wrt,
            kept: Vec::new(),
        };
        let mut cases = Vec::new();
        for number in 0.. {
            let folder = format!("{number}/outputs/");
            let expected = |(name, tensor): (String, Tensor)| -> Result<_> {
                let tolerance = header.tolerances.get(&format!("{folder}{name}")).copied();
                let tolerance =
                    tolerance.or((!tensor.dtype().is_float()).then_some(0.0)).with_context(
                        || format!("expected a tolerance for `{folder}{name}`, but found none"),
                    )?;
                Ok(Expected { name, tensor, tolerance, unrounded: None })
            };
            let outputs: Vec<_> = take(&folder).into_iter().map(expected).try_collect()?;
            if outputs.is_empty() {
                break;
            }
            cases.push(Case { inputs: take(&format!("{number}/inputs/")), outputs });
        }
        if let Some((name, _)) = tensors.first() {
            bail!(
                "expected weights, and inputs and outputs of cases 0, 1, ..., but found `{name}`"
            );
        }
        ensure!(!cases.is_empty(), "expected the outputs of at least one case, but found none");
        let is_fusion_outdated =
            header.origin == Self::INTERPRETER && header.fusion_revision != Some(FUSION_REVISION);
        Ok(Self { origin: header.origin, fixed, cases, is_fusion_outdated })
    }

    pub fn write(&self, graph: &Path) -> Result<()> {
        let within = |folder: String, tensors: &Named| -> Named {
            tensors
                .iter()
                .map(|(name, tensor)| (format!("{folder}/{name}"), tensor.clone()))
                .collect()
        };
        let mut tensors = within("weights".into(), &self.fixed.weights);
        let mut tolerances = BTreeMap::new();
        for (number, case) in self.cases.iter().enumerate() {
            tensors.extend(within(format!("{number}/inputs"), &case.inputs));
            for output in &case.outputs {
                let name = format!("{number}/outputs/{}", output.name);
                if output.tensor.dtype().is_float() || output.tolerance > 0.0 {
                    tolerances.insert(name.clone(), output.tolerance);
                }
                tensors.push((name, output.tensor.clone()));
            }
        }
        let sizes = self.fixed.sizes.iter().cloned().collect();
        let origin = self.origin.clone();
        let wrt = self.fixed.wrt.clone();
        let header = Header {
            version: VERSION,
            origin,
            sizes,
            wrt,
            tolerances,
            fusion_revision: Some(FUSION_REVISION),
        };
        let notes = Notes::from([(HEADER_KEY.into(), serde_json::to_string(&header)?)]);
        write_with(&Self::path(graph), |file| safetensors::write(file, &tensors, Some(notes)))
    }
}

impl Header {
    fn decode(notes: &Notes) -> Result<Self> {
        let text = notes
            .get(HEADER_KEY)
            .with_context(|| format!("expected `{HEADER_KEY}` in the metadata, but found none"))?;
        let malformed = || format!("the metadata `{HEADER_KEY}` is malformed");
        // The version comes first, since another may have other fields.
        let header: serde_json::Value = serde_json::from_str(text).with_context(malformed)?;
        let version = &header["version"];
        ensure!(version == VERSION, "expected a golden of version {VERSION}, but found {version}");
        serde_json::from_value(header).with_context(malformed)
    }
}

impl Case {
    /// A case whose outputs are the interpreter's.
    pub fn interpreted(graph: &Graph, plan: &PrecisionPlan, inputs: Named) -> Result<Self> {
        let outputs =
            Expected::interpreted(graph, plan, &graph.signature().arrange(&borrowed(&inputs))?)?;
        Ok(Self { inputs, outputs })
    }

    /// Makes the call, and gives a verdict for each output.
    pub fn judge(&self, engine: &Engine) -> Result<Vec<Verdict>> {
        self.judge_call(&engine.signature(), |inputs| engine.run(inputs))
    }

    pub fn judge_call(
        &self,
        signature: &Signature,
        call: impl FnOnce(&[&Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Verdict>> {
        let expected = self.outputs.iter().sorted_by_key(|output| &output.name).collect_vec();
        let results = call(&signature.arrange(&borrowed(&self.inputs))?)?;
        let names = signature.outputs().iter().map(|port| &port.name);
        let found = names.zip(results).sorted_by_key(|&(name, _)| name).collect_vec();
        ensure!(
            expected.iter().map(|output| &output.name).eq(found.iter().map(|&(name, _)| name)),
            "expected the outputs [{}], but found [{}]",
            expected.iter().map(|output| &output.name).join(", "),
            found.iter().map(|(name, _)| name).join(", ")
        );
        Ok(expected.iter().zip(&found).map(|(output, (_, tensor))| output.judge(tensor)).collect())
    }
}

/// A line for each launch: its kind, and what it computes.
pub struct Fusion(String);

impl Fusion {
    pub fn path(graph: &Path) -> PathBuf {
        graph.with_extension("fusion")
    }

    /// Launches that only pack an operand belong to a schedule, not to fusion, and are left out.
    pub fn of(graph: &Graph) -> Result<Self> {
        let explanation = opweld::explain(graph, &Options::default().target(FUSION_TARGET))?;
        let launches = explanation.launches.iter().filter(|launch| launch.kind != "pack");
        let lines = launches.map(|launch| match &launch.computes[..] {
            [] => format!("{}\n", launch.kind),
            ops => format!("{}: {}\n", launch.kind, ops.join(", ")),
        });
        Ok(Self(lines.collect()))
    }

    pub fn read(graph: &Path) -> Result<Self> {
        let text = read_text(&Self::path(graph))?;
        Ok(Self(text.lines().map(|line| format!("{line}\n")).collect()))
    }

    pub fn write(&self, graph: &Path) -> Result<()> {
        write_with(&Self::path(graph), |file| file.write_all(self.0.as_bytes()))
    }

    /// A unified diff, unless the two are equal.
    pub fn difference(&self, found: &Self) -> Option<String> {
        let diff = TextDiff::from_lines(&self.0, &found.0);
        if self.0 != found.0 {
            Some(diff.unified_diff().header("expected", "found").to_string())
        } else {
            None
        }
    }
}
