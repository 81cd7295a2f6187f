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
ROUND_THE_README = """
import torch
import domain_parallel as dp

mesh = dp.init_mesh()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3, padding=1), torch.nn.GroupNorm(4, 16), torch.nn.GELU())
x = torch.randn(1, 3, 721, 144)
expected = model(x).square().mean().item()
{}
loss = model(x).square().mean()
loss.backward()
print(f"ratio {{loss.item() / expected:.3f}} with {{x.to_local().shape[2]}} rows")
"""


def run_example(name):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return printed.getvalue()


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(ranks, name):
    assert all(text.endswith("same as on one device\n") for text in ranks.run(run_example, name))


@pytest.mark.any_device
def test_the_two_lines_of_the_readme_run_under_torchrun(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "program.py").write_text(ROUND_THE_README.format("".join(blocks)))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, "--nproc-per-node=2", "program.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sorted(re.findall(r"ratio 1.000 with (\d+) rows", done.stdout)) == ["360", "361"]
