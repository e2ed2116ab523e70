"""Imports point one way, and other libraries' private names are reached through one module."""

import ast
import importlib
import re

import pytest
import torch

from dist_pref import private
from tests.launching import ROOT

SOURCES = {file: ast.parse(file.read_text()) for file in sorted(ROOT.glob("dist_pref/**/*.py"))}
PACKAGES = ["common", "kernels", "losses", "parallel", "data", "backends", "models", "training", "cli", "integrations"]


def imported_by(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_module_imports():
    """A kernel's module that did not would only fail its trial, and the run be slower."""
    names = [".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for file in SOURCES]
    assert all(map(importlib.import_module, names))


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_only_those_before_it(package):
    later = tuple(f"dist_pref.{name}." for name in PACKAGES[PACKAGES.index(package) + 1 :])
    trees = [tree for file, tree in SOURCES.items() if file.is_relative_to(ROOT / "dist_pref" / package)]
    assert trees and [name for tree in trees for name in imported_by(tree) if name.startswith(later)] == []


def test_only_one_module_uses_other_libraries_private_names():
    others = [tree for file, tree in SOURCES.items() if file.name != "private.py"]
    nodes = [node for tree in others for node in ast.walk(tree)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    ours |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    ours |= {"_replace", "_asdict", "_fields", "_make", "_exit"}  # public in Python, despite their names
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {part for tree in others for name in imported_by(tree) for part in name.split(".")}
    assert {name for name in used - ours if re.match("_[a-zA-Z]", name)} == set()
    texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert private.OWNERS.keys() & (used | texts) == set() and "mock" not in used


@pytest.mark.parametrize("owner", sorted(set(private.OWNERS.values())))
def test_the_installed_libraries_have_every_private_name(owner):
    importlib.import_module(owner)
    assert all(private._checked(name) for name in private.OWNERS if private.OWNERS[name] == owner)


def test_a_name_that_has_gone_is_an_error_not_a_default(monkeypatch):
    monkeypatch.setitem(private.OWNERS, "ds_id", "json")  # a library without it
    with pytest.raises(private.LibraryChanged, match="ds_id in json"):
        private.is_zero3(torch.zeros(()))
    with pytest.raises(private.LibraryChanged, match="RenamedWrapper"):
        private.is_instance(None, "torch.nn.RenamedWrapper")
    with pytest.raises(private.LibraryChanged, match="renamed_helper"):
        private.with_globals(imported_by, renamed_helper=None)


def test_every_triton_launch_asks_for_fused_multiply_adds():
    """Triton 3.10 no longer fuses them by default, and 3.9 warns of that."""
    trees = [tree for tree in SOURCES.values() if "triton.language" in imported_by(tree)]
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    launches = [call for call in calls if isinstance(call.func, ast.Subscript)]
    assert len(launches) > 15 and all("enable_fp_fusion=True" in ast.unparse(launch) for launch in launches)
