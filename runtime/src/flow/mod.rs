//! Calls of a graph that has control flow, or sizes that depend on data.
//!
//! Such a graph is compiled in parts, each a module of its own. A call walks the steps that join
//! them. Every value has its shape with it, so a part lays out its memory once its sizes are known.

mod repeat;
mod walk;

use itertools::izip;
use opweld_ir::RunError;

use crate::executable::Watch;
use crate::memory::{Held, Side, Store};
use crate::{Call, DeviceTensor, Module};
use walk::Walk;

type Result<T = ()> = std::result::Result<T, RunError>;

/// What a flow keeps from call to call.
#[derive(Default)]
pub(crate) struct FlowMemory {
    /// For each part, its outputs.
    parts: Vec<Vec<Store>>,
    /// For each loop, its results and the numbers of its trips.
    loops: Vec<Vec<Store>>,
    /// The host's inputs, on a GPU.
    uploads: Vec<Store>,
    pub total: usize,
    /// The outputs, once this call's walk is over.
    pub results: Option<Vec<Held>>,
}

/// # Safety
/// On a GPU, the stream is one of the module's.
pub(crate) unsafe fn side(module: &Module, stream: usize, total: usize) -> Result<Side<'_>> {
    let limit = module.memory_limit();
    let Some(gpu) = module.first_gpu() else { return Ok(Side { stream: None, total, limit }) };
    // SAFETY: the caller's.
    let entered = unsafe { gpu.enter(stream) }?;
    if entered.is_capturing()? {
        return Err(RunError::Device(
            "this graph reads values back to the host, for its control flow or its sizes, so a CUDA \
             graph cannot capture it; call it outside the capture"
                .into(),
        ));
    }
    Ok(Side { stream: Some((entered, stream)), total, limit })
}

impl Call<'_> {
    /// # Safety
    /// The inputs are the host's memory, of the prepared types.
    pub(crate) unsafe fn walk_from_host(&mut self, watch: Watch, inputs: &[*const u8]) -> Result {
        let memory = &mut self.workspace.flow;
        // SAFETY: every GPU has the default stream.
        let mut side = unsafe { side(self.module, 0, memory.total) }?;
        let mut addresses =
            Vec::from_iter(inputs.iter().map(|input| input.expose_provenance() as u64));
        if side.stream.is_some() {
            memory.uploads.resize_with(inputs.len(), Store::default);
            for (address, store, &input, &len) in
                izip!(&mut addresses, &mut memory.uploads, inputs, &self.workspace.input_bytes)
            {
                let reserved = side.reserve(store, len);
                memory.total = side.total;
                *address = reserved?;
                // SAFETY: the caller's, and the store has room.
                unsafe { side.write(*address, input, len) }?;
            }
        }
        // SAFETY: the caller's.
        unsafe { self.walk(side, watch, addresses) }
    }

    /// # Safety
    /// That of [`Module::enqueue`].
    pub(crate) unsafe fn walk_on_gpu(&mut self, inputs: &[DeviceTensor], stream: usize) -> Result {
        let addresses = inputs.iter().map(|input| input.address).collect();
        // SAFETY: the caller's.
        unsafe {
            let side = side(self.module, stream, self.workspace.flow.total)?;
            self.walk(side, Watch::default(), addresses)
        }
    }

    /// # Safety
    /// The inputs are on that side, and have the prepared types.
    unsafe fn walk(&mut self, side: Side, watch: Watch, addresses: Vec<u64>) -> Result {
        let module = self.module;
        let workspace = &mut self.workspace;
        let signature = module.signature();
        let flow = module.artifact().flow().expect("a module of parts has a flow");
        let mut inputs = Vec::new();
        for (port, address) in signature.inputs().iter().zip(addresses) {
            inputs.push(Held {
                address,
                dtype: port.ty.dtype,
                shape: workspace.bindings.shape(&port.ty)?,
            });
        }

        let mut walk = Walk::new(
            module,
            side,
            watch,
            self.provider,
            &mut workspace.flow,
            &mut workspace.arena,
        );
        // SAFETY: the caller's.
        let walked = unsafe { walk.main(&flow.main, &inputs, workspace.bindings.clone()) };
        let (results, bindings) = walk.finish(walked)?;
        if workspace.output_shapes.is_empty() {
            workspace.bindings = bindings;
            workspace.size_outputs(signature)?;
        }
        workspace.flow.results = Some(results);
        Ok(())
    }

    /// # Safety
    /// The walk is over, and `output` gives the host's memory of each output's size.
    pub(crate) unsafe fn deliver_to_host(
        &mut self,
        mut output: impl FnMut(usize) -> *mut u8,
    ) -> Result {
        // SAFETY: every GPU has the default stream.
        let side = unsafe { side(self.module, 0, 0) }?;
        for (index, result) in self.workspace.flow.results.take().into_iter().flatten().enumerate()
        {
            // SAFETY: the caller's, and a result is in the flow's own memory.
            unsafe {
                side.read(output(index), result.address, self.workspace.output_bytes[index])
            }?;
        }
        Ok(())
    }

    /// It waits, since the next call may use the flow's memory from another stream.
    ///
    /// # Safety
    /// That of [`Module::enqueue`], and the walk is over.
    pub(crate) unsafe fn deliver_on_gpu(
        &mut self,
        outputs: &[DeviceTensor],
        stream: usize,
    ) -> Result {
        // SAFETY: the caller's.
        let side = unsafe { side(self.module, stream, 0) }?;
        let results = self.workspace.flow.results.take().into_iter().flatten();
        for (result, output, &len) in izip!(results, outputs, &self.workspace.output_bytes) {
            // SAFETY: the caller's, and a result is in the flow's own memory.
            unsafe { side.copy(output.address, result.address, len) }?;
        }
        side.wait()
    }
}
