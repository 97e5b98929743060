"""Generated kernels on disk."""

import concurrent.futures
import os
import shutil
import stat

import jax
import jax.numpy as jnp
import pytest

import jaxscan
from tests.support.custom import normal
from tests.support.internals import kernel_cache, registry, skip_generated_kernels, toolchains
from tests.support.processes import python

PROGRAM = """
import jax, jax.numpy as jnp, jaxscan, numpy, os, warnings
from jaxscan_native import cpu
warnings.simplefilter("error", jaxscan.FallbackWarning)
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
scan = jax.jit(lambda x: jaxscan.associative_scan(jnp.bitwise_xor, x))
assert numpy.asarray(scan(numpy.arange(4))).tolist() == [0, 1, 3, 0] and cpu.generated_calls() == 1
print(sum(hits))
"""


@pytest.mark.ci
def test_processes_share_both_caches(tmp_path):
    """Two build one entry at once, a third finds it, and a fourth mends it."""
    folder = tmp_path / "a path; with $(spaces)"
    environment = {
        "JAXSCAN_CACHE_DIR": str(folder),
        "TMPDIR": str(tmp_path),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: python("-c", PROGRAM, **environment), range(2)))
    (entry,) = (folder / "kernels").iterdir()
    assert stat.S_IMODE(entry.parent.stat().st_mode) == 0o700
    files = {path: path.stat().st_mtime_ns for path in entry.iterdir()}
    assert python("-c", PROGRAM, **environment).strip() == "1"
    assert {path: path.stat().st_mtime_ns for path in entry.iterdir()} == files

    for path in files:
        os.truncate(path, 5000)
    assert python("-c", PROGRAM, **environment).strip() == "1"
    assert any(path.stat().st_size > 5000 for path in entry.iterdir())


@pytest.fixture
def home(monkeypatch, tmp_path):
    monkeypatch.delenv("JAXSCAN_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def test_the_default_folder(home):
    assert kernel_cache.fetch("key", lambda: b"code").is_relative_to(home)
    assert kernel_cache.fetch("key", pytest.fail).read_bytes() == b"code"


def test_a_home_that_cannot_be_written(home, generated):
    home.write_text("")  # Permissions would not stop root.
    assert jaxscan.associative_scan(lambda x, y: x + y + 12345, jnp.arange(2))[1] == 12346


def test_a_folder_that_others_can_write_is_not_used(home):
    planted = kernel_cache.fetch("key", lambda: b"theirs")
    planted.parent.parent.chmod(0o777)
    assert kernel_cache.fetch("key", lambda: b"ours").read_bytes() == b"ours"


def test_what_the_key_holds(monkeypatch, tmp_path):
    """And that names from the user's program are not in the source."""
    toolchain, sources, keys = registry.lookup("cpu").toolchain, [], []
    monkeypatch.setenv("JAXSCAN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(toolchain, "_added", {})
    monkeypatch.setattr(toolchain, "compile", lambda source, _: sources.append(source) or b"")
    monkeypatch.setattr(toolchain, "add", lambda unit, _, image: keys.append(image.parent.name))
    skip_generated_kernels(monkeypatch)

    def lower(constant=1.0):
        @jax.named_scope("secret")
        def secret(x, y):
            return {"secret": x["secret"] + y["secret"] + constant}

        jax.jit(lambda x: jaxscan.associative_scan(jax.jit(secret), {"secret": x})).lower(normal(3))

    lower()
    lower()
    lower(2.0)
    monkeypatch.setattr(toolchains, "_version", lambda _: "newer")
    lower()
    monkeypatch.setattr(toolchain, "flags", lambda _: ["-mother"])
    lower()
    edited = shutil.copytree(toolchains.headers(), tmp_path / "include")
    next((edited / "cpu").rglob("*.h")).write_text("")
    monkeypatch.setattr(toolchains, "headers", lambda: edited)
    lower()
    assert len(keys) == len(set(keys)) == 5
    assert not any("secret" in source for source in sources)
