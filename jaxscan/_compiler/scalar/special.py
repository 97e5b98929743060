"""Special functions that C's library lacks, as scalar expressions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.polynomial import Polynomial

from jaxscan._compiler.scalar.graph import F32, Node

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4...
_MAX_ORDER = 8
# These two polynomials are from Giles, "Approximating the erfinv function" (2011).
_ERF_INV_CENTRE = (
    *(1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087),
    *(-4.39150654e-06, -3.5233877e-06, 3.43273939e-07, 2.81022636e-08),
)
_ERF_INV_TAILS = (
    *(2.83297682, 1.00167406, 0.00943887047, -0.0076224613, 0.00573950773),
    *(-0.00367342844, 0.00134934322, 0.000100950558, -0.000200214257),
)


def horner(x: Node, coefficients: Sequence[Node | float]) -> Node:
    """Evaluates the polynomial with these coefficients, from the constant term up."""
    *lower, highest = coefficients
    return functools.reduce(
        lambda total, c: total.multiply_add(x, c), reversed(lower), x.like(highest)
    )


def _power(x: Node, n: int) -> Node:
    return functools.reduce(operator.mul, [x] * n) if n else x.like(1)


def polygamma(order: Node, x: Node) -> Node:
    """Raises NotImplementedError unless the order is a small constant. Order 0 is digamma."""
    if not order.is_constant or order.value not in range(_MAX_ORDER + 1):
        raise NotImplementedError
    m = int(order.value)
    is_reflected = x < 0
    y = (x.like(1) - x).where(is_reflected, x)

    # The recurrence moves the argument up to where the asymptotic series converges.
    shift, terms = (5 + m, 4) if x.dtype == F32 else (10 + 2 * m, 8)
    one = x.like(1)
    near = functools.reduce(
        operator.add, (_power(one / (y + k if k else y), m + 1) for k in range(shift)[::-1])
    )
    r = one / (y + shift)
    series = [
        b * math.factorial(2 * k + m - 1) / math.factorial(2 * k)
        for k, b in enumerate(_BERNOULLI[:terms], 1)
    ]
    tail = (horner(r * r, series) * r + math.factorial(m) / 2) * _power(r, m + 1)
    leading = _power(r, m) * math.factorial(m - 1) if m else -(y + shift).call("log")
    value = (tail + near * math.factorial(m) + leading) * (-1) ** (m + 1)

    # psi(1 - x) - psi(x) is pi cot(pi x), each derivative of which is a polynomial in cot.
    derivative = Polynomial([0, np.pi])
    for _ in range(m):
        derivative = derivative.deriv() * Polynomial([-np.pi, 0, -np.pi])
    fraction = x - x.call("rint")
    reflected = value * (-1) ** m - horner(one / (fraction * np.pi).call("tan"), list(derivative))
    # At a pole, only the odd orders have one sign on both sides.
    is_pole = is_reflected & fraction.equals(0)
    return x.like(np.inf if m % 2 else np.nan).where(is_pole, reflected.where(is_reflected, value))


def digamma(x: Node) -> Node:
    return polygamma(x.like(0), x)


def erf_inv(x: Node) -> Node:
    return _erf_inv_single(x) if x.dtype == F32 else _erf_inv_double(x)


def _erf_inv_single(x: Node) -> Node:
    """Takes one logarithm and one polynomial, since every normal random number comes through it."""
    w = -((x.like(1) - x) * (x + 1)).call("log")
    is_central = w < 5
    pairs = zip(_ERF_INV_CENTRE, _ERF_INV_TAILS, strict=True)
    coefficients = [x.like(centre).where(is_central, tail) for centre, tail in pairs]
    ratio = horner((w - 2.5).where(is_central, w.call("sqrt") - 3), coefficients)
    return x.like(np.inf).where(x.magnitude().equals(1), ratio) * x


def _erf_inv_double(x: Node) -> Node:
    """Starts from Winitzki's approximation, which is good to 0.2%, and applies Halley's method."""
    size, a = x.magnitude(), 0.147
    rest = x.like(1) - size
    is_central = size < 0.5
    w = -(-(size * size)).call("log1p").where(is_central, (rest * (size + 1)).call("log"))
    t = x.like(2 / (np.pi * a)) - w * 0.5
    y = (w / (((t * t + w * (1 / a)).call("sqrt") + t) * a)).call("sqrt")
    for _ in range(3):
        # Near 1, erf(y) - x would cancel to nothing.
        error = (y.call("erf") - size).where(is_central, rest - y.call("erfc"))
        step = error * (y * y).call("exp") * (math.sqrt(math.pi) / 2)
        y = y - step / (y * step + 1)
    return x.like(np.inf).where(rest.equals(0), y).call("copysign", x)


def _half_turns(x: Node) -> tuple[Node, Node]:
    """Returns x less the nearest integer n, which is exact, and cos(pi n)."""
    nearest = x.call("rint")
    half = nearest * 0.5
    return x - nearest, x.like(1).where(half.equals(half.call("rint")), -1)


def sinpi(x: Node) -> Node:
    fraction, sign = _half_turns(x)
    return ((fraction * np.pi).call("sin") * sign).where(~fraction.equals(0), x * 0)


def cospi(x: Node) -> Node:
    """Computes it as a sine, so that it is accurate near its zeros."""
    fraction, sign = _half_turns(x)
    return ((x.like(0.5) - fraction.magnitude()) * np.pi).call("sin") * sign + 0


def in_half_turns(function: str, x: Node, *others: Node) -> Node:
    """Divides an inverse trigonometric function by pi."""
    return x.call(function, *others) / np.pi
