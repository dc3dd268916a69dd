//! What the runtime promises of a call.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use opweld::{DType, Options, Tensor, interpret};

use crate::harness::{assert_close, inputs, module, parse};

const LAYER: &str = "graph layer(x: f32[3, s, 40], w: f32[40, 700], v: f32[700, 40]) -> (y) {
    h = layer_norm(matmul(tanh(matmul(x, w)), v))
    y = attention(h, x, h, causal=true)
}";

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    /// The bytes that this thread has allocated, less those that it has freed.
    static BALANCE: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every request goes to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BALANCE.set(BALANCE.get() + layout.size() as isize);
        // SAFETY: the caller's promises are the ones that this call needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BALANCE.set(BALANCE.get() - layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_repeated_call_allocates_nothing() {
    let graph = parse(LAYER);
    let module = module(&graph, Options::default());
    let inputs = inputs(&graph, &[90]);
    let mut outputs = Vec::new();
    let inputs: Vec<_> = inputs.iter().collect();
    module.run_into(&inputs, &mut outputs).unwrap();
    let before = ALLOCATIONS.get();
    module.run_into(&inputs, &mut outputs).unwrap();
    assert_eq!(ALLOCATIONS.get(), before);
}

#[test]
fn an_output_that_the_caller_kept_is_not_written_over() {
    let module = module(&parse("graph g(x: i32[]) -> (y) { y = neg(x) }"), Options::default());
    let mut outputs = module.run(&[&Tensor::new(&[], &[1]).unwrap()]).unwrap();
    let kept = outputs[0].clone();
    module.run_into(&[&kept], &mut outputs).unwrap();
    assert_eq!((kept.to_vec(), outputs[0].to_vec()), (Some(vec![-1]), Some(vec![1])));
}

#[test]
fn results_do_not_depend_on_threads_or_on_other_callers() {
    let graph = parse(LAYER);
    let inputs = inputs(&graph, &[450]);
    let inputs: Vec<_> = inputs.iter().collect();
    let mut module = module(&graph, Options::default()).with_threads(1);
    let expected = module.run(&inputs).unwrap();
    for threads in [2, 3, 16] {
        module = module.with_threads(threads);
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    assert!(module.run(&inputs).unwrap() == expected, "{threads} threads")
                });
            }
        });
    }
}

#[test]
fn one_module_serves_many_threads_and_shapes_in_flat_memory() {
    const CALLERS: usize = 8;
    let graph =
        parse("graph g(x: f32[m, k], w: f32[k, n]) -> (y) { y = softmax(matmul(rms_norm(x), w)) }");
    let module = module(&graph, Options::default()).with_threads(2);
    // The last is shared among the pool's threads.
    let sizes = (0..200).map(|i| [i % 7, 1 + i % 11, 1 + i % 23]).chain([[70, 64, 50]]);
    let case = |sizes: [usize; 3]| {
        let inputs = inputs(&graph, &sizes);
        let given = [&inputs[0], &inputs[1]];
        let output = module.run(&given).unwrap();
        assert_close(&output[0], &interpret(&graph, &given).unwrap()[0], &|| format!("{sizes:?}"));
        (inputs, output)
    };
    let cases: Vec<_> = sizes.map(case).collect();
    let caller = |seed: usize| {
        let mut rng = fastrand::Rng::with_seed(seed as u64);
        let before = BALANCE.get();
        for _ in 0..100_000 / CALLERS {
            let (inputs, expected) = &cases[rng.usize(..cases.len())];
            assert!(module.run(&[&inputs[0], &inputs[1]]).unwrap() == *expected, "{inputs:?}");
        }
        BALANCE.get() - before
    };
    let kept: isize = std::thread::scope(|scope| {
        let callers: Vec<_> = (0..CALLERS).map(|seed| scope.spawn(move || caller(seed))).collect();
        callers.into_iter().map(|caller| caller.join().unwrap()).sum()
    });
    // A workspace for each caller, and nothing for each call or shape.
    assert!(kept < CALLERS as isize * 200_000, "{kept} bytes");
}

#[test]
fn a_forked_child_can_call() {
    let graph = parse(LAYER);
    let module = module(&graph, Options::default()).with_threads(2);
    let inputs = inputs(&graph, &[90]);
    let inputs: Vec<_> = inputs.iter().collect();
    let expected = module.run(&inputs).unwrap();
    let mut status = 0;
    // SAFETY: the child only calls the module and exits, and the parent waits for it.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(i32::from(module.run(&inputs) != Ok(expected))),
            child => assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0)),
        }
    }
}

#[test]
fn leading_axes_come_back() {
    let module = module(
        &parse("graph g(x: f32[..., 4]) -> (y) { y = reduce_sum(x, axes=[-1]) }"),
        Options::default(),
    );
    for shape in [&[4][..], &[3, 4], &[2, 0, 3, 4], &[2, 3, 1, 4]] {
        assert_eq!(
            module.run(&[&Tensor::zeros(DType::F32, shape).unwrap()]).unwrap()[0].shape(),
            &shape[..shape.len() - 1]
        );
    }
}

#[test]
fn bad_calls_say_what_is_wrong_as_the_interpreter_does() {
    let graph = parse(
        "graph g(table: f32[n, 4], ids: i64[n]) -> (y, z) {
            y = gather(table, ids)
            z = slice(table, axis=0, len=2)
        }",
    );
    let module = module(&graph, Options::default());
    let table = |shape: &[usize]| Tensor::zeros(DType::F32, shape).unwrap();
    let ids = |values: &[i64]| Tensor::new(&[values.len()], values).unwrap();
    let cases = [
        (vec![table(&[2, 4])], "expected the inputs [table, ids], but found 1 tensor(s)"),
        (vec![table(&[2, 4]), table(&[2])], "input `ids`: expected i64[n], but found f32[2]"),
        (vec![table(&[2]), ids(&[0, 0])], "input `table`: expected f32[n, 4], but found f32[2]"),
        (
            vec![table(&[2, 4]), ids(&[0])],
            "input `ids`: expected i64[n] with n = 2, but found i64[1]",
        ),
        (
            vec![table(&[1, 4]), ids(&[0])],
            "`z` needs 2 entries from 0 in steps of 1 to lie within axis 0 of f32[n, 4], but the inputs give n = 1",
        ),
    ];
    for (inputs, message) in cases {
        let inputs: Vec<_> = inputs.iter().collect();
        assert_eq!(module.run(&inputs).unwrap_err().to_string(), message);
        assert_eq!(interpret(&graph, &inputs).unwrap_err().to_string(), message);
    }
    assert!(module.run(&[&table(&[2, 4]), &ids(&[-2, 1])]).is_ok());
}

#[test]
fn a_result_too_large_for_memory_is_an_error() {
    let graph = parse("graph g(x: f32[n]) -> (y) { y = broadcast(x, shape=[n, n, n, n, n]) }");
    let module = module(&graph, Options::default());
    for n in [1000, 100_000] {
        let error = module.run(&[&Tensor::zeros(DType::F32, &[n]).unwrap()]).unwrap_err();
        assert!(error.to_string().starts_with("cannot allocate"), "{error}");
    }
}
