//! cudarc, used as any program would, on the stand-in.

use std::process::Command;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction_attribute, CUresult};
use cudarc::driver::{
    CudaContext, CudaFunction, DevicePtr, DeviceRepr, DriverError, LaunchConfig, PushKernelArg,
};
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

/// Stores a box of 4 words, which is loaded from 4 words into the tensor.
const BOX: &str = "
.version 8.0
.target sm_90a
.address_size 64
.extern .shared .align 128 .b8 stage[];
.visible .entry copy(.param .align 64 .b8 map[128]) {
    .reg .pred %p;
    .reg .b64 %map;
    mov.u64 %map, map;
    cvta.param.u64 %map, %map;
    mbarrier.init.shared.b64 [stage+232440], 1;
    mbarrier.arrive.expect_tx.shared.b64 _, [stage+232440], 16;
    cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes
        [stage], [%map, {4}], [stage+232440];
again:
    mbarrier.try_wait.parity.shared.b64 %p, [stage+232440], 0;
    @!%p bra again;
    cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%map, {0}], [stage];
    cp.async.bulk.commit_group;
    cp.async.bulk.wait_group 0;
    ret;
}";

/// The arguments of `cuTensorMapEncodeTiled`, for words.
#[derive(Clone, Copy)]
struct Tiled {
    rank: u32,
    address: u64,
    extents: [u64; 2],
    stride: u64,
    sides: [u32; 2],
    steps: [u32; 2],
    swizzle: sys::CUtensorMapSwizzle,
}

#[repr(transparent)]
struct Map(sys::CUtensorMap);

// SAFETY: it is plain bytes, which a kernel takes by value.
unsafe impl DeviceRepr for Map {}

impl Tiled {
    const SOUND: Self = Self {
        rank: 2,
        address: 1 << 20,
        extents: [8, 1],
        stride: 32,
        sides: [4, 1],
        steps: [1, 1],
        swizzle: sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
    };

    fn encode(self) -> Result<Map, DriverError> {
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: the arrays are long enough for each rank that is not refused.
        let code = unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
                self.rank,
                self.address as _,
                self.extents.as_ptr(),
                &self.stride,
                self.sides.as_ptr(),
                self.steps.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                self.swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_NONE,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        code.result().map(|()| Map(map))
    }
}

#[test]
fn a_tensor_map_must_keep_the_rules() -> Result<(), DriverError> {
    let _context = CudaContext::new(Gpu::new(90).ordinal())?;
    let sound = Tiled::SOUND;
    let swizzle = sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_32B;
    Tiled { swizzle, sides: [8, 256], ..sound }.encode()?;
    for tiled in [
        Tiled { rank: 0, ..sound },
        Tiled { rank: 6, ..sound },
        Tiled { address: sound.address + 8, ..sound },
        Tiled { extents: [8, 0], ..sound },
        Tiled { extents: [8, (1 << 31) + 1], ..sound },
        Tiled { stride: 40, ..sound },
        Tiled { stride: 1 << 40, ..sound },
        Tiled { sides: [4, 257], ..sound },
        Tiled { sides: [6, 1], ..sound },
        Tiled { steps: [1, 9], ..sound },
        Tiled { swizzle, sides: [12, 1], ..sound },
    ] {
        assert_eq!(tiled.encode().err(), Some(DriverError(CUresult::CUDA_ERROR_INVALID_VALUE)));
    }
    Ok(())
}

#[test]
fn a_graph_keeps_its_own_copy_of_a_tensor_map() -> Result<(), DriverError> {
    const SHARED: u32 = 227 << 10;
    let context = CudaContext::new(Gpu::new(90).ordinal())?;
    let function = context.load_module(Ptx::from_src(BOX))?.load_function("copy")?;
    let most_shared = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    function.set_attribute(most_shared, SHARED as i32)?;
    let stream = context.new_stream()?;
    let words = stream.clone_htod(&[0u32, 1, 2, 3, 4, 5, 6, 7])?;
    let address = words.device_ptr(&stream).0;
    let mut map = Tiled { rank: 1, address, ..Tiled::SOUND }.encode()?;

    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let config =
        LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: SHARED };
    // SAFETY: the kernel runs in the emulator, which checks every access.
    unsafe { stream.launch_builder(&function).arg(&map).launch(config) }?;
    std::hint::black_box(&mut map).0.opaque.fill(0);
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    stream.end_capture(flags)?.expect("it was capturing").launch()?;
    assert_eq!(stream.clone_dtoh(&words)?, [4, 5, 6, 7, 4, 5, 6, 7]);
    Ok(())
}

#[test]
fn only_hopper_runs_its_own_instructions() -> Result<(), DriverError> {
    for capability in [89, 100, 120] {
        let context = CudaContext::new(Gpu::new(capability).ordinal())?;
        let error = context.load_module(Ptx::from_src(BOX)).err();
        assert_eq!(error, Some(DriverError(CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU)));
    }
    Ok(())
}

#[test]
fn a_model_says_how_many_multiprocessors_there_are() -> Result<(), DriverError> {
    let gpu = Gpu::with(Model { multiprocessors: 132, ..Model::new(90) });
    let count = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    assert_eq!(CudaContext::new(gpu.ordinal())?.attribute(count)?, 132);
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
