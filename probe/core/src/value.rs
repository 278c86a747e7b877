//! What a dump knows about one argument, result or weight.
//!
//! All but `Tensor` and what other tools report are written as they stand: see `format::wire`.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::dtype::Dtype;
pub use crate::name::Name;

pub const MAX_DIMENSIONS: usize = 64;

pub type Shape = SmallVec<[usize; 4]>;
pub type Strides = SmallVec<[isize; 4]>;

/// A value, and where it sits in a call: `input.0`, `kwargs.mask`, `output.1.logits`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slot<T = Tensor> {
    pub name: Name,
    pub value: Value<T>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Value<T = Tensor> {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Name),
    /// An object that was not looked into, such as a KV cache, by its class.
    Opaque(Name),
    Tensor(T),
    Unread(Unread),
}

/// Why a dump does not hold a value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unread {
    /// Reading it raised an error. It counts as a gap.
    Failed,
    /// The tensor's memory was freed or cannot be reached.
    NoStorage,
    /// It stands for the rest of a container, in a call that has as many slots as it may.
    TooManyValues,
    NestedTooDeeply,
    /// A kind of tensor whose elements cannot be read, such as `sparse_coo`.
    Kind(Name),
    /// A compiler has fused the ops around it, so that no kernel makes it.
    FusedAway,
    /// There was nothing to read. The text says what it was, such as `meta tensor`.
    HoldsNothing(Name),
}

impl Unread {
    /// Whether the run had a value here, which a comparison therefore lacks.
    pub fn hides_a_value(&self) -> bool {
        !matches!(self, Self::FusedAway | Self::HoldsNothing(_))
    }
}

impl fmt::Display for Unread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed => f.write_str("unreadable tensor"),
            Self::NoStorage => f.write_str("tensor without storage"),
            Self::TooManyValues => f.write_str("too many values"),
            Self::NestedTooDeeply => f.write_str("nested too deeply"),
            Self::Kind(kind) => write!(f, "{kind} tensor"),
            Self::FusedAway => f.write_str("FusedAway"),
            Self::HoldsNothing(what) => f.write_str(what.as_str()),
        }
    }
}

impl<T> Value<T> {
    pub fn tensor(&self) -> Option<&T> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    pub fn as_ref(&self) -> Value<&T> {
        match self {
            Self::None => Value::None,
            Self::Bool(value) => Value::Bool(*value),
            Self::Int(value) => Value::Int(*value),
            Self::Float(value) => Value::Float(*value),
            Self::Text(value) => Value::Text(value.clone()),
            Self::Opaque(value) => Value::Opaque(value.clone()),
            Self::Tensor(tensor) => Value::Tensor(tensor),
            Self::Unread(cause) => Value::Unread(cause.clone()),
        }
    }

    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Value<U> {
        let Ok(value) = self.try_map(|tensor| Ok::<_, std::convert::Infallible>(convert(tensor)));
        value
    }

    pub fn try_map<U, E>(self, convert: impl FnOnce(T) -> Result<U, E>) -> Result<Value<U>, E> {
        Ok(match self {
            Self::None => Value::None,
            Self::Bool(value) => Value::Bool(value),
            Self::Int(value) => Value::Int(value),
            Self::Float(value) => Value::Float(value),
            Self::Text(value) => Value::Text(value),
            Self::Opaque(value) => Value::Opaque(value),
            Self::Tensor(tensor) => Value::Tensor(convert(tensor)?),
            Self::Unread(cause) => Value::Unread(cause),
        })
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("None"),
            Self::Bool(value) => f.write_str(if *value { "True" } else { "False" }),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Text(value) => write!(f, "{value:?}"),
            Self::Opaque(value) => write!(f, "<{value}>"),
            Self::Tensor(tensor) => write!(f, "{}", tensor.layout),
            Self::Unread(cause) => write!(f, "<{cause}>"),
        }
    }
}

/// How a tensor lay in the engine's memory. Its stored bytes are always in row-major order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub dtype: Dtype,
    pub shape: Shape,
    /// In elements.
    pub strides: Strides,
    pub device: Name,
    /// The address of the storage, or 0 if unknown.
    pub storage: u64,
    /// Of the first element in that storage, in elements.
    pub offset: u64,
}

impl Layout {
    pub fn contiguous(dtype: Dtype, shape: &[usize]) -> Self {
        let (mut strides, mut stride) = (Strides::from_elem(1, shape.len()), 1isize);
        for (own, &size) in strides.iter_mut().zip(shape).rev() {
            (*own, stride) = (stride, stride.saturating_mul(size.max(1) as isize));
        }
        let shape = Shape::from_slice(shape);
        Self { dtype, shape, strides, device: const { Name::new_inline("cpu") }, storage: 0, offset: 0 }
    }

    /// Saturates, so that a shape that lies cannot wrap around to a plausible size.
    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    pub fn bytes(&self) -> usize {
        self.elements().saturating_mul(self.dtype.size())
    }

    /// The length of a row: the last dimension.
    pub fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    pub fn rows(&self) -> usize {
        self.elements().checked_div(self.width()).unwrap_or(0)
    }

    /// One row of the tensor whose row-major elements are `bytes`.
    pub fn decoded_row(&self, bytes: &[u8], row: usize) -> Vec<f64> {
        let row_bytes = self.width() * self.dtype.size();
        self.dtype.decoded(&bytes[row * row_bytes..][..row_bytes])
    }

