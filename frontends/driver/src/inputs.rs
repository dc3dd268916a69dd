//! The inputs of a call: those of a file, or random ones.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use opweld::{DType, Port, Signature, Size, Tensor};

use crate::tensors::{Format, Named, borrowed, name_by_position};

const SEED: u64 = 0;

/// Tensors that fit a signature, in its order.
#[derive(Clone)]
pub struct Inputs {
    pub tensors: Vec<Tensor>,
    /// Says that the tensors are random, and how large.
    pub notice: Option<String>,
}

impl Inputs {
    /// The tensors that were read from `file`, or without one, random tensors.
    pub fn new(
        signature: &Signature,
        file: Option<(&Path, Named)>,
        sizes: &[(String, usize)],
    ) -> Result<Self> {
        match file {
            None => Self::random(signature, sizes),
            Some((path, tensors)) => Self::given(signature, Format::of(path)?, tensors)
                .with_context(|| format!("{} does not fit the graph", path.display())),
        }
    }

    pub fn refs(&self) -> Vec<&Tensor> {
        self.tensors.iter().collect()
    }

    fn given(signature: &Signature, format: Format, mut tensors: Named) -> Result<Self> {
        if let (Format::Npy, [(name, _)]) = (format, &mut tensors[..]) {
            let names = signature.inputs().iter().map(|port| &port.name);
            ensure!(
                names.len() == 1,
                "expected the inputs [{}], but found one array; use .npz or .safetensors",
                names.format(", ")
            );
            name.clone_from(&signature.inputs()[0].name);
        }
        if format == Format::TestData {
            name_by_position(signature.inputs(), &mut tensors);
        }
        let arranged = signature.arrange(&borrowed(&tensors))?;
        signature.bind(&arranged)?;
        Ok(Self { tensors: arranged.into_iter().cloned().collect(), notice: None })
    }

    fn random(signature: &Signature, sizes: &[(String, usize)]) -> Result<Self> {
        let axes = signature.inputs().iter().flat_map(|port| &port.ty.shape);
        let symbols = axes.filter_map(Size::as_symbol).unique().collect_vec();
        for (name, _) in sizes {
            ensure!(
                symbols.contains(&name.as_str()),
                "there is no size `{name}`; the artifact's sizes are [{}]",
                symbols.join(", ")
            );
        }
        let sizes = crate::sizes::choose(signature, &symbols, sizes);
        let mut notice = String::from("seeded random inputs");
        if !symbols.is_empty() {
            let chosen = symbols.iter().map(|symbol| format!("{symbol} = {}", sizes[symbol]));
            notice += &format!(" with {}", chosen.format(", "));
        }

        let mut generator = fastrand::Rng::with_seed(SEED);
        let input = |(position, Port { name, ty, .. }): (usize, &Port)| {
            let length = |size: &Size| {
                let length = size.evaluate(&|symbol| sizes.get(symbol).copied());
                length.and_then(|length| usize::try_from(length).ok())
            };
            let shape: Option<Vec<_>> = ty.shape.iter().map(length).collect();
            let shape = shape.with_context(|| format!("input `{name}` cannot be {ty}"))?;
            // A tokeniser's mask has a one for each token, and decoders count them.
            let is_mask = !ty.dtype.is_float() && name.contains("attention_mask");
            random_tensor(
                ty.dtype,
                &shape,
                is_mask || signature.is_divisor(position),
                &mut generator,
            )
        };
        let tensors = signature.inputs().iter().enumerate().map(input).try_collect();
        let fitting = tensors.and_then(|tensors: Vec<_>| {
            signature.bind(&tensors.iter().collect_vec())?;
            Ok(tensors)
        });
        let tensors =
            fitting.with_context(|| format!("cannot use {notice} (choose sizes with --dim)"))?;
        Ok(Self { notice: (!tensors.is_empty()).then_some(notice), tensors })
    }
}

/// Floats lie in [-1, 1). Integers are 0 or 1, which are valid as tokens, indices and masks.
fn random_tensor(
    dtype: DType,
    shape: &[usize],
    is_all_ones: bool,
    generator: &mut fastrand::Rng,
) -> Result<Tensor> {
    const CHUNK: usize = 4096;
    let mut draw = || match dtype {
        _ if is_all_ones => 1.0,
        _ if dtype.is_float() => 2.0 * generator.f64() - 1.0,
        _ => f64::from(generator.bool()),
    };
    Ok(Tensor::filled(dtype, shape, |data| {
        for chunk in data.chunks_mut(CHUNK * dtype.bytes()) {
            let values = (0..chunk.len() / dtype.bytes()).map(|_| draw()).collect_vec();
            let narrowed = Tensor::from_f64(dtype, &[values.len()], &values);
            chunk.copy_from_slice(narrowed.expect("the values fill their shape").bytes());
        }
    })?)
}
