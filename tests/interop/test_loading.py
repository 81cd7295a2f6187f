"""A module with rules for another package loads when that package does, and not before."""

import importlib
import importlib.util
import sys

import pytest

from domain_parallel import interop


@pytest.fixture
def packages(tmp_path, monkeypatch):
    (tmp_path / "their_package").mkdir()
    (tmp_path / "their_package" / "__init__.py").write_text("")
    (tmp_path / "their_package" / "kernels.py").write_text("KERNEL = 7")
    (tmp_path / "our_rules.py").write_text("from their_package.kernels import KERNEL")
    (tmp_path / "our_old_rules.py").write_text("from their_package.kernels import RENAMED")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("their_package", "their_package.kernels", "our_rules"):
        sys.modules.pop(name, None)


def test_rules_wait_for_their_package(packages):
    interop.load_with("their_package.kernels", "our_rules")
    assert "their_package" not in sys.modules
    assert importlib.util.find_spec("their_package.kernels") and "our_rules" not in sys.modules
    importlib.import_module("their_package.kernels")
    assert sys.modules["our_rules"].KERNEL == 7


def test_rules_load_at_once_after_their_package(packages):
    importlib.import_module("their_package.kernels")
    interop.load_with("their_package.kernels", "our_rules")
    assert sys.modules["our_rules"].KERNEL == 7


def test_a_release_that_our_rules_do_not_fit_still_imports(packages):
    interop.load_with("their_package.kernels", "our_old_rules")
    with pytest.warns(UserWarning, match="no rules for this release of their_package.kernels"):
        assert importlib.import_module("their_package.kernels").KERNEL == 7
