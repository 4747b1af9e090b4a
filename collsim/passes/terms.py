"""MHLO values with Python's operators, so that an elementwise formula reads as one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from msgspec import Struct

from collsim.dialects import mhlo
from collsim.ir import Builder, DType, OpDef, Value
from collsim.passes.arithmetic import Arithmetic

Operand: TypeAlias = "Term | float"


def _binary(definition: OpDef) -> Callable[[Term, Operand], Term]:
    return lambda lhs, rhs: lhs.apply(definition, rhs)


def _reflected(definition: OpDef) -> Callable[[Term, Operand], Term]:
    return lambda rhs, lhs: rhs.like(lhs).apply(definition, rhs)


def _comparison(direction: str) -> Callable[[Term, Operand], Term]:
    return lambda x, y: Term(x.b, Arithmetic(x.b).compare(x.value, direction, x.like(y).value))


class Term(Struct, frozen=True, eq=False):
    """A Python number beside a term stands for a constant of the term's type."""

    b: Builder
    value: Value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def like(self, operand: Operand) -> Term:
        if isinstance(operand, Term):
            return operand
        return Term(self.b, Arithmetic(self.b).like(self.value, operand))

    def apply(self, definition: OpDef, *others: Operand) -> Term:
        values = [self.like(other).value for other in others]
        return Term(self.b, self.b.emit(definition, self.value, *values))

    __add__, __radd__ = _binary(mhlo.add), _reflected(mhlo.add)
    __sub__, __rsub__ = _binary(mhlo.subtract), _reflected(mhlo.subtract)
    __mul__, __rmul__ = _binary(mhlo.multiply), _reflected(mhlo.multiply)
    __truediv__, __rtruediv__ = _binary(mhlo.divide), _reflected(mhlo.divide)
    __pow__, __mod__ = _binary(mhlo.power), _binary(mhlo.remainder)
    __and__, __or__ = _binary(mhlo.and_), _binary(mhlo.or_)
    __lt__, __le__, __gt__ = _comparison("LT"), _comparison("LE"), _comparison("GT")
    equals, differs = _comparison("EQ"), _comparison("NE")

    def __neg__(self) -> Term:
        return self.apply(mhlo.negate)

    def __abs__(self) -> Term:
        return self.apply(mhlo.abs_)

    def choose(self, on_true: Operand, on_false: Operand) -> Term:
        model = on_true if isinstance(on_true, Term) else on_false
        assert isinstance(model, Term)
        return self.apply(mhlo.select, model.like(on_true), model.like(on_false))

    def to(self, dtype: DType) -> Term:
        return Term(self.b, Arithmetic(self.b).convert(self.value, dtype))

    def bitcast(self, dtype: DType) -> Term:
        result = self.value.tensor.with_dtype(dtype)
        return Term(self.b, self.b.emit(mhlo.bitcast_convert, self.value, result=result))
