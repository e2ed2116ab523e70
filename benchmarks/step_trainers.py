"""Runs each trainer of the whole-step benchmark through a file of pairs, in order, and notes every step."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import torch
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

import dist_pref
from benchmarks import images
from benchmarks import step_cases as cases
from benchmarks.common import DEVICE, Finished, take_peak_gib
from dist_pref.training.loop import Hook, RunState

KEYS = {
    "per_device_train_batch_size": cases.PAIRS,
    "num_train_epochs": 1,
    "max_length": cases.MAX_LENGTH,
    "train_sampling_strategy": "sequential",
    "gradient_checkpointing": True,
    "bf16": True,
    "use_cpu": DEVICE == "cpu",
    "save_strategy": "no",
    "disable_tqdm": True,
}
# By default TRL pads to 128 on this GPU, to spare cuDNN new shapes, and waits for each loss to filter it.
FASTEST = {"use_liger_kernel": DEVICE == "cuda", "pad_to_multiple_of": 16, "logging_nan_inf_filter": False}
# Reentrant checkpointing costs the host less and the GPU more, so TRL at its best has it for the small batches.
_HOST_BOUND_STATES = 14e6
# Of the GPU's memory. The rest allows for gaps between blocks, and for the error of the prediction.
_USABLE_FRACTION = 0.9
OURS, AS_WRITTEN, BEST, WHOLE_CARD = "dist_pref", "TRL-as-written", "TRL-best", "TRL-whole-card"
UNSLOTH = "Unsloth", "Unsloth-whole-card"  # benchmarks.step_unsloth adds these to TRAINERS
_ZERO3 = Path(dist_pref.__file__).parent / "ds_configs/zero3.json"


def is_sorted(trainer: str, case: cases.Case) -> bool:
    """Whether it pads, and so is at its best on pairs sorted by length. Unsloth has varlen attention only with LoRA."""
    return (trainer.startswith("TRL-") and trainer != AS_WRITTEN) or (trainer in UNSLOTH and not case.lora)


def _batches_of(case: cases.Case, size: int | None = None) -> dict[str, int]:
    size = size or case.batch_size
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": case.pairs // size}


def keys_of(case: cases.Case) -> dict[str, Any]:
    """The keys that every trainer takes."""
    longest = case.max_length + images.MOST_TOKENS * case.has_images
    # With more pairs at once, TRL's logits would not fit beside a mixture of experts.
    size = max(size for size in range(1, cases.PAIRS + 1) if case.pairs % size == 0)
    return KEYS | _batches_of(case, size) | {"max_length": longest}


class Stamp(NamedTuple):
    """The end of a step."""

    # On the GPU's own clock, so that no trainer is made to wait for it.
    moment: torch.cuda.Event | float
    peak_gib: float
    padded_positions: int = 0

    @classmethod
    def now(cls, padded_positions: int = 0) -> "Stamp":
        if DEVICE == "cpu":
            return cls(time.perf_counter(), take_peak_gib(), padded_positions)
        moment = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return cls(moment, take_peak_gib(), padded_positions)

    def seconds_since(self, earlier: "Stamp") -> float:
        if DEVICE == "cpu":
            return self.moment - earlier.moment
        self.moment.synchronize()
        return earlier.moment.elapsed_time(self.moment) / 1000


class WholeCard:
    """Turns a peer's checkpointing off for each batch that fits without it, as judged from the largest that has."""

    def __init__(self) -> None:
        self._largest, self._bytes_per_position = 0, 0.0

    @contextmanager
    def step(self, model: torch.nn.Module, positions: int) -> Iterator[None]:
        held, total = torch.cuda.memory_allocated(), torch.cuda.get_device_properties().total_memory
        if held + positions * self._bytes_per_position > _USABLE_FRACTION * total:
            print(f"A batch of {positions} positions needs checkpointing.", file=sys.stderr)
            yield
            return
        with _without_checkpointing(model):
            yield
        if positions >= self._largest:
            self._largest, self._bytes_per_position = positions, (torch.cuda.max_memory_allocated() - held) / positions


@contextmanager
def _without_checkpointing(model: torch.nn.Module) -> Iterator[None]:
    if "_checkpointed" not in vars(model):  # walking a model takes milliseconds
        vars(model)["_checkpointed"] = [each for each in model.modules() if vars(each).get("gradient_checkpointing")]
    for module in vars(model)["_checkpointed"]:
        module.gradient_checkpointing = False
    yield
    for module in vars(model)["_checkpointed"]:
        module.gradient_checkpointing = True


def run_dist_pref(model: Path, data: Path, case: cases.Case, output_dir: str, **keys: Any) -> list[Stamp]:
    keys = keys_of(case) | _batches_of(case) | {"dtype": case.dtype, "layer_memory_gib": case.layer_memory_gib} | keys
    per_step = keys["per_device_train_batch_size"] * keys["gradient_accumulation_steps"]
    rows = data.read_text().splitlines(keepends=True)
    stamps, steps = [], math.ceil(len(rows) / per_step)
    # Two spare steps keep the epoch's end, where the reference is freed, out of the times.
    data.write_text("".join(rows + rows[:per_step] * 2))

    class Clock(Hook):
        def before_step(self, state: RunState, step: int) -> None:
            if step > 1:
                stamp, graphs = Stamp.now(), state.models.policy.graphs
                stamps.append(stamp._replace(peak_gib=stamp.peak_gib + (graphs.held_bytes / 2**30 if graphs else 0)))
            if step > steps:
                raise Finished

    lora = {"use_peft": True, "lora_target_modules": "all-linear", "use_dora": case.dora} if case.lora else {}
    lora |= {"lora_dropout": case.lora_dropout, "disable_dropout": False} if case.lora_dropout else {}
    keys["task"] = "reward" if case.is_reward else "policy"
    paths = {"model_name_or_path": str(model), "dataset_name": str(data), "output_dir": output_dir}
    config = dist_pref.Config(
        **keys, **lora, **paths, load_in_4bit=case.in_4_bits, logging_steps=1, max_steps=steps + 1
    )
    with suppress(Finished):
        dist_pref.train(config, [Clock()])
    return stamps


