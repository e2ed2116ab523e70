import functools
import gc
import json
import os
import sys
import tempfile
from contextlib import nullcontext, suppress

import pytest
import torch

from tests.grids import needless_cases
from tests.launching import Ranks, collect_less_often, forked_ranks, freezing_new_imports
from tests.ways import device_of, speed_up_interpreter

collect_less_often()
# Both are read on import, before any fixture could set them.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
_datasets_cache = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = _datasets_cache.name
if sys.platform == "linux":
    # The ranks inherit this. They outnumber the cores, and would spend their time preempting each other's gloo threads.
    with suppress(OSError):  # a sandbox may refuse it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        forked_ranks()  # starts the fork servers before the workers, which then share them


def pytest_collection_modifyitems(config, items):
    """Deselects the needless cases of grids, and cases for absent hardware, so that a skip always means something."""
    has = {"gpu": torch.cuda.is_available()}
    has["hopper"] = has["gpu"] and torch.cuda.get_device_capability()[0] == 9
    absent = {item for item in items for mark in has if item.get_closest_marker(mark) and not has[mark]}
    dropped = absent | needless_cases(items)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    speed_up_interpreter()
    gc.freeze()  # or each collection would walk the libraries


def pytest_unconfigure():
    gc.unfreeze()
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


@pytest.fixture(scope="session")
def reward_model(model_pair, tmp_path_factory):
    """The config keys for a tiny reward model."""
    from tests import tiny

    folder = tiny.save_classifier(tmp_path_factory.mktemp("reward"), model_pair()["model_name_or_path"])
    return {"task": "reward", "model_name_or_path": folder}


@pytest.fixture(scope="session")
def two_ranks():
    """By device: a process group serves only one."""
    with Ranks() as on_cpu, Ranks() as on_gpu:
        yield {"cpu": on_cpu, "cuda": on_gpu}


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
def loaded():
    """A hook, and the list of the models of each run that is given it."""
    from dist_pref.training.loop import Hook

    class Loaded(Hook, list):
        def start(self, state):
            self.append(state.models)

    return Loaded()


@pytest.fixture(autouse=True)
def shortcuts(request):
    from tests.faults import without_curves, without_fsync

    curves = nullcontext() if request.node.get_closest_marker("draws_curves") else without_curves()
    with freezing_new_imports(), without_fsync(), curves:
        yield


@pytest.fixture(autouse=True)
def own_process_group():
    """A run keeps its process group until Python exits. Later tests would take their rank and size from it."""
    yield
    if torch.distributed.is_initialized():
        gc.collect()  # a wrapper that outlives the run keeps the group's threads alive
        torch.distributed.destroy_process_group()


@pytest.fixture
def kernels(way, monkeypatch):
    """The elementwise kernels of `way`, which every layer then uses."""
    from dist_pref.kernels.layer import elementwise

    def why_plain(device, _):
        return "the test asks" if way == "torch" or device.type != device_of(way) else None

    monkeypatch.setattr(elementwise, "why_plain_elementwise", why_plain)
    return elementwise.elementwise_kernels(torch.device(device_of(way)), None)


@pytest.fixture
def draw(way, dtype):

    torch.manual_seed(0)
    return lambda *shape, dtype=dtype: torch.randn(shape).to(device_of(way), dtype)


@pytest.fixture
def gated_matmuls(kernels, way, monkeypatch):
    """Counts the kernel's launches, and lets it run without its trial."""
    from dist_pref.kernels.layer import gated_matmul, mlp

    def why_not(device, *_):
        return None if device.type == device_of(way) else "the test runs it elsewhere"

    launches, launch = [], gated_matmul.run
    monkeypatch.setattr(mlp, "why_no_gated_matmul", why_not)
    monkeypatch.setattr(gated_matmul, "run", lambda *args: launches.append(1) or launch(*args))
    return launches


@pytest.fixture
def cudnn_in_plain_torch(monkeypatch):
    """Makes rows of a few tokens long ones, and gives the CPU cuDNN's two operators. Counts the forward's calls."""
    from dist_pref import private
    from dist_pref.kernels.attention import dispatch, long

    calls = []

    def scores(query, key, is_causal, scale):
        products = scale * query @ key.repeat_interleave(query.shape[1] // key.shape[1], 1).mT
        return products + torch.full_like(products, -torch.inf).triu(1) if is_causal else products

    def forward(query, key, value, is_causal, scale):
        calls.append(is_causal)
        own, values = scores(query, key, is_causal, scale), value.repeat_interleave(query.shape[1] // key.shape[1], 1)
        return own.softmax(3) @ values, own.logsumexp(3, keepdim=True)

    def backward(upstream, query, key, value, output, sums, is_causal, scale):
        group = query.shape[1] // key.shape[1]
        weights = (scores(query, key, is_causal, scale) - sums).exp()
        key, value = (states.repeat_interleave(group, 1) for states in (key, value))
        products = scale * weights * (upstream @ value.mT - (upstream * output).sum(3, keepdim=True))
        of_keys = (each.unflatten(1, (-1, group)).sum(2) for each in (products.mT @ query, weights.mT @ upstream))
        return products @ key, *of_keys

    monkeypatch.setattr(private, "cudnn_attention", forward)
    monkeypatch.setattr(private, "cudnn_attention_backward", backward)
    monkeypatch.setattr(long, "GRAIN", 8)
    monkeypatch.setattr(dispatch, "MAX_SHORT", 16)
    monkeypatch.setattr(dispatch.Cudnn, "why_unusable", staticmethod(lambda *_: None))
    monkeypatch.setattr(dispatch, "trial_fault", lambda *_: None)
    return calls
