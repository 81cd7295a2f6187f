import contextlib
import io
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted(path.name for path in (ROOT / "examples").glob("*.py"))


def run_example(name):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return printed.getvalue()


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(ranks, name):
    assert all(text.endswith("same as on one device\n") for text in ranks.run(run_example, name))


@pytest.mark.any_device
def test_the_readme_program_runs_under_torchrun(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "program.py").write_text("".join(blocks))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, "--nproc-per-node=2", "program.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, second = re.findall(r"loss (\d\.\d+)", done.stdout)
    assert first == second
