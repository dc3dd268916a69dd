//! A compilation and a call can be stopped.

use std::sync::atomic::{AtomicUsize, Ordering};

use opweld::{DType, Options, RunError, Tensor, compile, interpret};
use opweld_ir::Cancellation;
use opweld_runtime::Destination;

use crate::harness::{inputs, module, parse};

const PRODUCT: &str = "graph g(a: f32[n, n]) -> (y) { y = matmul(a, a) }";

#[test]
fn a_cancelled_compilation_ends_and_leaves_the_next_alone() {
    let graph = parse(PRODUCT);
    let a = inputs(&graph, &[3]).remove(0);
    let cancellation = Cancellation::default();
    cancellation.cancel();
    assert!(cancellation.watch(|| compile(&graph, &Options::default())).is_none());
    assert!(cancellation.watch(|| interpret(&graph, &[&a])).is_none());
    assert!(Cancellation::default().watch(|| compile(&graph, &Options::default())).is_some());
}

#[test]
fn a_long_launch_is_asked_often_whether_to_stop() {
    const N: usize = 1200;
    let graph = parse(PRODUCT);
    let ones = Tensor::new(&[N, N], &vec![1f32; N * N]).unwrap();
    for threads in [1, 2] {
        let module = module(&graph, Options::default()).with_threads(threads);
        let mut y = vec![0f32; N * N];
        let mut run_for = |patience: usize| {
            let questions = AtomicUsize::new(0);
            let is_interrupted = || questions.fetch_add(1, Ordering::Relaxed) >= patience;
            let to = Destination { start: y.as_mut_ptr().cast(), is_fresh: true };
            let mut call = module.prepare([(DType::F32, ones.shape())].into_iter()).unwrap();
            // SAFETY: both are f32[N, N].
            let result =
                unsafe { call.run_until(Some(&is_interrupted), &[ones.bytes().as_ptr()], &[to]) };
            (result, y.iter().filter(|&&sum| sum == N as f32).count())
        };
        // With more threads, the others may do all the work before the caller has a piece.
        if threads == 1 {
            let (result, done) = run_for(3);
            assert!(result == Err(RunError::Interrupted) && done < N * N / 2, "{done}");
        }
        assert_eq!(run_for(0).0, Err(RunError::Interrupted));
        assert_eq!(run_for(usize::MAX), (Ok(()), N * N));
    }
}
