//! Sessions, against the interpreter with the state passed by hand.

use itertools::Itertools;
use opweld::{Artifact, DType, Graph, Module, Options, Session, State, Tensor, compile, interpret};

use crate::harness::{artifact_bytes, assert_close, module, parse, random, with_gpu};

const DECODER: &str =
    "graph g(x: f32[b, s, 16], past_keys: f32[b, t, 16], past_values: f32[b, t, 16])
    -> (y, present_keys, present_values) {
    present_keys = concat(past_keys, cast(cast(tanh(x), to=bf16), to=f32), axis=1)
    present_values = concat(past_values, cast(cast(x, to=bf16), to=f32), axis=1)
    seen = le(iota(len=t + s), reshape(add(iota(len=s), size(of=t)), shape=[s, 1]))
    y = attention(x, present_keys, present_values, seen)
}";

/// The graph's first input is the caller's, and so is its first output. The others are its state.
#[derive(Clone)]
struct ByHand<'a> {
    graph: &'a Graph,
    state: Vec<Tensor>,
}

impl<'a> ByHand<'a> {
    fn decoder(graph: &'a Graph, batch: usize) -> Self {
        Self { graph, state: vec![Tensor::new::<f32>(&[batch, 0, 16], &[]).unwrap(); 2] }
    }

    /// Makes one call of both.
    fn follow(&mut self, session: &mut Session<&Module>, x: &Tensor, variant: &str) {
        let inputs = [x].into_iter().chain(&self.state).collect_vec();
        let mut expected = interpret(self.graph, &inputs).unwrap();
        self.state = expected.split_off(1);
        let found = session.run(&[x]).unwrap();
        assert_eq!(found.len(), 1);
        assert_close(&found[0], &expected[0], &|| {
            format!("{variant}, after {:?}", self.state[0].shape())
        });
    }
}

fn tokens(batch: usize, count: usize, seed: u64) -> Tensor {
    random(&mut fastrand::Rng::with_seed(seed), DType::F32, &[batch, count, 16])
}

#[test]
fn a_cache_grows_is_cut_back_and_is_copied() {
    let graph = parse(DECODER);
    for (variant, options) in with_gpu() {
        let module = module(&graph, options.state(State::Auto));
        let mut session = module.session().unwrap();
        let mut hand = ByHand::decoder(&graph, 2);
        hand.follow(&mut session, &tokens(2, 5, 0), &variant);
        let mut after_prompt = hand.clone();
        // Past the first capacity.
        for (seed, count) in (1..).zip([1, 0, 57, 1, 1, 2]) {
            hand.follow(&mut session, &tokens(2, count, seed), &variant);
        }
        assert_eq!(session.len(), 67);

        let mut copy = session.try_clone().unwrap();
        session.truncate(5).unwrap();
        after_prompt.follow(&mut session, &tokens(2, 3, 10), &variant);
        hand.follow(&mut copy, &tokens(2, 1, 11), &variant);
        assert_eq!([session.len(), copy.len()], [8, 68]);

        session.reset();
        ByHand::decoder(&graph, 1).follow(&mut session, &tokens(1, 2, 12), &variant);
    }
}

#[test]
fn a_cache_of_16_bits_survives_saving() {
    let graph = parse(DECODER);
    let options = Options::default().state(State::Auto).state_dtype(DType::BF16);
    let module =
        Module::new(Artifact::from_bytes(artifact_bytes(&graph, &options)).unwrap()).unwrap();
    let mut session = module.session().unwrap();
    let mut hand = ByHand::decoder(&graph, 1);
    for (seed, count) in (0..).zip([140, 1, 1]) {
        hand.follow(&mut session, &tokens(1, count, seed), "bf16");
    }
}

#[test]
fn sessions_share_a_module_between_threads() {
    let graph = parse(DECODER);
    let module = module(&graph, Options::default().state(State::Auto));
    std::thread::scope(|scope| {
        for batch in 1..4 {
            let mut hand = ByHand::decoder(&graph, batch);
            let mut session = module.session().unwrap();
            scope.spawn(move || {
                (0..9)
                    .for_each(|seed| hand.follow(&mut session, &tokens(batch, 1, seed), "threads"))
            });
        }
    });
}

#[test]
fn state_that_is_replaced_or_updated_starts_as_zeros() {
    let graph = parse(
        "graph g(x: f32[b, 1, 16], h_in: f32[b, 1, 16], old_ring: f32[b, 4, 16], old_count: i64[1])
           -> (y, h_out, new_ring, new_count) {
           h_out = tanh(add(h_in, x))
           new_ring = scatter(old_ring, rem(old_count, 4), h_out, axis=1)
           new_count = add(old_count, 1)
           y = reduce_sum(new_ring, axes=[1])
         }",
    );
    let zeros = |dtype, shape: &[usize]| {
        Tensor::from_f64(dtype, shape, &vec![0.0; shape.iter().product()]).unwrap()
    };
    for (variant, options) in with_gpu() {
        let module = module(&graph, options.state(State::Auto));
        let mut session = module.session().unwrap();
        let state = vec![
            zeros(DType::F32, &[2, 1, 16]),
            zeros(DType::F32, &[2, 4, 16]),
            zeros(DType::I64, &[1]),
        ];
        let mut hand = ByHand { graph: &graph, state };
        (0..6).for_each(|seed| hand.follow(&mut session, &tokens(2, 1, seed), &variant));
        assert!(session.truncate(0).unwrap_err().to_string().contains("copy the session"));
    }
}

#[test]
fn a_call_that_fails_leaves_the_cache_as_it_was() {
    let graph = parse(DECODER);
    let module = module(&graph, Options::default().state(State::Auto));
    let mut session = module.session().unwrap();
    let mut hand = ByHand::decoder(&graph, 2);
    hand.follow(&mut session, &tokens(2, 3, 0), "before");
    assert!(session.run(&[&tokens(3, 1, 1)]).is_err());
    assert!(session.truncate(4).unwrap_err().to_string().contains("at most 3"));
    hand.follow(&mut session, &tokens(2, 1, 2), "after");
}

#[test]
fn bad_pairs_are_refused() {
    let refusal = |text: &str, pair: &str| {
        let options = Options::default().state(pair.parse().unwrap());
        compile(&parse(text), &options).unwrap_err().to_string()
    };
    let plain = "graph g(x: f32[2], h: f32[3]) -> (y) { y = neg(x) }";
    assert!(refusal(plain, "auto").contains("name each pair as IN=OUT"));
    assert!(refusal(plain, "h=y").contains("cannot take"));
    assert!(refusal(DECODER, "past_key=present_keys").contains("past_keys"));
    let error = module(&parse(plain), Options::default()).session().err().unwrap();
    assert!(error.to_string().contains("--state"));
}

#[test]
fn a_cache_that_is_first_joined_to_an_empty_one_still_grows() {
    let joined = "concat(concat(slice(x, axis=1, len=0), past_keys, axis=1), ";
    let text = DECODER.replace("concat(past_keys, ", joined);
    let graph =
        parse(&text.replace("concat(past_values, ", "concat(concat(past_values, axis=1), "));
    let module = module(&graph, Options::default().state(State::Auto));
    let mut session = module.session().unwrap();
    let mut by_hand = ByHand::decoder(&graph, 2);
    for count in [5, 1, 1] {
        by_hand.follow(&mut session, &tokens(2, count, count as u64), "joined");
    }
    assert_eq!(session.len(), 7);
}
