//! Integer arithmetic, and sizes that broadcast only in some calls.

use opweld_ir::{RunError, Tensor, interpret};

use crate::notation::{assert_gives, counting, graph, tensor};

fn integers(values: &[i64]) -> Tensor {
    Tensor::new(&[values.len()], values).unwrap()
}

#[test]
fn a_power_of_an_integer_is_exact_whatever_the_exponents_type() {
    let x = integers(&[2, 3, -7, 9]);
    let powers = |program: &str, inputs: &[&Tensor]| {
        interpret(&graph(15, &format!("x: i64[n]; {program}")), inputs).unwrap()[0].to_i128()
    };
    assert_eq!(powers("y = Pow x 21.", &[&x]), [2i128, 3, -7, 9].map(|x| x.pow(21) as i64 as i128));
    let exponents = integers(&[62, 39, 3, -1]);
    assert_eq!(
        powers("e: i64[n]; y = Pow x e", &[&x, &exponents]),
        [1 << 62, 3i128.pow(39), -343, 0]
    );
    let exponents = tensor("f32[4] 4 39 0 0.5");
    assert_eq!(powers("e: f32[n]; y = Pow x e", &[&x, &exponents]), [16, 3i128.pow(39), 1, 3]);
}

#[test]
fn a_large_integer_exponent_keeps_its_parity() {
    let graph = graph(15, "x: f32[1]; e: i64[1]; y = Pow x e");
    assert_gives(&graph, &[&tensor("f32[1] -1"), &integers(&[(1 << 24) + 1])], "f32[1] -1", "odd");
}

#[test]
fn a_divisor_of_zero_fails_the_call() {
    for op in ["Div", "Mod"] {
        let of_data = graph(13, &format!("a: i64[n]; b: i64[n]; y = {op} a b"));
        let error = interpret(&of_data, &[&integers(&[7]), &integers(&[0])]).unwrap_err();
        assert!(matches!(error, RunError::Division { node, .. } if node == format!("{op}_y")));

        let of_sizes = graph(13, &format!("x: f32[n]; s = Shape x; y = {op} [6] s"));
        assert!(interpret(&of_sizes, &[&counting(&[4])]).is_ok());
        assert_eq!(
            interpret(&of_sizes, &[&counting(&[0])]).unwrap_err().to_string(),
            format!(
                "`{op}_y` needs a divisor other than 0, which is n here, but the inputs give n = 0"
            )
        );
    }
}

#[test]
fn doubles_have_remainders() {
    let graph = graph(13, "a: f64[n]; b: f64[n]; y = Mod a b fmod=1");
    let inputs = [&tensor("f64[3] -7.5 1e300 5"), &tensor("f64[3] 2 7 inf")];
    assert_gives(&graph, &inputs, &format!("f64[3] -1.5 {} 5", 1e300 % 7.0), "fmod");
}

#[test]
fn a_size_of_one_broadcasts() {
    let cases = [
        ("y = Add a b", "f32[3] 0 1 2"),
        ("s = Shape b; y = Expand a s", "f32[3] 0 0 0"),
        ("s = Shape a; y = Expand b s", "f32[3] 0 1 2"),
        ("c = Add a 2.; y = Einsum c b equation='i,i->'", "f32[] 6"),
        ("c = Add a b; y = Shape c", "i64[1] 3"),
        ("c = Add b a; y = Size c", "i64[] 3"),
    ];
    for (program, expected) in cases {
        let graph = graph(18, &format!("a: f32[n]; b: f32[m]; {program}"));
        assert_gives(&graph, &[&counting(&[1]), &counting(&[3])], expected, program);
        let error = interpret(&graph, &[&counting(&[2]), &counting(&[3])]).unwrap_err();
        assert!(matches!(error, RunError::Sizes { .. }), "{program}: {error}");
    }
}
