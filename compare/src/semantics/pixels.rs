//! Which tensors of a step have their channels before their pixels or frames, as a convolution's have.

use probe_core::dump::Side;
use probe_core::format::stated::Axis;
use probe_core::pixels::FEWEST_DIMENSIONS;
use probe_core::value::{Layout, Shape};
use rustc_hash::FxHashSet;

use super::graph::Graph;
use super::roles::Role;

/// The shapes that a step's convolutions and products take and give, without their first axis.
#[derive(Default)]
pub(super) struct KnownShapes {
    of_convolutions: FxHashSet<Shape>,
    of_products: FxHashSet<Shape>,
}

impl KnownShapes {
    pub fn of(graph: &Graph) -> Self {
        let shapes_of = |role: Role| {
            let ops = (0..graph.ops.len()).filter(|&op| graph.ops[op].role == role);
            let layouts = ops.flat_map(|op| [Side::Inputs, Side::Outputs].map(|side| graph.main_layout(op, side)));
            let layouts = layouts.flatten().filter(|layout| layout.shape.len() >= FEWEST_DIMENSIONS);
            layouts.map(|layout| Shape::from_slice(&layout.shape[1..])).collect::<FxHashSet<_>>()
        };
        let of_convolutions = shapes_of(Role::Convolution);
        if of_convolutions.is_empty() {
            return Self::default();
        }
        Self { of_convolutions, of_products: shapes_of(Role::Product) }
    }

    /// A concatenation keeps a convolution's pixels, and a pooling keeps its channels.
    fn has_one_like(&self, shape: &[usize]) -> bool {
        let is_alike = |known: &Shape| {
            let has_same_channels = shape.len() >= FEWEST_DIMENSIONS && known[0] == shape[0];
            known.len() == shape.len() && (known[1..] == shape[1..] || has_same_channels)
        };
        !self.of_products.contains(shape) && self.of_convolutions.iter().any(is_alike)
    }
}

impl Graph {
    /// Of the first float tensor on one side of an op.
    pub fn main_layout(&self, op: usize, side: Side) -> Option<&Layout> {
        let mut layouts = self.ops[op].nodes(side).filter_map(|node| Some(&self.tensor(node)?.layout));
        layouts.find(|layout| layout.dtype.is_float())
    }

    /// Whether a row of this value is the channels of one pixel or frame, which lie along its second axis.
    pub fn has_channels_first(&self, node: usize) -> bool {
        let Some(Layout { shape, dtype, .. }) = self.tensor(node).map(|tensor| &tensor.layout) else { return false };
        if shape.len() < FEWEST_DIMENSIONS || !dtype.is_float() || self.nodes[node].kind.is_of_parameters() {
            return false;
        }
        if let Some(axes) = self.stated_axes(node) {
            return axes[1] == Axis::Channel;
        }
        let known = self.known_shapes();
        match self.ops[self.nodes[node].op].role {
            Role::Product => false,
            Role::Convolution if known.of_convolutions.contains(&shape[1..]) => true,
            _ => known.has_one_like(&shape[1..]) && self.token_axis(node).is_none(),
        }
    }

    /// The shape in which a value has its channels first. A model's input may get that only on its way to a convolution.
    pub fn as_a_picture(&self, node: usize) -> Option<Shape> {
        let layout = &self.tensor(node)?.layout;
        match self.has_channels_first(node) {
            true => Some(layout.shape.clone()),
            false if self.maker_of(node).is_none() => {
                // Only axes of length one may have come or gone, or the elements would stand in another order.
                let squeezed =
                    |layout: &Layout| layout.shape.iter().copied().filter(|&size| size != 1).collect::<Shape>();
                self.as_convolved(layout).filter(|taken| squeezed(taken) == squeezed(layout)).map(|it| it.shape.clone())
            }
            false => None,
        }
    }

    /// The input of the step's first product, if that is a convolution of these numbers. They are then a picture or a sound.
    pub(super) fn as_convolved(&self, layout: &Layout) -> Option<&Layout> {
        let first = (0..self.ops.len()).find(|&op| self.ops[op].role.multiplies_matrices());
        let taken = self.main_layout(first.filter(|&op| self.ops[op].role == Role::Convolution)?, Side::Inputs)?;
        let is_picture = layout.dtype.is_float() && taken.shape.len() >= FEWEST_DIMENSIONS;
        (is_picture && taken.elements() == layout.elements()).then_some(taken)
    }
}
