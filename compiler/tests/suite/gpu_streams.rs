//! Calls that are queued on a stream: they never wait, can be captured, and report faults later.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, sys};
use itertools::Itertools;
use opweld::{
    Device, DeviceMemory, DeviceTensor, Module, Options, RunError, Target, Tensor, compile,
    interpret,
};
use opweld_stand_in::Gpu;

use crate::harness::{assert_close, inputs, parse};

/// It has an index to check, and an intermediate.
const LOOK_UP: &str = "graph g(table: f32[n, 16], i: i32[m], w: f32[16, 16]) -> (y) {
    rows = gather(table, i, axis=0)
    y = softmax(matmul(rows, w))
}";

/// A module on an emulated GPU of its own, and a side stream.
struct Bench {
    text: &'static str,
    gpu: Gpu,
    stream: Arc<CudaStream>,
    module: Module,
}

struct Uploaded {
    like: Tensor,
    address: u64,
    memory: CudaSlice<u8>,
}

impl Bench {
    fn new(text: &'static str) -> Self {
        let gpu = Gpu::new(90);
        let stream = CudaContext::new(gpu.ordinal()).unwrap().new_stream().unwrap();
        let module = load(text, &gpu);
        Self { text, gpu, stream, module }
    }

    fn handle(&self) -> usize {
        self.stream.cu_stream() as usize
    }

    fn upload(&self, tensor: &Tensor) -> Uploaded {
        let memory = self.stream.clone_htod(tensor.bytes()).unwrap();
        let address = memory.device_ptr(&self.stream).0;
        Uploaded { like: tensor.clone(), address, memory }
    }

    fn download(&self, Uploaded { like, memory, .. }: &Uploaded) -> Tensor {
        let bytes = self.stream.clone_dtoh(memory).unwrap();
        Tensor::from_bytes(like.dtype(), like.shape(), bytes).unwrap()
    }

    /// The inputs, room for the one output, and what that should be.
    fn call(&self, sizes: &[usize]) -> (Vec<Uploaded>, Uploaded, Tensor) {
        let graph = parse(self.text);
        let inputs = inputs(&graph, sizes);
        let expected = interpret(&graph, &inputs.iter().collect_vec()).unwrap().remove(0);
        let blank = Tensor::zeros(expected.dtype(), expected.shape()).unwrap();
        (inputs.iter().map(|input| self.upload(input)).collect(), self.upload(&blank), expected)
    }

    fn described<'a>(&self, all: impl IntoIterator<Item = &'a Uploaded>) -> Vec<DeviceTensor<'a>> {
        let device = self.module.device();
        let describe = |&Uploaded { ref like, address, .. }: &'a Uploaded| DeviceTensor {
            device,
            address,
            dtype: like.dtype(),
            shape: like.shape(),
        };
        all.into_iter().map(describe).collect()
    }

    fn enqueue(&self, inputs: &[Uploaded], output: &Uploaded) -> Result<(), RunError> {
        let inputs = self.described(inputs);
        let outputs = self.described([output]);
        // SAFETY: the emulator checks every access.
        unsafe { self.module.enqueue(&inputs, &outputs, self.handle()) }
    }

    /// Captures what `work` queues, in the strictest mode, and gives a function that replays it.
    fn capture(&self, work: impl FnOnce()) -> impl Fn() {
        let stream = self.stream.cu_stream();
        let mut graph = null_mut();
        let mut executable = null_mut();
        // SAFETY: the stream is alive, and the driver writes only the handles.
        unsafe {
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
            sys::cuStreamBeginCapture_v2(stream, mode).result().unwrap();
            work();
            sys::cuStreamEndCapture(stream, &mut graph).result().unwrap();
            sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result().unwrap();
        }
        // SAFETY: the graph is never destroyed.
        move || unsafe { sys::cuGraphLaunch(executable, stream) }.result().unwrap()
    }

    fn assert_holds(&self, output: &Uploaded, expected: &Tensor) {
        assert_close(&self.download(output), expected, &|| self.text.into());
    }
}

fn load(text: &str, gpu: &Gpu) -> Module {
    let artifact = compile(&parse(text), &Options::default().target(Target::Sm90)).unwrap();
    Module::on(artifact, Device::Cuda(gpu.ordinal())).unwrap()
}

#[test]
fn a_call_with_an_index_does_not_wait() {
    let bench = Bench::new(LOOK_UP);
    let (inputs, output, expected) = bench.call(&[5, 7]);
    bench.gpu.take_log();
    for _ in 0..3 {
        bench.enqueue(&inputs, &output).unwrap();
    }
    let log = bench.gpu.take_log();
    assert_eq!((log.waits, log.allocations, log.downloaded), (0, 1, 0));
    bench.assert_holds(&output, &expected);
}

#[test]
fn a_bad_index_is_reported_once_with_the_bound_of_its_own_call() {
    let bench = Bench::new(LOOK_UP);
    let (mut bad, output, _) = bench.call(&[5, 2]);
    bad[1] = bench.upload(&Tensor::new(&[2], &[1, 6]).unwrap());
    let (good, later_output, expected) = bench.call(&[9, 3]);
    let says_all = |error: RunError| {
        let message = error.to_string();
        assert!(
            message.contains("`rows`: the index 6") && message.contains("5 entries"),
            "{message}"
        );
    };

    bench.enqueue(&bad, &output).unwrap();
    says_all(bench.module.synchronize().unwrap_err());
    bench.module.synchronize().unwrap();

    bench.enqueue(&bad, &output).unwrap();
    bench.stream.synchronize().unwrap();
    let error = bench.enqueue(&good, &later_output).unwrap_err();
    assert!(matches!(error, RunError::Earlier(_)));
    says_all(error);
    bench.enqueue(&good, &later_output).unwrap();
    bench.module.synchronize().unwrap();
    bench.assert_holds(&later_output, &expected);

    let replay = bench.capture(|| bench.enqueue(&bad, &output).unwrap());
    bench.module.synchronize().unwrap();
    replay();
    says_all(bench.module.synchronize().unwrap_err());
}

