"""Our `DPOTrainer` beside TRL's own, in one process."""

import copy

import pytest
import torch
from PIL import Image

from dist_pref import UsageError
from tests import oracle
from tests.distributed.jobs.accelerated import ROWS, trl_trainer
from tests.parity import DEVICES, assert_same_metrics
from tests.tiny_vision import rows_with_images

VARIANTS = {
    "default": ("llama", {}),
    "lora": ("llama", {"lora": True, "ref_model_name_or_path": None}),
    "mixed-losses": (
        "llama",
        {"loss_type": ["ipo", "sft"], "ld_alpha": 0.5, "use_weighting": True, "learning_rate": 1.0},
    ),
    "precomputed": ("llama", {"precompute_ref_log_probs": True}),
    "unequal-prompts": ("llama", {"max_length": 14, "truncation_mode": "keep_end"}),
    "reentrant": ("llama", {"gradient_checkpointing_kwargs": {"use_reentrant": True}}),
    "experts": ("mixtral", {"router_aux_loss_coef": 0.1}),
}


def assert_same_logs(ours, theirs):
    assert len([line for line in theirs["lines"] if "loss" in line]) == 5 and "eval_loss" in theirs["lines"][-1]
    for got, want in zip(ours["lines"], theirs["lines"], strict=True):
        assert got.keys() == want.keys()
        assert_same_metrics(
            got, {k: v for k, v in want.items() if not k.endswith(("runtime", "second", "time", "mfu"))}
        )
    assert ours["generated"] == theirs["generated"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", VARIANTS)
def test_it_logs_what_trl_logs(tmp_path, model_pair, log, name, device):
    kind, keys = VARIANTS[name]
    keys = model_pair(kind) | keys | {"use_cpu": device == "cpu"}
    assert_same_logs(*(trl_trainer(ours, output_dir=str(tmp_path), **keys) for ours in (True, False)))
    assert "Head: fused" in log.text and "Layout: shared_prompt" in log.text


def test_it_runs_no_padding_and_each_prompt_once(tmp_path, model_pair):
    shapes = []

    def note(module, _, output):
        if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
            shapes.append(tuple(output.shape[:2]))

    with torch.nn.modules.module.register_module_forward_hook(note):
        trl_trainer(True, output_dir=str(tmp_path), **model_pair(), rows=[ROWS[0]] * 4, max_steps=1, use_cpu=True)
    assert shapes == [(1, 2 * (len("Say: yes no") + 3))] * 2  # a start token and two end tokens


def test_autocast_does_not_outlive_a_step(tmp_path, policy):
    trl_trainer(True, output_dir=str(tmp_path), **policy, bf16=True, max_steps=1, use_cpu=True)
    assert not torch.is_autocast_enabled("cpu")


def test_a_second_round_with_a_copy_as_its_reference(tmp_path, policy):
    rounds = []
    for ours in (True, False):
        model, keys = oracle.load(policy["model_name_or_path"]), {"output_dir": str(tmp_path), "use_cpu": True}
        trl_trainer(ours, model, **keys, max_steps=1)
        rounds.append(trl_trainer(ours, model, reference=copy.deepcopy(model), **keys))
    assert_same_logs(*rounds)


def test_an_encoder_decoder_is_refused(tmp_path, model_pair):
    model, reference = map(oracle.load, model_pair("t5").values())
    with pytest.raises(UsageError, match="encoder the answer"):
        trl_trainer(True, model, str(tmp_path), reference=reference, use_cpu=True)


def test_images_pass_through(tmp_path, model_pair):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [
        {key: [{"role": role, "content": row[key]}] for key, role in roles.items()}
        | {"images": list(map(Image.open, row["images"]))}
        for row in rows_with_images(tmp_path, [1, 2, 1, 1])
    ]
    keys = model_pair("llava") | {"rows": rows, "use_cpu": True}
    assert_same_logs(*(trl_trainer(ours, output_dir=str(tmp_path), **keys) for ours in (True, False)))


@pytest.mark.parametrize(
    "keys", [{"torch_compile": True}, {"neftune_noise_alpha": 5.0}, {"padding_free": True}], ids=str
)
def test_an_option_that_cannot_be_honoured_is_an_error(tmp_path, policy, keys):
    with pytest.raises(UsageError, match=f"{next(iter(keys))} is not supported"):
        trl_trainer(True, output_dir=str(tmp_path), **policy, **keys, use_cpu=True)
