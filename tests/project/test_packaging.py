"""What the build does where it cannot work."""

import subprocess

from tests.support.processes import ROOT


def test_on_windows_it_stops_before_it_looks_for_a_compiler(tmp_path):
    command = ["cmake", "-S", ROOT, "-B", tmp_path, "-DCMAKE_SYSTEM_NAME=Windows"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0
    assert "does not build on Windows" in result.stderr
    assert "compiler" not in result.stdout
