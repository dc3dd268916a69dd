//! cudarc, used as any program would, on the stand-in.

use std::process::Command;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction_attribute, CUresult};
use cudarc::driver::{CudaContext, CudaFunction, DriverError, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use opweld_stand_in::{Gpu, Model};

const DOUBLE: &str = "
.version 8.0
.target sm_80
.address_size 64
.visible .entry double(.param .u64 values) {
    .reg .b32 %r<2>;
    .reg .b64 %rd<2>;
    ld.param.u64 %rd0, [values];
    mov.u32 %r0, %tid.x;
    mad.wide.u32 %rd1, %r0, 4, %rd0;
    ld.global.f32 %r1, [%rd1];
    add.f32 %r1, %r1, %r1;
    st.global.f32 [%rd1], %r1;
    ret;
}";

fn load(gpu: &Gpu) -> Result<(Arc<CudaContext>, CudaFunction), DriverError> {
    let context = CudaContext::new(gpu.ordinal())?;
    let function = context.load_module(Ptx::from_src(DOUBLE))?.load_function("double")?;
    Ok((context, function))
}

fn double(
    context: &Arc<CudaContext>,
    function: &CudaFunction,
    values: &[f32],
    threads: u32,
    shared: u32,
) -> Result<Vec<f32>, DriverError> {
    let stream = context.new_stream()?;
    let mut values = stream.clone_htod(values)?;
    let config =
        LaunchConfig { grid_dim: (1, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: shared };
    // SAFETY: the kernel runs in the emulator, which checks every access.
    unsafe { stream.launch_builder(function).arg(&mut values).launch(config) }?;
    stream.clone_dtoh(&values)
}

#[test]
fn runs_a_kernel_and_logs_it() -> Result<(), DriverError> {
    let gpu = Gpu::new(89);
    let (context, function) = load(&gpu)?;
    assert_eq!(context.compute_capability()?, (8, 9));
    assert_eq!(double(&context, &function, &[1.0, -2.5, 4.0], 3, 0)?, [2.0, -5.0, 8.0]);
    let log = gpu.take_log();
    assert_eq!((log.allocations, log.uploaded, log.downloaded, log.held), (1, 12, 12, 0));
    let total = log.launches[0].total();
    assert_eq!((total.loaded, total.stored, total.sectors), (12, 12, 2));
    assert!(gpu.take_log().launches.is_empty());
    Ok(())
}

#[test]
fn a_fault_says_where_it_was_and_breaks_its_gpu_alone() -> Result<(), DriverError> {
    let broken = load(&Gpu::new(80))?;
    let sound = load(&Gpu::new(80))?;
    let error = double(&broken.0, &broken.1, &[1.0; 3], 4, 0).unwrap_err();
    assert_eq!(error.0, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
    let message = error.error_string()?.to_string_lossy();
    for part in ["offset 12", "thread 3", "line 11: ld.global.f32", "`double`"] {
        assert!(message.contains(part), "{message}");
    }
    assert_eq!(double(&broken.0, &broken.1, &[1.0], 1, 0), Err(error));
    assert_eq!(double(&sound.0, &sound.1, &[1.0], 1, 0)?, [2.0]);
    Ok(())
}

#[test]
fn a_function_belongs_to_its_gpu() -> Result<(), DriverError> {
    let first = load(&Gpu::new(80))?;
    let second = load(&Gpu::new(80))?;
    assert_eq!(
        double(&first.0, &second.1, &[1.0], 1, 0).unwrap_err().0,
        CUresult::CUDA_ERROR_INVALID_HANDLE
    );
    Ok(())
}

#[test]
fn shared_memory_past_48_kib_must_be_asked_for() -> Result<(), DriverError> {
    let (context, function) = load(&Gpu::new(89))?;
    let allow = |bytes| {
        function.set_attribute(
            CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            bytes,
        )
    };
    assert_eq!(
        double(&context, &function, &[1.0], 1, 99 << 10).unwrap_err().0,
        CUresult::CUDA_ERROR_INVALID_VALUE
    );
    assert!(allow(100 << 10).is_err());
    allow(99 << 10)?;
    assert_eq!(double(&context, &function, &[1.0], 1, 99 << 10)?, [2.0]);
    Ok(())
}

#[test]
fn models_fail_as_their_gpus_would() -> Result<(), DriverError> {
    let error = |model| load(&Gpu::with(model)).err().map(|error| error.0);
    assert_eq!(error(Model::new(75)), Some(CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU));
    assert_eq!(
        error(Model { ptx_version: 78, ..Model::new(80) }),
        Some(CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
    );
    let (context, function) = load(&Gpu::with(Model { memory: 8, ..Model::new(80) }))?;
    assert_eq!(
        double(&context, &function, &[1.0; 3], 3, 0).unwrap_err().0,
        CUresult::CUDA_ERROR_OUT_OF_MEMORY
    );
    assert_eq!(double(&context, &function, &[1.0; 2], 2, 0)?, [2.0; 2]);
    Ok(())
}

#[test]
fn a_child_gets_the_gpus_that_it_is_equipped_with() {
    let count = |models: &[Model]| {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", "print_the_count", "--ignored", "--nocapture"]);
        String::from_utf8(opweld_stand_in::equip(&mut child, models).output().unwrap().stdout)
            .unwrap()
    };
    assert!(count(&[Model::new(80), Model::new(90)]).contains("Ok(2)"));
    assert!(count(&[]).contains("Err(CUDA_ERROR_NO_DEVICE)"));
}

#[test]
#[ignore = "it is the child of another test"]
fn print_the_count() {
    println!("{:?}", CudaContext::device_count().map_err(|error| error.0));
}
