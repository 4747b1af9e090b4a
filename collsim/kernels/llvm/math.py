"""Vectorised f32 functions, each within 2 ULP. The polynomials are minimax fits."""

from __future__ import annotations

import math
from collections.abc import Callable

from collsim.kernels.llvm.writer import Reg, Writer, constant

_LN2_HIGH = 0.693359375  # few digits, so that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which is then the low bits of the sum
_ROUNDER_BITS = 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3

# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
_EXP = (0.49999994, 0.166665211, 0.041668389, 0.00836873613, 0.0013814558)
# (2 atanh(s) / s - 2) / s^2 as a function of s^2, for |s| <= 0.1716
_LOG = (0.666667759, 0.399775267, 0.298721582)
# (tanh(x) / x - 1) / x^2 as a function of x^2, for |x| <= 0.625
_TANH = (-0.333332837, 0.133314908, -0.0537434965, 0.0206505787, -0.00571703678)
# erf(x) / x - 1 as a function of x^2, for |x| <= 0.93
_ERF = (0.128379151, -0.376124948, 0.112818025, -0.0267655663, 0.00499098003, -0.000597689359)
# log(erfc(x)) for 0.93 <= x <= 4
_LOG_ERFC = (
    *(0.000178452348, -1.12953317, -0.633309901, -0.108321071),
    *(0.0251460783, -0.00418124115, 0.000436575006, -2.12787618e-05),
)


def _at_most(w: Writer, x: Reg, limit: float) -> Reg:
    """Keeps NaN."""
    return w.select(w.compare("ogt", x, limit), limit, x)


def _reduced_exp(w: Writer, x: Reg) -> tuple[Reg, Reg]:
    """A fraction near 1 and an integer n, such that exp(x) is the fraction times 2^n."""
    shifted = w.intrinsic("fmuladd", x, math.log2(math.e), _ROUNDER)
    n = w.binary("fsub", shifted, _ROUNDER)
    r = w.intrinsic("fmuladd", n, -_LN2_LOW, w.intrinsic("fmuladd", n, -_LN2_HIGH, x))
    growth = w.intrinsic("fmuladd", w.binary("fmul", r, r), w.polynomial(r, _EXP), r)
    exponent = w.binary("sub", w.cast("bitcast", shifted, "i32"), _ROUNDER_BITS)
    return w.binary("fadd", growth, 1), exponent


def _scaled(w: Writer, x: Reg, exponent: Reg) -> Reg:
    power = w.binary("shl", w.binary("add", exponent, 127), 23)
    return w.binary("fmul", x, w.cast("bitcast", power, "float"))


def exp(w: Writer, x: Reg) -> Reg:
    # Masked-out logits are common, and some CPUs are very slow to underflow.
    vanishes = w.compare("olt", x, -104)
    fraction, exponent = _reduced_exp(w, w.select(vanishes, 0, _at_most(w, x, 89)))
    # In two steps, to reach the subnormals and the largest numbers.
    half = w.binary("ashr", exponent, 1)
    result = _scaled(w, _scaled(w, fraction, half), w.binary("sub", exponent, half))
    return w.select(vanishes, 0, result)


def log(w: Writer, x: Reg) -> Reg:
    is_subnormal = w.compare("olt", x, 2.0**-126)
    bits = w.cast("bitcast", w.select(is_subnormal, w.binary("fmul", x, 2.0**24), x), "i32")
    exponent = w.binary("ashr", w.binary("sub", bits, _SQRT_HALF_BITS), 23)
    mantissa = w.cast("bitcast", w.binary("sub", bits, w.binary("shl", exponent, 23)), "float")
    n = w.cast("sitofp", w.select(is_subnormal, w.binary("sub", exponent, 24), exponent), "float")

    # log(1 + f) = 2 atanh(s), and 2s = f - s f keeps the leading term exact.
    f = w.binary("fsub", mantissa, 1)
    s = w.binary("fdiv", f, w.binary("fadd", f, 2))
    square = w.binary("fmul", s, s)
    rest = w.binary("fsub", w.binary("fmul", square, w.polynomial(square, _LOG)), f)
    small = w.intrinsic("fmuladd", s, rest, w.binary("fmul", n, _LN2_LOW))
    result = w.intrinsic("fmuladd", n, _LN2_HIGH, w.binary("fadd", small, f))

    result = w.select(w.compare("oeq", x, math.inf), math.inf, result)
    result = w.select(w.compare("oeq", x, 0), -math.inf, result)
    return w.select(w.compare("ult", x, 0), math.nan, result)


def tanh(w: Writer, x: Reg) -> Reg:
    size, square = w.intrinsic("fabs", x), w.binary("fmul", x, x)
    cube = w.binary("fmul", size, square)
    near = w.intrinsic("fmuladd", cube, w.polynomial(square, _TANH), size)
    growth = _scaled(w, *_reduced_exp(w, w.binary("fmul", _at_most(w, size, 10), 2)))
    shortfall = w.binary("fdiv", constant(-2, "float", x.lanes), w.binary("fadd", growth, 1))
    far = w.binary("fadd", shortfall, 1)
    return w.intrinsic("copysign", w.select(w.compare("olt", size, 0.625), near, far), x)


def erf(w: Writer, x: Reg) -> Reg:
    size = w.intrinsic("fabs", x)
    near = w.intrinsic("fmuladd", size, w.polynomial(w.binary("fmul", x, x), _ERF), size)
    tail = _scaled(w, *_reduced_exp(w, w.polynomial(_at_most(w, size, 4), _LOG_ERFC)))
    far = w.binary("fsub", constant(1, "float", x.lanes), tail)
    return w.intrinsic("copysign", w.select(w.compare("olt", size, 0.93), near, far), x)


FUNCTIONS: dict[str, Callable[[Writer, Reg], Reg]] = {
    "exp": exp,
    "log": log,
    "tanh": tanh,
    "erf": erf,
}
