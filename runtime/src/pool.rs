//! Persistent threads that share the tiles of a launch.
//!
//! The caller works too, and waits only for threads that have joined in. So a worker that is
//! asleep, descheduled or lost to `fork` costs its share of the speed and nothing else.
//!
//! A launch calls on the first so many threads, and the others go on to sleep. Until a thread helps
//! another, it writes only to cache lines of its own.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Long enough to bridge the small launches between two large ones.
const SPIN: Duration = Duration::from_micros(500);

/// A thread's share is claimed in this many pieces, so that others can take what it has not reached.
const PIECES: usize = 16;

/// A worker that has finished its share gives up after finding so many others finished.
const NEIGHBOURS: usize = 4;

/// Waking a thread takes microseconds, so each wakes only this many.
const FAN_OUT: usize = 4;

/// [`Shared::state`] is a job's number times this, plus the threads that it still calls on.
const JOB: u64 = 1 << 16;

type Work<'w> = &'w (dyn Fn(usize, Range<usize>) + Sync);

/// Runs `call` on this thread, and `help` on any of a framework's own, each with another number in
/// `1..threads`. It returns when they all have, and starts no `help` on this thread before `call`.
pub type ThreadProvider = fn(threads: usize, call: &mut dyn FnMut(), help: &(dyn Fn(usize) + Sync));

pub(crate) struct Pool {
    shared: Arc<Shared>,
    /// If there is one, the pool has no threads of its own, and serves one call at a time.
    provider: Option<ThreadProvider>,
    /// The number of the last job, held by the call that has the workers.
    busy: Mutex<u64>,
    /// Those that are in a launch. Each takes a core.
    callers: AtomicUsize,
    process: u32,
}

#[derive(Default)]
struct Shared {
    state: Line<AtomicU64>,
    /// A `Job`, while the state calls on threads or any is inside.
    job: AtomicPtr<()>,
    /// One for each thread, the caller's first.
    seats: Vec<Seat>,
    stopped: AtomicBool,
    /// Lent threads never sleep, since the pool could not wake them.
    is_lent: bool,
}

#[derive(Default)]
struct Seat {
    /// How many tiles of its share have been claimed.
    claimed: Line<AtomicUsize>,
    is_inside: AtomicBool,
    is_asleep: AtomicBool,
    worker: OnceLock<Thread>,
}

/// Keeps a value out of its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Line<T>(T);

struct Job<'w> {
    work: Work<'w>,
    tiles: Range<usize>,
    threads: usize,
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
        let fits = |pool: &Arc<Pool>| pool.shared.seats.len() == threads && pool.serves(None);
        pools.iter().filter_map(Weak::upgrade).find(fits).unwrap_or_else(|| {
            let pool = new();
            pools.push(Arc::downgrade(&pool));
            pool
        })
    }

    fn new(threads: usize, provider: Option<ThreadProvider>) -> Self {
        let shared = Arc::new(Shared {
            seats: (0..threads).map(|_| Seat::default()).collect(),
            is_lent: provider.is_some(),
            ..Shared::default()
        });
        for index in (1..threads).filter(|_| provider.is_none()) {
            let own = shared.clone();
            let handle = thread::Builder::new().name(format!("opweld-{index}")).spawn(move || {
                crate::cores::unbind();
                own.serve(index)
            });
            if let Ok(handle) = handle {
                shared.seats[index].worker.get_or_init(|| handle.thread().clone());
            }
        }
        Self {
            shared,
            provider,
            busy: Mutex::new(0),
            callers: 0.into(),
            process: std::process::id(),
        }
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
        lend(shared.seats.len(), &mut call, &|thread| shared.serve(thread));
    }

    /// Calls `work(thread, range)` with ranges, none longer than `longest`, that cover `0..tiles`
    /// once, on at most `threads`. The caller is thread 0, and `work` must not panic.
    pub fn run(&self, tiles: usize, longest: usize, threads: usize, work: Work<'_>) {
        self.callers.fetch_add(1, Relaxed);
        // While another call has the workers, this one goes on alone.
        let piece = tiles.div_ceil(PIECES).clamp(1, longest);
        for first in (0..tiles).step_by(piece) {
            let Ok(mut number) = self.busy.try_lock() else {
                work(0, first..tiles.min(first + piece));
                continue;
            };
            *number += 1;
            let cores = (self.shared.seats.len() + 1).saturating_sub(self.callers.load(Relaxed));
            let threads = threads.min(cores).max(1);
            let piece = (tiles - first).div_ceil(threads * PIECES).min(longest);
            let callers_cpu = placement::current_cpu();
            self.shared
                .lead(*number, &Job { work, tiles: first..tiles, threads, piece, callers_cpu });
            break;
        }
        self.callers.fetch_sub(1, Relaxed);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopped.store(true, SeqCst);
        self.shared.seats.iter().flat_map(|seat| seat.worker.get()).for_each(Thread::unpark);
    }
}

