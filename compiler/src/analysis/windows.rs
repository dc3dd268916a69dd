//! The geometry of a convolution or a pool, whichever its layout.

use itertools::Itertools;
use opweld_ir::{DType, Graph, GraphError, Node, Op, Reduction, Size, Value};

/// The most places whose terms a filter's gradient sums in registers, as a product does those of a k-block.
pub(crate) const BAND_PLACES: i64 = 512;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Convolution,
    Transposed,
    /// Its slides are those of the convolution whose filters these are.
    FilterGradient,
    Pool(Reduction),
}

/// A pool is like a depthwise convolution: it has a group for each channel.
#[derive(Debug, Clone)]
pub(crate) struct Windows {
    pub kind: Kind,
    pub is_channels_last: bool,
    pub dtype: DType,
    pub images: Size,
    pub groups: Size,
    /// These two are of one group.
    pub channels: Size,
    pub outputs: Size,
    /// For each axis that the windows slide along. Those are the last, or the last before the channels.
    pub slides: Vec<Slide>,
}

#[derive(Debug, Clone)]
pub(crate) struct Slide {
    pub taps: Size,
    pub stride: i64,
    pub dilation: i64,
    /// The lengths of the axis in the image and in the result.
    pub input: Size,
    pub output: Size,
    /// What a transposed convolution takes off the axis: before it, and after.
    pub crop: (Size, Size),
}

impl Slide {
    /// The entries from a window's first tap to its last.
    pub fn reach(&self) -> Size {
        (&self.taps - 1) * self.dilation + 1
    }

    /// Whether each window is just the entry in its own place.
    pub fn is_still(&self) -> bool {
        self.taps == 1 && self.stride == 1
    }
}

/// An empty list of strides or dilations has one for every axis.
fn step_at(steps: &[i64], axis: usize) -> i64 {
    steps.get(axis).copied().unwrap_or(1)
}

impl Windows {
    /// `None` for any other op.
    pub fn of(graph: &Graph, node: &Node) -> Option<Self> {
        match node.op.plain() {
            Op::Conv { strides, dilations, groups } => {
                Some(Self::of_convolution(graph, node, [strides, dilations], *groups, &[]))
            }
            Op::ConvTranspose { strides, dilations, groups, crops } => {
                Some(Self::of_convolution(graph, node, [strides, dilations], *groups, crops))
            }
            Op::ConvFilterGradient { window, strides, dilations, groups } => {
                Some(Self::of_filter_gradient(graph, node, window, [strides, dilations], *groups))
            }
            Op::MaxPool { window, strides, dilations } => {
                Some(Self::of_pool(graph, node, Reduction::Max, window, [strides, dilations]))
            }
            Op::AvgPool { window, strides, dilations } => {
                Some(Self::of_pool(graph, node, Reduction::Mean, window, [strides, dilations]))
            }
            _ => None,
        }
    }

    fn of_convolution(
        graph: &Graph,
        node: &Node,
        [strides, dilations]: [&[i64]; 2],
        groups: i64,
        crops: &[(Size, Size)],
    ) -> Self {
        let image = &graph.ty(node.args[0]).shape;
        let filters = &graph.ty(node.args[1]).shape;
        let rank = image.len();
        let is_transposed = matches!(node.op.plain(), Op::ConvTranspose { .. });
        let is_channels_last = matches!(node.op, Op::ChannelsLast(_));
        let (summed, outputs, taps) = match (is_channels_last, is_transposed) {
            (true, _) => (&filters[rank - 2], &filters[rank - 1], &filters[..rank - 2]),
            (false, true) => (&filters[0], &filters[1], &filters[2..]),
            (false, false) => (&filters[1], &filters[0], &filters[2..]),
        };
        let first = if is_channels_last { 1 } else { 2 };
        let slide = |(number, taps): (usize, &Size)| Slide {
            taps: taps.clone(),
            stride: step_at(strides, number),
            dilation: step_at(dilations, number),
            input: image[first + number].clone(),
            output: node.ty.shape[first + number].clone(),
            crop: crops.get(number).cloned().unwrap_or_default(),
        };
        Self {
            kind: if is_transposed { Kind::Transposed } else { Kind::Convolution },
            is_channels_last,
            dtype: node.ty.dtype,
            images: image[0].clone(),
            groups: groups.into(),
            channels: if is_transposed { summed.floor_div(groups) } else { summed.clone() },
            outputs: if is_transposed { outputs.clone() } else { outputs.floor_div(groups) },
            slides: taps.iter().enumerate().map(slide).collect(),
        }
    }