#[test]
fn a_captured_call_keeps_its_own_tensor_maps() {
    let text = "graph g(x: bf16[m, k], w: bf16[k, 64]) -> (y) { y = matmul(x, w) }";
    let mut bench = Bench::new(text);
    let artifact = compile(&parse(text), &Options::default().target(Target::Sm90a)).unwrap();
    bench.module = Module::on(artifact, bench.module.device()).unwrap();
    let (inputs, output, expected) = bench.call(&[70, 72]);
    let replay = bench.capture(|| bench.enqueue(&inputs, &output).unwrap());

    let (others, other_output, _) = bench.call(&[33, 136]);
    bench.enqueue(&others, &other_output).unwrap();
    bench.gpu.take_log();
    replay();
    assert!(bench.gpu.take_log().launches[0].executions("cp.async.bulk.tensor") > 0);
    bench.assert_holds(&output, &expected);
}

#[test]
fn a_captured_call_outlives_the_growth_of_the_arena() {
    let bench = Bench::new(LOOK_UP);
    let (inputs, output, expected) = bench.call(&[5, 7]);
    let (few, few_output, _) = bench.call(&[5, 1]);
    bench.enqueue(&few, &few_output).unwrap();
    bench.gpu.take_log();
    let replay = bench.capture(|| bench.enqueue(&inputs, &output).unwrap());
    assert!(bench.gpu.take_log().launches.is_empty());

    let (many, many_output, _) = bench.call(&[5, 90]);
    bench.enqueue(&many, &many_output).unwrap();
    replay();
    bench.assert_holds(&output, &expected);
}

#[test]
fn a_module_can_be_loaded_during_a_capture() {
    let bench = Bench::new(LOOK_UP);
    let (inputs, output, expected) = bench.call(&[5, 7]);
    let mut module = None;
    let replay = bench.capture(|| {
        let module = module.insert(load(LOOK_UP, &bench.gpu));
        let inputs = bench.described(&inputs);
        let outputs = bench.described([&output]);
        // SAFETY: the emulator checks every access.
        unsafe { module.enqueue(&inputs, &outputs, bench.handle()) }.unwrap();
    });
    replay();
    bench.assert_holds(&output, &expected);
}

#[test]
fn the_callers_workspace_takes_the_place_of_the_arena() {
    let bench = Bench::new(LOOK_UP);
    let (inputs, output, expected) = bench.call(&[5, 7]);
    let inputs = bench.described(&inputs);
    let outputs = bench.described([&output]);
    let len = bench.module.workspace_bytes(&inputs, &outputs).unwrap();
    let memory = bench.upload(&Tensor::new(&[len], &vec![0_u8; len]).unwrap());
    let enqueue = |len| {
        let workspace = DeviceMemory { address: memory.address, len };
        // SAFETY: the emulator checks every access.
        unsafe { bench.module.enqueue_in(workspace, &inputs, &outputs, bench.handle()) }
    };
    let error = enqueue(len - 1).unwrap_err().to_string();
    assert!(error.contains(&format!("a workspace of {len} bytes")), "{error}");

    bench.gpu.take_log();
    bench.capture(|| enqueue(len).unwrap())();
    let log = bench.gpu.take_log();
    assert_eq!((log.waits, log.allocations), (0, 0));
    bench.assert_holds(&output, &expected);
}

#[test]
fn a_mark_passes_once_the_work_is_done() {
    let bench = Bench::new(LOOK_UP);
    let (inputs, output, _) = bench.call(&[5, 7]);
    bench.enqueue(&inputs, &output).unwrap();
    // SAFETY: the stream is this GPU's.
    let mark = unsafe { bench.module.mark(bench.handle()) }.unwrap().unwrap();
    assert!(!mark.has_passed());
    bench.stream.synchronize().unwrap();
    assert!(mark.has_passed());
}

#[test]
fn an_update_in_place_moves_only_the_updates() {
    let bench = Bench::new(
        "graph g(cache: f32[2, n, 32], i: i32[m], new: f32[2, m, 32]) -> (y) {
            y = scatter(cache, i, new, axis=1, update=add)
        }",
    );
    for count in [1, 40] {
        let (inputs, _, expected) = bench.call(&[5000, count]);
        bench.gpu.take_log();
        bench.enqueue(&inputs, &inputs[0]).unwrap();
        let log = bench.gpu.take_log();
        let stored: u64 = log.launches.iter().map(|launch| launch.total().stored).sum();
        assert!(log.copied == 0 && stored < 1 << 16, "{} and {stored} bytes", log.copied);
        bench.assert_holds(&inputs[0], &expected);
    }
}

#[test]
fn any_other_output_may_lie_on_an_input_too() {
    let bench =
        Bench::new("graph g(x: f32[n, n]) -> (y) { y = add(x, transpose(x, perm=[1, 0])) }");
    let (inputs, _, expected) = bench.call(&[70]);
    bench.enqueue(&inputs, &inputs[0]).unwrap();
    bench.assert_holds(&inputs[0], &expected);
}
