"""The CUDA kernels on random views, under hostile schedules and the sanitizers.

Each trial checks that chained, run twice, and two_pass give the same bits, and that all three
strategies match a plain loop where the operator is exact.
"""

import pytest

from tools import emulator


def stress(build, *arguments):
    result = emulator.run_program(f"stress_{build}", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("subjects", ["interval", "builtins"])
@pytest.mark.parametrize(
    ("build", "first_seed", "trials", "elements", "resident_blocks", "levels"),
    [
        pytest.param("plain", 0, 150, 40_000, 64, 8, marks=pytest.mark.slow),
        ("plain", 1000, 150, 5000, 2, 5),
        pytest.param("address", 2000, 100, 20_000, 6, 5, marks=pytest.mark.ci),
        pytest.param("thread", 3064, 32, 2000, 4, 3, marks=pytest.mark.ci),
    ],
)
def test_random_trials(subjects, build, first_seed, trials, elements, resident_blocks, levels):
    depths = stress(build, subjects, first_seed, trials, elements, resident_blocks)
    assert max(map(int, depths.split())) >= levels


@pytest.mark.parametrize(
    ("build", "first_seed", "trials", "elements", "resident_blocks"),
    [
        pytest.param("plain", 0, 3000, 20_000, 64, marks=pytest.mark.slow),
        ("plain", 4000, 300, 5000, 2),
        pytest.param("address", 5000, 240, 5000, 6, marks=pytest.mark.ci),
        pytest.param("thread", 6000, 120, 2000, 4, marks=pytest.mark.ci),
    ],
)
def test_families(build, first_seed, trials, elements, resident_blocks):
    """Each trial runs an instance twice, and both runs must match the loop."""
    met = stress(build, "families", first_seed, trials, elements, resident_blocks)
    assert {line.split()[1] for line in met.splitlines()} == {
        *("Rows", "PackedRows", "LongLines", "SerialPanels", "ChainedPanels"),
        *("RowReductions", "PanelReductions", "ChainedPanelReductions"),
    }


@pytest.mark.parametrize("build", ["plain", pytest.param("address", marks=pytest.mark.ci)])
def test_tiles_past_2_to_the_32(build):
    stress(build, "far")
