//! Each op on fixed inputs. The expected values are ONNX Runtime's or the specification's.

use itertools::Itertools;

use crate::notation::{assert_gives, graph, tensor};

/// Name, type with symbolic sizes, and value. Symbols are distinct, even where sizes are equal.
const INPUTS: [(&str, &str, &str); 5] = [
    ("x", "f32[a,b]", "f32[2,3] -2 -0.5 0 1 1.5 3"),
    ("v", "f32[n]", "f32[3] 0.25 4 1.5"),
    ("i", "i64[d,e]", "i64[2,3] -7 7 0 -3 4 2"),
    ("c", "f32[f,g,h,j]", "f32[1,4,1,2] 1 -2 3 0.5 -1 4 2 2.5"),
    ("q", "f32[k,l,m]", "f32[1,2,4] 1 -2 0.5 1.5 -1 0.25 2 1"),
];

/// Runs each `(opset, program, outputs)` with static sizes, and again with symbolic ones.
fn check(cases: &[(i64, &str, &str)]) {
    for (&(opset, program, expected), symbolic) in cases.iter().cartesian_product([false, true]) {
        let used = INPUTS.iter().filter(|(name, ..)| program.split([' ', ';']).contains(name));
        let declarations = used.clone().map(|(name, ty, value)| {
            format!("{name}: {}", if symbolic { ty } else { value.split(' ').next().unwrap() })
        });
        let text = declarations.chain([program.into()]).join("; ");
        let inputs = used.map(|(.., value)| tensor(value)).collect_vec();
        assert_gives(&graph(opset, &text), &inputs.iter().collect_vec(), expected, &text);
    }
}

#[test]
fn elementwise() {
    check(&[
        (
            13,
            "a = Abs x; b = Neg a; e = Exp b; y = Sub e v",
            "f32[2,3] -0.11466 -3.3935 -0.5 0.11788 -3.7769 -1.4502",
        ),
        (
            13,
            "a = Sin v; b = Cos v; d = Tanh v; e = Erf v; y = Sum a b d e",
            "f32[3] 1.7376 0.58888 2.9395",
        ),
        (
            13,
            "a = Log v; b = Sqrt v; d = Reciprocal v; y = Mean a b d",
            "f32[3] 1.0379 1.2121 0.76563",
        ),
        (
            13,
            "a = Floor x; b = Ceil x; d = Round x; e = Mul a b; y = Add e d",
            "f32[2,3] 2 0 0 2 4 12",
        ),
        (13, "a = Max x v 0.5; y = Min a 2.", "f32[2,3] 0.5 2 1.5 1 2 2"),
        (13, "y = Div i 2", "i64[2,3] -3 3 0 -1 2 1"),
        (13, "y = Mod i [3,-3,5]", "i64[2,3] 2 -2 0 0 -2 2"),
        (13, "y = Mod i [3,-3,5] fmod=1", "i64[2,3] -1 1 0 0 1 2"),
        (15, "y = Pow x 3", "f32[2,3] -8 -0.125 0 1 3.375 27"),
        (15, "y = Pow i 2", "i64[2,3] 49 49 0 9 16 4"),
        (13, "y = Sign x", "f32[2,3] -1 -1 0 1 1 1"),
        (
            16,
            "a = Less x v; b = GreaterOrEqual x 0.; d = Xor a b; e = Not d; y = Where e x 9.",
            "f32[2,3] 9 9 0 9 1.5 9",
        ),
        (
            16,
            "a = Div x 0.; b = IsNaN a; d = IsInf a detect_negative=0; y = Or b d",
            "bool[2,3] 0 0 1 1 1 1",
        ),
        (18, "a = BitwiseAnd i 6; y = BitwiseNot a", "i64[2,3] -1 -7 -1 -5 -5 -3"),
        (15, "y = CastLike x i", "i64[2,3] -2 0 0 1 1 3"),
        (7, "y = Clip x min=-1. max=1.", "f32[2,3] -1 -0.5 0 1 1 1"),
        (13, "y = Clip x _ 1.", "f32[2,3] -2 -0.5 0 1 1 1"),
        (13, "y m = Dropout v 0.5", "f32[3] 0.25 4 1.5 | bool[3] 1 1 1"),
    ]);
}

