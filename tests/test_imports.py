"""`when_imported` calls back once a module is complete, and leaves it as it would have been."""

import importlib
import importlib.util
import inspect
import sys

import pytest

from torch_softmax_ext._imports import when_imported


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    path = tmp_path / "awaited.py"
    path.write_text("value = 1\n")
    yield path
    sys.modules.pop("awaited", None)


def watch():
    seen = []
    when_imported("awaited", lambda: seen.append(sys.modules["awaited"].value))
    return seen


def test_it_calls_back_after_the_import_and_not_after_a_look_up(source):
    first, second = watch(), watch()
    assert importlib.util.find_spec("awaited").origin == str(source)
    assert first == second == []
    module = importlib.import_module("awaited")
    assert first == second == [1]
    assert module.__loader__.get_source("awaited") == inspect.getsource(module) == "value = 1\n"


def test_it_calls_back_at_once_for_a_module_that_is_there(source):
    importlib.import_module("awaited")
    assert watch() == [1]


def test_a_missing_module_stays_missing(source):
    source.unlink()
    watch()
    assert importlib.util.find_spec("awaited") is None
