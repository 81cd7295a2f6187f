"""The built wheel works away from the repository."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_trains_beside_a_users_own_models_package(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    for folder in ("domain_parallel", "models", "configs"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    files = {path.relative_to(source).as_posix() for path in source.rglob("*.*")}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source], check=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(site)
    assert packed == {"domain_parallel/" + name.removeprefix("domain_parallel/") for name in files}

    for name in ("models", "configs"):
        (work / name).mkdir(parents=True)
        (work / name / "__init__.py").write_text("raise ImportError('this package belongs to the user')")
    script = (
        "from importlib.metadata import distribution; import domain_parallel.models as models;"
        f"assert models.__file__.startswith({str(site)!r});"
        "(script,) = distribution('domain-parallel').entry_points; assert script.name == 'domain-parallel';"
        "raise SystemExit(script.load()())"
    )
    arguments = ["train", "train.steps=1", "data.pde.samples=5"]
    subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=work, env={**os.environ, "PYTHONPATH": str(site)}, check=True
    )
    assert len(list(work.glob("runs/fno-regression-*/summary.json"))) == 1
