//! Offsets past 2^32, and more blocks than a grid has. The emulator runs only the blocks at the ends
//! of each launch, and only the ends of the tensors are written, so an offset that wrapped would meet
//! memory that is not there or not initialised.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use itertools::Itertools;
use opweld::{
    DType, Device, DeviceTensor, Graph, Module, Options, Target, Tensor, compile, interpret,
};
use opweld_stand_in::{Gpu, Model};

use crate::harness::{assert_close, inputs, parse};

struct Sampler {
    gpu: Gpu,
    module: Module,
    stream: Arc<CudaStream>,
}

/// A tensor on the GPU.
struct Remote {
    dtype: DType,
    shape: Vec<usize>,
    memory: CudaSlice<u8>,
}

impl Sampler {
    fn new(graph: &Graph, ends: u32) -> Self {
        let gpu = Gpu::with(Model { memory: 80 << 30, ends: Some(ends), ..Model::new(90) });
        let artifact = compile(graph, &Options::default().target(Target::Sm90)).unwrap();
        let module = Module::on(artifact, Device::Cuda(gpu.ordinal())).unwrap();
        let stream = CudaContext::new(gpu.ordinal()).unwrap().default_stream();
        Self { gpu, module, stream }
    }

    fn allocate(&self, dtype: DType, shape: Vec<usize>) -> Remote {
        let bytes = shape.iter().product::<usize>() * dtype.bytes();
        // SAFETY: the emulator refuses to read what has not been written.
        Remote { dtype, shape, memory: unsafe { self.stream.alloc(bytes.max(1)) }.unwrap() }
    }

    fn write(&self, tensor: &mut Remote, start: usize, bytes: &[u8]) {
        let mut part = tensor.memory.slice_mut(start..start + bytes.len());
        self.stream.memcpy_htod(bytes, &mut part).unwrap();
    }

    fn read(&self, tensor: &Remote, start: usize, len: usize) -> Vec<u8> {
        self.stream.clone_dtoh(&tensor.memory.slice(start..start + len)).unwrap()
    }

    fn view<'t>(&self, tensor: &'t Remote) -> DeviceTensor<'t> {
        let device = self.module.device();
        let address = tensor.memory.device_ptr(&self.stream).0;
        DeviceTensor { device, address, dtype: tensor.dtype, shape: &tensor.shape }
    }

    fn call(&self, inputs: &[Remote]) -> Vec<Remote> {
        let inputs = inputs.iter().map(|input| self.view(input)).collect_vec();
        let ports = self.module.signature().outputs().iter();
        let outputs = ports.zip(self.module.output_shapes(&inputs).unwrap());
        let outputs =
            outputs.map(|(port, shape)| self.allocate(port.ty.dtype, shape)).collect_vec();
        let views = outputs.iter().map(|output| self.view(output)).collect_vec();
        // SAFETY: each tensor has an allocation of its own, which outlives the call.
        unsafe { self.module.enqueue(&inputs, &views, 0) }.unwrap();
        outputs
    }
}

/// The slices along `m` that are written at each end of an input.
const WRITTEN: usize = 400;

/// Each slice along the first axis, `m`, must be computed apart from the others.
fn check_last_slice(text: &str) {
    let graph = parse(&format!("graph g{text}"));
    let sampler = Sampler::new(&graph, 3);
    let small = inputs(&graph, &[WRITTEN]);
    let expected = interpret(&graph, &small.iter().collect_vec()).unwrap();
    let is_sliced = |tensor: &&Tensor| tensor.shape().first() == Some(&WRITTEN);
    let largest = small.iter().chain(&expected).filter(is_sliced).map(Tensor::count).max().unwrap();
    let slices = (1 << 32) / (largest / WRITTEN) + WRITTEN + 1;

    let upload = |input: &Tensor| {
        let mut shape = input.shape().to_vec();
        if is_sliced(&input) {
            shape[0] = slices;
        }
        let mut tensor = sampler.allocate(input.dtype(), shape);
        for start in [0, tensor.memory.len() - input.bytes().len()] {
            sampler.write(&mut tensor, start, input.bytes());
        }
        tensor
    };
    let found = sampler.call(&small.iter().map(upload).collect_vec());
    for (found, expected) in found.iter().zip(expected) {
        let len = expected.bytes().len() / WRITTEN;
        let all = expected.bytes();
        let slice = |bytes| Tensor::from_bytes(found.dtype, &found.shape[1..], bytes).unwrap();
        let last = sampler.read(found, found.memory.len() - len, len);
        assert_close(&slice(last), &slice(all[all.len() - len..].to_vec()), &|| text.into());
    }
}

#[test]
fn every_skeleton_reaches_past_2_to_the_32_elements() {
    for text in [
        "(x: bf16[m, 256], w: bf16[256]) -> (y) { y = mul(x, w) }",
        "(x: u8[m, 251]) -> (y) { y = pad(x, pads=[[0, 0], [2, 1]], mode=circular) }",
        "(x: f16[m, 32, 24]) -> (y) { y = transpose(x, perm=[0, 2, 1]) }",
        "(x: bf16[m, 512], w: bf16[512]) -> (y) { y = layer_norm(x, w) }",
        "(x: f16[m, 333]) -> (y) { y = softmax(x) }",
        "(x: u8[m, 24, 32]) -> (y) { y = reduce_max(x, axes=[1]) }",
        "(x: bf16[m, 256]) -> (q, s) { q, s = quantize(x, format=mxfp8) }",
        "(x: i8[m, 100]) -> (y) { y = cumsum(x) }",
        "(x: u8[m, 40, 8], i: i32[5]) -> (y) { y = gather(x, i, axis=1) }",
        "(x: u8[m, 4, 64], i: i32[2], u: u8[m, 2, 64]) -> (y) { y = scatter(x, i, u, axis=1) }",
        "(x: bf16[m, 64], w: bf16[64, 64]) -> (y) { y = matmul(x, w) }",
        "(x: f16[m, 24, 40], w: f16[m, 40, 32]) -> (y) { y = matmul(x, w) }",
        "(q: bf16[m, 8, 32], k: bf16[m, 24, 32], v: bf16[m, 24, 32]) -> (y) { y = attention(q, k, v) }",
    ] {
        check_last_slice(text);
    }
}

#[test]
fn more_blocks_than_a_grid_has_take_several_launches() {
    // A block takes each row.
    let graph = parse(
        "graph g(like: u8[m, 0], w: u8[8192]) -> (y) {
            y = reduce_min(add(reshape(cast(iota(len=m), to=u8), shape=[m, 1]), w), axes=[1]) }",
    );
    let sampler = Sampler::new(&graph, 2);
    let rows = (1 << 32) + 5;
    let most = Model::GRID_LIMIT[0] as usize;
    let mut w = sampler.allocate(DType::U8, vec![8192]);
    sampler.write(&mut w, 0, &[3; 8192]);
    let found = sampler.call(&[sampler.allocate(DType::U8, vec![rows, 0]), w]);

    let launches = sampler.gpu.take_log().launches;
    assert_eq!(
        launches.iter().map(|launch| launch.grid[0] as usize).collect_vec(),
        [most, most, 7]
    );
    for row in [0, most - 1, most, 2 * most - 1, 2 * most, rows - 1] {
        assert_eq!(sampler.read(&found[0], row, 1), [(row + 3) as u8], "row {row}");
    }
}