#[test]
fn activations() {
    check(&[
        (13, "y = Relu x", "f32[2,3] 0 0 0 1 1.5 3"),
        (13, "y = Sigmoid x", "f32[2,3] 0.1192 0.37754 0.5 0.73106 0.81757 0.95257"),
        (13, "y = Softplus x", "f32[2,3] 0.12693 0.47408 0.69315 1.3133 1.7014 3.0486"),
        (13, "y = Softsign x", "f32[2,3] -0.66667 -0.33333 0 0.5 0.6 0.75"),
        (20, "y = Gelu x", "f32[2,3] -0.0455 -0.15427 0 0.84134 1.3998 2.996"),
        (
            20,
            "y = Gelu x approximate='tanh'",
            "f32[2,3] -0.045402 -0.15429 0 0.84119 1.3996 2.9964",
        ),
        (16, "y = LeakyRelu x alpha=0.1", "f32[2,3] -0.2 -0.05 0 1 1.5 3"),
        (16, "y = PRelu x v", "f32[2,3] -0.5 -2 0 1 1.5 3"),
        (13, "y = Elu x alpha=2.", "f32[2,3] -1.7293 -0.78694 0 1 1.5 3"),
        (13, "y = Celu x alpha=2.", "f32[2,3] -1.2642 -0.4424 0 1 1.5 3"),
        (13, "y = Selu x", "f32[2,3] -1.5202 -0.69176 0 1.0507 1.5761 3.1521"),
        (13, "y = HardSigmoid x", "f32[2,3] 0.1 0.4 0.5 0.7 0.8 1"),
        (14, "y = HardSwish x", "f32[2,3] -0.33333 -0.20833 0 0.66667 1.125 3"),
        (18, "y = Mish x", "f32[2,3] -0.2525 -0.22074 0 0.8651 1.4034 2.9865"),
        (24, "y = Swish x alpha=2.", "f32[2,3] -0.035972 -0.13447 0 0.8808 1.4289 2.9926"),
        (13, "y = ThresholdedRelu x", "f32[2,3] 0 0 0 0 1.5 3"),
        (13, "y = Softmax x axis=0", "f32[2,3] 0.047426 0.1192 0.047426 0.95257 0.8808 0.95257"),
        (11, "y = Softmax x axis=0", "f32[2,3] 0.0046623 0.020895 0.03445 0.093645 0.1544 0.69195"),
        (13, "y = LogSoftmax x", "f32[2,3] -2.555 -1.055 -0.55496 -2.3064 -1.8064 -0.30636"),
        (13, "y = LogSoftmax [1.,1.,0.]", "f32[3] -0.86199 -0.86199 -1.862"),
    ]);
}

#[test]
fn reductions() {
    check(&[
        (11, "y = ReduceSum x axes=[-1] keepdims=0", "f32[2] -2.5 5.5"),
        (13, "y = ReduceSum x [0]", "f32[1,3] -1 1 3"),
        (13, "y = ReduceSum x noop_with_empty_axes=1", "f32[2,3] -2 -0.5 0 1 1.5 3"),
        (18, "y = ReduceMean x", "f32[1,1] 0.5"),
        (18, "y = ReduceMean i [1]", "i64[2,1] 0 1"),
        (18, "y = ReduceMax x [1]", "f32[2,1] 0 3"),
        (18, "y = ReduceMin i [0]", "i64[1,3] -7 4 0"),
        (18, "y = ReduceProd v", "f32[1] 1.5"),
        (18, "y = ReduceL1 x [1]", "f32[2,1] 2.5 5.5"),
        (18, "y = ReduceL2 x [1]", "f32[2,1] 2.0616 3.5"),
        (18, "y = ReduceSumSquare x [0]", "f32[1,3] 5 2.5 9"),
        (18, "y = ReduceLogSum v", "f32[1] 1.7492"),
        (18, "a = Mul x 100.; y = ReduceLogSumExp a [1] keepdims=0", "f32[2] 0 300"),
        (13, "y = GlobalAveragePool c", "f32[1,4,1,1] -0.5 1.75 1.5 2.25"),
        (13, "y = GlobalMaxPool c", "f32[1,4,1,1] 1 3 4 2.5"),
    ]);
}

