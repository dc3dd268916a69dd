//! Measures the f32 FMA peak and the memory bandwidth of the CPUs that the process may run on.

#[cfg(target_arch = "x86_64")]
mod loops;

use std::error::Error;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use memmap2::{Advice, MmapMut};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// For each thread: far more than a cache holds.
const BYTES: usize = 256 << 20;

/// It returns the work that it did in its thread's memory.
type Loop = unsafe fn(&mut [u8]) -> usize;

/// The loops of one instruction set.
struct Loops {
    name: &'static str,
    multiply_add: Loop,
    read: Loop,
    /// With streaming stores, counting the bytes read and the bytes written.
    copy: Loop,
}

pub struct Probe {
    loops: Loops,
    cpus: Vec<usize>,
    memory: MmapMut,
}

impl Probe {
    pub fn new() -> Result<Self, Box<dyn Error>> {
        #[cfg(target_arch = "x86_64")]
        let loops = loops::widest();
        #[cfg(not(target_arch = "x86_64"))]
        let loops = Vec::<Loops>::new().pop();
        let loops = loops.ok_or("expected a processor with AVX2 and FMA")?;
        let allowed = sched_getaffinity(None)?;
        let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
        let mut memory = MmapMut::map_anon(BYTES * cpus.len())?;
        // Only advice: a kernel without huge pages denies them to the contenders too.
        let _ = memory.advise(Advice::HugePage);
        memory.fill(1);
        Ok(Self { loops, cpus, memory })
    }

    pub fn instructions(&self) -> &str {
        self.loops.name
    }

    /// GFLOP/s in each sample, the lowest first.
    pub fn multiply_add(&mut self, samples: usize) -> Vec<f64> {
        self.rates(self.loops.multiply_add, samples)
    }

    /// GB/s, likewise.
    pub fn read(&mut self, samples: usize) -> Vec<f64> {
        self.rates(self.loops.read, samples)
    }

    pub fn copy(&mut self, samples: usize) -> Vec<f64> {
        self.rates(self.loops.copy, samples)
    }

    /// A sample lasts from the first thread's start to the last one's end.
    fn rates(&mut self, work: Loop, samples: usize) -> Vec<f64> {
        let barrier = &Barrier::new(self.cpus.len());
        let run = move |cpu: usize, memory: &mut [u8]| {
            let mut only = CpuSet::new();
            only.set(cpu);
            sched_setaffinity(None, &only)
                .expect("the CPU is among those that the process may use");
            let sample = |_| {
                barrier.wait();
                // SAFETY: the processor has the loop's instructions, and the memory starts on a page.
                (Instant::now(), unsafe { work(memory) }, Instant::now())
            };
            (0..samples).map(sample).collect::<Vec<_>>()
        };
        let shares: Vec<_> = thread::scope(|scope| {
            let parts = self.cpus.iter().zip(self.memory.chunks_mut(BYTES));
            let threads: Vec<_> =
                parts.map(|(&cpu, part)| scope.spawn(move || run(cpu, part))).collect();
            threads.into_iter().map(|thread| thread.join().expect("no thread panics")).collect()
        });
        let whole = |sample: usize| {
            shares
                .iter()
                .map(|share| share[sample])
                .reduce(|a, b| (a.0.min(b.0), a.1 + b.1, a.2.max(b.2)))
        };
        let mut rates: Vec<_> = (0..samples)
            .flat_map(whole)
            .map(|(start, done, end)| done as f64 / (end - start).as_nanos() as f64)
            .collect();
        rates.sort_by(f64::total_cmp);
        rates
    }
}
