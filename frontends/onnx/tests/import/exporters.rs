//! Models as exporters and converters really write them.

use itertools::Itertools;
use opweld_ir::Graph;
use opweld_onnx::{Model, Options, from_bytes};
use prost::Message;

use crate::notation::{assert_gives, counting, graph, import, model, tensor};
use crate::proto;

fn names(graph: &Graph) -> String {
    graph.values().map(|value| graph.node(value).name.to_string()).dedup().join(" ")
}

#[test]
fn nodes_may_come_in_any_order() {
    let program = "x: f32[2]; d = Abs x; c = Sub b a; b = Neg a; a = Relu x; y = Add c d";
    let graph = graph(18, program);
    assert_gives(&graph, &[&tensor("f32[2] -1 3")], "f32[2] 1 -3", program);
    assert_eq!(names(&graph), "x Abs_d Relu_a Neg_b Sub_c Add_y");
}

#[test]
fn a_long_chain_may_come_backwards() {
    let chain = (0..20_000).rev().map(|link| format!("x{} = Identity x{link}", link + 1)).join(";");
    let graph = graph(18, &format!("x0: f32[1]; {chain}; y = Neg x20000"));
    assert_gives(&graph, &[&tensor("f32[1] 2")], "f32[1] -2", "backwards");
}

#[test]
fn axes_that_share_a_placeholder_need_not_be_equal() {
    for placeholder in ["?", "None", "-1", "*", "unk", "Dynamic", "...", " "] {
        let mut model = model(18, "x: f32[a,b]; y = Transpose x");
        let input = &mut model.graph.as_mut().unwrap().input[0];
        for axis in &mut input.ty.tensor_type.as_mut().unwrap().shape.as_mut().unwrap().dim {
            axis.dim_param = placeholder.into();
        }
        let import = |options| from_bytes(model.encode_to_vec(), &options).unwrap();
        let graph = import(Options::default());
        assert_gives(&graph, &[&counting(&[1, 2])], "f32[2,1] 0 1", placeholder);

        let fixed = import(Options::default().size(placeholder, 4).size("x_1", 5));
        assert_eq!(fixed.ty(fixed.inputs()[0]).to_string(), "f32[4, 5]");
    }
}

#[test]
fn blank_attributes_count_as_left_out() {
    let cases = [
        (18, "MaxPool x kernel_shape=[2] auto_pad=''", "f32[1,2,2] 1 2 4 5"),
        (18, "MaxPool x kernel_shape=[2] pads=[] strides=[] dilations=[]", "f32[1,2,2] 1 2 4 5"),
        (
            18,
            "MaxPool x kernel_shape=[2] auto_pad='SAME_UPPER' pads=[1,1]",
            "f32[1,2,3] 1 2 2 4 5 5",
        ),
        (18, "Conv x x auto_pad='' kernel_shape=[]", "f32[1,1,1] 55"),
        (18, "Pad x [0,0,1,0,-1,0] mode=''", "f32[1,1,4] 0 0 1 2"),
        (18, "Transpose x perm=[]", "f32[3,2,1] 0 3 1 4 2 5"),
        (11, "Squeeze x axes=[]", "f32[2,3] 0 1 2 3 4 5"),
        (9, "Slice x starts=[0,1] ends=[1,2] axes=[]", "f32[1,1,3] 3 4 5"),
    ];
    for (opset, call, expected) in cases {
        let graph = graph(opset, &format!("x: f32[1,2,3]; y = {call}"));
        assert_gives(&graph, &[&counting(&[1, 2, 3])], expected, call);
    }
}

/// The program, with an initializer of two i64 for `w`.
fn with_default(program: &str, values: &[[i64; 2]]) -> Model {
    let mut model = model(18, program);
    for value in values {
        model.graph.as_mut().unwrap().initializer.push(proto::Tensor {
            name: "w".into(),
            dims: vec![2],
            data_type: 7,
            int64_data: value.to_vec(),
            ..Default::default()
        });
    }
    Model::from_bytes(model.encode_to_vec()).unwrap()
}

#[test]
fn an_initializer_is_overridden_only_by_name() {
    let model = with_default("w: i64[n]; x: i64[1]; y = Sub x w", &[[1, 2]]);
    assert_eq!([model.inputs(), model.optional_inputs()], [["x"], ["w"]]);
    let x = tensor("i64[1] 10");
    let w = tensor("i64[3] 3 4 5");
    assert_gives(&model.import(&Options::default()).unwrap(), &[&x], "i64[2] 9 8", "folded");
    for options in [Options::default().input("w"), Options::default().value("w", w.clone())] {
        assert_gives(&model.import(&options).unwrap(), &[&x, &w], "i64[3] 7 6 5", "named");
    }
    assert_eq!(
        model.import(&Options::default().input("v")).unwrap_err().to_string(),
        "tensor `v`: the model has no such input"
    );
}

#[test]
fn an_override_may_decide_a_shape() {
    let model = with_default("x: f32[2]; w: i64[2]; y = Reshape x w", &[[1, 2]]);
    let graph = model.import(&Options::default().value("w", tensor("i64[2] 2 1"))).unwrap();
    assert_gives(&graph, &[&counting(&[2])], "f32[2,1] 0 1", "bound");
}

#[test]
fn the_last_initializer_of_a_name_counts() {
    let graph = with_default("y = Neg w", &[[1, 2], [3, 4]]).import(&Options::default()).unwrap();
    assert_gives(&graph, &[], "i64[2] -3 -4", "twice");
}

#[test]
fn a_cycle_is_refused() {
    for (program, nodes) in
        [("a = Add x b; b = Neg a; y = Abs b", "Add_a, Neg_b"), ("y = Add x y", "Add_y")]
    {
        let error = import(18, &format!("x: f32[2]; {program}"), &Options::default()).unwrap_err();
        let expected =
            format!("not a valid ONNX model: the nodes [{nodes}] form a cycle; export it again");
        assert_eq!(error.to_string(), expected);
    }
}