#[test]
fn norms() {
    check(&[
        (
            17,
            "y m r = LayerNormalization x v v epsilon=0.1",
            "f32[2,3] -0.071656 5.4704 2.8785 0.020245 2.5296 3.4299 | f32[2,1] -0.83333 1.8333 | f32[2,1] 1.1028 1.1028",
        ),
        (
            17,
            "y = LayerNormalization x x axis=0",
            "f32[2,3] 3.1623 0.31623 0 0.31623 0.94868 4.7434",
        ),
        (23, "y = RMSNormalization x v", "f32[2,3] -0.42008 -1.6803 0 0.12372 2.9692 2.2269"),
        (
            13,
            "y = InstanceNormalization c [1.,2.,3.,4.] [0.,1.,0.,1.] epsilon=0.5",
            "f32[1,4,1,2] 0.90453 -0.90453 2.7408 -0.74078 -2.8868 2.8868 -0.33333 2.3333",
        ),
        (
            18,
            "y = GroupNormalization c [1.,2.] [0.,1.] num_groups=2",
            "f32[1,4,1,2] 0.21056 -1.4739 1.3335 -0.070186 -2.1668 3.3407 1.1377 1.6884",
        ),
        (
            21,
            "y = GroupNormalization c [1.,2.,3.,4.] [0.,1.,0.,1.] num_groups=2",
            "f32[1,4,1,2] 0.21056 -1.4739 3.6671 0.85963 -4.7501 3.511 1.2754 2.3769",
        ),
        (
            15,
            "y = BatchNormalization x v [1.,2.,3.] [0.,1.,-1.] v",
            "f32[2,3] 2.0027e-05 -1 4.2247 1.5 3 7.899",
        ),
        (13, "y = LpNormalization x p=1", "f32[2,3] -0.8 -0.2 0 0.18182 0.27273 0.54545"),
        (
            13,
            "y = MeanVarianceNormalization x axes=[1]",
            "f32[2,3] -1.3728 0.39223 0.98058 -0.98058 -0.39223 1.3728",
        ),
    ]);
}

#[test]
fn contractions() {
    check(&[
        (13, "y = MatMul x v", "f32[2] -2.5 10.75"),
        (13, "y = Gemm x x [1.,2.] transB=1 alpha=2. beta=0.5", "f32[2,2] 9 -4.5 -5 25.5"),
        (13, "y = Gemm x x transA=1", "f32[3,3] 5 2.5 3 2.5 2.5 4.5 3 4.5 9"),
        (13, "y = Einsum x x v equation='ij,kj,j->ki'", "f32[2,2] 2 -3.5 -3.5 22.75"),
        (13, "y = Einsum x v equation='...i,i'", "f32[2] -2.5 10.75"),
        (13, "a = Gemm x x transA=1; y = Einsum a equation='ii->i'", "f32[3] 5 2.5 9"),
        (
            23,
            "y = Attention q q q q_num_heads=2 kv_num_heads=2 is_causal=1",
            "f32[1,2,4] 1 -2 0.5 1.5 -0.7192 -0.065903 1.7813 1.0729",
        ),
        (
            23,
            "k = Slice q [0] [2] [2]; y = Attention q k k q_num_heads=2 kv_num_heads=1 softcap=2.",
            "f32[1,2,4] 0.89146 -1.8779 -0.58115 -0.22121 -0.68822 -0.10076 0.5007 -1.4383",
        ),
        (
            23,
            "t = Reshape [0.6,0.8,0.,1.] [1,2,2]; y = RotaryEmbedding q t t num_heads=1",
            "f32[1,2,4] 0.3 -2.8 0.9 -0.4 0 -0.75 0 1.25",
        ),
        (
            23,
            "t = Reshape [0.6,0.8] [1,2,1]; y = RotaryEmbedding q t t num_heads=2 interleaved=1",
            "f32[1,2,4] 1.8 -0.6 -0.6 1.2 -1 -0.6 0.8 2.4",
        ),
    ]);
}

#[test]
fn layouts() {
    check(&[
        (13, "y = Reshape x [0,1,-1]", "f32[2,1,3] -2 -0.5 0 1 1.5 3"),
        (13, "y = Flatten c axis=-1", "f32[4,2] 1 -2 3 0.5 -1 4 2 2.5"),
        (13, "y = Transpose x", "f32[3,2] -2 1 -0.5 1.5 0 3"),
        (11, "a = Unsqueeze x axes=[-1,0]; y = Squeeze a axes=[0]", "f32[2,3,1] -2 -0.5 0 1 1.5 3"),
        (13, "y = Squeeze c [0,2]", "f32[4,2] 1 -2 3 0.5 -1 4 2 2.5"),
        (13, "y = Concat x x axis=-1", "f32[2,6] -2 -0.5 0 -2 -0.5 0 1 1.5 3 1 1.5 3"),
        (13, "y = Expand v [2,1]", "f32[2,3] 0.25 4 1.5 0.25 4 1.5"),
        (13, "y = Tile x [1,2]", "f32[2,6] -2 -0.5 0 -2 -0.5 0 1 1.5 3 1 1.5 3"),
        (13, "y = DepthToSpace c blocksize=2 mode='CRD'", "f32[1,1,2,4] 1 3 -2 0.5 -1 2 4 2.5"),
        (
            13,
            "a = Reshape c [1,2,2,2]; y = SpaceToDepth a blocksize=2",
            "f32[1,8,1,1] 1 -1 -2 4 3 2 0.5 2.5",
        ),
    ]);
}

