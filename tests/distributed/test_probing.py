"""The probes borrow the GPU from a model that stays on the host, and leave that model as it was."""

from functools import partial
from unittest import mock

import pytest
import torch

import dist_pref
from dist_pref.models import prepare
from dist_pref.models.probe.model import probe
from dist_pref.models.probe.placement import copied_to, run_on_borrowed_gpu
from dist_pref.models.score.mixers import keep_fla_where_it_runs, teach_packed_rows
from tests import oracle
from tests.distributed.test_shipping import ROWS, launch  # noqa: F401
from tests.families import models_of
from tests.parity import DEVICES, assert_equals_oracle


def places(model):
    return {
        name: (id(p), p.device, p.dtype, p.data_ptr()) for name, p in model.named_parameters(remove_duplicate=False)
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family, resident", [("llama", 2), ("llama", 1), ("gpt-oss", 0), ("qwen3.5", 0)])
def test_layers_without_room_are_copied_one_at_a_time(model_pair, family, resident, device):
    model = oracle.load(models_of(model_pair, family, tied=True)["model_name_or_path"]).bfloat16()
    model.set_attn_implementation("eager")
    keep_fla_where_it_runs(model)
    run_probe = partial(probe, model, mixers=teach_packed_rows(model), may_upcast=True)
    want, before, layers, seen = run_probe(torch.device("cpu")), places(model), model.model.layers, set()
    on_host = {weight.data_ptr() for weight in model.parameters()}

    def note_copied_layers(*_):
        seen.add(tuple(all(weight.data_ptr() not in on_host for weight in layer.parameters()) for layer in layers))

    for layer in layers:
        layer.input_layernorm.register_forward_hook(note_copied_layers)
    hooks = [(list(layer._forward_pre_hooks), list(layer._forward_hooks)) for layer in layers]
    room = sum(p.nbytes for p in model.parameters()) - sum(p.nbytes for p in layers[resident:].parameters())
    with copied_to(model, torch.device(device), room):
        assert run_probe(torch.device(device)) == want and want.why_no_sharing is None
    assert seen == [{(True, False), (False, True)}, {(True, False), (True, True)}, {(True, True)}][resident]
    assert places(model) == before
    assert [(list(layer._forward_pre_hooks), list(layer._forward_hooks)) for layer in layers] == hooks


@pytest.mark.gpu
@pytest.mark.parametrize("fits", [True, False])
def test_the_gpu_is_given_back_and_the_cpu_serves_if_it_is_too_small(policy, fits):
    model, device = oracle.load(policy["model_name_or_path"]), torch.device("cuda", 0)
    before, held = places(model), torch.cuda.memory_allocated()

    def probes(device):
        assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {device}
        if device.type == "cuda" and not fits:
            torch.empty(2**40, device=device)
        return device.type

    assert run_on_borrowed_gpu(model, device, probes) == ("cuda" if fits else "cpu")
    assert places(model) == before and torch.cuda.memory_allocated() - held < 2**12  # RoPE's buffers may stay


def train_noting_probes(**keys):
    """A job. On a GPU, no layer has room to stay there."""
    with (
        mock.patch.object(prepare, "probe", wraps=probe) as probes,
        mock.patch("dist_pref.models.probe.placement._RESIDENT", 0),
    ):
        dist_pref.train(dist_pref.Config(**keys))
    return {"devices": [call.args[1].type for call in probes.call_args_list]}


@pytest.mark.parametrize("backend, own_reference, count", [("fsdp2", True, 2), ("zero3", False, 1)])
def test_each_set_of_files_is_probed_once_on_the_runs_device(launch, backend, own_reference, count):  # noqa: F811
    keys = {"backend": backend} | ({} if own_reference else {"ref_model_name_or_path": None})
    config, ranks = launch(ROWS[:8], f"{__name__}:train_noting_probes", **keys)
    device = "cpu" if config.use_cpu else "cuda"
    assert [rank["devices"] for rank in ranks] == [[device] * count, []]
    assert_equals_oracle(config, ROWS[:8], device, ranks=2)


def test_a_model_that_rescales_its_weights_for_inference_is_alike_on_all_ranks(launch, model_pair):  # noqa: F811
    models = model_pair("rwkv", rescale_every=1) | {"ref_model_name_or_path": None}
    config, _ = launch(ROWS[:4], **models, backend="ddp", loss_type="simpo")
    # The oracle runs in `eval` mode, so it gets the same weights with a config that never rescales them.
    config = config.model_copy(update={"model_name_or_path": model_pair("rwkv", rescale_every=0)["model_name_or_path"]})
    assert_equals_oracle(config, ROWS[:4], "cpu" if config.use_cpu else "cuda", ranks=2)
