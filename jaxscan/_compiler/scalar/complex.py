"""Complex numbers as pairs of real nodes, with the methods of a node that they can have."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jaxscan._compiler.scalar.graph import Barrier, Node
from jaxscan._compiler.scalar.keys import RandomKey


@dataclasses.dataclass(frozen=True)
class Complex:
    re: Node
    im: Node

    def like(self, value: Any) -> Complex:
        if isinstance(value, Complex):
            return value
        return Complex(self.re.like(np.real(value)), self.re.like(np.imag(value)))

    def __add__(self, other: Any) -> Complex:
        other = self.like(other)
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Any) -> Complex:
        other = self.like(other)
        return Complex(self.re - other.re, self.im - other.im)

    def __neg__(self) -> Complex:
        return Complex(-self.re, -self.im)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            self.re.multiply_add(other.re, self.im * other.im, "mul_sub"),
            self.re.multiply_add(other.im, self.im * other.re),
        )

    def multiply_add(
        self, factor: Complex, addend: Complex, form: str = "mul_add", tag: str | None = None
    ) -> Complex:
        """Has the order of operations of `mul_add` in csrc/core/values.h."""
        z, addend = -self if form == "sub_mul" else self, -addend if form == "mul_sub" else addend
        re = z.im.multiply_add(factor.im, addend.re, "sub_mul")
        im = z.im.multiply_add(factor.re, addend.im)
        return Complex(
            z.re.multiply_add(factor.re, re, tag=tag), z.re.multiply_add(factor.im, im, tag=tag)
        )

    def add_tagged(self, other: Complex, tag: str | None) -> Complex:
        return Complex(self.re.add_tagged(other.re, tag), self.im.add_tagged(other.im, tag))

    def __truediv__(self, other: Complex) -> Complex:
        """Divides by Smith's method, which squares nothing and is linear in the numerator."""
        tall = other.re.magnitude().barrier(Barrier.STOP_GRADIENT) < other.im.magnitude().barrier(
            Barrier.STOP_GRADIENT
        )
        major, minor = other.im.where(tall, other.re), other.re.where(tall, other.im)
        # At zero or infinity each part is divided by `major` alone, as XLA has it.
        is_singular = major.equals(0) | major.magnitude().equals(np.inf)
        ratio = major.like(0).where(is_singular, minor / major)
        # Halving both sides keeps the sums below from overflowing.
        scale = major.like(1).where(major.magnitude() < 0.5, 0.5)
        divisor = major.where(is_singular, major * scale + minor * scale * ratio)
        first, second = self.im.where(tall, self.re) * scale, self.re.where(tall, self.im) * scale

        def times_ratio(x: Node) -> Node:
            return x.like(0).where(ratio.equals(0), x * ratio)

        im = (second - times_ratio(first)) / divisor
        return Complex((first + times_ratio(second)) / divisor, (-im).where(tall, im))

    def square(self) -> Complex:
        """Unlike `self * self`, it has no difference of squares that could cancel or overflow."""
        is_diagonal = self.re.magnitude().equals(self.im.magnitude())
        re = self.re.like(0).where(is_diagonal, (self.re - self.im) * (self.re + self.im))
        return Complex(re, self.re * self.im * 2)

    def __lt__(self, other: Complex) -> Node:
        return (self.re < other.re) | (self.re.equals(other.re) & (self.im < other.im))

    def equals(self, other: Any) -> Node:
        other = self.like(other)
        return self.re.equals(other.re) & self.im.equals(other.im)

    def where(self, mask: Node, other: Any) -> Complex:
        other = self.like(other)
        return Complex(self.re.where(mask, other.re), self.im.where(mask, other.im))

    def maximum(self, other: Complex) -> Complex:
        return self.where(other < self, other)

    def minimum(self, other: Complex) -> Complex:
        return self.where(self < other, other)

    def barrier(self, kind: Barrier) -> Complex:
        return Complex(self.re.barrier(kind), self.im.barrier(kind))

    def magnitude(self) -> Node:
        return self.re.call("hypot", self.im)

    def conjugate(self) -> Complex:
        return Complex(self.re, -self.im)

    def call(self, function: str, *others: Complex) -> Complex:
        """Raises NotImplementedError for a function that has no complex form here."""
        if function not in _FUNCTIONS:
            raise NotImplementedError
        return _FUNCTIONS[function](self, *others)