#[test]
fn indexing() {
    check(&[
        (9, "y = Slice x starts=[1,-2] ends=[9,9]", "f32[1,2] 1.5 3"),
        (13, "y = Slice x [2] [-9] [1] [-2]", "f32[2,2] 0 -2 3 1"),
        (11, "y z = Split x axis=1 split=[1,2]", "f32[2,1] -2 1 | f32[2,2] -0.5 0 1.5 3"),
        (18, "y z = Split v num_outputs=2", "f32[2] 0.25 4 | f32[1] 1.5"),
        (7, "y = Pad v pads=[1,2] value=9.", "f32[6] 9 0.25 4 1.5 9 9"),
        (13, "y = Pad v [2,1] mode='edge'", "f32[6] 0.25 0.25 0.25 4 1.5 1.5"),
        (13, "y = Pad v [-1,1] mode='reflect'", "f32[3] 4 1.5 4"),
        (19, "y = Pad x [1,1] _ [-1] mode='wrap'", "f32[2,5] 0 -2 -0.5 0 -2 3 1 1.5 3 1"),
        (13, "y = Gather x [-1,0] axis=1", "f32[2,2] 0 -2 3 1"),
        (13, "a = Reshape [2,-3] [1,2]; y = GatherElements x a axis=1", "f32[1,2] 0 -2"),
        (13, "a = Reshape [1,-1,0,1] [2,2]; y = GatherND x a", "f32[2] 3 -0.5"),
        (13, "a = Reshape [1,-1] [2,1]; y = GatherND x a batch_dims=1", "f32[2] -0.5 3"),
        (14, "y = Trilu x 1", "f32[2,3] 0 -0.5 0 0 0 3"),
        (14, "y = Trilu i upper=0", "i64[2,3] -7 0 0 -3 4 0"),
    ]);
}

#[test]
fn sources() {
    check(&[
        (13, "y = Constant value_floats=[1.,2.]", "f32[2] 1 2"),
        (13, "y = Constant value_int=3", "i64[] 3"),
        (13, "s = Shape x; y = ConstantOfShape s value=<[7]>", "i64[2,3] 7 7 7 7 7 7"),
        (15, "y = Shape c start=1 end=-1", "i64[2] 4 1"),
        (13, "y = Range 0.5 2. 0.5", "f32[3] 0.5 1 1.5"),
        (13, "n = Size x; y = Range n 0 -4", "i64[2] 6 2"),
    ]);
}

#[test]
fn quantization() {
    check(&[
        (13, "z = Cast 3 to=3; y = QuantizeLinear x 0.02 z", "i8[2,3] -97 -22 3 53 78 127"),
        (13, "a = QuantizeLinear x v; y = DequantizeLinear a v", "f32[2,3] 0 0 0 1 0 3"),
        (
            21,
            "a = Cast i to=3; s = Slice x [0] [2] [1]; y = DequantizeLinear a s block_size=2",
            "f32[2,3] 14 -14 0 -3 4 3",
        ),
    ]);
}

#[test]
fn windows() {
    check(&[
        (19, "y = MaxPool q kernel_shape=[3] strides=[2] ceil_mode=1", "f32[1,2,2] 1 1.5 2 2"),
        (19, "y = MaxPool c kernel_shape=[2,2] pads=[1,1,0,0]", "f32[1,4,1,2] 1 1 3 3 -1 4 2 2.5"),
        (19, "y = MaxPool q kernel_shape=[2] dilations=[2]", "f32[1,2,2] 1 1.5 2 1"),
        (
            19,
            "y = AveragePool q kernel_shape=[2] auto_pad='SAME_LOWER'",
            "f32[1,2,4] 1 -0.5 -0.75 1 -1 -0.375 1.125 1.5",
        ),
        (
            19,
            "y = AveragePool q kernel_shape=[3] pads=[1,1] strides=[2] ceil_mode=1 count_include_pad=1",
            "f32[1,2,3] -0.33333 0 0.75 -0.25 1.0833 0.5",
        ),
        (
            19,
            "y = AveragePool q kernel_shape=[3] pads=[1,1] strides=[2] ceil_mode=1",
            "f32[1,2,3] -0.5 0 1.5 -0.375 1.0833 1",
        ),
        (19, "y = Conv q q pads=[2,1]", "f32[1,1,4] -4.25 0 13.562 0"),
        (19, "y = Conv q q auto_pad='SAME_UPPER' strides=[2]", "f32[1,1,2] 0 0"),
        (19, "y = Conv c c pads=[0,2,1,1] dilations=[1,2]", "f32[1,1,2,3] 0.5 26.5 15 0 0 0"),
    ]);
}

