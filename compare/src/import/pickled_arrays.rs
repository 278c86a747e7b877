//! NumPy's arrays and scalars inside a file of `torch.save`. They are read as data, and nothing is run.

use probe_core::dtype::Dtype;
use probe_core::value::{Layout, MAX_DIMENSIONS};

use super::numpy::dtype_of;
use super::pickle::{Id, Object};

/// What such a pickle names, and what it makes of those.
#[derive(Clone, Debug)]
pub enum Numpy<'a> {
    Reconstruct,
    ArrayClass,
    DtypeClass,
    ScalarFunction,
    Encode,
    /// `None` for text and objects.
    Dtype(Option<Dtype>),
    /// Each character is one byte.
    Latin1(&'a str),
    EmptyArray,
    Array {
        layout: Box<Layout>,
        latin1: &'a str,
    },
}

/// Gives the objects of a pickle, with those of NumPy's apart.
pub trait Objects<'a> {
    type Known;
    fn object(&self, id: Id) -> &Object<'a, Self::Known>;
    fn numpy(&self, id: Id) -> Option<&Numpy<'a>>;
}

impl<'a> Numpy<'a> {
    pub fn find(module: &str, name: &str) -> Option<Self> {
        Some(match (module, name) {
            ("numpy.core.multiarray" | "numpy._core.multiarray", "_reconstruct") => Self::Reconstruct,
            ("numpy.core.multiarray" | "numpy._core.multiarray", "scalar") => Self::ScalarFunction,
            ("numpy", "ndarray") => Self::ArrayClass,
            ("numpy", "dtype") => Self::DtypeClass,
            ("_codecs", "encode") => Self::Encode,
            _ => return None,
        })
    }

    /// `None` for a call that NumPy would not write.
    pub fn call(&self, objects: &(impl Objects<'a> + ?Sized), arguments: &[Id]) -> Option<Self> {
        let text = |position: usize| match objects.object(*arguments.get(position)?) {
            Object::Text(text) => Some(*text),
            _ => None,
        };
        match (self, arguments) {
            (Self::Reconstruct, _) => Some(Self::EmptyArray),
            (Self::DtypeClass, _) => Some(Self::Dtype(dtype_of(&format!("<{:.8}", text(0)?)))),
            (Self::Encode, _) if text(1)? == "latin1" => Some(Self::Latin1(text(0)?)),
            (Self::ScalarFunction, &[dtype, bytes]) => Self::array(objects, dtype, &[], bytes),
            _ => None,
        }
    }

    /// What it is once it has been given its state. `None` for an array that cannot be read.
    pub fn built(&self, objects: &(impl Objects<'a> + ?Sized), state: Id) -> Option<Self> {
        let Object::Sequence(state) = objects.object(state) else { return None };
        match (self, &state[..]) {
            (Self::Dtype(_), &[_, order, ..]) if matches!(objects.object(order), Object::Text(">")) => {
                Some(Self::Dtype(None))
            }
            (Self::Dtype(_), _) => Some(self.clone()),
            (Self::EmptyArray, &[_, shape, dtype, is_fortran, bytes]) => {
                let Object::Sequence(shape) = objects.object(shape) else { return None };
                let size =
                    |&id: &Id| if let Object::Int(size) = objects.object(id) { (*size).try_into().ok() } else { None };
                let mut shape: Vec<usize> = shape.iter().take(MAX_DIMENSIONS + 1).map(size).collect::<Option<_>>()?;
                let mut array = Self::array(objects, dtype, &shape, bytes)?;
                if let (Self::Array { layout, .. }, Object::Bool(true)) = (&mut array, objects.object(is_fortran)) {
                    shape.reverse();
                    layout.strides =
                        Layout::contiguous(layout.dtype.clone(), &shape).strides.into_iter().rev().collect();
                }
                Some(array)
            }
            _ => None,
        }
    }

    fn array(objects: &(impl Objects<'a> + ?Sized), dtype: Id, shape: &[usize], bytes: Id) -> Option<Self> {
        let (Self::Dtype(Some(dtype)), Self::Latin1(latin1)) = (objects.numpy(dtype)?, objects.numpy(bytes)?) else {
            return None;
        };
        Some(Self::Array { layout: Box::new(Layout::contiguous(dtype.clone(), shape)), latin1 })
    }
}
