"""The report page, in a real browser, and TensorBoard's log."""

import html.parser
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from data_files import weather
from jobs import TINY, completed, losses, succeed, summary

NAME, UNITS = "<img src=x onerror=alert(1)> 温度", "</td><script>alert(1)</script>$^{"
# The page's own policy forbids scripts, so a page beside it looks into it.
LOOK = """<iframe src="report.html" width=800 onload="
const d = this.contentDocument, all = s => [...d.querySelectorAll(s)];
document.body.textContent = JSON.stringify({
  widths: all('img').map(i => i.naturalWidth), scripts: all('script').length, cells: all('td').map(c => c.innerText),
  titles: all('h1, h2').map(h => h.innerText), overflow: d.documentElement.scrollWidth > 800})"></iframe>"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    data = weather(20).rename(sst=NAME)
    data[NAME].attrs["units"] = UNITS
    data[[NAME]].to_zarr(root / "a.zarr", consolidated=False)
    folder = root / "drawn <b>&amp;"
    succeed("task=forecast", "train.steps=3", "mesh.domain=[1,2]", f"data.path={root}/a.zarr", f"run.dir={folder}")
    return folder


def test_the_page_needs_no_other_file_and_keeps_text_as_text(folder):
    tags, parser = [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed((folder / "report.html").read_text(encoding="utf-8"))
    assert not {"script", "link", "b"} & {tag for tag, _ in tags}
    assert [own["src"][:22] for _, own in tags if "src" in own] == ["data:image/png;base64,"] * 5


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_a_browser_shows_all_its_parts(folder, tmp_path):
    shutil.copy(folder / "report.html", tmp_path)
    (tmp_path / "look.html").write_text(LOOK)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/profile"]
    page = subprocess.run([*command, (tmp_path / "look.html").as_uri()], capture_output=True, text=True, timeout=120)
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", page.stdout, re.S)[1]))
    titles = ["Training loss", "Fields", "Errors", "Error by lead time", "Spectra", "Decomposition", "Configuration"]
    assert seen["titles"] == [f"fno forecast: {folder}", *titles]
    assert len(seen["widths"]) == 5 and min(seen["widths"]) > 500 and not seen["scripts"] and not seen["overflow"]
    assert {NAME, UNITS, "4 to 6", f"{summary(folder)['test_rmse']:.4g}"} <= set(seen["cells"])


def test_tensorboard_has_each_step_once_after_a_resumption(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    keys = [*TINY, "run.tensorboard=true", "train.checkpoint_every=2", f"run.dir={tmp_path}"]
    succeed(*keys, "train.steps=3", "mesh.domain=2")
    shutil.rmtree(tmp_path / "checkpoints/step-00000003")
    succeed(*keys, "train.steps=4")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses(tmp_path))
    assert [event.value for event in events.Scalars("test_rmse")] == pytest.approx([summary(tmp_path)["test_rmse"]])


def _hide_tensorboard():
    sys.modules["tensorboard"] = None


def test_a_missing_tensorboard_is_named_before_anything_is_written(tmp_path):
    run = completed(*TINY, "run.tensorboard=true", f"run.dir={tmp_path}/run", prepare=_hide_tensorboard)
    assert run.status == 1 and "domain-parallel[tensorboard]" in run.stderr and not any(tmp_path.iterdir())
