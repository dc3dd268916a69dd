//! Evaluates any value of a kernel's body at any index, a vector at a time.

use itertools::Itertools;
use opweld_ir::kernel::{Comparison, Pointer, Scalar, Val, Variable};
use opweld_ir::{Binary, DType, Graph, Node, Op, PadMode, Reduction, Size, Type, Unary, Value};
use opweld_runtime::plan::CALL_NUMBER;
use rustc_hash::FxHashMap;

use super::emitter::Emitter;
use super::index::{Spread, broadcast, flatten};
use super::passes::Ahead;
use super::{checks, scalar, strided};

/// What a gather counts for in a rehearsal, where a strided load counts for one.
const GATHER_PENALTY: u32 = 4;

/// One place in a loop body. What it has evaluated once, it reuses.
#[derive(Clone)]
pub(crate) struct Point<'e, 'b> {
    pub cx: &'e Emitter<'b>,
    /// The lanes whose indices are in range, if not all are.
    mask: Option<Val<'b>>,
    /// Whether that may be no lane at all.
    may_be_empty: bool,
    /// Whether loads only ask for their lines, and give zero.
    prefetching: bool,
    /// Whether a load of a large operand also asks for what follows it.
    reads_ahead: bool,
    /// What the skeleton computed itself.
    given: FxHashMap<Value, Val<'b>>,
    known: FxHashMap<(Value, Vec<Size>), Val<'b>>,
    /// What the skeleton has laid out in memory, each from an offset on.
    arrays: Vec<(Value, Pointer<'b>, Size)>,
}

impl<'b> Emitter<'b> {
    /// `tail` masks off the lanes past the end of a loop, and leaves at least one.
    pub fn point(&self, tail: Option<Val<'b>>) -> Point<'_, 'b> {
        Point {
            cx: self,
            mask: tail,
            may_be_empty: false,
            prefetching: false,
            reads_ahead: false,
            given: FxHashMap::default(),
            known: FxHashMap::default(),
            arrays: Vec::new(),
        }
    }

    /// The index into its operand of a view's element.
    pub fn through_view(&self, view: &Node, mut index: Vec<Size>) -> Vec<Size> {
        match &view.op {
            Op::Transpose { perm } => {
                return perm.iter().zip(index).sorted().map(|(_, position)| position).collect();
            }
            Op::Slice { axis, start, step, .. } => index[*axis] = &index[*axis] * *step + start,
            Op::Window { axis, stride, dilation, .. } => {
                let entry = index.remove(index.len() - 1);
                index[*axis] = &index[*axis] * *stride + entry * *dilation;
            }
            _ => return self.reshape(&index, &view.ty.shape, &self.body.ty(view.args[0]).shape),
        }
        index
    }
}

/// Whether `value` is minus a magnitude, or what entries are short of the greatest of them.
fn is_never_positive(body: &Graph, value: Value) -> bool {
    let Node { op, args, .. } = body.node(value);
    match (op, args.last().map(|&arg| body.node(arg))) {
        (Op::Unary(Unary::Neg), Some(magnitude)) => magnitude.op == Unary::Abs.into(),
        (Op::Binary(Binary::Sub), Some(peak)) => {
            matches!(peak.op, Op::Reduce { kind: Reduction::Max, keep: true, .. })
                && peak.args[0] == args[0]
        }
        _ => false,
    }
}

impl<'e, 'b> Point<'e, 'b> {
    /// Supplies a sum or a product, which fusion lets a kernel want only at its own index.
    pub fn give(&mut self, value: Value, result: Val<'b>) {
        self.given.insert(value, result);
    }

    /// Supplies the elements of `value` at one offset. At any other it is still computed.
    pub fn give_at(&mut self, value: Value, offset: &Size, result: Val<'b>) {
        self.known
            .insert((value, self.cx.unflatten(offset, &self.cx.body.ty(value).shape)), result);
    }

    /// Supplies the elements of `value` that will be wanted, as they are held in registers.
    pub fn give_array(&mut self, value: Value, array: Pointer<'b>, first: Size) {
        self.arrays.push((value, array, first));
    }

    /// From here on, loads and stores become prefetches. The arithmetic between them is dead code.
    pub fn prefetching(self) -> Self {
        Self { prefetching: true, ..self }
    }

