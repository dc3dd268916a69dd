//! What the runtime promises of a call on a GPU.

use cudarc::driver::{CudaContext, DevicePtr};
use opweld::{DType, Device, DeviceTensor, Module, Options, RunError, Target, Tensor, compile};
use opweld_stand_in::{Gpu, Model};

use crate::harness::{artifact_bytes, inputs, parse};

const SCALE: &str = "graph scale(x: f32[n], by: f32[]) -> (y) { y = mul(x, by) }";

fn load(graph: &opweld::Graph, gpu: &Gpu) -> Result<Module, opweld::ArtifactError> {
    let artifact = compile(graph, &Options::default().target(Target::Sm80)).unwrap();
    Module::on(artifact, Device::Cuda(gpu.ordinal()))
}

fn with_weights() -> opweld::Graph {
    let graph =
        parse("graph g(x: f32[m, 64], w: f32[64, 64]) -> (y) { y = softmax(matmul(x, w)) }");
    graph.with_constants(&[("w", &inputs(&graph, &[1])[1])]).unwrap()
}

fn floats(device: Device, address: u64, shape: &[usize]) -> DeviceTensor<'_> {
    DeviceTensor { device, address, dtype: DType::F32, shape }
}

#[test]
fn weights_go_once_and_the_arena_is_kept() {
    let graph = with_weights();
    let gpu = Gpu::new(80);
    let module = load(&graph, &gpu).unwrap();
    assert_eq!(gpu.take_log().uploaded, 64 * 64 * 4);
    for (rows, allocations) in [(8, 1), (8, 0), (3, 0), (9, 1), (16, 0), (40, 1), (0, 0)] {
        module.run(&[&inputs(&graph, &[rows])[0]]).unwrap();
        let log = gpu.take_log();
        assert_eq!((log.uploaded, log.allocations), (rows * 64 * 4, allocations));
        assert_eq!(log.launches.len(), if rows == 0 { 0 } else { 2 });
    }
    drop(module);
    assert_eq!(gpu.take_log().held, 0);
}

#[test]
fn running_out_of_memory_leaves_the_module_usable() {
    let graph = with_weights();
    let small = |memory| Gpu::with(Model { memory, ..Model::new(80) });
    let error = load(&graph, &small(1000)).unwrap_err().to_string();
    assert!(error.contains("no room for 16384 bytes"), "{error}");
    let module = load(&graph, &small(1 << 16)).unwrap();
    assert!(matches!(module.run(&[&inputs(&graph, &[1000])[0]]), Err(RunError::Memory(_))));
    module.run(&[&inputs(&graph, &[2])[0]]).unwrap();
}

#[test]
fn device_pointers_are_used_in_place_unless_they_are_misaligned() {
    let gpu = Gpu::new(90);
    let module = load(&parse(SCALE), &gpu).unwrap();
    let context = CudaContext::new(gpu.ordinal()).unwrap();
    let stream = context.new_stream().unwrap();
    let device = module.device();
    for skipped in [0, 1] {
        let memory = [&[1f32, 2.0, 3.0, 4.0, 5.0][..], &[10.0], &[0.0; 5]]
            .map(|values| stream.clone_htod(values).unwrap());
        let [x, by, y] = memory.each_ref().map(|memory| memory.device_ptr(&stream).0);
        let inputs = [floats(device, x + 4 * skipped, &[4]), floats(device, by, &[])];
        assert_eq!(module.output_shapes(&inputs).unwrap(), [[4]]);
        gpu.take_log();
        // SAFETY: the tensors lie in memory of this GPU that outlives the call.
        unsafe {
            module.enqueue(
                &inputs,
                &[floats(device, y + 4 * skipped, &[4])],
                stream.cu_stream() as usize,
            )
        }
        .unwrap();
        let log = gpu.take_log();
        assert_eq!((log.uploaded, log.downloaded), (0, 0));
        assert_eq!(log.launches[0].buffers.iter().any(|buffer| buffer.address == y), skipped == 0);
        let expected = [[10.0, 20.0, 30.0, 40.0, 0.0], [0.0, 20.0, 30.0, 40.0, 50.0]];
        assert_eq!(stream.clone_dtoh(&memory[2]).unwrap(), expected[skipped as usize]);
    }
}

