//! Calls that borrow their inputs, and write to the caller's buffers.

use itertools::{Itertools, izip};
use opweld_ir::{Cancellation, DType, Element, RunError, Tensor, byte_length};

use crate::{Destination, Interrupt, Module};

type Result<T = ()> = std::result::Result<T, RunError>;

/// A dense, row-major input that stays where it is.
#[derive(Debug, Clone, Copy)]
pub struct View<'a> {
    dtype: DType,
    shape: &'a [usize],
    bytes: &'a [u8],
}

/// Room for an output: exactly as many elements as it has.
#[derive(Debug)]
pub struct ViewMut<'a> {
    dtype: DType,
    bytes: &'a mut [u8],
}

impl<'a> View<'a> {
    /// `values` must fill `shape`.
    pub fn new<T: Element>(shape: &'a [usize], values: &'a [T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(values))
    }

    /// For any dtype. The bytes are little-endian, and need no alignment.
    pub fn from_bytes(dtype: DType, shape: &'a [usize], bytes: &'a [u8]) -> Result<Self> {
        opweld_ir::check_length(dtype, shape, bytes.len())?;
        Ok(Self { dtype, shape, bytes })
    }
}

impl<'a> From<&'a Tensor> for View<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self { dtype: tensor.dtype(), shape: tensor.shape(), bytes: tensor.bytes() }
    }
}

impl<'a> ViewMut<'a> {
    /// For an output of bools, use bytes.
    pub fn new<T: Element + bytemuck::Pod>(values: &'a mut [T]) -> Self {
        Self::from_bytes(T::DTYPE, bytemuck::cast_slice_mut(values))
    }

    pub fn from_bytes(dtype: DType, bytes: &'a mut [u8]) -> Self {
        Self { dtype, bytes }
    }
}

impl Module {
    /// The shape of each output, for inputs of these shapes. It is an error if one depends on data.
    pub fn shapes_for(&self, shapes: &[&[usize]]) -> Result<Vec<Vec<usize>>> {
        let signature = self.signature();
        let sizes = signature.bind_types(self.types_of(shapes))?;
        if let Some(port) = signature.late_output() {
            return Err(RunError::late_shape(&port.name));
        }
        signature.outputs().iter().map(|port| sizes.outer_shape(&port.ty)).collect()
    }

    /// A call that copies nothing. After an error, the outputs may hold anything.
    pub fn run_views(
        &self,
        cancellation: Option<&Cancellation>,
        inputs: &[View],
        outputs: &mut [ViewMut],
    ) -> Result {
        let ports = self.signature().outputs();
        if outputs.len() != ports.len() {
            let expected = format!("room for each of {} output(s)", ports.len());
            let name = ports.last().map_or("", |port| &port.name);
            return Err(RunError::output(name, expected, outputs.len()));
        }
        let is_interrupted: Interrupt = &|| cancellation.is_some_and(Cancellation::is_cancelled);
        let mut call = self.prepare(inputs.iter().map(|view| (view.dtype, view.shape)))?;
        let sources = inputs.iter().map(|view| view.bytes.as_ptr()).collect_vec();
        // SAFETY: each view has as many bytes as the type that was prepared.
        unsafe { call.find_shapes(Some(is_interrupted), &sources) }?;

        let mut destinations = Vec::new();
        for (port, shape, room) in izip!(ports, call.output_shapes(), outputs) {
            let dtype = port.ty.dtype;
            if room.dtype != dtype || room.bytes.len() != byte_length(dtype, shape)? {
                let found = format!("{}[{}]", room.dtype, room.bytes.len() / room.dtype.bytes());
                return Err(RunError::output(
                    &port.name,
                    format!("room for {dtype}{shape:?}"),
                    found,
                ));
            }
            destinations.push(Destination { start: room.bytes.as_mut_ptr(), is_fresh: true });
        }
        // SAFETY: as above, and memory that is borrowed mutably overlaps nothing.
        unsafe { call.run_until(Some(is_interrupted), &sources, &destinations) }
    }
}
