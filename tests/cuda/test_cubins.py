"""The machine code that nvcc built."""

import collections
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import jaxscan_native.cuda
import pytest

from tests.support.internals import cuda_toolchain
from tests.support.requirements import need, need_cubins

pytestmark = pytest.mark.ci


def cuobjdump(option, cubins):
    """Its output for each."""
    wheels = importlib.util.find_spec("nvidia")
    roots = wheels.submodule_search_locations if wheels else ()
    folders = [str(folder) for root in roots for folder in Path(root).glob("*/bin")]
    path = os.pathsep.join([*folders, os.environ["PATH"]])
    need(
        all(shutil.which(tool, path=path) for tool in ("cuobjdump", "nvdisasm")),
        "cuobjdump and nvdisasm",
    )
    environment = os.environ | {"PATH": path}
    return [
        subprocess.check_output(["cuobjdump", option, cubin], env=environment, text=True)
        for cubin in cubins
    ]


def test_every_built_in_is_compiled_and_none_spills():
    need_cubins()
    cubins = cuda_toolchain.cubins()
    usage = [
        re.search(r"Function (\w+):\s+REG:\d+ STACK:(\d+) \S+ LOCAL:(\d+)", text).groups()
        for text in cuobjdump("-res-usage", cubins)
    ]
    entries = [f"jaxscan_{name}_{dtype}" for name, dtype in jaxscan_native.cuda.builtins()]
    architectures = len({cubin.name.split(".")[2] for cubin in cubins})
    assert sorted(usage) == sorted((entry, "0", "0") for entry in entries * architectures)


@pytest.mark.parametrize(
    "names", ["*sum.float32", "recurrence*.complex128", pytest.param("*", marks=pytest.mark.slow)]
)
def test_global_accesses(names):
    cubins = [cubin for cubin in cuda_toolchain.cubins() if cubin.match(f"{names}.sm_90.*")]
    need(cubins, "a build with nvcc for sm_90")
    for cubin, code in zip(cubins, cuobjdump("-sass", cubins), strict=True):
        used = collections.Counter(re.findall(r"\b(?:LD|ST|ATOM|RED|MEMBAR)[A-Z]*(?:\.\w+)*", code))
        assert "LDGSTS.E.BYPASS.128" in used
        assert "STG.E.128" in used or "reduce" in cubin.name  # A reduction stores no tile.
        # A kernel that checks its range also counts flags, with an addition that has no result.
        atomics = {name for name in used if "STRONG" in name or name.startswith("ATOM")}
        assert {name for name in atomics if not re.fullmatch(r"REDG?.E.ADD.STRONG.GPU", name)} == {
            "ATOMG.E.ADD.STRONG.GPU",
            "LDG.E.64.STRONG.GPU",
            "STG.E.64.STRONG.GPU",
        }
        # No generic or local access, and no fence.
        assert not {name.split(".")[0] for name in used} & {"LD", "ST", "LDL", "STL", "MEMBAR"}
