//! The Rust in the README and the manual, word for word, amid what it takes as given.
//!
//! It is a program of its own because it changes the working folder and loads the stand-in driver.

use std::error::Error;
use std::{env, fs};

use opweld::{Cancellation, Graph, Module, Options, State, Tensor, View, ViewMut};

type Result = std::result::Result<(), Box<dyn Error + Send + Sync>>;

#[test]
fn the_manuals_rust_runs() -> Result {
    let folder = tempfile::tempdir()?;
    env::set_current_dir(&folder)?;
    fs::write("model.onnx", include_bytes!("fixtures/model.onnx"))?;
    calls()?;
    sessions()?;
    onnx()?;
    artifacts()?;
    #[cfg(all(feature = "llvm", feature = "cuda"))]
    cuda()?;
    Ok(())
}

fn assert_near(found: &Tensor, expected: &[f64]) {
    let found = found.to_f64();
    let mut pairs = itertools::zip_eq(&found, expected);
    assert!(pairs.all(|(found, expected)| (found - expected).abs() < 1e-5), "{found:?}");
}

fn calls() -> Result {
    let graph: Graph = "graph f(x: f32[..., n]) -> (y) { y = softmax(x) }".parse()?;
    let module = Module::new(opweld::compile(&graph, &Options::default())?)?;
    let outputs = module.run(&[&Tensor::new(&[1, 2], &[3f32, 4.0])?])?;

    assert_near(&outputs[0], &[1.0, -1.0].map(|gap: f64| 1.0 / (1.0 + gap.exp())));

    let x = [3f32, 4.0, 0.0, 0.0];
    let shapes = module.shapes_for(&[&[2, 2]])?;
    let mut y = vec![0f32; shapes[0].iter().product()];
    module.run_views(None, &[View::new(&[2, 2], &x)?], &mut [ViewMut::new(&mut y)])?;

    assert_eq!(y[2..], [0.5, 0.5]);

    module.set_memory_limit(Some(module.memory_needed(&[&[1024, 2]])?));
    let cancellation = Cancellation::default(); // give a clone to whoever may cancel
    let mut outputs = Vec::new();
    module.run_until(&cancellation, &[&Tensor::new(&[1, 2], &[3f32, 4.0])?], &mut outputs)?;
    module.release_memory();

    assert_near(&outputs[0], &[y[0].into(), y[1].into()]);
    Ok(())
}

#[rustfmt::skip]
fn sessions() -> Result {
    let graph: Graph = "graph total(x: f32[n], past: f32[t]) -> (y, present) {
        present = concat(past, x, axis=0)
        y = reduce_sum(present)
    }".parse()?;
    let module = Module::new(opweld::compile(&graph, &Options::default().state(State::Auto))?)?;
    let mut session = module.session()?;
    session.run(&[&Tensor::new(&[2], &[1f32, 2.0])?])?;
    let outputs = session.run(&[&Tensor::new(&[1], &[4f32])?])?; // 7

    assert_near(&outputs[0], &[7.0]);
    Ok(())
}

fn onnx() -> Result {
    use opweld_onnx::{Options, load};

    let graph = load("model.onnx", &Options::default())?;
    let single = load("model.onnx", &Options::default().size("batch_size", 1))?;

    assert!(single.symbols().eq(["length"]));
    Ok(opweld::compile(&graph, &Default::default())?.save("model.owa")?)
}

fn artifacts() -> Result {
    let ids = Tensor::new(&[1, 2], &[1i64, 3])?;
    let mask = Tensor::new(&[1, 2], &[1i64, 0])?;

    let module = opweld_runtime::Module::load("model.owa")?;
    let inputs = module.signature().arrange(&[("input_ids", &ids), ("attention_mask", &mask)])?;
    let outputs = module.run(&inputs)?;

    assert_near(&outputs[0], &[0.7 * 0.1 + 0.2 * 1.7, 0.7 * -0.7 + 0.2 * 0.3, 0.0, 0.0]);
    Ok(())
}

#[cfg(all(feature = "llvm", feature = "cuda"))]
fn cuda() -> Result {
    use cudarc::driver::{CudaContext, DevicePtr};
    use opweld::{Artifact, DType, Device, DeviceTensor, Target};
    use opweld_stand_in::Gpu;

    let graph: Graph = "graph norm(x: f32[rows, 512]) -> (y) { y = rms_norm(x) }".parse()?;
    let artifact = opweld::compile(&graph, &Options::default().target(Target::Sm90))?;
    artifact.save("norm.owa")?;
    let rows = 2;
    let values = [3f32; 1024];
    let expected = [1.0; 1024];
    let tensor = Tensor::new(&[rows, 512], &values)?;
    let inputs = [&tensor];

    let gpu = Gpu::new(90); // or Gpu::with(Model { memory: 1 << 20, ..Model::new(75) })
    let module = Module::on(artifact, Device::Cuda(gpu.ordinal()))?;
    let outputs = opweld_stand_in::call(&module, &inputs)?; // each tensor in its own allocation
    let traffic = gpu.take_log().launches;

    assert_near(&outputs[0], &expected);
    assert_eq!(traffic.len(), 1);
    let own = CudaContext::new(0)?.default_stream();
    let stream = 0;
    let memory = [own.clone_htod(&values)?, own.clone_htod(&values)?];
    let [address, output_address] = memory.each_ref().map(|memory| memory.device_ptr(&own).0);

    let module = Module::on(Artifact::load("norm.owa")?, Device::Cuda(0))?;
    let x =
        DeviceTensor { device: module.device(), address, dtype: DType::F32, shape: &[rows, 512] };
    let shapes = module.output_shapes(&[x])?;
    let y = DeviceTensor { address: output_address, shape: &shapes[0], ..x };
    // SAFETY: both tensors have their memory on this GPU until the stream has finished.
    unsafe { module.enqueue(&[x], &[y], stream) }?;

    assert_near(&Tensor::new(&shapes[0], &own.clone_dtoh(&memory[1])?)?, &expected);
    Ok(())
}