def run_trl(
    kind: type, model: Path, data: Path, case: cases.Case, output_dir: str, whole_card: bool = False, **keys: Any
) -> list[Stamp]:
    if case.in_4_bits:
        raise NotImplementedError("TRL's runs do not load weights in 4 bits.")
    is_padded, settings = kind is DPOTrainer, DPOConfig
    if case.is_reward:
        if kind is not DPOTrainer:
            raise NotImplementedError("The drop-in does not train a reward model.")
        # DPOTrainer turns Liger's LM head off by itself. Here it would replace the classifier's forward.
        layers_only = {"fused_linear_cross_entropy": False}
        kind, settings = RewardTrainer, partial(RewardConfig, liger_kernel_config=layers_only)
    stamps, positions, card, eval_dataset = [], [], WholeCard(), keys.pop("eval_dataset", None)
    chooses_checkpointing = keys.items() >= FASTEST.items() and not (whole_card or {"fsdp", "deepspeed"} & set(keys))

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            stamps.append(Stamp.now(sum(positions) if is_padded else 0))
            positions.clear()

    class Counting(kind):
        def training_step(self, model: Any, inputs: dict[str, Any], *others: Any) -> Any:
            positions.append(inputs["input_ids"].numel())
            width = self.model.config.get_text_config().hidden_size
            checkpointing = {"use_reentrant": positions[-1] * width < _HOST_BOUND_STATES}
            if chooses_checkpointing and checkpointing != self.args.gradient_checkpointing_kwargs:
                self.args.gradient_checkpointing_kwargs = checkpointing
                model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=checkpointing)
            with card.step(self.model, positions[-1]) if whole_card else nullcontext():
                return super().training_step(model, inputs, *others)

    loading = {"model_init_kwargs": {"dtype": getattr(torch, case.dtype)}}
    without_liger = {} if case.with_liger else {"use_liger_kernel": False}
    # At its best, TRL too decodes and resizes images outside the step.
    workers = {"dataloader_num_workers": 4} if case.has_images and keys.items() >= FASTEST.items() else {}
    keys |= without_liger | workers | {"disable_dropout": not case.lora_dropout, "logging_strategy": "no"}
    config = settings(output_dir, **keys_of(case) | keys, **loading)
    adapter = {"r": 16, "lora_alpha": 32, "lora_dropout": case.lora_dropout, "use_dora": case.dora}
    adapter["task_type"] = "SEQ_CLS" if case.is_reward else "CAUSAL_LM"
    lora = LoraConfig(**adapter, target_modules="all-linear") if case.lora else None
    rows = datasets.load_dataset("json", data_files=str(data), split="train")
    rows = rows.cast_column("images", datasets.List(datasets.Image())) if case.has_images else rows
    trainer = Counting(
        str(model), args=config, train_dataset=rows, eval_dataset=eval_dataset, peft_config=lora, callbacks=[Clock()]
    )
    if keys.get("fsdp") and not trainer.is_fsdp_enabled:
        raise RuntimeError("accelerate has left FSDP out, as it does without a GPU.")
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return stamps


def run_trl_as_written(model: Path, data: Path, case: cases.Case, output_dir: str) -> list[Stamp]:
    """With its fastest settings, but the recipe's batch size and the pairs in order."""
    return run_trl(DPOTrainer, model, data, case, output_dir, **FASTEST, **_batches_of(case))


def run_drop_in(*arguments: Any) -> list[Stamp]:
    from dist_pref.integrations import trl as drop_in  # it refuses the older TRL that Unsloth needs

    return run_trl(drop_in.DPOTrainer, *arguments)


def run_trl_sharded(*arguments: Any, **sharding: Any) -> list[Stamp]:
    """As the only rank of a launch."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    try:
        return run_trl(DPOTrainer, *arguments, **FASTEST, **sharding)
    finally:
        unset_hf_deepspeed_config()  # or transformers would shard every later model


TRAINERS: dict[str, Callable[..., list[Stamp]]] = {
    OURS: run_dist_pref,
    "all-recomputed": partial(run_dist_pref, layer_memory_gib=0),
    "padded": partial(run_dist_pref, layout="padded"),
    **{backend: partial(run_dist_pref, backend=backend) for backend in ("fsdp2", "zero2", "zero3")},
    "drop-in": run_drop_in,
    "TRL": partial(run_trl, DPOTrainer),
    AS_WRITTEN: run_trl_as_written,
    BEST: partial(run_trl, DPOTrainer, **FASTEST),
    WHOLE_CARD: partial(run_trl, DPOTrainer, whole_card=True, **FASTEST),
    "TRL-fsdp2": partial(run_trl_sharded, fsdp=True, fsdp_config={"version": 2}),
    "TRL-zero3": partial(run_trl_sharded, deepspeed=str(_ZERO3)),
}
