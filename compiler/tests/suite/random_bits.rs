//! The op `random_bits`.

use opweld::{Tensor, interpret};

use crate::harness::{modules, parse};

/// The values are the well-known first five of SplitMix64 from the seed 1234567.
#[test]
fn the_stream_is_splitmix64() {
    let graph =
        parse("graph f(seed: u64[]) -> (y) { y = random_bits(seed, cast(iota(len=5), to=u64)) }");
    let seed = Tensor::new(&[], &[1234567u64]).unwrap();
    let stream: [u64; 5] = [
        6457827717110365317,
        3203168211198807973,
        9817491932198370423,
        4593380528125082431,
        16408922859458223821,
    ];
    let expected = [Tensor::new(&[5], &stream).unwrap()];
    assert_eq!(interpret(&graph, &[&seed]).unwrap(), expected);
    for (name, module) in modules(&graph) {
        assert_eq!(module.run(&[&seed]).unwrap(), expected, "{name}");
    }
}
