//! An op as a name and attributes, which is how both the text and JSON forms spell it.

use serde_json::{Value as Json, json};
use strum::VariantNames;

use super::{Binary, Elementary, Op, Reduction, Unary};
use crate::error::suggestion;
use crate::{Graph, Node, Value};

pub(crate) type Attributes = serde_json::Map<String, Json>;

/// Variants of [`Op`] that the stored forms spell in some other way.
const UNSPELLED: [&str; 7] =
    ["input", "unary", "binary", "elementary", "reduce", "channels_last", "result"];

impl Op {
    /// The name of every op that the stored forms can spell.
    pub fn names<'a>() -> impl Iterator<Item = &'a str> {
        let names = [
            Op::VARIANTS,
            Unary::VARIANTS,
            Binary::VARIANTS,
            Elementary::VARIANTS,
            Reduction::VARIANTS,
        ];
        names.into_iter().flatten().copied().filter(|name| !UNSPELLED.contains(name))
    }

    /// The attributes of any op but an input or a constant.
    pub(crate) fn attributes(&self) -> Attributes {
        let Ok(Json::Object(tagged)) = serde_json::to_value(self.plain()) else {
            return Attributes::new();
        };
        let fields = tagged.into_iter().filter_map(|(_, fields)| fields.as_object().cloned());
        let mut attributes: Attributes =
            fields.flatten().filter(|(key, _)| key != "kind").collect();
        match self {
            Self::ChannelsLast(_) => _ = attributes.insert("channels_last".into(), json!(true)),
            Self::Result { position, .. } => {
                _ = attributes.insert("result".into(), json!(position))
            }
            _ => {}
        }
        attributes
    }

    /// `rank` is that of the first operand: negative axes count back from it.
    pub fn from_attributes(
        name: &str,
        mut attributes: Attributes,
        rank: usize,
    ) -> Result<Self, String> {
        let result = attributes.shift_remove("result");
        let layout = attributes.shift_remove("channels_last");
        let mut op = Self::plain_from_attributes(name, attributes, rank)?;
        match layout {
            Some(_) if !op.is_convolution() => {
                return Err(format!("{name} takes no `channels_last`; the convolutions do"));
            }
            None | Some(Json::Bool(false)) => {}
            Some(Json::Bool(true)) => op = Self::ChannelsLast(op.into()),
            Some(other) => {
                return Err(format!(
                    "{name}: expected true or false for `channels_last`, but found {other}"
                ));
            }
        }
        let Some(position) = result else { return Ok(op) };
        let results = op.results();
        let found = position.as_u64().and_then(|position| results.get(position as usize));
        found.cloned().ok_or_else(|| {
            format!("{name}: expected a `result` below {}, but found {position}", results.len())
        })
    }

    fn plain_from_attributes(
        name: &str,
        mut attributes: Attributes,
        rank: usize,
    ) -> Result<Self, String> {
        if !Self::names().any(|known| known == name) {
            return Err(format!("unknown op `{name}`{}", suggestion(name, Self::names())));
        }
        let plain = name.parse().map(Op::Unary).or(name.parse().map(Op::Binary));
        let plain = plain.or(name.parse().map(Op::Elementary)).ok();
        if let Some(op) = plain.or_else(|| serde_json::from_value(json!(name)).ok()) {
            return match attributes.keys().next() {
                None => Ok(op),
                Some(key) => Err(format!("{name} takes no attributes, but found `{key}`")),
            };
        }

        // A reduction's kind is a field of its variant, but its name is what decides it.
        if attributes.get("kind").is_some_and(|kind| kind.as_str() != name.strip_prefix("reduce_"))
        {
            return Err(format!("{name}: unknown attribute `kind`"));
        }
        let mut default = |key: &str, value: Json| _ = attributes.entry(key).or_insert(value);
        let mut variant = name;
        if let Some(kind) = name.strip_prefix("reduce_") {
            variant = "reduce";
            default("kind", json!(kind));
            default("axes", (0..rank).collect());
        }
        match name {
            "softmax" | "layer_norm" | "rms_norm" | "cumsum" | "argsort" | "argmax" | "argmin"
            | "resize" => default("axis", json!(-1)),
            "quantize" => default("axis", json!(rank.saturating_sub(1))),
            "dequantize" => {
                default("axis", json!(rank.saturating_sub(1)));
                default("to", json!("f32"));
            }
            "running_mean" | "running_variance" => {
                default("axis", json!(1));
                default("momentum", json!(0.1));
            }
            _ if name.ends_with("_norm") => default("axis", json!(1)),
            _ => {}
        }
        if name.ends_with("_norm") {
            default("eps", json!(1e-5));
        }
        for (key, value) in &mut attributes {
            match (key.as_str(), value) {
                // Its axis is one of the result's, which lacks the operand's last.
                ("axis", axis) if name == "unwindow" => {
                    count_from_front(axis, rank.saturating_sub(1))
                }
                ("axis", axis) => count_from_front(axis, rank),
                ("axes" | "perm", Json::Array(axes)) => {
                    axes.iter_mut().try_for_each(|axis| count_from_front(axis, rank))
                }
                _ => Ok(()),
            }
            .map_err(|message| format!("{name}: {message}"))?;
        }
        serde_json::from_value(json!({ variant: attributes }))
            .map_err(|error| format!("{name}: {}", advised(&error.to_string())))
    }
}

/// Of an unknown attribute or choice, serde quotes what it found and then all that it expected.
fn advised(error: &str) -> String {
    let mut quoted = error.split('`').skip(1).step_by(2);
    let found = quoted.next().filter(|_| error.starts_with("unknown"));
    let hint = found.map_or_else(String::new, |found| suggestion(found, quoted));
    error.replace("field", "attribute") + &hint
}

impl Node {
    pub(crate) fn attributes(&self) -> Attributes {
        let mut attributes = self.op.attributes();
        attributes.extend(self.precision.map(|precision| ("precision".into(), json!(precision))));
        attributes
    }
}

impl Graph {
    /// Adds the node that a stored form spells.
    pub(crate) fn add_spelled(
        &mut self,
        name: &str,
        mut attributes: Attributes,
        args: &[Value],
    ) -> Result<Value, String> {
        let precision = attributes.shift_remove("precision").map(serde_json::from_value);
        let precision = precision.transpose().map_err(|error| format!("{name}: {error}"))?;
        let rank = args.first().map_or(0, |&arg| self.ty(arg).rank());
        let op = Op::from_attributes(name, attributes, rank)?;
        if precision.is_some() && !op.is_contraction() {
            return Err(format!("{name} takes no `precision`; matmul, conv and attention do"));
        }
        self.precision(precision);
        let value = self.add(op, args);
        self.precision(None);
        value.map_err(|error| error.to_string())
    }
}

fn count_from_front(axis: &mut Json, rank: usize) -> Result<(), String> {
    if let Some(back) = axis.as_i64().filter(|axis| *axis < 0) {
        let front = rank.checked_add_signed(back as isize);
        *axis = json!(
            front.ok_or(format!("axis {back} is out of range for an operand of rank {rank}"))?
        );
    }
    Ok(())
}