impl Shared {
    fn lead(&self, number: u64, job: &Job) {
        let seats = &self.seats[..job.threads];
        for seat in seats {
            seat.claimed.0.store(0, Relaxed);
        }
        self.job.store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
        self.state.0.store(number * JOB + job.threads as u64, SeqCst);
        self.take_part(job, 0);
        self.state.0.store(number * JOB, SeqCst);
        for seat in &seats[1..] {
            while !spin_until(|| !seat.is_inside.load(SeqCst)) {
                thread::yield_now();
            }
        }
    }

    fn serve(&self, thread: usize) {
        let seat = &self.seats[thread];
        let mut last_call = 0;
        while self.await_call(thread, last_call) {
            // Either the caller sees this, or this thread sees that the job has ended.
            seat.is_inside.store(true, SeqCst);
            let state = self.state.0.load(SeqCst);
            if calls_on(state, thread) {
                last_call = state;
                // SAFETY: the caller keeps the job alive until none that it calls on is inside.
                let job = unsafe { &*self.job.load(Relaxed).cast::<Job>() };
                placement::leave(job.callers_cpu);
                self.take_part(job, thread);
            }
            seat.is_inside.store(false, Release);
        }
    }

    /// False if the pool has ended instead.
    fn await_call(&self, thread: usize, last_call: u64) -> bool {
        let is_called = || {
            let state = self.state.0.load(SeqCst);
            state != last_call && calls_on(state, thread) || self.stopped.load(SeqCst)
        };
        let mut idle_since = Instant::now();
        while !spin_until(is_called) {
            if self.is_lent || idle_since.elapsed() < SPIN {
                thread::yield_now();
                continue;
            }
            let is_asleep = &self.seats[thread].is_asleep;
            is_asleep.store(true, SeqCst);
            if !is_called() {
                thread::park();
            }
            is_asleep.store(false, SeqCst);
            // The launch that woke it may be over, but then another is likely to follow.
            idle_since = Instant::now();
        }
        !self.stopped.load(SeqCst)
    }

    /// A thread starts on its own share, so that it finds the rows of the last launch in its cache. The
    /// caller then visits all the others, and so leaves no tile undone.
    fn take_part(&self, job: &Job, thread: usize) {
        let children = self.seats[..job.threads].iter().skip(thread * FAN_OUT + 1).take(FAN_OUT);
        for seat in children.filter(|seat| seat.is_asleep.load(SeqCst)) {
            seat.worker.get().into_iter().for_each(Thread::unpark);
        }
        let mut patience = if thread == 0 { job.threads } else { NEIGHBOURS + 1 };
        for share in (thread..job.threads).chain(0..thread) {
            if !self.finish_share(job, share, thread) {
                patience -= 1;
            }
            if patience == 0 {
                return;
            }
        }
    }

    /// Whether any of it was left.
    fn finish_share(&self, job: &Job, share: usize, thread: usize) -> bool {
        let count = job.tiles.len();
        let boundary = |share: usize| {
            job.tiles.start + count / job.threads * share + (count % job.threads).min(share)
        };
        let start = boundary(share);
        let end = boundary(share + 1);
        let claimed = &self.seats[share].claimed.0;
        let mut was_left = false;
        while start + claimed.load(Relaxed) < end {
            let first = start + claimed.fetch_add(job.piece, Relaxed);
            if first < end {
                (job.work)(thread, first..end.min(first + job.piece));
                was_left = true;
            }
        }
        was_left
    }
}

fn calls_on(state: u64, thread: usize) -> bool {
    (thread as u64) < state % JOB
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
        let pool = Pool::new(11, None);
        let call = || {
            for tiles in (0..200).chain([10_000]) {
                let visits: Vec<_> = (0..tiles).map(|_| AtomicUsize::new(0)).collect();
                let threads = tiles % 13 + 1;
                pool.run(tiles, 100, threads, &|thread, range| {
                    // A thread that was not called on would count twice.
                    let weight = if thread < threads { 1 } else { 2 };
                    for count in visits[range].iter() {
                        count.fetch_add(weight, Relaxed);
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
