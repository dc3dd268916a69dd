//! Which policy applies where, and its stored form.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use opweld_ir::Precision;
use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::WeightFormat;
use crate::error::PrecisionError;

const VERSION: u32 = 1;

/// The policies of a graph. The most specific one wins: that for an op by its name, the op's own
/// `precision`, that for its kind, and then the default.
///
/// ```
/// use opweld::{OpKind, Options, Precision, PrecisionPlan};
///
/// let plan = PrecisionPlan::from(Precision::Mxfp8).for_kind(OpKind::Attention, Precision::Bf32);
/// let options = Options::default().precision(plan.for_op("logits", Precision::Fp32));
/// ```
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PrecisionPlan {
    /// A stored plan has one, which is checked before the rest is read.
    #[serde(skip_serializing)]
    version: IgnoredAny,
    pub(crate) default: Precision,
    #[serde(skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "each_once")]
    pub(crate) kinds: BTreeMap<OpKind, Precision>,
    #[serde(deserialize_with = "each_once")]
    pub(crate) ops: BTreeMap<String, Precision>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) weights: Option<WeightFormat>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) measured: Option<Measured>,
}

/// What the search for a plan found. It is a record, and decides nothing.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Measured {
    pub target: String,
    pub tolerance: f64,
    /// The error of the whole program, with these choices. An edit shows as a difference from them.
    pub error: f64,
    pub choices: String,
    /// For each contraction, the error with it alone under a policy.
    pub effects: BTreeMap<String, BTreeMap<Precision, f64>>,
}

/// The kinds of op that a policy applies to. Their gradients are of the same kind.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[non_exhaustive]
pub enum OpKind {
    Matmul,
    Convolution,
    Attention,
}

impl From<Precision> for PrecisionPlan {
    fn from(default: Precision) -> Self {
        Self { default, ..Self::default() }
    }
}

impl PrecisionPlan {
    /// Sets the policy of what has none more specific.
    pub fn for_all(self, default: Precision) -> Self {
        Self { default, ..self }
    }

    /// Sets the policy of the ops of one kind.
    pub fn for_kind(mut self, kind: OpKind, precision: Precision) -> Self {
        self.kinds.insert(kind, precision);
        self
    }

    /// `name` is one that [`explain`](crate::explain) lists among the contractions.
    pub fn for_op(mut self, name: &str, precision: Precision) -> Self {
        self.ops.insert(name.into(), precision);
        self
    }

    /// Stores the constant weights of contractions and gathers in `format`, before any policy rounds them.
    pub fn quantize(self, format: WeightFormat) -> Self {
        Self { weights: Some(format), ..self }
    }

    /// The ops that it names, and their policies.
    pub fn ops(&self) -> impl Iterator<Item = (&str, Precision)> {
        self.ops.iter().map(|(name, &precision)| (name.as_str(), precision))
    }

    /// Reads what [`to_json`](Self::to_json) wrote, edited or not.
    pub fn from_json(text: &str) -> Result<Self, PrecisionError> {
        let malformed = |error: serde_json::Error| PrecisionError::Malformed(error.to_string());
        let text = text.trim_start_matches('\u{feff}');
        let fields: serde_json::Map<_, _> = serde_json::from_str(text).map_err(malformed)?;
        Err(PrecisionError::Malformed(match fields.get("version") {
            Some(version) if *version == VERSION => {
                return serde_json::from_str(text).map_err(malformed);
            }
            Some(version) if version.as_u64() > Some(VERSION.into()) => {
                format!(
                    "expected version {VERSION}, but found {version}; a newer opweld may read it"
                )
            }
            Some(version) => format!("expected \"version\": {VERSION}, but found {version}"),
            None => format!("expected \"version\": {VERSION}"),
        }))
    }

    /// The stored form, which has a version.
    pub fn to_json(&self) -> String {
        #[derive(Serialize)]
        struct Document<'a> {
            version: u32,
            #[serde(flatten)]
            plan: &'a PrecisionPlan,
        }
        format!("{:#}", serde_json::json!(Document { version: VERSION, plan: self }))
    }

    /// The error that [`choose_precision`](crate::choose_precision) measured for the whole program,
    /// unless a choice has been changed since.
    pub fn measured_error(&self) -> Option<f64> {
        self.measured
            .as_ref()
            .filter(|measured| measured.choices == self.digest())
            .map(|measured| measured.error)
    }

    /// An FNV-1a hash of the choices.
    pub(crate) fn digest(&self) -> String {
        let choices = serde_json::json!([self.default, self.kinds, self.ops]).to_string();
        let choices = choices + &self.weights.map_or(String::new(), |format| format.to_string());
        let mix = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        format!("{:08x}", choices.bytes().fold(0x811c_9dc5, mix))
    }
}

/// A plain map would keep the last of a name's entries, and so could drop the one that was edited in.
fn each_once<'de, D, K>(deserializer: D) -> Result<BTreeMap<K, Precision>, D::Error>
where
    D: Deserializer<'de>,
    K: Deserialize<'de> + Ord + fmt::Display,
{
    struct Entries<K>(PhantomData<K>);

    impl<'de, K: Deserialize<'de> + Ord + fmt::Display> Visitor<'de> for Entries<K> {
        type Value = BTreeMap<K, Precision>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object of policies")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
            let mut policies = BTreeMap::new();
            while let Some((name, policy)) = entries.next_entry::<K, _>()? {
                if let Some(first) = policies.get(&name).filter(|&first| *first != policy) {
                    let message =
                        format!("`{name}` is listed twice, as {first} and {policy}; keep one");
                    return Err(de::Error::custom(message));
                }
                policies.insert(name, policy);
            }
            Ok(policies)
        }
    }
    deserializer.deserialize_map(Entries(PhantomData))
}
