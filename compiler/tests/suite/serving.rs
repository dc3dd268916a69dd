//! A module's memory, cancelled calls, and calls on borrowed memory.

use opweld::{Cancellation, DType, Module, Options, RunError, State, Tensor, View, ViewMut};

use crate::harness::{module, parse, with_gpu};

/// It stores `m * n` floats, and gives as many.
const TWO_PRODUCTS: &str =
    "graph g(x: f32[m, n], w: f32[n, n]) -> (y) { y = matmul(matmul(x, w), w) }";

fn zeros(shape: &[usize]) -> Tensor {
    Tensor::zeros(DType::F32, shape).unwrap()
}

fn is_over_the_limit<T>(result: Result<T, RunError>) -> bool {
    matches!(result, Err(RunError::MemoryLimit { .. }))
}

#[test]
fn a_call_takes_what_it_said_and_gives_it_back() {
    for (variant, options) in with_gpu() {
        let module = module(&parse(TWO_PRODUCTS), options);
        let inputs = [&zeros(&[300, 8]), &zeros(&[8, 8])];
        let needed = module.memory_needed(&inputs.map(Tensor::shape)).unwrap();
        assert!(needed >= 2 * 300 * 8 * 4, "{variant}");
        assert!(module.memory_needed(&[&[1 << 40, 8], &[8, 8]]).unwrap() >= 1 << 46);
        assert_eq!(module.memory_held(), 0);

        module.set_memory_limit(Some(needed));
        let y = module.run(&inputs).unwrap().remove(0);
        if module.device() == opweld::Device::Cpu {
            assert_eq!(module.memory_held() + y.bytes().len(), needed, "{variant}");
        }
        assert!(module.memory_held() > 0);
        module.release_memory();
        assert_eq!(module.memory_held(), 0, "{variant}");

        module.set_memory_limit(Some(needed - 1));
        assert!(is_over_the_limit(module.run(&inputs)));
        assert_eq!(module.memory_held(), 0);
        module.run(&[&zeros(&[3, 8]), inputs[1]]).unwrap();
        assert!(module.memory_needed(&[&[3, 8]]).is_err());
    }
}

#[test]
fn the_limit_holds_for_sizes_from_data() {
    let graph = parse("graph g(n: i64[]) -> (y) { len = bind_size(n, to=k) y = iota(len=k) }");
    let module = module(&graph, Options::default());
    assert!(matches!(module.memory_needed(&[&[]]), Err(RunError::UnknownMemory)));
    module.set_memory_limit(Some(10_000));
    let call = |len: i64| module.run(&[&Tensor::new(&[], &[len]).unwrap()]);
    assert_eq!(call(100).unwrap()[0].shape(), [100]);
    assert!(is_over_the_limit(call(1 << 40)));
}

#[test]
fn a_sessions_state_counts() {
    let text = "graph g(x: f32[n], past: f32[t]) -> (y, present) {
        present = concat(past, x, axis=0)
        y = reduce_sum(present)
    }";
    let module = module(&parse(text), Options::default().state(State::Auto));
    let mut session = module.session().unwrap();
    assert_eq!(module.memory_needed(&[&[1000]]), session.memory_needed(&[&[1000]]));
    session.run(&[&zeros(&[1000])]).unwrap();
    let needed = session.memory_needed(&[&[1]]).unwrap();
    assert!(needed > 4 * 1001 && needed > module.memory_needed(&[&[1]]).unwrap());

    module.set_memory_limit(Some(needed));
    session.run(&[&zeros(&[1])]).unwrap();
    assert!(is_over_the_limit(session.run(&[&zeros(&[5000])])));
    assert_eq!(session.len(), 1001);
}

#[test]
fn another_thread_stops_a_call_that_would_go_on() {
    let graph = parse(
        "graph g(x: f32[n, n], count: i64[]) -> (y) {
           bound = bind_size(count, to=t)
           y = loop(x, trips=t, body=graph(i: i64[], old: f32[n, n]) -> (new) { new = matmul(old, old) })
         }",
    );
    let module = module(&graph, Options::default());
    let cancellation = Cancellation::default();
    let call = |count: i64| {
        let inputs = [&zeros(&[512, 512]), &Tensor::new(&[], &[count]).unwrap()];
        module.run_until(&cancellation, &inputs, &mut Vec::new())
    };
    call(2).unwrap();
    std::thread::scope(|scope| {
        let running = scope.spawn(|| call(1 << 23));
        cancellation.cancel();
        assert_eq!(running.join().unwrap(), Err(RunError::Interrupted));
    });
}

#[test]
fn views_are_read_and_written_where_they_are() {
    let module: Module =
        module(&parse("graph g(x: f32[..., 2]) -> (y) { y = cumsum(x) }"), Options::default());
    let x = View::new(&[1, 2, 2], &[1f32, 2.0, 3.0, 4.0]).unwrap();
    assert_eq!(module.shapes_for(&[&[1, 2, 2]]).unwrap(), [[1, 2, 2]]);
    let mut room = [9f32; 6];
    module.run_views(None, &[x], &mut [ViewMut::new(&mut room[1..5])]).unwrap();
    assert_eq!(room, [9.0, 1.0, 3.0, 3.0, 7.0, 9.0]);

    let refusal =
        |outputs: &mut [ViewMut]| module.run_views(None, &[x], outputs).unwrap_err().to_string();
    assert!(
        refusal(&mut [ViewMut::new(&mut room)]).contains("room for f32[1, 2, 2], but found f32[6]")
    );
    assert!(refusal(&mut [ViewMut::new(&mut [0_i32; 4])]).contains("i32[4]"));
    assert!(refusal(&mut []).contains("1 output(s)"));
    assert!(View::new(&[3], &[0f32; 2]).is_err());
}
