//! Reads a recorded tensor by the addresses that its elements had in the engine's memory.

use probe_core::dtype::Dtype;
use probe_core::dump::{Bytes, Rank};
use probe_core::value::{Layout, Tensor};

use crate::Result;

/// Some bytes, and where they lay.
#[derive(Clone, Debug, PartialEq)]
pub struct Cell {
    pub device: probe_core::value::Name,
    /// 0 if unknown.
    pub address: u64,
    pub bytes: Vec<u8>,
}

/// Whether a tensor holds a cell's bytes at the cell's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holding {
    /// It does not reach that address.
    Apart,
    Yes,
    /// Its summary allows it.
    Maybe,
    No,
}

pub fn address_of(layout: &Layout, position: usize) -> u64 {
    let steps = layout.coordinates(position).into_iter().zip(&layout.strides);
    let element =
        steps.fold(layout.offset, |sum, (index, &stride)| sum.wrapping_add((index as u64).wrapping_mul(stride as u64)));
    if layout.storage == 0 { 0 } else { layout.storage.wrapping_add(element.wrapping_mul(layout.dtype.size() as u64)) }
}

/// The row-major position of the element at an address, and the byte within it.
pub fn locate(layout: &Layout, address: u64) -> Option<(usize, usize)> {
    let size = layout.dtype.size() as u64;
    let distance = address.checked_sub(layout.storage).filter(|_| layout.storage != 0 && layout.elements() > 0)?;
    let mut rest = (distance / size).checked_sub(layout.offset)?;
    let mut axes: Vec<usize> =
        (0..layout.shape.len()).filter(|&axis| layout.strides[axis] > 0 && layout.shape[axis] > 1).collect();
    axes.sort_by_key(|&axis| std::cmp::Reverse(layout.strides[axis]));
    let mut position = 0;
    for axis in axes {
        let index = (rest / layout.strides[axis] as u64).min(layout.shape[axis] as u64 - 1);
        rest -= index * layout.strides[axis] as u64;
        position += index as usize * layout.shape[axis + 1..].iter().product::<usize>();
    }
    (rest == 0).then_some((position, (distance % size) as usize))
}

/// The bytes of a number in a type, if the type holds it exactly.
pub fn encode(dtype: &Dtype, value: f64) -> Option<Vec<u8>> {
    let bytes = match dtype {
        Dtype::F64 => value.to_le_bytes().to_vec(),
        Dtype::F32 => (value as f32).to_le_bytes().to_vec(),
        Dtype::Bf16 => half::bf16::from_f64(value).to_le_bytes().to_vec(),
        Dtype::F16 => half::f16::from_f64(value).to_le_bytes().to_vec(),
        _ if dtype.is_integer() => (value as i128).to_le_bytes()[..dtype.size()].to_vec(),
        _ => return None,
    };
    (dtype.float_at(&bytes, 0) == value).then_some(bytes)
}

/// What is known of a tensor's elements.
pub enum Contents<'a> {
    Elements(Bytes<'a>),
    /// A summary whose minimum is its maximum says it all.
    Constant(Vec<u8>),
    Unknown,
}

impl<'a> Contents<'a> {
    pub fn of(rank: &'a Rank, tensor: &Tensor) -> Result<Self> {
        let constant = tensor.stats.filter(|stats| stats.min == stats.max && stats.non_finite() + stats.lowest == 0);
        Ok(match rank.elements(tensor)? {
            Some(bytes) => Self::Elements(bytes),
            None => {
                constant.and_then(|stats| encode(&tensor.layout.dtype, stats.min)).map_or(Self::Unknown, Self::Constant)
            }
        })
    }

    pub fn element(&self, layout: &Layout, position: usize) -> Option<&[u8]> {
        match self {
            Self::Elements(bytes) => bytes.get(position * layout.dtype.size()..(position + 1) * layout.dtype.size()),
            Self::Constant(element) => Some(element),
            Self::Unknown => None,
        }
    }
}

impl Cell {
    /// The elements from a position on, which must lie side by side in memory to have an address.
    pub fn at(layout: &Layout, position: usize, bytes: Vec<u8>) -> Self {
        let (address, count) = (address_of(layout, position), bytes.len().div_ceil(layout.dtype.size()));
        let is_packed = (1..count).all(|next| {
            address_of(layout, position + next) == address.wrapping_add((next * layout.dtype.size()) as u64)
        });
        Self { device: layout.device.clone(), address: if is_packed { address } else { 0 }, bytes }
    }

    /// For each of its bytes that the tensor reaches: its offset in the cell, and its place in the tensor.
    pub fn places<'a>(&'a self, layout: &'a Layout) -> impl Iterator<Item = (usize, (usize, usize))> + 'a {
        let offsets = (0..self.bytes.len()).filter(|_| self.address != 0 && self.device == layout.device);
        offsets.filter_map(|offset| Some((offset, locate(layout, self.address.wrapping_add(offset as u64))?)))
    }

    pub fn held_by(&self, rank: &Rank, tensor: &Tensor) -> Result<Holding> {
        let layout = &tensor.layout;
        if self.places(layout).next().is_none() {
            return Ok(Holding::Apart);
        }
        let contents = Contents::of(rank, tensor)?;
        if let Contents::Unknown = contents {
            let whole_elements = self
                .places(layout)
                .filter(|(offset, (_, byte))| *byte == 0 && offset + layout.dtype.size() <= self.bytes.len());
            let mut values = whole_elements.map(|(offset, _)| layout.dtype.float_at(&self.bytes[offset..], 0));
            let rules_out =
                tensor.stats.is_some_and(|stats| values.any(|value| value < stats.min || value > stats.max));
            return Ok(if rules_out { Holding::No } else { Holding::Maybe });
        }
        let agrees = |(offset, (position, byte)): (usize, (usize, usize))| {
            contents.element(layout, position).is_some_and(|e| e[byte] == self.bytes[offset])
        };
        Ok(if self.places(layout).all(agrees) { Holding::Yes } else { Holding::No })
    }
}
