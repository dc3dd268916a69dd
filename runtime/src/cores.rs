//! The cores that opweld's threads may use, and their caches.
//!
//! A thread inherits its parent's affinity. When OpenMP is told to bind its threads, it confines the
//! main one to a single core as it is loaded, and only its places still say what the process has.

use std::num::NonZero;
use std::sync::LazyLock;
use std::thread;

/// How many the affinity mask and the cgroup allow. Two threads of one core share its FMA units and its
/// caches, and so count once, unless they are all that there is.
pub(crate) fn count() -> usize {
    let here = || {
        let logical = thread::available_parallelism().map_or(1, NonZero::get);
        physical().map_or(logical, |cores| logical.min(cores.max(2)))
    };
    if openmp::places().is_none() {
        return here();
    }
    let unbound = thread::Builder::new().spawn(move || {
        unbind();
        here()
    });
    unbound.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(here)
}

/// Those on which this thread may run.
#[cfg(target_os = "linux")]
fn physical() -> Option<usize> {
    use rustix::thread::{CpuSet, sched_getaffinity};

    let allowed = sched_getaffinity(None).ok()?;
    let siblings = |cpu| {
        std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
            .ok()
    };
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    Some(cpus.map(siblings).collect::<Option<std::collections::HashSet<_>>>()?.len())
}

#[cfg(not(target_os = "linux"))]
fn physical() -> Option<usize> {
    None
}

/// What one core has of a second-level cache. Where Linux does not say, it is that of most servers.
pub(crate) fn private_cache_bytes() -> i64 {
    const USUAL: i64 = 1 << 20;
    static BYTES: LazyLock<Option<i64>> = LazyLock::new(|| {
        let size =
            std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").ok()?;
        Some(size.trim().strip_suffix('K')?.parse::<i64>().ok()? << 10)
    });
    BYTES.unwrap_or(USUAL)
}

/// Frees a new thread from the place that OpenMP gave its parent.
pub(crate) fn unbind() {
    #[cfg(target_os = "linux")]
    if let Some(places) = openmp::places() {
        let _ = rustix::thread::sched_setaffinity(None, &places);
    }
}

#[cfg(target_os = "linux")]
mod openmp {
    use std::ffi::{CStr, c_int};

    use rustix::thread::CpuSet;

    /// The CPUs of all its places, if it is loaded and binds its threads.
    pub fn places() -> Option<CpuSet> {
        ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"].iter().find_map(std::env::var_os)?;
        // SAFETY: these are the functions' types in the OpenMP standard.
        let (count, size, members) = unsafe {
            (
                function::<extern "C" fn() -> c_int>(c"omp_get_num_places")?,
                function::<extern "C" fn(c_int) -> c_int>(c"omp_get_place_num_procs")?,
                function::<unsafe extern "C" fn(c_int, *mut c_int)>(c"omp_get_place_proc_ids")?,
            )
        };
        let mut all = CpuSet::new();
        for place in 0..count() {
            let mut cpus = vec![0; size(place) as usize];
            // SAFETY: there is room for each CPU of the place.
            unsafe { members(place, cpus.as_mut_ptr()) };
            let cpus = cpus.into_iter().map(|cpu| cpu as usize);
            for cpu in cpus.filter(|&cpu| cpu < CpuSet::MAX_CPU) {
                all.set(cpu);
            }
        }
        (all.count() > 0).then_some(all)
    }

    /// # Safety
    ///
    /// `F` must be a pointer to a function, of the type that this one has.
    unsafe fn function<F>(name: &CStr) -> Option<F> {
        // SAFETY: the name ends in a zero, and the caller vouches for the type.
        unsafe { std::mem::transmute_copy(&libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())) }
    }
}

#[cfg(not(target_os = "linux"))]
mod openmp {
    pub fn places() -> Option<()> {
        None
    }
}
