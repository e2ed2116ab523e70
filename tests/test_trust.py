"""Code that comes with a model runs only when asked for, and our own files hold none."""

import json
import re
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import dist_pref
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


def test_no_file_is_unpickled_by_our_code():
    loads = re.compile(r"\bimport (pickle|dill|joblib)|torch\.(load|save)\(|allow_pickle|yaml\.(unsafe_|full_)?load\(")
    assert [file for file in ROOT.glob("dist_pref/**/*.py") if loads.search(file.read_text())] == []


def test_only_the_engines_own_folder_holds_pickles(tmp_path, policy):
    output = Path(
        run(tmp_path, tiny.random_rows(3), **policy, save_strategy="steps", precompute_ref_log_probs=True).output_dir
    )
    suffixes = {file.suffix for file in output.rglob("*") if file.is_file() and "engine" not in file.parts}
    assert suffixes == {".safetensors", ".json", ".jsonl", ".yaml", ".jinja", ".md", ".png"}
