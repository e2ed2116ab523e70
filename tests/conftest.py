import functools
import json
import os
import tempfile
from importlib.metadata import version

import numpy as np
import pytest
import torch

# Both are read on import, before any fixture could set them.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
_datasets_cache = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = _datasets_cache.name


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_unconfigure():
    _datasets_cache.cleanup()


@pytest.fixture(scope="session")
def model_pair(tmp_path_factory):
    """Makes the config keys for a tiny policy and a reference that differs from it."""
    from tests import tiny, tiny_vision

    @functools.cache
    def make(kind="llama", **overrides):
        folder = tmp_path_factory.mktemp(kind)
        overrides = {key: list(value) if isinstance(value, tuple) else value for key, value in overrides.items()}
        overrides = {key: json.loads(value) if key == "rope_parameters" else value for key, value in overrides.items()}
        save = tiny_vision.save_model if kind in tiny_vision.FAMILIES else tiny.save_model
        return {
            "model_name_or_path": save(folder / "policy", kind, **overrides),
            "ref_model_name_or_path": save(folder / "reference", kind, drift=0.01, **overrides),
        }

    return make


@pytest.fixture
def policy(model_pair):
    return {"model_name_or_path": model_pair()["model_name_or_path"]}


@pytest.fixture
def log(caplog):
    caplog.set_level("INFO", "dist_pref")
    return caplog


@pytest.fixture
def read(tmp_path, policy):
    """Each kept pair as the text of its prompt, chosen and rejected tokens."""
    import dist_pref
    from dist_pref.cli.inspect import inspect_lines
    from tests import tiny

    as_text = tiny.make_tokenizer().decode

    def read(rows, tokenizer=None, decode=as_text, **keys):
        if tokenizer:
            keys["model_name_or_path"] = tiny.save_model(tmp_path / "model", tokenizer=tokenizer)
        name = tiny.write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else str(rows)
        lines = inspect_lines(dist_pref.Config(**policy | keys, dataset_name=name), as_json=True)
        return [tuple(map(decode, json.loads(line).values())) for line in lines]

    return read


@pytest.fixture
def loaded(monkeypatch):
    """The models of each run."""
    from dist_pref.training import train as loop

    found, load = [], loop.load_models
    monkeypatch.setattr(loop, "load_models", lambda *args: found.append(load(*args)) or found[-1])
    return found


@pytest.fixture(params=["torch", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def way(request):
    return request.param


@pytest.fixture
def kernels(way, monkeypatch):
    from dist_pref.kernels.layer import elementwise
    from dist_pref.kernels.layer import torch_impl as torch_layers

    if way == "interpreter" and torch.cuda.is_available():
        pytest.skip("the kernels are compiled on this machine")
    if way == "interpreter" and version("triton").startswith("3.6") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter cannot run loops under NumPy 2.4")
    kernels = torch_layers if way == "torch" else pytest.importorskip("dist_pref.kernels.triton_layers")
    monkeypatch.setattr(elementwise, "elementwise_kernels", lambda *_: kernels)
    return kernels


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def dtype(request, way):
    if way == "interpreter" and request.param == torch.bfloat16:
        pytest.skip("Triton's interpreter has no bfloat16 arithmetic")
    return request.param


@pytest.fixture
def draw(way, dtype):
    torch.manual_seed(0)
    return lambda *shape, dtype=dtype: torch.randn(shape).to("cuda" if way == "cuda" else "cpu", dtype)
