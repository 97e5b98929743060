"""The examples run from any folder. Each checks its own results."""

import pytest

from tests.support.processes import ROOT, python


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("quickstart", "times faster"),
        pytest.param("sequence_parallel", "agree", marks=pytest.mark.ci),
        pytest.param("packed_training", "The loss falls", marks=pytest.mark.ci),
        pytest.param("advantages", "agree", marks=pytest.mark.ci),
        pytest.param("kalman", "statsmodels agrees", marks=pytest.mark.ci),
        pytest.param("recall", "The model recalls", marks=pytest.mark.ci),
        pytest.param("fit_filter", "The error falls", marks=pytest.mark.ci),
        pytest.param("volatility", "agrees with arch", marks=pytest.mark.ci),
    ],
)
def test_example(tmp_path, name, words):
    # The examples run long loops, for which XLA's optimiser must be on, as it is for users.
    script = ROOT / f"examples/{name}.py"
    assert words in python("-W", "error::RuntimeWarning", script, cwd=tmp_path, XLA_FLAGS="")
    if plot := {"kalman": "kalman.png", "fit_filter": "filter.png"}.get(name):
        assert (tmp_path / plot).read_bytes().startswith(b"\x89PNG")
