"""The project's parts import one another in one direction."""

import ast
import graphlib

from tests.support.processes import ROOT

PACKAGE = ROOT / "jaxscan"


# Each part of the package may import only those that come before it.
LAYERS = [
    "_jax_compat", "_compiler", "_runtime", "_tuning", "_operation", "_sharding", "_operators",
    "_layers", "_reference", "_primitives", "_fusion", "_api", "_patch", "reference", "nn",
    "signal", "__init__", "_cli", "__main__",
]  # fmt: skip


def imports(path, package="jaxscan", depth=1):
    """Lists the parts of a package that a file imports, but for those that only name a type."""
    statements = ast.parse(path.read_text()).body
    kept = [x for x in statements if not ast.unparse(x).startswith("if TYPE_CHECKING:")]
    for node in ast.walk(ast.Module(kept, [])):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == package:
            for alias in node.names:
                yield from f"{node.module}.{alias.name}".split(".")[depth : depth + 1]


def test_each_layer_imports_only_those_below_it():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert set(imports(path)) & set(LAYERS) <= set(LAYERS[: LAYERS.index(layer) + 1]), path


def test_each_package_of_the_compiler_imports_only_those_below_it():
    layers = ["scalar", "tensor", "kernel", "rules", "passes", "codegen", "associative", "loop"]
    for index, layer in enumerate(layers):
        for path in (PACKAGE / "_compiler" / layer).rglob("*.py"):
            assert set(imports(path, depth=2)).isdisjoint(layers[index + 1 :]), path


def test_the_compiler_runs_no_process_and_opens_no_file():
    forbidden = {"os", "subprocess", "tempfile", "shutil", "ctypes", "open"}
    forbidden |= {f"{verb}_{kind}" for verb in ("read", "write") for kind in ("text", "bytes")}
    for path in (PACKAGE / "_compiler").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.alias | ast.ImportFrom | ast.Name | ast.Attribute):
                names = {getattr(node, field, None) for field in ("name", "module", "id", "attr")}
                assert not names & forbidden, path


def test_what_tests_share_is_in_no_test_module():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not [name for name in imports(path, "tests", 2) if name.startswith("test_")], path


def part_of(module):
    """The tests and the benchmarks are one part each, and so is each tool."""
    names = module.split(".")
    return ".".join(names[:2]) if names[0] == "tools" else names[0]


def test_tests_benchmarks_and_tools_import_in_one_direction():
    folders, uses = ("jaxscan", "examples", "benchmarks", "tools", "tests"), {}
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        modules = []
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                modules += [prefix + alias.name for alias in node.names]
        part = part_of(".".join(path.relative_to(ROOT).with_suffix("").parts))
        used = {part_of(name) for name in modules if name.split(".")[0] in folders} - {part}
        assert "tests" not in used, path
        uses.setdefault(part, set()).update(used)
    assert {"benchmarks", "tools.emulator"} <= uses["tests"]
    assert not uses["jaxscan"]
    graphlib.TopologicalSorter(uses).prepare()  # It raises on a cycle.
