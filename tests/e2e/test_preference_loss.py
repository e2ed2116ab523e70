"""`PreferenceLoss` in one process. test_own_loop.py has it under each wrapper."""

import pytest
import torch
from peft import IA3Config, get_peft_model

from dist_pref import PreferenceLoss, UsageError
from tests import oracle, tiny
from tests.distributed.jobs.own_loop import padded
from tests.parity import assert_same_metrics

ROWS = tiny.random_rows(4)


def assert_equals_oracle(model, reference, batch, loss_of, **keys):
    loss, metrics = loss_of(**batch)
    want_loss, want = oracle.score(model, reference, ROWS, **keys)
    assert_same_metrics(metrics, want)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    ours, theirs = (torch.cat([g.flatten() for g in torch.autograd.grad(each, trained)]) for each in (loss, want_loss))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize(
    "kind, keys",
    [
        ("llama", {"loss_type": ["ipo", "sft"], "ld_alpha": 0.5}),
        ("mixtral", {"router_aux_loss_coef": 0.1}),
        ("bloom", {}),
    ],
)
@pytest.mark.parametrize("padding", ["right", "left"])
def test_loss_metrics_and_gradients(model_pair, kind, keys, padding):
    model, reference = map(oracle.load, model_pair(kind).values())
    batch = padded(ROWS)
    if padding == "left":
        shifts = (1 - batch["attention_mask"]).sum(1).tolist()
        batch = {name: torch.stack(list(map(torch.roll, rows, shifts))) for name, rows in batch.items()}
    assert_equals_oracle(model, reference, batch, PreferenceLoss(model, reference, **keys), **keys)


def test_a_peft_model_is_its_own_reference(tmp_path, policy):
    base = policy["model_name_or_path"]
    model = oracle.load(tiny.save_adapter(tmp_path, base, target_modules=["q_proj", "lm_head"]))
    assert_equals_oracle(model, oracle.load(base), padded(ROWS), PreferenceLoss(model))


@pytest.mark.parametrize("copies", [1, 2])
def test_an_encoder_decoder(model_pair, copies):
    model, reference = map(oracle.load, model_pair("t5").values())

    def pad(columns, filler):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row[c]) for c in columns for row in ROWS], True, filler)

    ids = pad(["prompt_ids"] * copies, -1)
    batch = {
        "input_ids": ids.clamp(min=0),
        "attention_mask": ids >= 0,
        "labels": pad(["chosen_ids", "rejected_ids"], -100),
    }
    assert_equals_oracle(model, reference, batch, PreferenceLoss(model, reference))


def test_several_forwards_in_one_backward(model_pair):
    model, reference = map(oracle.load, model_pair().values())
    model.train().gradient_checkpointing_enable()
    loss_of, batch, parameters = PreferenceLoss(model, reference), padded(ROWS), list(model.parameters())
    loss = model(**batch).loss + loss_of(**padded(ROWS[:2]))[0] + loss_of(**padded(ROWS[2:]), use_cache=False)[0]
    ours = torch.autograd.grad(loss, parameters)
    theirs = torch.autograd.grad(model(**batch).loss + 2 * oracle.score(model, reference, ROWS)[0], parameters)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
    assert model.config._attn_implementation == "eager"


def test_another_kind_of_adapter_on_the_head_runs_unfused(policy, log):
    base = policy["model_name_or_path"]
    adapter = IA3Config(target_modules=["v_proj", "lm_head"], feedforward_modules=[], init_ia3_weights=False)
    model = get_peft_model(oracle.load(base), adapter)
    assert_equals_oracle(model, oracle.load(base), padded(ROWS), PreferenceLoss(model))
    assert "Head: unfused" in log.text


def test_what_would_train_wrongly_is_refused(tmp_path, policy, model_pair):
    merged = oracle.load(tiny.save_adapter(tmp_path, policy["model_name_or_path"]))
    merged.merge_adapter()
    with pytest.raises(UsageError, match="is merged"):
        PreferenceLoss(merged)
    experts, reference = map(oracle.load, model_pair("mixtral").values())
    experts.train().gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(UsageError, match="use_reentrant"):
        PreferenceLoss(experts, reference)(**padded(ROWS))


def test_misuse_is_explained(model_pair):
    model, reference = map(oracle.load, model_pair().values())
    batch = padded(ROWS)
    for message, misuse in {
        "needs a reference": lambda: PreferenceLoss(model),
        "the model itself": lambda: PreferenceLoss(model, model),
        "Did you mean 'beta'": lambda: PreferenceLoss(model, reference, betta=1),
        "do not shift": lambda: PreferenceLoss(model, reference)(**batch | {"labels": batch["labels"][:, 1:]}),
        "next token": lambda: PreferenceLoss(model, reference)(**batch | {"labels": batch["labels"].roll(-1, 1)}),
        "chosen half first": lambda: PreferenceLoss(model, reference)(**{k: v[:3] for k, v in batch.items()}),
    }.items():
        with pytest.raises(UsageError, match=message):
            misuse()