    /// The coordinates of the element at a row-major position.
    pub fn coordinates(&self, mut position: usize) -> Shape {
        let mut coordinates = self.shape.clone();
        for size in coordinates.iter_mut().rev() {
            (*size, position) = (position % (*size).max(1), position / (*size).max(1));
        }
        coordinates
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tensor {
    pub layout: Layout,
    pub stats: Option<Stats>,
    /// XXH3-64 of the elements. Absent where a device made the summary.
    pub hash: Option<u64>,
    pub content: Content,
    /// Less was kept than was asked for.
    pub gap: bool,
    /// In another tool's dump, what that tool says of it.
    pub reported: Option<Arc<Reported>>,
    /// Of logits that were summarised: see [`crate::logits`].
    pub likeliest: Option<Arc<Blob>>,
}

/// Statistics that were worked out in the tensor's own dtype, over all its elements, NaN and masks included.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reported {
    pub max: Option<f64>,
    pub min: Option<f64>,
    pub mean: Option<f64>,
    pub norm: Option<f64>,
    pub checksum: Option<Checksum>,
    pub requires_grad: Option<bool>,
    /// Empty if no file was saved.
    pub file: Name,
    /// The precision of a tensor that is coarser than its type, as one that was quantised in its file is.
    pub rounded_to: Option<Name>,
}

/// Of the row-major bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Checksum {
    Crc32(u32),
    /// Of the 64-bit words, whose order it cannot see.
    Xor(u64),
}

impl Checksum {
    /// The same kind of checksum, of these bytes.
    pub fn like(self, bytes: &[u8]) -> Self {
        match self {
            Self::Crc32(_) => Self::Crc32(crc32fast::hash(bytes)),
            Self::Xor(_) => Self::Xor(bytes.chunks(8).fold(0, |sum, chunk| {
                let mut word = [0; 8];
                word[..chunk.len()].copy_from_slice(chunk);
                sum ^ u64::from_le_bytes(word)
            })),
        }
    }
}

impl Tensor {
    pub fn of_layout(layout: Layout) -> Self {
        Self { layout, stats: None, hash: None, content: Content::Absent, gap: false, reported: None, likeliest: None }
    }

    /// All that is known of its elements is what another tool reported.
    pub fn is_reported_only(&self) -> bool {
        self.content == Content::Absent && self.reported.is_some() && !self.gap
    }

    /// A tensor that was sketched by pixel, as the tensor that this is the plain sketch of.
    pub fn as_sketched(&self) -> Option<Self> {
        let Content::PixelSketch { groups, blob } = self.content else { return None };
        Some(Self { layout: self.layout.channels_last(), content: Content::Sketch { groups, blob }, ..self.clone() })
    }

    /// Its elements were asked for, and only its summary was kept.
    pub fn is_reduced(&self) -> bool {
        self.gap && matches!(self.content, Content::Sketch { .. } | Content::PixelSketch { .. })
    }

    /// Only its layout was asked for, as of a weight that an operator reads.
    pub fn is_layout_only(&self) -> bool {
        self.content == Content::Absent
            && self.stats.is_none()
            && self.hash.is_none()
            && self.reported.is_none()
            && !self.gap
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    Absent,
    Elements(Blob),
    Sketch {
        groups: usize,
        blob: Blob,
    },
    /// The sketch of the tensor with its [channels last](Layout::channels_last).
    PixelSketch {
        groups: usize,
        blob: Blob,
    },
    /// Some rows, and a sketch of each: see [`crate::thinned`].
    Thinned {
        whole_rows: usize,
        blob: Blob,
    },
}

impl Content {
    pub fn has_elements(&self) -> bool {
        matches!(self, Self::Elements(_))
    }

    pub fn blob(&self) -> Option<&Blob> {
        match self {
            Self::Absent => None,
            Self::Elements(blob) | Self::Thinned { blob, .. } => Some(blob),
            Self::Sketch { blob, .. } | Self::PixelSketch { blob, .. } => Some(blob),
        }
    }

    pub fn blob_mut(&mut self) -> Option<&mut Blob> {
        match self {
            Self::Absent => None,
            Self::Elements(blob) | Self::Thinned { blob, .. } => Some(blob),
            Self::Sketch { blob, .. } | Self::PixelSketch { blob, .. } => Some(blob),
        }
    }

    pub fn is_thinned(&self) -> bool {
        matches!(self, Self::Thinned { .. })
    }

    /// Whether it has the elements of all rows, or of some.
    pub fn has_whole_rows(&self) -> bool {
        self.has_elements() || self.is_thinned()
    }
}

/// A run of bytes in a data segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blob {
    pub segment: u32,
    pub offset: u64,
    pub len: u64,
    pub hash: u64,
}

/// `min`, `max`, `mean` and `norm` cover the ordinary elements: those that none of the counts includes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    pub min: f64,
    pub max: f64,
    pub mean: f64,
    pub norm: f64,
    pub nan: u64,
    pub pos_inf: u64,
    pub neg_inf: u64,
    /// Finite elements at or below [`Dtype::mask_limit`].
    pub lowest: u64,
    /// The most that any ordinary element needs, which shows a narrower type that the tensor has passed through. `None`
    /// if too few are other than zero to tell.
    pub significant_bits: Option<u8>,
}

impl Stats {
    /// Stands for a count that is only known to be above zero. Where a figure is not known at all, it is NaN.
    pub const UNCOUNTED: u64 = u64::MAX;

    pub fn non_finite(&self) -> u64 {
        self.nan.saturating_add(self.pos_inf).saturating_add(self.neg_inf)
    }

    pub fn masked(&self) -> u64 {
        self.neg_inf.saturating_add(self.lowest)
    }
}

pub fn content_hash(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}