#[test]
fn scans_and_scatters() {
    check(&[
        (13, "y = ArgMax x axis=1 keepdims=0", "i64[2] 2 2"),
        (13, "y = ArgMin [1,0,0] select_last_index=1", "i64[1] 2"),
        (14, "y = CumSum v 0 exclusive=1 reverse=1", "f32[3] 5.5 1.5 0"),
        (18, "y = ScatterElements v [-1,2] [2.,3.] reduction='mul'", "f32[3] 0.25 4 9"),
        (18, "a = Reshape [1,-1] [1,2]; y = ScatterND x a [9.]", "f32[2,3] -2 -0.5 0 1 1.5 9"),
        (
            29,
            "a = Reshape [0,0,1] [3,1]; y = ScatterND [-1,9,5] a [-1,1,-2] reduction='mean'",
            "i64[3] -1 3 5",
        ),
    ]);
}

#[test]
fn a_pad_never_holds_the_index_of_a_peak() {
    let pool = "z = Cast q to=2; a = Sub z z; p y = MaxPool a kernel_shape=[2] pads=[1,0]";
    check(&[(19, &format!("{pool}; k = Identity y"), "i64[1,2,4] 0 0 1 2 4 4 5 6")]);
}

#[test]
fn float_remainders_are_exact() {
    let magnitudes = [1e-45, 3e-39, 7e-20, 0.1, 1.0, 3.0, 16_777_215.0, 1e30, f32::MAX];
    let specials = [0.0, f32::INFINITY, f32::NAN];
    let values: Vec<f32> = magnitudes.iter().chain(&specials).flat_map(|&x| [x, -x]).collect();
    let graph = graph(13, "a: f32[n,1]; b: f32[n]; y = Mod a b fmod=1");
    let [a, b] = [&[values.len(), 1][..], &[values.len()]]
        .map(|shape| opweld_ir::Tensor::new(shape, &values).unwrap());
    let found = opweld_ir::interpret(&graph, &[&a, &b]).unwrap()[0].to_vec::<f32>().unwrap();
    for ((a, b), found) in itertools::iproduct!(&values, &values).zip(found) {
        let is_same = found.to_bits() == (a % b).to_bits() || found.is_nan() && (a % b).is_nan();
        assert!(is_same, "{a} % {b} gave {found}");
    }
}

#[test]
fn only_the_whole_body_of_log_softmax_is_taken_for_it() {
    let body = |peak: &str, exponent: &str| {
        format!(
            "a = Identity [0.,-20.]; m = {peak} a; d = Sub a m; e = Exp {exponent}; \
             s = ReduceSum e; l = Log s; y = Sub d l"
        )
    };
    check(&[
        (13, &body("ReduceMax", "d"), "f32[2] -2.0612e-9 -20"),
        (13, &body("ReduceMin", "d"), "f32[2] 0 -20"),
        (13, &body("ReduceMax", "a"), "f32[2] 0 -20"),
    ]);
}

#[test]
fn gradients_are_pytorchs_at_zero_and_far_from_it() {
    let cases = [
        ("Elu x alpha=0.5", "-200 0 200", "0 0.5 1"),
        ("Celu x alpha=0.5", "-200 0 200", "0 1 1"),
        ("Selu x", "-200 0 200", "0 1.7581 1.0507"),
        ("LeakyRelu x alpha=0.25", "-1 0 1", "0.25 0.25 1"),
        ("Sign x", "-1 0 1", "0 0 0"),
        ("ReduceL2 x", "0 0 0", "0 0 0"),
        ("ReduceL2 x", "3 0 -4", "0.6 0 -0.8"),
    ];
    for (op, x, expected) in cases {
        let forward = graph(13, &format!("x: f32[3]; a = {op}; y = ReduceSum a"));
        let backward = opweld_ir::differentiate(&forward, &["x"]).unwrap();
        let inputs = [tensor(&format!("f32[3] {x}")), tensor("f32[1] 1")];
        let found = opweld_ir::interpret(&backward, &inputs.each_ref()).unwrap();
        let [found, expected] =
            [&found[1], &tensor(&format!("f32[3] {expected}"))].map(|t| t.to_vec::<f32>().unwrap());
        let is_close = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4);
        assert!(is_close, "{op} at {x} gave {found:?}");
    }
}
