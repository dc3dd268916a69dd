//! Prints, as JSON, the f32 FMA peak and the read bandwidth of the CPUs that it may run on.

use std::arch::x86_64::*;
use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use memmap2::{Advice, MmapMut};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// More than the FMA units times their latency, and few enough for 16 registers.
const CHAINS: usize = 12;
const STEPS: usize = 4_000_000;
/// For each thread: far more than a cache holds.
const BYTES: usize = 256 << 20;
/// One stream alone does not keep a core's prefetchers busy.
const STREAMS: usize = 4;
const SAMPLES: usize = 11;

/// Two loops in one instruction set. Each returns the work that it did.
struct Loops {
    name: &'static str,
    multiply_add: unsafe fn() -> usize,
    read: unsafe fn(&[u8]) -> usize,
}

macro_rules! loops {
    ($name:literal, $features:literal, $vector:ty, $splat:ident, $load:ident, $fma:ident, $or:ident) => {{
        const WIDTH: usize = size_of::<$vector>();

        #[target_feature(enable = $features)]
        fn multiply_add() -> usize {
            let (factor, term) = black_box(($splat(0.5), $splat(1.0)));
            let mut chains = black_box([term; CHAINS]);
            for _ in 0..STEPS {
                for chain in &mut chains {
                    *chain = $fma(*chain, factor, term);
                }
            }
            black_box(chains);
            2 * STEPS * CHAINS * WIDTH / size_of::<f32>()
        }

        #[target_feature(enable = $features)]
        fn read(bytes: &[u8]) -> usize {
            let (vectors, _) = bytes.as_chunks::<WIDTH>();
            let stream_len = vectors.len() / STREAMS;
            let mut seen = [$splat(0.0); STREAMS];
            for step in 0..stream_len {
                for (stream, seen) in seen.iter_mut().enumerate() {
                    let vector = &vectors[stream * stream_len + step];
                    // SAFETY: the array is as long as a vector, and the load needs no alignment.
                    *seen = $or(*seen, unsafe { $load(vector.as_ptr().cast()) });
                }
            }
            black_box(seen);
            bytes.len()
        }

        Loops { name: $name, multiply_add, read }
    }};
}

fn widest_loops() -> Option<Loops> {
    if is_x86_feature_detected!("avx512dq") {
        Some(
            loops! { "AVX-512", "avx512dq", __m512, _mm512_set1_ps, _mm512_loadu_ps, _mm512_fmadd_ps, _mm512_or_ps },
        )
    } else if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        Some(
            loops! { "AVX2", "avx2,fma", __m256, _mm256_set1_ps, _mm256_loadu_ps, _mm256_fmadd_ps, _mm256_or_ps },
        )
    } else {
        None
    }
}

/// Billions of units of work a second, in the median sample. A sample lasts until every thread is
/// done.
fn rate(barrier: &Barrier, work: impl Fn() -> usize) -> f64 {
    let mut rates = [(); SAMPLES].map(|()| {
        barrier.wait();
        let started = Instant::now();
        let done = work();
        barrier.wait();
        done as f64 / started.elapsed().as_nanos() as f64
    });
    rates.sort_by(f64::total_cmp);
    rates[SAMPLES / 2]
}

/// One CPU's share of the GFLOP/s and of the GB/s.
fn measure(cpu: usize, loops: &Loops, memory: &mut [u8], barrier: &Barrier) -> (f64, f64) {
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).expect("the CPU is among those that the process may use");
    memory.fill(1);
    // SAFETY: `widest_loops` found the loops' instructions in this processor.
    unsafe { (rate(barrier, || (loops.multiply_add)()), rate(barrier, || (loops.read)(memory))) }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let loops = widest_loops().ok_or("expected a processor with AVX2 and FMA")?;
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let mut memory = MmapMut::map_anon(BYTES * cpus.len())?;
    // Only advice: a kernel without huge pages denies them to the contenders too.
    let _ = memory.advise(Advice::HugePage);

    let barrier = Barrier::new(cpus.len());
    let (flops, bytes) = thread::scope(|scope| {
        let (loops, barrier) = (&loops, &barrier);
        let parts = cpus.iter().zip(memory.chunks_mut(BYTES));
        let threads: Vec<_> = parts
            .map(|(&cpu, part)| scope.spawn(move || measure(cpu, loops, part, barrier)))
            .collect();
        let shares = threads.into_iter().map(|thread| thread.join().expect("no thread panics"));
        shares.fold((0.0, 0.0), |sum, share| (sum.0 + share.0, sum.1 + share.1))
    });
    println!(
        r#"{{"instructions": "{}", "gflop_per_s": {flops:.1}, "gb_per_s": {bytes:.1}}}"#,
        loops.name
    );
    Ok(())
}