def _times_sine(factor: Node, angle: Node) -> Node:
    """A real argument keeps a real result, even where the factor overflows."""
    return (factor * angle.call("sin")).where(~angle.equals(0) | _is_finite(factor), angle)


def _is_finite(x: Node) -> Node:
    return x.magnitude() < np.inf


def _exp(z: Complex) -> Complex:
    """Where exp(re) would overflow, its square root is applied twice."""
    is_large = z.re > np.floor(np.log(np.finfo(z.re.dtype).max))
    size = (z.re * 0.5).where(is_large, z.re).call("exp")
    rest = size.where(is_large, 1)
    sine = _times_sine(size, z.im)
    re = z.re.where(z.re.equals(np.inf) & ~_is_finite(z.im), size * z.im.call("cos") * rest)
    result = Complex(re, sine.where(sine.equals(0), sine * rest))
    return z.like(0).where(z.re.equals(-np.inf), result)


def _scale_down(z: Complex) -> tuple[Complex, Node]:
    """Divides `z` by 4 if its magnitude might overflow, and says whether it did."""
    is_large = z.re.magnitude() + z.im.magnitude() > np.finfo(z.re.dtype).max / 2
    return Complex(z.re * 0.25, z.im * 0.25).where(is_large, z), is_large


def _expm1(z: Complex) -> Complex:
    half = (z.im * 0.5).call("sin")
    return Complex(z.re.call("expm1") * z.im.call("cos") - half * half * 2, _exp(z).im)


def _log(z: Complex) -> Complex:
    scaled, is_scaled = _scale_down(z)
    re = scaled.magnitude().call("log")
    return Complex((re + np.log(4)).where(is_scaled, re), z.im.call("atan2", z.re))


def _log1p(z: Complex) -> Complex:
    far = _log(Complex(z.re + 1, z.im))
    near = (z.re * (z.re + 2) + z.im * z.im).call("log1p") * 0.5
    return Complex(near.where(z.re.magnitude() + z.im.magnitude() < 0.5, far.re), far.im)


def _sqrt(z: Complex) -> Complex:
    """On the negative real axis, XLA's `sqrt` ignores the sign of zero. Its `rsqrt` does not."""
    return _signed_sqrt(Complex(z.re, z.im + 0))


def _signed_sqrt(z: Complex) -> Complex:
    scaled, is_scaled = _scale_down(z)
    major = (scaled.magnitude() * 0.5 + scaled.re.magnitude() * 0.5).call("sqrt")
    major = (major * 2).where(is_scaled, major)
    minor = z.re.like(0).where(major.equals(0), z.im.magnitude() / (major * 2))
    minor = minor.like(np.inf).where(z.im.magnitude().equals(np.inf), minor)
    left = z.re < 0
    return Complex(minor.where(left, major), major.where(left, minor).call("copysign", z.im))


def _sin(z: Complex) -> Complex:
    return Complex(_times_sine(z.im.call("cosh"), z.re), z.re.call("cos") * z.im.call("sinh"))


def _cos(z: Complex) -> Complex:
    return Complex(z.re.call("cos") * z.im.call("cosh"), -_times_sine(z.im.call("sinh"), z.re))


def _tanh(z: Complex) -> Complex:
    """Uses the addition formula, whose terms stay finite."""
    real, turn = (
        z.re.call("tanh"),
        z.im.like(0).where(z.re.magnitude().equals(np.inf), z.im).call("tan"),
    )
    return Complex(real, turn) / Complex(real.like(1), real * turn)


def _pow(z: Complex, power: Complex) -> Complex:
    general = _exp(power * _log(z))
    general = z.like(0).where(z.equals(0) & (power.re > 0), general)
    return z.like(1).where(power.equals(0) | z.equals(1), general)


_FUNCTIONS: dict[str, Any] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sqrt": _sqrt,
    "rsqrt": lambda z: z.like(1) / _signed_sqrt(z),
    "sin": _sin,
    "cos": _cos,
    "tanh": _tanh,
    "pow": _pow,
}

Scalar = Node | Complex


def parts(scalar: Scalar | RandomKey) -> list[Node]:
    if isinstance(scalar, RandomKey):
        return [scalar.first, scalar.second]
    return [scalar.re, scalar.im] if isinstance(scalar, Complex) else [scalar]
