//! Persistent threads that share the tiles of a launch.
//!
//! The caller works too, and waits only for threads that have joined in. So a worker that is
//! asleep, descheduled or lost to `fork` costs its share of the speed and nothing else.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Long enough to bridge the small launches between two large ones.
const SPIN: Duration = Duration::from_micros(500);

/// A thread's share is claimed in this many pieces, so that others can take what it has not reached.
const PIECES: usize = 16;

/// The parts of [`Shared::state`]: workers inside the job, whether more may enter, and its number.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 16;
const JOB: u64 = 1 << 17;

type Work<'w> = &'w (dyn Fn(usize, Range<usize>) + Sync);

/// Runs `call` on this thread, and `help` on any of a framework's own, each with another number in
/// `1..threads`. It returns when they all have, and starts no `help` on this thread before `call`.
pub type ThreadProvider = fn(threads: usize, call: &mut dyn FnMut(), help: &(dyn Fn(usize) + Sync));

pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<Thread>,
    /// If there is one, the pool has no threads of its own, and serves one call at a time.
    provider: Option<ThreadProvider>,
    /// Held by the call that has the workers.
    busy: Mutex<()>,
    process: u32,
}

#[derive(Default)]
struct Shared {
    state: Line<AtomicU64>,
    /// A `Job`, while the state is open or has workers inside.
    job: AtomicPtr<()>,
    /// For each thread, how many tiles of its share have been claimed.
    claimed: Vec<Line<AtomicUsize>>,
    sleepers: AtomicUsize,
    stopped: AtomicBool,
    /// Lent threads never sleep, since the pool could not wake them.
    is_lent: bool,
}

/// Keeps a value out of its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Line<T>(T);

struct Job<'w> {
    work: Work<'w>,
    tiles: usize,
    /// How many are claimed at a time.
    piece: usize,
    callers_cpu: usize,
}

impl Pool {
    /// Modules with the same number of threads share a pool, which ends with the last of them.
    pub fn shared(threads: usize, provider: Option<ThreadProvider>) -> Arc<Pool> {
        let new = || Arc::new(Pool::new(threads, provider));
        if provider.is_some() {
            return new();
        }
        static POOLS: Mutex<Vec<Weak<Pool>>> = Mutex::new(Vec::new());
        // After a fork the lock may be held by a thread that no longer exists.
        let Ok(mut pools) = POOLS.try_lock() else { return new() };
        pools.retain(|pool| pool.strong_count() > 0);
        let fits = |pool: &Arc<Pool>| pool.shared.claimed.len() == threads && pool.serves(None);
        pools.iter().filter_map(Weak::upgrade).find(fits).unwrap_or_else(|| {
            let pool = new();
            pools.push(Arc::downgrade(&pool));
            pool
        })
    }

    fn new(threads: usize, provider: Option<ThreadProvider>) -> Self {
        let shared = Arc::new(Shared {
            claimed: (0..threads).map(|_| Line::default()).collect(),
            is_lent: provider.is_some(),
            ..Shared::default()
        });
        let spawn = |index| {
            let shared = shared.clone();
            let handle = thread::Builder::new().name(format!("opweld-{index}")).spawn(move || {
                crate::cores::unbind();
                shared.serve(index)
            });
            handle.map(|handle| handle.thread().clone())
        };
        let workers = (1..if provider.is_some() { 1 } else { threads }).flat_map(spawn).collect();
        Self { shared, workers, provider, busy: Mutex::new(()), process: std::process::id() }
    }

    /// Whether it has the threads that a call asks for, in this process.
    pub fn serves(&self, provider: Option<ThreadProvider>) -> bool {
        self.provider.is_some() == provider.is_some() && self.process == std::process::id()
    }

    /// Runs `call`, during which the provider's threads are the workers.
    pub fn host(&self, call: &mut dyn FnMut()) {
        let Some(lend) = self.provider else { return call() };
        let shared = &*self.shared;
        shared.stopped.store(false, SeqCst);
        let mut call = || {
            call();
            shared.stopped.store(true, SeqCst);
        };
        lend(shared.claimed.len(), &mut call, &|thread| shared.serve(thread));
    }

