//! What the compiler knows of each target: one description, which costs and schedules both read.

mod cpu;
mod gpu;

use opweld_codegen::{Backend, Processor};
use opweld_ir::Precision;
use opweld_runtime::Target;

pub(crate) use cpu::{Cpu, TileShape};
pub(crate) use gpu::Gpu;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Machine {
    pub backend: Backend,
    pub processor: Processor,
    pub hardware: Hardware,
    pub rates: Rates,
    /// How much faster than in f32 products are under the policies that the hardware serves.
    pub speedups: &'static [Speedup],
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Hardware {
    Cpu(Cpu),
    Gpu(Gpu),
}

/// How fast it is, for the [cost model](crate::cost). The rates are of one core or multiprocessor.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rates {
    /// The cores that choices are priced for, whatever the machine that compiles or runs has.
    pub cores: f64,
    /// The f32 elements that one instruction loads.
    pub lanes: f64,
    pub launch_ns: f64,
    /// What a launch takes more if it is shared among cores.
    pub wake_ns: f64,
    pub flops_per_ns: f64,
    /// A core's own largest cache, and the one that all share. What fits in neither comes from memory.
    pub private_cache: Option<CacheLevel>,
    pub shared_cache: Option<CacheLevel>,
    pub memory_bytes_per_ns: f64,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct CacheLevel {
    pub bytes: f64,
    pub bytes_per_ns: f64,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Speedup {
    pub precision: Precision,
    pub products: f64,
    pub attention: f64,
}

impl Machine {
    /// As LLVM serves it.
    pub fn of(target: Target) -> Self {
        match target.capability() {
            Some(capability) => {
                Gpu { capability, has_warpgroups: target == Target::Sm90a }.machine()
            }
            None => cpu::machine(target),
        }
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.hardware, Hardware::Gpu(_))
    }

    pub fn has_warpgroups(&self) -> bool {
        matches!(self.hardware, Hardware::Gpu(gpu) if gpu.has_warpgroups)
    }

    /// For the code that only a CPU reaches.
    pub fn cpu(&self) -> &Cpu {
        let Hardware::Cpu(cpu) = &self.hardware else {
            unreachable!("a GPU is scheduled as a CPU")
        };
        cpu
    }

    /// For the code that only a GPU reaches.
    pub fn gpu(&self) -> Gpu {
        let Hardware::Gpu(gpu) = self.hardware else { unreachable!("a CPU is scheduled as a GPU") };
        gpu
    }

    pub fn speedup(&self, precision: Precision) -> Option<&Speedup> {
        self.speedups.iter().find(|speedup| speedup.precision == precision)
    }

    /// How much faster than in f32 a matmul or a convolution is under `precision`.
    pub fn product_speedup(&self, precision: Precision) -> f64 {
        self.speedup(precision).map_or(1.0, |speedup| speedup.products)
    }

    /// With the schedules of another target, if one is given.
    pub fn like(self, other: Option<Target>) -> Self {
        let Some(mut machine) = other.map(Self::of) else { return self };
        if let Hardware::Cpu(cpu) = &mut machine.hardware {
            cpu.emulates_dots = true;
        }
        Self { processor: self.processor, ..machine }
    }

    /// As `backend` serves it. Only the schedules ask, so what is fused does not depend on that.
    pub fn through(self, backend: Backend) -> Self {
        match (backend, self.hardware) {
            (Backend::Cranelift, Hardware::Cpu(cpu)) => cpu::through_cranelift(self, cpu),
            _ => self,
        }
    }
}
