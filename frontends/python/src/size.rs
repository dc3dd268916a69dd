//! Symbolic sizes in Python. One that is a number is always an `int`, so `==` works across the two.

use opweld_ir::Atom;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

#[pyclass(frozen, eq, hash, module = "opweld._native")]
#[derive(PartialEq, Hash)]
pub(crate) struct Size(opweld::Size);

/// An `int` or a [`Size`].
pub(crate) struct Dim(pub opweld::Size);

impl FromPyObject<'_, '_> for Dim {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.cast::<Size>() {
            Ok(size) => Ok(Self(size.get().0.clone())),
            Err(_) => Ok(Self(object.extract::<i64>()?.into())),
        }
    }
}

impl<'py> IntoPyObject<'py> for Dim {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self.0.as_constant() {
            Some(number) => number.into_bound_py_any(py),
            None => Size(self.0).into_bound_py_any(py),
        }
    }
}

/// A symbol's name, or a function's name with its two arguments.
#[derive(IntoPyObject)]
enum Factor {
    Symbol(String),
    Function(&'static str, Dim, Dim),
}

impl Factor {
    fn of(atom: &Atom) -> Self {
        let (function, a, b) = match atom {
            Atom::Symbol(symbol) => return Self::Symbol(String::from(&**symbol)),
            Atom::Div(a, b) => ("div", a, b),
            Atom::Min(a, b) => ("min", a, b),
            Atom::Max(a, b) => ("max", a, b),
            Atom::Broadcast(a, b) => ("broadcast", a, b),
        };
        Self::Function(function, Dim(a.clone()), Dim(b.clone()))
    }
}

#[pymethods]
impl Size {
    #[new]
    fn new(symbol: &str) -> Self {
        Self(opweld::Size::symbol(symbol))
    }

    #[staticmethod]
    fn min(a: Dim, b: Dim) -> Dim {
        Dim(a.0.minimum(b.0))
    }

    #[staticmethod]
    fn max(a: Dim, b: Dim) -> Dim {
        Dim(a.0.maximum(b.0))
    }

    /// Its name, if it is one symbol.
    fn symbol(&self) -> Option<&str> {
        self.0.as_symbol()
    }

    fn symbols(&self) -> Vec<&str> {
        self.0.symbols()
    }

    /// It is the sum of these, each a coefficient times its factors.
    fn terms(&self) -> Vec<(i64, Vec<Factor>)> {
        let terms = self.0.terms().iter();
        terms
            .map(|term| (term.coefficient, term.factors.iter().map(Factor::of).collect()))
            .collect()
    }

    fn __add__(&self, other: Dim) -> Dim {
        Dim(&self.0 + other.0)
    }

    fn __radd__(&self, other: Dim) -> Dim {
        self.__add__(other)
    }

    fn __sub__(&self, other: Dim) -> Dim {
        Dim(&self.0 - other.0)
    }

    fn __rsub__(&self, other: Dim) -> Dim {
        Dim(other.0 - &self.0)
    }

    fn __mul__(&self, other: Dim) -> Dim {
        Dim(&self.0 * other.0)
    }

    fn __rmul__(&self, other: Dim) -> Dim {
        self.__mul__(other)
    }

    /// The divisor must be positive.
    fn __floordiv__(&self, other: Dim) -> Dim {
        Dim(self.0.exact_div(&other.0).unwrap_or_else(|| self.0.floor_div(other.0)))
    }

    fn __rfloordiv__(&self, other: Dim) -> Dim {
        Dim(other.0.floor_div(&self.0))
    }

    fn __neg__(&self) -> Dim {
        Dim(-&self.0)
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}
