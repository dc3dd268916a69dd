//! Type rules of the ops that run regions or bind sizes. A region checks its own inputs' sizes each
//! time that it runs, so only dtypes, ranks and numbers have to fit here.

use itertools::Itertools;

use super::{Result, Rules};
use crate::{DType, Op, Size, Type};

impl Rules<'_> {
    pub(super) fn bind_size(&self, to: &Size) -> Result<Type> {
        scalar(self.args[0], DType::I64)?;
        if to.as_symbol().is_none() && to.as_constant().is_none() {
            return Err(format!("expected the name of a size for `to`, but found {to}"));
        }
        Ok(self.args[0].clone())
    }

    pub(super) fn first_result(&self, op: &Op, shape: &[Size]) -> Result<Type> {
        match op {
            Op::If { then, otherwise, .. } => {
                let (condition, operands) =
                    self.args.split_first().ok_or("expected a condition, but found no operand")?;
                scalar(condition, DType::Bool)?;
                let inputs = then.input_types().chain(otherwise.input_types());
                all_fit("operand", inputs.collect(), operands.to_vec())?;
                let results = then.output_types().collect_vec();
                let others = otherwise.output_types().collect_vec();
                if !results.iter().map(kind).eq(others.iter().map(kind)) {
                    return Err(format!(
                        "expected branches with results of the same dtypes and ranks, but found ({}) and ({})",
                        results.iter().join(", "),
                        others.iter().join(", ")
                    ));
                }
            }
            Op::Loop { body, trips, carried, conditional, .. } => {
                let mut inputs = body.input_types();
                scalar(
                    inputs.next().ok_or("expected a body that takes the trip's number")?,
                    DType::I64,
                )?;
                let inputs = inputs.collect_vec();
                all_fit("operand", inputs.clone(), self.args.to_vec())?;
                let state =
                    inputs.get(..*carried).ok_or("expected an operand for each carried value")?;
                all_fit(
                    "carried result",
                    state.to_vec(),
                    body.output_types().take(*carried).collect(),
                )?;
                if *conditional {
                    scalar(state.first().ok_or("expected a carried condition")?, DType::Bool)?;
                } else if trips.is_none() {
                    return Err(
                        "it would never end; give it `trips`, or make it `conditional`".into()
                    );
                }
            }
            _ => all_fit("operand", op.regions()[0].input_types().collect(), self.args.to_vec())?,
        }
        let (dtype, rank) = op.result_kind(0).ok_or("expected a region that has a result")?;
        if shape.len() != rank {
            return Err(format!("expected a `shape` of rank {rank}, but found {shape:?}"));
        }
        Ok(Type::new(dtype, shape.to_vec()))
    }
}

fn kind(ty: &&Type) -> (DType, usize) {
    (ty.dtype, ty.rank())
}

fn scalar(ty: &Type, dtype: DType) -> Result<()> {
    if kind(&ty) != (dtype, 0) {
        return Err(format!("expected {dtype}[], but found {ty}"));
    }
    Ok(())
}

fn all_fit(what: &str, expected: Vec<&Type>, found: Vec<&Type>) -> Result<()> {
    if expected.len() != found.len() {
        return Err(format!("expected {} {what}(s), but found {}", expected.len(), found.len()));
    }
    for (expected, found) in expected.into_iter().zip(found) {
        let differ =
            |(a, b): (&Size, &Size)| a != b && a.as_constant().and(b.as_constant()).is_some();
        if kind(&expected) != kind(&found) || expected.shape.iter().zip(&found.shape).any(differ) {
            return Err(format!("expected the {what} {expected}, but found {found}"));
        }
    }
    Ok(())
}