    /// Calls `work(thread, range)` with ranges, none longer than `longest`, that cover `0..tiles`
    /// once. The caller is thread 0, and `work` must not panic.
    pub fn run(&self, tiles: usize, longest: usize, work: Work<'_>) {
        let Ok(_exclusive) = self.busy.try_lock() else { return in_pieces(tiles, longest, work) };
        let shared = &*self.shared;
        let state = &self.shared.state.0;
        let piece = tiles.div_ceil(shared.claimed.len() * PIECES).min(longest);
        let job = Job { work, tiles, piece, callers_cpu: placement::current_cpu() };
        for claimed in shared.claimed.iter() {
            claimed.0.store(0, Relaxed);
        }
        shared.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        state.fetch_add(JOB | OPEN, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.workers.iter().for_each(Thread::unpark);
        }
        shared.take_part(&job, 0);
        state.fetch_and(!OPEN, Relaxed);
        while !spin_until(|| state.load(Acquire) & INSIDE == 0) {
            thread::yield_now();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopped.store(true, SeqCst);
        self.workers.iter().for_each(Thread::unpark);
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        let state = &self.state.0;
        let mut last_job = 0;
        while self.await_job_after(last_job) {
            let entry = state
                .fetch_update(Acquire, Relaxed, |state| (state & OPEN != 0).then_some(state + 1));
            let (Ok(seen) | Err(seen)) = entry;
            last_job = seen / JOB;
            if entry.is_ok() {
                // SAFETY: the caller keeps the job alive until no worker is inside.
                let job = unsafe { &*self.job.load(Relaxed).cast::<Job>() };
                placement::leave(job.callers_cpu);
                self.take_part(job, thread);
                state.fetch_sub(1, Release);
            }
        }
    }

    /// False if the pool has ended instead.
    fn await_job_after(&self, last_job: u64) -> bool {
        let is_called = || self.state.0.load(SeqCst) / JOB != last_job || self.stopped.load(SeqCst);
        let idle_since = Instant::now();
        while !spin_until(is_called) {
            if self.is_lent || idle_since.elapsed() < SPIN {
                thread::yield_now();
                continue;
            }
            self.sleepers.fetch_add(1, SeqCst);
            while !is_called() {
                thread::park();
            }
            self.sleepers.fetch_sub(1, SeqCst);
        }
        !self.stopped.load(SeqCst)
    }

    /// A thread starts on its own share, so that it finds the rows of the last launch in its cache.
    fn take_part(&self, job: &Job, thread: usize) {
        let threads = self.claimed.len();
        let boundary =
            |share: usize| job.tiles / threads * share + (job.tiles % threads).min(share);
        let piece = job.piece;
        for share in (thread..threads).chain(0..thread) {
            let start = boundary(share);
            let end = boundary(share + 1);
            let claim = || {
                Some(start + self.claimed[share].0.fetch_add(piece, Relaxed))
                    .filter(|&first| first < end)
            };
            for first in std::iter::from_fn(claim) {
                (job.work)(thread, first..end.min(first + piece));
            }
        }
    }
}

/// What [`Pool::run`] does, on the calling thread alone.
pub(crate) fn in_pieces(tiles: usize, longest: usize, work: Work<'_>) {
    for first in (0..tiles).step_by(longest) {
        work(0, first..tiles.min(first + longest));
    }
}

/// Spins for a few microseconds at most.
fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..512).any(|_| {
        std::hint::spin_loop();
        done()
    })
}

#[cfg(target_os = "linux")]
mod placement {
    use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

    pub fn current_cpu() -> usize {
        sched_getcpu()
    }

    /// The scheduler often wakes a worker on its waker's CPU and leaves it there for many
    /// milliseconds. Barring that CPU for a moment moves the worker without binding it.
    pub fn leave(cpu: usize) {
        if sched_getcpu() == cpu
            && let Ok(allowed) = sched_getaffinity(None)
            && allowed.count() > 1
        {
            let mut others = allowed;
            others.unset(cpu);
            let _ =
                sched_setaffinity(None, &others).and_then(|()| sched_setaffinity(None, &allowed));
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod placement {
    pub fn current_cpu() -> usize {
        0
    }

    pub fn leave(_: usize) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tile_runs_once_even_with_rival_callers() {
        let pool = Pool::new(3, None);
        let call = || {
            for tiles in (0..200).chain([10_000]) {
                let visits: Vec<_> = (0..tiles).map(|_| AtomicUsize::new(0)).collect();
                pool.run(tiles, 100, &|_, range| {
                    for count in visits[range].iter() {
                        count.fetch_add(1, Relaxed);
                    }
                });
                assert!(visits.iter().all(|count| count.load(Relaxed) == 1), "{tiles} tiles");
            }
        };
        thread::scope(|scope| {
            scope.spawn(call);
            call();
        });
    }
}
