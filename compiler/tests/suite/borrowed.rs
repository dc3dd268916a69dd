//! Calls on the caller's memory, with an output written over an input.

use std::sync::atomic::{AtomicUsize, Ordering};

use opweld::{Module, Options, Tensor, interpret};
use opweld_ir::Buffer;
use opweld_runtime::{Destination, ThreadProvider};

use crate::harness::{assert_close, inputs, modules, parse};

/// Writes `y` over `x`, which lies `shift` bytes past a cache line, and checks `y` and `z`.
fn check(body: &str, shift: usize, is_direct: bool) {
    check_both(body, shift, [is_direct; 2]);
}

/// The same, where it matters whether the graph is fused, which is the first case, or not.
fn check_both(body: &str, shift: usize, are_direct: [bool; 2]) {
    let graph = parse(&format!(
        "graph f(x: f32[n, n], u: f32[2, n]) -> (y, z) {{ i = constant(i64[2], [5, -1]) {body} }}"
    ));
    let tensors = inputs(&graph, &[37]);
    let expected = interpret(&graph, &[&tensors[0], &tensors[1]]).unwrap();
    for (name, module) in modules(&graph) {
        let mut call = module.prepare(tensors.iter().map(|t| (t.dtype(), t.shape()))).unwrap();
        let mut x = Buffer::zeroed(shift + tensors[0].bytes().len()).unwrap();
        x[shift..].copy_from_slice(tensors[0].bytes());
        let mut z = Buffer::zeroed(call.output_bytes()[1]).unwrap();
        let outputs = [x[shift..].as_mut_ptr(), z.as_mut_ptr()]
            .map(|start| Destination { start, is_fresh: false });
        let addresses = [outputs[0].start, tensors[1].bytes().as_ptr()];
        let is_direct = are_direct[usize::from(name.ends_with("unfused"))];
        assert_eq!(call.is_direct(0, outputs[0], &addresses), is_direct, "{name}: {body}");
        // SAFETY: the buffers have the prepared sizes.
        unsafe { call.run(&addresses, &outputs) }.unwrap();
        for (bytes, expected) in [&x[shift..], &z].into_iter().zip(&expected) {
            let found = Tensor::from_bytes(expected.dtype(), expected.shape(), bytes.to_vec());
            assert_close(&found.unwrap(), expected, &|| format!("{name}: {body}"));
        }
    }
}

#[test]
fn a_scatter_updates_its_operand_where_it_lies() {
    for shift in [0, 4] {
        check("y = scatter(x, i, u) z = softmax(y)", shift, true);
        check("y = scatter(x, i, u, update=add) z = neg(u)", shift, true);
    }
}

#[test]
fn a_map_updates_an_operand_that_it_reads_in_step() {
    for shift in [0, 4] {
        check("z = abs(x) y = neg(x)", shift, true);
        check("y = mul(x, reduce_sum(u, axes=[0])) z = neg(u)", shift, true);
    }
    // Unfused, the other read is a launch of its own, which is over by then.
    check_both("y = add(x, slice(x, axis=0, len=1)) z = neg(u)", 0, [false, true]);
    check_both("y = add(x, gather(x, iota(len=n))) z = neg(u)", 0, [false, true]);
    check("y = neg(x) z = matmul(y, x)", 0, false);
}

#[test]
fn an_input_that_is_still_needed_is_replaced_last() {
    check("y = scatter(x, i, u) z = matmul(y, x)", 0, false);
    check("y = transpose(x, perm=[1, 0]) z = neg(u)", 0, false);
    check("y = matmul(x, x) z = neg(u)", 4, false);
}

#[test]
fn an_input_that_is_not_needed_is_written_over() {
    let body = "y = broadcast(reduce_sum(u, axes=[0]), shape=[n, n]) z = neg(u)";
    check(body, 0, true);
    check(body, 4, true);
}

#[test]
fn a_result_that_would_be_streamed_may_start_anywhere() {
    let graph = parse("graph f(x: f32[n]) -> (y) { y = neg(x) }");
    let x = &inputs(&graph, &[5 << 20])[0];
    let expected = interpret(&graph, &[x]).unwrap();
    for (name, module) in modules(&graph) {
        for shift in [4, 0, 16] {
            let mut call = module.prepare([(x.dtype(), x.shape())].into_iter()).unwrap();
            let mut y = Buffer::zeroed(shift + x.bytes().len()).unwrap();
            let to = Destination { start: y[shift..].as_mut_ptr(), is_fresh: true };
            let from = [x.bytes().as_ptr()];
            assert!(call.is_direct(0, to, &from));
            // SAFETY: the buffers have the prepared sizes.
            unsafe { call.run(&from, &[to]) }.unwrap();
            assert!(y[shift..] == *expected[0].bytes(), "{name}, shifted by {shift}");
        }
    }
}

/// Waking them would slow it, and in a forked child OpenMP would wait for threads that are gone.
#[test]
fn a_small_call_leaves_the_threads_that_a_large_one_borrowed() {
    static LOANS: AtomicUsize = AtomicUsize::new(0);
    let provider: ThreadProvider = |_, call, _| {
        LOANS.fetch_add(1, Ordering::Relaxed);
        call();
    };
    let graph = parse("graph f(x: f32[n]) -> (y) { y = neg(x) }");
    let artifact = opweld::compile(&graph, &Options::default()).unwrap();
    let module = Module::new(artifact).unwrap().with_threads(2);
    let loans = |provider, len| {
        let x = &inputs(&graph, &[len])[0];
        let mut call = module.prepare_with(provider, [(x.dtype(), x.shape())].into_iter()).unwrap();
        let mut y = Buffer::zeroed(x.bytes().len()).unwrap();
        let to = Destination { start: y.as_mut_ptr(), is_fresh: true };
        // SAFETY: the buffers have the prepared sizes.
        unsafe { call.run(&[x.bytes().as_ptr()], &[to]) }.unwrap();
        LOANS.swap(0, Ordering::Relaxed)
    };
    assert_eq!(
        [loans(Some(provider), 1 << 18), loans(Some(provider), 8), loans(None, 8)],
        [1, 0, 0]
    );
}
