//! Convolutions that give their results with the channels last.

use itertools::{Itertools, chain};
use opweld_ir::Binary::Add;
use opweld_ir::{Node, Op, Size, Value};

use super::order::is_held_last;
use super::windows::Slides;
use super::{Mover, Result, Twin};
use crate::cost::convolution::Geometry;

impl Mover<'_> {
    /// Like the named op, it works on half floats in f32, and rounds once.
    pub(super) fn convolution(&mut self, node: &Node, args: &[Value]) -> Result {
        let Op::Conv { ref strides, ref dilations, groups } = node.op else {
            unreachable!("{} is not a convolution", node.op.name())
        };
        let (rank, filters) = (node.ty.rank(), self.shape(args[1]));
        let geometry = Geometry::of(node, &filters, self.machine);
        let is_last = self.twins.contains_key(&args[0]) || is_held_last(self.graph, args[0]);
        let is_in_place = !is_last && geometry.is_best_read_in_place();
        let (x, first) = match is_in_place {
            true => (args[0], 2),
            false => (self.channels_last(args[0], rank)?, 1),
        };
        let wide = Op::Cast { to: node.ty.dtype.widened() };
        let x = self.graph.add(wide.clone(), &[x])?;
        let weights = self.graph.add(wide.clone(), &[args[1]])?;
        let slides = Slides::new(first..rank, &filters[2..], strides, dilations);

        let Twin { mut value, groups } = if geometry.is_depthwise() {
            Twin { value: self.depthwise(x, weights, &slides)?, groups: 1 }
        } else {
            let places = [&node.ty.shape[..1], &node.ty.shape[2..]].concat();
            let windows = self.windows_or_places(x, &slides)?;
            self.product(windows, weights, places, groups, is_in_place)?
        };
        if let Some(&bias) = args.get(2) {
            let (bias, len) = (self.graph.add(wide, &[bias])?, self.graph.ty(bias).count());
            let bias = self.reshape(bias, chain([len], vec![1.into(); rank - 2]).collect())?;
            let bias = self.grouped(bias, rank, groups)?;

            value = self.graph.add(Add, &[value, bias])?;
        }
        let value = self.graph.add(Op::Cast { to: node.ty.dtype }, &[value])?;
        self.channels_first(Twin { value, groups })
    }

    /// For each group, a matrix with a row for each window, times the filters. A row has its entries
    /// in the order that memory has them. `places` is the batch and the windows' positions.
    fn product(
        &mut self,
        windows: Value,
        weights: Value,
        places: Vec<Size>,
        groups: i64,
        is_in_place: bool,
    ) -> Result<Twin> {
        let filters = self.shape(weights);
        let (rank, depth) = (filters.len(), Size::product(&filters[1..]));
        let outputs = filters[0].floor_div(groups);
        let groups_axis = if is_in_place { 1 } else { rank - 1 };

        let mut shape = self.shape(windows);
        shape.splice(groups_axis..=groups_axis, [groups.into(), filters[1].clone()]);
        let windows = self.reshape(windows, shape)?;
        let taps = rank + 1..2 * rank - 1;
        let (perm, entries) = match is_in_place {
            true => (chain!([1, 0], 3..=rank, [2], taps).collect_vec(), (2..=rank).collect_vec()),
            false => (
                chain!([rank - 1], 0..rank - 1, taps, [rank]).collect(),
                chain(3..=rank, [2]).collect(),
            ),
        };
        let rows = self.transpose(windows, perm)?;
        let rows =
            self.reshape(rows, vec![groups.into(), Size::product(&places), depth.clone()])?;

        let weights =
            self.reshape(weights, [&[groups.into(), outputs.clone()], &filters[1..]].concat())?;
        let columns = self.transpose(weights, chain!([0], entries, [1]))?;
        let columns = self.reshape(columns, vec![groups.into(), depth, outputs.clone()])?;

        let product = self.graph.add(Op::Matmul, &[rows, columns])?;
        let shape = chain!((groups > 1).then(|| groups.into()), places, [outputs]).collect();
        Ok(Twin { value: self.reshape(product, shape)?, groups })
    }
}
