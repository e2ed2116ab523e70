"""A user's own training loop, with their own wrappers, around the code of docs/own-loop.md. It runs in a worker."""

import functools
import os
import re
from datetime import timedelta

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy

from dist_pref import PreferenceLoss, gather_parameters, redirect_forward, token_logps
from tests import oracle, tiny
from tests.launching import ROOT

STEPS = [tiny.random_rows(4, seed=seed) for seed in range(3)]
LEARNING_RATE = 0.05


def manual(page):
    """What the page's Python examples define."""
    text, names = (ROOT / "docs" / page).read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


MANUAL = manual("own-loop.md")


def join(device):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(seconds=120))
    return torch.device("cuda", torch.cuda.current_device()) if device == "cuda" else torch.device("cpu")


def wrap(model, wrapper, trained=True):
    device = model.device
    units = [*model.get_decoder().layers, *[model.lm_head] * wrapper.endswith("own-head")]
    if wrapper == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, device_ids=[device] if device.type == "cuda" else None)
    if wrapper.startswith("fsdp2"):
        for unit in [*units, model]:
            fully_shard(unit, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    elif wrapper.startswith("fsdp"):
        policy = CustomPolicy(lambda module: module in units)
        return FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=device, use_orig_params="flat" not in wrapper
        )
    elif wrapper == "zero3":
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 5000},
        }
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE) if trained else None
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    return model


def batch(rows, device):
    sides = [(row["prompt_ids"], row[side]) for side in ("chosen_ids", "rejected_ids") for row in rows]
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    ids = pad([torch.tensor(prompt + answer) for prompt, answer in sides])
    labels = pad([torch.tensor([-100] * len(prompt) + answer) for prompt, answer in sides], padding_value=-100)
    return ids.to(device), labels.to(device)


def loss_with_own_head_unit(wrapped, model, reference, ids, labels):
    with torch.no_grad():
        ref_hidden = MANUAL["hidden_states"](reference, ids)

    def head(hidden):
        return MANUAL["dpo_loss"](
            model.lm_head.weight, hidden, labels[:, 1:], None, ref_hidden, reference.lm_head.weight
        )[0]

    return redirect_forward(wrapped, lambda: redirect_forward(model.lm_head, head, MANUAL["hidden_states"](model, ids)))


def whole_weights(wrapped, model):
    if isinstance(wrapped, FullyShardedDataParallel):
        return {name: tensor.clone() for name, tensor in wrapped.state_dict().items()}
    with gather_parameters(*model.parameters()):
        return {
            name: (p.full_tensor() if hasattr(p, "full_tensor") else p).detach().clone()
            for name, p in model.named_parameters()
        }


def own_loop(wrapper, way, model_name_or_path, ref_model_name_or_path, device, output):
    device = join(device)
    model, reference = (
        oracle.load(model_name_or_path, device),
        oracle.load(ref_model_name_or_path, device).requires_grad_(False),
    )
    wrapped = wrap(model, wrapper)
    optimizer = wrapped if wrapper == "zero3" else torch.optim.SGD(wrapped.parameters(), LEARNING_RATE)
    ref_engine = wrap(reference, wrapper, trained=False) if way == "gather" else None
    losses = []
    for rows in STEPS:
        ids, labels = batch(rows if wrapper == "none" else rows[dist.get_rank() :: 2], device)
        if way == "gather":
            loss = MANUAL["backward_under_zero3"](wrapped, ref_engine, ids, labels)
        else:
            loss_of = loss_with_own_head_unit if wrapper.endswith("own-head") else MANUAL["loss_of"]
            loss = loss_of(wrapped, model, reference, ids, labels)
            wrapped.backward(loss) if wrapper == "zero3" else loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    save_file(whole_weights(wrapped, model), f"{output}-{dist.get_rank()}")
    return {"losses": losses}


def preference_loss(wrapper, model_name_or_path, device, output, ref_model_name_or_path=None, **keys):
    """`PreferenceLoss` on a model that is wrapped already, with transformers' own checkpointing."""
    device, reference = join(device), None
    model = oracle.load(model_name_or_path, device).train()
    model.gradient_checkpointing_enable()
    wrapped = wrap(model, wrapper)
    if ref_model_name_or_path:
        reference = oracle.load(ref_model_name_or_path, device).requires_grad_(False)
        reference = reference if wrapper == "ddp" else wrap(reference, wrapper, trained=False)
    optimizer = wrapped if wrapper == "zero3" else torch.optim.SGD(wrapped.parameters(), LEARNING_RATE)
    loss_of, losses = PreferenceLoss(wrapped, reference, **keys), []
    for rows in STEPS:
        loss, metrics = loss_of(**padded(rows[dist.get_rank() :: 2], device))
        wrapped.backward(loss) if wrapper == "zero3" else loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(metrics["loss"])
    save_file(whole_weights(wrapped, model), f"{output}-{dist.get_rank()}")
    return {"losses": losses}


def padded(rows, device="cpu"):
    ids, labels = batch(rows, device)
    ends = (labels != -100).cumsum(1).argmax(1, keepdim=True)
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(ids.shape[1], device=device) <= ends).long(),
        "labels": labels,
    }


def misuse(wrapper, way, model_name_or_path, device):
    model = oracle.load(model_name_or_path, join(device))
    wrapped = wrap(model, wrapper)
    ids, labels = batch(STEPS[0], model.device)

    def total(hidden):
        return token_logps(hidden, model.lm_head.weight, labels[:, 1:]).sum()

    def gathered(hidden):
        with gather_parameters(model.lm_head.weight), gather_parameters(model.lm_head.weight, None):
            return total(hidden)

    if way == "bare":
        total(torch.zeros(*labels[:, 1:].shape, 64, device=model.device))
    for _ in range(2):
        if way == "early-exit":
            wrapped.backward(gathered(redirect_forward(wrapped, MANUAL["hidden_states"], model, ids)))
        elif way == "gather-inside":
            wrapped.backward(redirect_forward(wrapped, lambda: gathered(MANUAL["hidden_states"](model, ids))))
        wrapped.step()
    return {"grad_norm": float(wrapped.get_global_grad_norm())}
