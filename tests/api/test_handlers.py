"""A malformed call gets an error from the handler, not a crash."""

import ctypes
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec

import jaxscan
from tests.support import programs
from tests.support.internals import Builtin, Unit, registry
from tools import backends

X = np.ones((3, 5), np.float32)
SCRATCH = Spec((4096,), np.uint8)
OPTIONS = dict.fromkeys(
    ("reverse", "exclusive", "minimum", "is_unsigned", "ignore_nan", "ties_first", "magnitude"),
    False,
)


def traced_call(backend, operands=(X,), results=None, scratch=SCRATCH, slots=(1, 3), **changes):
    registry.lookup(backend.platform).load([Unit(Builtin("sum", "float32"))])
    results = results or [Spec(operands[0].shape, np.float32)]
    attributes = {"operator": "sum", "type": "float32", "axes": np.int64([-1]), **OPTIONS}
    attributes |= {"schedule": np.zeros(6, np.int32), **changes}
    attributes = {name: value for name, value in attributes.items() if value is not None}
    function = jax.ffi.ffi_call(backend.target, [*results, scratch])
    return function(*operands, slots=np.array(slots, np.int32), **attributes)[0]


def call(*args, **changes):
    return np.asarray(traced_call(*args, **changes))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"operator": "median"}, "no kernel for median"),
        ({"type": "float16"}, "no kernel for sum over float16"),
        ({"type": "text"}, "no type text"),
        ({"axes": np.int64([-3])}, "axis -3"),
        ({"axes": np.int64([0])}, "axis 0"),
        ({"axes": None}, "axes"),
        ({"axes": np.int64([-2, -1])}, "cannot take 2 axes"),
        ({"operator": "reduce_sum", "axes": np.int64([])}, "cannot take 0 axes"),
        ({"operator": "reduce_sum"}, r"final has shape \(3, 5\)"),
        ({"reverse": np.float32(1)}, "jaxscan: "),
        ({"schedule": np.zeros(3, np.int32)}, "schedule is out of range"),
        ({"schedule": np.array([4, 0, 0, 0, 0, 0], np.int32)}, "schedule is out of range"),
        ({"schedule": np.array([0, -1, 0, 0, 0, 0], np.int32)}, "schedule is out of range"),
        ({"schedule": np.array([0, 0, 0, 0, 0, 6], np.int32)}, "schedule is out of range"),
        ({"dims": np.int32([0, 1])}, "dims must cover"),
        ({"dims": np.int32([0, 2, 0, 1])}, "dims cannot take axis 2"),
        ({"dims": np.int32([1, 1, 1, 1])}, "dims cannot take axis 1"),
        ({"slots": (1,)}, "slots must name"),
        ({"slots": (1, 9)}, "cannot go in slot 9"),
        ({"slots": (3, 1)}, "cannot go in slot 3"),
        ({"operands": (X, X), "slots": (1, 1, 3)}, "cannot go in slot 1"),
        ({"operands": (X.astype(np.int32),)}, "x has type int32"),
        ({"operands": (X.astype(np.int8),)}, "do not take XLA type"),
        ({"operands": (X, X), "slots": (1, 2, 3)}, r"initial has shape \(3, 5\)"),
        ({"results": [Spec((3, 4), np.float32)]}, r"out has shape \(3, 4\)"),
        ({"results": [Spec((1, 5), np.float32)]}, r"out has shape \(1, 5\)"),
        ({"results": [Spec((15,), np.float32)]}, "rank"),
    ],
)
def test_malformed_call(backend, fault, message):
    with pytest.raises(Exception, match=f"(?s)INVALID_ARGUMENT.*{message}"):
        call(backend, **fault)
    np.testing.assert_array_equal(call(backend), np.cumsum(X, 1))


@pytest.mark.parametrize(
    ("scratch", "message"),
    [(Spec((4096,), np.float32), "must be uint8"), (Spec((8,), np.uint8), "has 8 bytes")],
)
def test_malformed_scratch(cuda, scratch, message):
    with pytest.raises(Exception, match=f"(?s)INVALID_ARGUMENT.*scratch {message}"):
        call(cuda, (np.ones(2**20, np.float32),), scratch=scratch)
    np.testing.assert_array_equal(call(cuda), np.cumsum(X, 1))


@pytest.mark.parametrize(
    "platform", [backends.default(), backends.Emulator()], ids=lambda x: x.name
)
@pytest.mark.parametrize("shift", [0, 16, 8192])
def test_a_result_that_overlaps_an_operand(platform, shift):
    """The result takes the place of a donated array, and the operand is a view of part of that."""
    donated = jax.block_until_ready(jnp.ones(16_384) + 0)
    memory = (ctypes.c_float * donated.size).from_address(donated.unsafe_buffer_pointer())
    operand = jnp.from_dlpack(np.frombuffer(memory, np.float32)[shift : shift + 1], copy=False)

    @functools.partial(jax.jit, donate_argnums=1, keep_unused=True)
    def program(x, donated):
        # A gain, which broadcasts, is the operand that overlaps.
        operands, results = (x, jnp.ones(donated.shape)), [jax.typeof(donated)]
        return traced_call(platform, operands, results, slots=(1, 2, 4), operator="recurrence")

    with backends.running_on(platform):
        assert program(jnp.ones(1), jnp.ones(16_384))[-1] == 16_384
        with pytest.raises(Exception, match=r"(?s)INVALID_ARGUMENT.*result 0 overlaps operand 0"):
            program(operand, donated).block_until_ready()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"operator": "0" * 32}, "has not loaded the generated kernel"),
        ({"operands": (np.ones((1, 5, 2), np.uint32),)}, "elements of 8 bytes"),
        ({"operands": (np.ones((5, 1), np.uint32),)}, "has no parts"),
        ({"operands": (np.ones((2, 5, 1), np.uint32),)}, "cannot go in slot 2"),
        ({"results": [Spec((1, 4, 1), np.uint32)]}, r"has shape \(4\)"),
        ({"operands": (), "slots": (2,)}, "is absent"),
        ({"windows": np.int64([1, 1, 5])}, "no such window"),
        ({"windows": np.int64([2, 0, 5])}, "slot 2 cannot have a window"),
        ({"windows": np.int64([1, 0])}, "cannot have a window"),
    ],
)
def test_malformed_call_of_a_generated_kernel(generating, fault, message):
    x = np.arange(5, dtype=np.uint32)
    (name,) = programs.kernels(lambda x: jaxscan.associative_scan(jnp.bitwise_or, x), x)
    right = {"operator": name, "type": "bytes", "slots": (1, 2), "operands": (x.reshape(1, 5, 1),)}
    right["results"] = [Spec((1, 5, 1), np.uint32)]
    with pytest.raises(Exception, match=f"(?s)INVALID_ARGUMENT.*{message}"):
        call(generating, **right | fault)
    assert call(generating, **right).ravel().tolist() == [0, 1, 3, 3, 7]


def test_a_build_for_a_newer_jaxlib_is_refused():
    class Module:
        jaxlib_version = "99.0.0"

    with pytest.raises(ImportError, match=r"built against jaxlib 99\.0\.0"):
        registry.register("jaxscan_unused", Module, "cpu", None)