    fn of_filter_gradient(
        graph: &Graph,
        node: &Node,
        window: &[Size],
        [strides, dilations]: [&[i64]; 2],
        groups: i64,
    ) -> Self {
        let [image, dy] = [0, 1].map(|position| &graph.ty(node.args[position]).shape);
        let is_channels_last = matches!(node.op, Op::ChannelsLast(_));
        let (first, channels) = if is_channels_last { (1, image.len() - 1) } else { (2, 1) };
        let slide = |(number, taps): (usize, &Size)| Slide {
            taps: taps.clone(),
            stride: step_at(strides, number),
            dilation: step_at(dilations, number),
            input: image[first + number].clone(),
            output: dy[first + number].clone(),
            crop: Default::default(),
        };
        Self {
            kind: Kind::FilterGradient,
            is_channels_last,
            dtype: node.ty.dtype,
            images: image[0].clone(),
            groups: groups.into(),
            channels: image[channels].floor_div(groups),
            outputs: dy[channels].floor_div(groups),
            slides: window.iter().enumerate().map(slide).collect(),
        }
    }

    /// A pool has its channels last if its windows are still along the last axis.
    fn of_pool(
        graph: &Graph,
        node: &Node,
        kind: Reduction,
        window: &[Size],
        [strides, dilations]: [&[i64]; 2],
    ) -> Self {
        let image = &graph.ty(node.args[0]).shape;
        let first = image.len() - window.len();
        let slide = |(number, taps): (usize, &Size)| Slide {
            taps: taps.clone(),
            stride: step_at(strides, number),
            dilation: step_at(dilations, number),
            input: image[first + number].clone(),
            output: node.ty.shape[first + number].clone(),
            crop: Default::default(),
        };
        let mut slides =
            window.iter().enumerate().map(slide).skip_while(Slide::is_still).collect_vec();
        let mut leading = image[..image.len() - slides.len()].to_vec();
        let channels_last = slides.pop_if(|last| last.is_still());
        let is_channels_last = channels_last.is_some();
        let groups = match channels_last {
            Some(axis) => axis.input,
            None if leading.len() > 1 => leading.remove(1),
            None => 1.into(),
        };
        Self {
            kind: Kind::Pool(kind),
            is_channels_last,
            dtype: node.ty.dtype,
            images: Size::product(&leading),
            groups,
            channels: 1.into(),
            outputs: 1.into(),
            slides,
        }
    }

    /// Whether each channel of the result is made from the same channel of the image alone.
    pub fn is_depthwise(&self) -> bool {
        matches!(self.kind, Kind::Pool(_))
            || self.groups != 1 && self.channels == 1 && self.outputs == 1
    }

    /// What combines the terms of a window.
    pub fn reduction(&self) -> Reduction {
        if let Kind::Pool(kind) = self.kind { kind } else { Reduction::Sum }
    }

    /// The first axis that the windows slide along, in an image of this rank.
    pub fn first_axis(&self, rank: usize) -> usize {
        rank - self.slides.len() - usize::from(self.is_channels_last)
    }

    /// A view of the windows of `image`, with an axis of taps for each slide after all others.
    pub fn view(&self, graph: &mut Graph, image: Value) -> Result<Value, GraphError> {
        let first = self.first_axis(graph.ty(image).rank());
        let mut entries = image;
        for (axis, Slide { taps, stride, dilation, .. }) in (first..).zip(self.slides.clone()) {
            entries = graph.add(Op::Window { axis, len: taps, stride, dilation }, &[entries])?;
        }
        Ok(entries)
    }

    /// The entries of a window in one channel.
    pub fn taps(&self) -> Size {
        Size::product(self.slides.iter().map(|slide| &slide.taps))
    }

    /// The places of one image, and of its result.
    pub fn inputs_per_image(&self) -> Size {
        Size::product(self.slides.iter().map(|slide| &slide.input))
    }

    pub fn outputs_per_image(&self) -> Size {
        Size::product(self.slides.iter().map(|slide| &slide.output))
    }

    /// How many windows one image has. Those of a transposed convolution lie in its result.
    pub fn windows_per_image(&self) -> Size {
        if self.kind == Kind::Transposed {
            self.inputs_per_image()
        } else {
            self.outputs_per_image()
        }
    }

    /// The entries of all the filters.
    pub fn weights(&self) -> Size {
        self.taps() * &self.groups * &self.channels * &self.outputs
    }

    /// All the terms of all the sums.
    pub fn terms(&self) -> Size {
        self.weights() * self.windows_per_image() * &self.images
    }
}
