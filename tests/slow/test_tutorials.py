"""Follows each tutorial in an empty folder, as a reader would.

- A `python` or `yaml` block whose first line is a comment with just a file name is saved under that name, without that
  line. If a folder below examples/ has a file of that name, the two must be equal.
- An `sh` block is run, and must succeed.
- A `text` block that follows one must match its standard output, line by line. Numbers, runs of spaces and empty lines
  do not count, and a line `...` stands for any lines.
- Other blocks, such as `console`, are only there to be read.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TUTORIALS = sorted((ROOT / "docs" / "tutorials").glob("*.md"))
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w./-]+\.\w+)\n")
NUMBER = re.compile(r"[-+]?\d+(,\d{3})*(\.\d+)?(e[-+]?\d+)?")
SECONDS = 600  # for one block


def outline(text):
    return [" ".join(NUMBER.sub("#", line).split()) for line in text.splitlines() if line.strip()]


def matches(shown, printed):
    pattern = "".join("(.*\n)*" if line == "..." else re.escape(line) + "\n" for line in outline(shown))
    return bool(re.fullmatch(pattern, "".join(line + "\n" for line in outline(printed))))


def save(name, text, folder):
    examples = [path.read_text() for path in (ROOT / "examples").glob(f"*/**/{name}")]
    assert not examples or text in examples, f"{name} differs from the file of that name below examples/"
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)


def run(commands, folder):
    """The standard output. The commands get a session of their own, so that no rank outlives them."""
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        ["bash", "-ec", commands], cwd=folder, env=environment, start_new_session=True, **pipes
    ) as job:
        try:
            printed, errors = job.communicate(timeout=SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGTERM)  # which torchrun passes on to its ranks
    assert job.returncode == 0, f"{commands}ended with status {job.returncode}:\n{printed}{errors}"
    return printed


def follow(page, folder):
    """Return the number of outputs that were compared."""
    commands, printed, compared = None, "", 0
    for language, text in BLOCK.findall(page):
        if language == "sh":
            commands, printed = text, run(text, folder)
        elif language == "text" and commands:
            assert matches(text, printed), f"{commands}printed:\n{printed}\nbut the tutorial shows:\n{text}"
            compared += 1
        else:
            commands = None
            if language in ("python", "yaml") and (named := FILE_NAME.match(text)):
                save(named[1], text[named.end() :], folder)
    return compared


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_a_tutorial_prints_what_it_shows(page, tmp_path):
    assert follow(page.read_text(), tmp_path) > 0


@pytest.mark.parametrize(
    ("shown", "printed", "expected"),
    [
        ("loss 0.5  in 1,200 steps", "loss   -3e-05 in 7 steps\n", True),
        ("...\nb\n...\nd", "a\n\nb\nd\n", True),
        ("loss 0.5", "loss nan", False),
        ("a", "a\nb", False),
        ("b\n...\na", "a\nb", False),
    ],
)
def test_what_counts_as_the_same_output(shown, printed, expected):
    assert matches(shown, printed) == expected


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("```sh\nfalse\necho on\n```", "ended with status 1"),
        ("```yaml\n# a.yaml\nb: c\n```\n```sh\ncat a.yaml\n```\n```text\nb: d\n```", r"printed:\s+b: c\n"),
        ("```python\n# make_globe.py\npass\n```", "differs from the file"),
    ],
)
def test_a_wrong_tutorial_fails(page, complaint, tmp_path):
    with pytest.raises(AssertionError, match=complaint):
        follow(page, tmp_path)