#[test]
fn wrong_tensors_are_named_before_anything_is_launched() {
    let gpu = Gpu::new(80);
    let other = Device::Cuda(Gpu::new(80).ordinal());
    let module = load(&parse(SCALE), &gpu).unwrap();
    let own = module.device();
    let cpu = Device::Cpu;
    let refusal = |[x, by, y]: [Device; 3], shapes: &[&[usize]]| {
        let outputs: Vec<_> = shapes.iter().map(|shape| floats(y, 0, shape)).collect();
        // SAFETY: the call is refused before it looks at an address.
        unsafe { module.enqueue(&[floats(x, 0, &[4]), floats(by, 0, &[])], &outputs, 0) }
            .unwrap_err()
            .to_string()
    };
    let expected = format!(
        "expected every tensor on {own}, where the module is, but `x` is on {other}, `by` is on cpu, `y` is on {own}"
    );
    assert_eq!(refusal([other, cpu, own], &[&[4]]), expected);
    assert_eq!(refusal([own; 3], &[&[5]]), "output `y`: expected f32[4], but found f32[5]");
    assert_eq!(refusal([own; 3], &[]), "output `y`: expected f32[4], but found none");
    assert!(refusal([own; 3], &[&[4], &[4]]).ends_with("found 2 outputs"));
    assert!(gpu.take_log().launches.is_empty());
}

#[test]
fn an_index_out_of_range_is_reported_and_then_forgotten() {
    let graph =
        parse("graph g(x: f32[n], i: i32[2]) -> (picked) { picked = gather(x, i, axis=0) }");
    let module = load(&graph, &Gpu::new(80)).unwrap();
    let x = Tensor::new(&[3], &[5f32, 6.0, 7.0]).unwrap();
    let run = |indices: [i32; 2]| module.run(&[&x, &Tensor::new(&[2], &indices).unwrap()]);
    let error = run([0, 3]).unwrap_err().to_string();
    assert!(error.contains("`picked`") && error.contains("3 entries"), "{error}");
    assert_eq!(run([-1, 0]).unwrap()[0].to_vec(), Some(vec![7f32, 5.0]));
}

#[test]
fn an_artifact_refuses_a_device_that_it_has_no_code_for() {
    for (target, device) in [(Target::Sm90, Device::Cpu), (Target::host(), Device::Cuda(0))] {
        let artifact = compile(&parse(SCALE), &Options::default().target(target)).unwrap();
        let target = artifact.targets().next().unwrap();
        let error = Module::on(artifact, device).unwrap_err().to_string();
        assert!(
            error.contains(&format!("is for {target}, so it cannot run on {device}")),
            "{error}"
        );
    }
}

#[test]
fn the_drivers_log_says_why_it_refuses_a_module() {
    let options = Options::default().target(Target::Sm80);
    let mut file = artifact_bytes(&parse(SCALE), &options);
    let start = file.windows(4).rposition(|word| word == b"ret;").unwrap();
    file[start..start + 3].copy_from_slice(b"rot");
    let checksum = crc32fast::hash(&file[16..]);
    file[12..16].copy_from_slice(&checksum.to_le_bytes());

    let device = Device::Cuda(Gpu::new(80).ordinal());
    let error = Module::on(opweld::Artifact::from_bytes(file).unwrap(), device).unwrap_err();
    let message = error.to_string();
    let (cause, log) = message.split_once('\n').unwrap();
    assert!(cause.contains("CUDA_ERROR_INVALID_PTX") && log.contains("rot"), "{message}");
}
