"""Code that comes with a model runs only when asked for, and our own files hold none."""

import json
import re
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import dist_pref
from dist_pref.models.source import ModelSource
from tests import tiny
from tests.launching import ROOT
from tests.parity import run

CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

pathlib.Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

class OwnTokenizer(PreTrainedTokenizerFast):
    pass
"""
OWN = {
    "config.json": {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    },
    "tokenizer_config.json": {
        "tokenizer_class": "OwnTokenizer",
        "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]},
    },
}


@pytest.mark.parametrize("key", ["model_name_or_path", "ref_model_name_or_path"])
def test_a_models_own_code_runs_only_with_trust_remote_code(tmp_path, policy, key, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = Path(tiny.save_model(tmp_path / f"own_{key}")), tmp_path / "it-ran"
    (folder / "own.py").write_text(CODE.format(mark=str(mark)))
    for name, changes in OWN.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    keys = policy | {key: str(folder)}
    with pytest.raises(dist_pref.UsageError, match="trust_remote_code"):
        run(tmp_path, tiny.random_rows(3), **keys)
    assert not mark.exists()
    output = run(tmp_path, tiny.random_rows(3), **keys, trust_remote_code=True).output_dir
    assert mark.exists()
    saved = AutoModelForCausalLM.from_pretrained(output, trust_remote_code=True)
    assert type(saved).__name__ == ("OwnModel" if key == "model_name_or_path" else "LlamaForCausalLM")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An offline hub cache. Calling it adds a commit of a model whose code leaves a mark, and makes that `main`."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        monkeypatch.delitem(sys.modules, name)

    def commit(name, digit, code_from=""):
        repository = tmp_path / "hub" / f"models--me--{name}"
        folder = Path(tiny.save_model(repository / "snapshots" / (digit * 40)))
        (folder / "own.py").write_text(CODE.format(mark=str(tmp_path / f"ran-{digit}")))
        for file, changes in json.loads(json.dumps(OWN).replace('"own.', f'"{code_from}own.')).items():
            (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(folder.name)
        return folder.name

    return commit


def test_model_revision_pins_the_models_code(tmp_path, hub):
    first, _ = hub("model", "1"), hub("model", "2")
    keys = {"model_name_or_path": "me/model", "model_revision": first, "trust_remote_code": True}
    for _ in range(2):  # as the other ranks build the reference and the policy
        ModelSource("me/model", dist_pref.Config(**keys), first).skeleton()
    run(tmp_path, tiny.random_rows(3), **keys)
    assert [mark.name for mark in tmp_path.glob("ran-*")] == ["ran-1"]


def test_code_from_another_repository_needs_its_own_revision(tmp_path, hub):
    first, _ = hub("code", "1"), hub("code", "2")
    keys = {
        "model_name_or_path": "me/model",
        "model_revision": hub("model", "3", "me/code--"),
        "trust_remote_code": True,
    }
    with pytest.raises(dist_pref.UsageError, match=r"its code comes from me/code.*code_revision"):
        run(tmp_path, tiny.random_rows(3), **keys)
    run(tmp_path, tiny.random_rows(3), **keys, code_revision=first)
    assert [mark.name for mark in tmp_path.glob("ran-*")] == ["ran-1"]


def test_only_the_restricted_reader_unpickles_files():
    imports = r"\bimport (pickle|dill|joblib)|from pickle import (?!UnpicklingError\n)"
    loads = re.compile(imports + r"|torch\.(load|save)\(|allow_pickle|yaml\.(unsafe_|full_)?load\(")
    found = [file for file in ROOT.glob("dist_pref/**/*.py") if loads.search(file.read_text())]
    # test_export.py shows that these two, the readers of torch's and of DeepSpeed's checkpoints, run no code.
    readers = {ROOT / "dist_pref/backends/checkpoints.py", ROOT / "dist_pref/backends/deepspeed/weights.py"}
    workers = ROOT / "dist_pref/data/tokenize/workers.py"
    assert set(found) == {*readers, workers}
    # The workers load no file, only the rows that their parent has just pickled for them.
    assert re.findall(r"pickle\.\w+(?:\(\w+\))?", workers.read_text()) == ["pickle.dumps", "pickle.loads(entry)"]
    assert len(loads.findall(workers.read_text())) == 1


def test_only_the_engines_own_folder_holds_pickles(tmp_path, policy):
    output = Path(
        run(tmp_path, tiny.random_rows(3), **policy, save_strategy="steps", precompute_ref_log_probs=True).output_dir
    )
    suffixes = {file.suffix for file in output.rglob("*") if file.is_file() and "engine" not in file.parts}
    assert suffixes == {".safetensors", ".json", ".jsonl", ".yaml", ".jinja", ".md", ".png"}