    /// The processor's own prefetcher does less well, and ignores masked loads.
    pub fn reading_ahead(self) -> Self {
        Self { reads_ahead: true, ..self }
    }

    /// The elements of `value` at this row-major offset.
    pub fn at_offset(&mut self, value: Value, offset: &Size) -> Val<'b> {
        self.at(value, self.cx.unflatten(offset, &self.cx.body.ty(value).shape))
    }

    /// The elements of `value` that broadcasting puts at `index`.
    pub fn broadcast_at(&mut self, value: Value, index: &[Size]) -> Val<'b> {
        self.at(value, broadcast(index, &self.cx.body.ty(value).shape))
    }

    /// The result at `position`, as it is stored.
    pub fn encoded(&mut self, position: usize, offset: &Size) -> Val<'b> {
        let body = self.cx.body;
        let mut value = body.outputs()[position].1;
        let dtype = body.ty(value).dtype;
        // Encoding rounds, so a last cast to a half float need not.
        if let Node { op: Op::Cast { .. }, args, .. } = body.node(value)
            && body.ty(args[0]).dtype == dtype.widened()
        {
            value = args[0];
        }
        scalar::encode(self.at_offset(value, offset), dtype)
    }

    /// Computes the result at `position`, and stores it at an offset that is consecutive across the lanes.
    pub fn store(&mut self, position: usize, offset: &Size) {
        let cx = self.cx;
        let stored = self.encoded(position, offset);
        match cx.spread(offset) {
            Spread::Consecutive(first) if self.prefetching => {
                cx.result(position).at(first).prefetch()
            }
            Spread::Consecutive(first) => {
                cx.result(position).at(first).store_masked(stored.splat(cx.lanes), self.mask)
            }
            _ if self.prefetching => {}
            only => cx
                .result(position)
                .at(cx.lanes_of(only))
                .store_masked(stored.lane(0), self.is_wanted()),
        }
    }

    pub fn store_all(&mut self, offset: &Size) {
        for position in self.cx.epilogue_results() {
            self.store(position, offset);
        }
    }

    /// A scalar if the value is the same in all lanes.
    pub fn at(&mut self, value: Value, index: Vec<Size>) -> Val<'b> {
        let key = (value, index);
        if let Some(&result) = self.given.get(&value).or(self.known.get(&key)) {
            return result;
        }
        let result = self.evaluate(value, key.1.clone());
        self.known.insert(key, result);
        result
    }

    fn evaluate(&mut self, value: Value, index: Vec<Size>) -> Val<'b> {
        let cx = self.cx;
        let body = self.cx.body;
        let node @ Node { op, args, ty, .. } = body.node(value);
        let array = self.arrays.iter().find(|(given, ..)| *given == value);
        match op {
            _ if ty.count() == 0 => self.zero(ty.dtype),
            _ if let Some((_, array, first)) = array => {
                self.read(*array, cx.spread(&(flatten(&index, &ty.shape) - first)))
            }
            Op::Input(position) => self.load(*position, &flatten(&index, &ty.shape), ty),
            Op::Constant(tensor) => scalar::constant(cx.b, tensor),
            Op::Size { of } => cx.size(of),
            Op::CallNumber => cx.size(&Size::symbol(CALL_NUMBER)),
            Op::Iota { .. } => cx.lanes_of(cx.spread(&index[0])),
            Op::Reshape { .. } | Op::Transpose { .. } | Op::Slice { .. } | Op::Window { .. } => {
                self.at(args[0], cx.through_view(node, index))
            }
            Op::Dequantize { .. } => self.dequantize(node, index),
            Op::Concat { axis } => self.concat(args, *axis, index),
            Op::Gather { axis } => self.gather(value, *axis, index),
            Op::Resize { axis } => self.resize(node, *axis, index),
            Op::Pad { pads, mode: PadMode::Constant } => self.constant_pad(args, pads, index),
            Op::Pad { pads, mode } => self.copying_pad(args[0], pads, *mode, index),
            Op::Unpad { pads, mode } => self.unpad(value, pads, *mode, index),
            Op::Unwindow { axis, stride, dilation, .. } => {
                self.unwindow(args[0], *axis, (*stride, *dilation), index)
            }
            _ => {
                let operands = args.iter().map(|&arg| self.broadcast_at(arg, &index)).collect_vec();
                if checks::may_divide_by_zero(body, node) {
                    self.fail_where(operands[1].eq(0), value, None);
                }
                self.elementwise(node, &operands)
            }
        }
    }

    fn elementwise(&self, node: &Node, operands: &[Val<'b>]) -> Val<'b> {
        let body = self.cx.body;
        let x = operands[0];
        let dtype = body.ty(node.args[0]).dtype;
        if let (Op::Binary(op), Op::Constant(constant)) =
            (&node.op, &body.node(node.args[node.args.len() - 1]).op)
            && let Some(shortcut) = match op {
                Binary::Pow => scalar::constant_power(x, constant),
                _ if dtype.is_float() => scalar::bounded(*op, x, constant.to_f64()[0]),
                _ => None,
            }
        {
            return shortcut;
        }
        match node.op {
            Op::Broadcast { .. } => x,
            Op::Unary(Unary::Exp) if dtype.is_float() && is_never_positive(body, node.args[0]) => {
                scalar::round(x.exp_of_nonpositive(), dtype)
            }
            Op::Unary(op) => scalar::unary(op, x, dtype),
            Op::Binary(op) => scalar::binary(op, x, operands[1], dtype),
            Op::Select => x.select(operands[1], operands[2]),
            Op::Cast { to } => scalar::cast(x, dtype, to),
            Op::Bitcast { to } => {
                scalar::decode(scalar::encode(x, dtype).bits(scalar::stored_as(to)), to)
            }
            _ => unreachable!("the skeleton gives the result of {}", node.op.name()),
        }
    }

    pub fn zero(&self, dtype: DType) -> Val<'b> {
        self.cx.b.integer(scalar::held_as(dtype), 0)
    }

    fn load(&self, position: usize, offset: &Size, ty: &Type) -> Val<'b> {
        let cx = self.cx;
        let from = self.cx.operand(position);
        if !cx.b.is_for_gpu()
            && !self.prefetching
            && let Some(index) = cx.as_repeating(offset)
        {
            cx.penalty.update(|penalty| penalty + 1);
            return scalar::decode(strided::load_repeating(cx, from, index, self.mask), ty.dtype);
        }
        let spread = self.cx.spread(offset);
        let is_large =
            || 2.0 * ty.count().expected() >= cx.body.ty(cx.body.outputs()[0].1).count().expected();
        match spread {
            Spread::Consecutive(first) if self.prefetching => from.at(first).prefetch(),
            Spread::Consecutive(first) if self.reads_ahead && is_large() => {
                cx.fetch_ahead(&[position], first + Ahead::NEAR)
            }
            _ => {}
        }
        if self.prefetching {
            self.zero(ty.dtype)
        } else {
            scalar::decode(self.read(from, spread), ty.dtype)
        }
    }

    fn read(&self, from: Pointer<'b>, offset: Spread<'b>) -> Val<'b> {
        let cx = self.cx;
        match offset {
            Spread::Uniform(offset) if cx.b.is_for_gpu() => {
                from.at(offset).load_masked(1, self.is_wanted())
            }
            Spread::Uniform(offset) => from
                .at(self.is_wanted().map_or(offset, |is_wanted| is_wanted.select(offset, 0)))
                .load(1),
            // A load that is masked off still takes hundreds of cycles if its page is absent, as
            // those before a padded image may be.
            Spread::Consecutive(first)
                if let Some(is_wanted) = self.mask.filter(|mask| mask.lanes() == 1)
                    && !cx.b.is_for_gpu() =>
            {
                from.at(is_wanted.select(first, 0)).load_masked(cx.lanes, self.mask)
            }
            Spread::Consecutive(first) => from.at(first).load_masked(cx.lanes, self.mask),
            Spread::Strided(first, step) => {
                cx.penalty.update(|penalty| penalty + 1);
                strided::load(from.at(first), step, cx.lanes, self.mask)
            }
            Spread::Scattered(offsets) => {
                cx.penalty.update(|penalty| penalty + GATHER_PENALTY);
                from.at(offsets).load_masked(cx.lanes, self.mask)
            }
        }
    }

    /// Whether any lane is in range, unless that is certain.
    fn is_wanted(&self) -> Option<Val<'b>> {
        self.mask.filter(|_| self.may_be_empty).map(Val::any)
    }

    pub fn is_masked(&self) -> bool {
        self.mask.is_some()
    }

    /// The same place, with only the lanes where `condition` holds.
    pub fn only_where(&self, condition: Val<'b>) -> Self {
        match condition.as_integer() {
            Some(1) => self.clone(),
            _ => Self {
                mask: Some(self.mask.map_or(condition, |mask| mask & condition)),
                may_be_empty: true,
                ..self.clone()
            },
        }
    }

    fn is_within(&self, position: &Size, size: &Size) -> Val<'b> {
        if self.cx.lies_below(position, size) {
            self.cx.b.integer(Scalar::Bool, 1)
        } else {
            self.cx.is_between(self.cx.spread(position), (self.cx.b.index(0), self.cx.size(size)))
        }
    }

    fn concat(&self, parts: &[Value], axis: usize, index: Vec<Size>) -> Val<'b> {
        let result =
            self.cx.b.variable(self.zero(self.cx.body.ty(parts[0]).dtype).splat(self.cx.lanes));
        self.find_parts(parts, axis, index, result);
        result.get()
    }

    /// A binary search for the parts that some lane is in.
    fn find_parts(&self, parts: &[Value], axis: usize, mut index: Vec<Size>, result: Variable<'b>) {
        let cx = self.cx;
        let size_of = |part: &Value| &self.cx.body.ty(*part).shape[axis];
        if let [part] = parts {
            let inside = self.is_within(&index[axis], size_of(part));
            return result
                .set(inside.select(self.only_where(inside).at(*part, index), result.get()));
        }
        let (front, back) = parts.split_at(parts.len() / 2);
        let border = front.iter().fold(Size::default(), |border, part| border + size_of(part));
        let (any_before, any_after) = match (cx.spread(&index[axis]), cx.size(&border)) {
            (Spread::Consecutive(first), border) => {
                (first.lt(border), (first + cx.lanes as i64).gt(border))
            }
            (spread, border) => {
                (cx.lanes_of(spread).lt(border).any(), cx.lanes_of(spread).ge(border).any())
            }
        };
        cx.b.when(any_before, || self.find_parts(front, axis, index.clone(), result));
        index[axis] = &index[axis] - border;
        cx.b.when(any_after, || self.find_parts(back, axis, index, result));
    }

    fn gather(&mut self, gather: Value, axis: usize, mut index: Vec<Size>) -> Val<'b> {
        let cx = self.cx;
        let args = &self.cx.body.node(gather).args;
        let indices = cx.body.ty(args[1]);
        let size = &cx.body.ty(args[0]).shape[axis];
        let chosen = self.at(args[1], index.drain(axis..axis + indices.rank()).collect());
        let chosen = self.checked(gather, chosen, size).max(0);
        index.insert(axis, cx.name(Spread::of(chosen), size));
        self.only_where(cx.size(size).gt(0)).at(args[0], index)
    }

    /// The entry of `size` that an index of a gather or scatter means. One that is out of range is
    /// reported, and gives -1.
    pub fn checked(&self, user: Value, index: Val<'b>, size: &Size) -> Val<'b> {
        let cx = self.cx;
        let dtype = self.cx.body.ty(self.cx.body.node(user).args[1]).dtype;
        let index = scalar::cast(index, dtype, DType::I64);
        let mut entry = index;
        if dtype.is_signed_integer() {
            entry = entry.lt(0).select(entry + cx.size(size), entry);
        }
        let valid = entry.compare(Comparison::LtUnsigned, cx.size(size));
        self.fail_where(!valid, user, Some([index, cx.size(size)]));
        valid.select(entry, -1)
    }

    /// Fails the call in the name of `op`, if `is_bad` holds in a lane that is wanted.
    fn fail_where(&self, is_bad: Val<'b>, op: Value, index: Option<[Val<'b>; 2]>) {
        if !self.prefetching {
            self.cx.report(self.mask.map_or(is_bad, |mask| mask & is_bad), op, index);
        }
    }
}
