"""Oversized input is rejected by a process that runs under memory and CPU limits."""

import os
import subprocess
import sys

import pytest

RESOURCE_LIMITED_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from truepost.cli import main
sys.exit(main(sys.argv[1:]))
"""
FILES = {
    "long.csv": "x\n" + "1\n" * 5_000_100,
    "wide.csv": "1," * 200_000 + "1\n",
    "huge.py": "import pymc as pm\nwith pm.Model() as m: pm.Normal('x', shape=3_000_000)",
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
@pytest.mark.parametrize(
    "arguments",
    [
        "gaussian --data long.csv",
        "gaussian --data wide.csv",
        "huge.py",
        "gaussian --draws 999999999",
    ],
)
def test_size_limit_raises_before_resource_limits(arguments, tmp_path):
    for name in FILES.keys() & arguments.split():
        (tmp_path / name).write_text(FILES[name])
    process = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, "check", *arguments.split()],
        cwd=tmp_path,
        # BLAS reserves memory for every core.
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stdout) == (2, "")
    assert "limit" in process.stderr
