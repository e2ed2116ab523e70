"""Reads a DeepSpeed JSON file. The run's config fills in its "auto" values, and must agree with its other values."""

import copy
import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dist_pref.backends.deepspeed.keys import screen
from dist_pref.backends.options import EngineOptions, in_steps
from dist_pref.errors import UsageError

# For each of DeepSpeed's schedulers, the values of `lr_scheduler_type` that agree with it.
_SCHEDULES = {
    "WarmupLR": ("constant", "constant_with_warmup"),
    "WarmupDecayLR": ("linear",),
    "WarmupCosineLR": ("cosine",),
}
_MAX_REDUCED = 200_000_000  # the most values that an "auto" bucket of gradients holds
# DeepSpeed's defaults. They are repeated here because `estimate` runs without DeepSpeed.
_DEFAULT_SIZES = {"reduce_bucket_size": 5e8, "max_live_parameters": 1e9, "max_reuse_distance": 1e9}
_DTYPE_NAMES = {
    torch.float32: ("fp32", "float32", "float", "torch.float32"),
    torch.bfloat16: ("bf16", "bfloat16", "torch.bfloat16"),
    torch.float16: ("fp16", "float16", "half", "torch.float16"),
}


class ZeroConfig:
    def __init__(self, options: EngineOptions, processes: int) -> None:
        self._options = options
        self._file = options.deepspeed or _bundled(options)
        try:
            self._values = json.loads(Path(self._file).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(f"Cannot read the DeepSpeed config {self._file}: {error}") from error
        stage = self._get("zero_optimization.stage")
        if stage not in (1, 2, 3):
            raise self.error(f"zero_optimization.stage is {stage}; use 1, 2 or 3, or backend: ddp with no file")
        self.backend = f"zero{stage}"
        if options.backend not in ("auto", self.backend):
            raise self._contradiction("zero_optimization.stage", "backend", options.backend)
        self.ignored: list[str] = []
        try:
            self._values = screen(self._values, self.ignored)
        except UsageError as error:
            raise UsageError(f"{self._file}: {error}") from None
        if options.is_given("cpu_offload") and options.cpu_offload != self.offload:
            raise self.error(f"it offloads {self.offload}, but the run's cpu_offload is {options.cpu_offload}")
        self._fill_batch_and_precision(processes)
        self._check_dtypes()
        self._take_round_robin()
        self._take_optimizer()
        self._take_scheduler()
        self.for_model(hidden_size=1)  # refuses any "auto" value that is left

    @property
    def offload(self) -> str:
        if self._get("zero_optimization.cpu_offload_param"):  # this and the next are DeepSpeed's older names
            return "all"
        if self._get("zero_optimization.cpu_offload") and self._offload_by_sections == "none":
            return "optimizer"
        return self._offload_by_sections

    @property
    def _offload_by_sections(self) -> str:
        for key, name in (("offload_param", "all"), ("offload_optimizer", "optimizer")):
            if self._get(f"zero_optimization.{key}.device") not in (None, "none"):
                return name
        return "none"

    def describe(self) -> str:
        """Returns the settings that a resumed run must keep. Checkpoints store this text, so never reword it."""
        schedule = f", scheduler {json.dumps(self._scheduler, sort_keys=True)}" if self._scheduler else ""
        return f"{self._offload_by_sections} offloaded{schedule}"

    def for_model(self, hidden_size: int, layers: Sequence[nn.Module] = ()) -> dict[str, Any]:
        """Returns the config to give DeepSpeed. "auto" sizes follow transformers, but grow to hold a whole layer."""
        values, by_layer = copy.deepcopy(self._values), [list(layer.parameters()) for layer in layers] or [[]]
        largest = max(sum(weight.numel() for weight in weights) for weights in by_layer)
        trained = max(sum(weight.numel() for weight in weights if weight.requires_grad) for weights in by_layer)
        sizes = {
            "reduce_bucket_size": max(hidden_size**2, min(trained, _MAX_REDUCED)),
            "prefetch_bucket_size": max(int(0.9 * hidden_size**2), largest),
            "param_persistence_threshold": 10 * hidden_size,
        }
        zero = values["zero_optimization"]
        for key in [key for key, value in zero.items() if value == "auto"]:
            del zero[key]  # DeepSpeed then takes its default
            if size := sizes.get(key.removeprefix("stage3_")):
                zero[key] = size
        # A leaf is a module that ZeRO-3 gathers whole. By default DeepSpeed makes leaves of blocks of stacked experts.
        # Those do not need to be leaves, and fail as leaves under LoRA.
        zero["leaf_module"] = {"classes": []}
        self._refuse_auto(values, "")
        return values | {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}

    def buffered_values(self, hidden_size: int, layers: Sequence[nn.Module], parameters: int) -> float:
        """Returns the most values that ZeRO's buckets and gathered weights hold, for a model of `parameters`."""
        zero = self.for_model(hidden_size, layers)["zero_optimization"]

        def size(key: str) -> float:
            value = zero.get(f"stage3_{key}", zero.get(key, _DEFAULT_SIZES[key]))
            try:
                return float(value)
            except (TypeError, ValueError):
                raise self.error(f"its {key} is {json.dumps(value)}; give a number") from None

        # Two buckets of gradients take turns, and each may be copied to be reduced.
        values = 4 * size("reduce_bucket_size")
        if self.backend == "zero3":
            values += min(size("max_live_parameters") + size("max_reuse_distance"), parameters)
        return values

    def schedule(self, total_steps: int) -> tuple[str, dict[str, Any]] | None:
        """Returns the name and arguments of the file's scheduler, or None if the file has none."""
        if not self._scheduler:
            return None
        options = self._options
        ours = {
            "warmup_max_lr": ("learning_rate", options.learning_rate),
            "warmup_num_steps": ("warmup_steps", in_steps(options.warmup_steps, total_steps)),
            "total_num_steps": ("number of steps", total_steps),
        }
        arguments = dict(self._scheduler.get("params", {}))
        if self._scheduler["type"] == "WarmupCosineLR" and "warmup_max_lr" not in arguments:
            del ours["warmup_max_lr"]
        if self._scheduler["type"] == "WarmupLR" and "total_num_steps" not in arguments:
            del ours["total_num_steps"]
        for key, (name, value) in ours.items():
            if arguments.get(key, "auto") not in ("auto", value):
                raise self._contradiction(f"scheduler.params.{key}", name, value, arguments[key])
            arguments[key] = value
        arguments["warmup_num_steps"] = max(2, arguments["warmup_num_steps"])  # DeepSpeed's minimum
        if arguments.get("warmup_min_lr") == "auto":
            arguments["warmup_min_lr"] = 0
        self._refuse_auto(arguments, "scheduler.params.")
        return self._scheduler["type"], arguments

    def _fill_batch_and_precision(self, processes: int) -> None:
        options = self._options
        size, accumulation = options.per_device_train_batch_size, options.gradient_accumulation_steps
        groups_of = options.sequence_parallel_size
        self._fill("train_micro_batch_size_per_gpu", "per_device_train_batch_size", size)
        self._fill("gradient_accumulation_steps", "gradient_accumulation_steps", accumulation)
        self._fill("train_batch_size", "number of pairs per step", size * accumulation * processes // groups_of)
        self._values["train_batch_size"] *= groups_of  # DeepSpeed takes every rank for a data-parallel one
        self._fill("gradient_clipping", "max_grad_norm", options.max_grad_norm)  # DeepSpeed's default is to clip at 1
        if "bfloat16" in self._values:  # DeepSpeed's older name
            self._values["bf16"] = self._values.pop("bfloat16")
        self._fill("bf16.enabled", "bf16", options.compute_dtype == torch.bfloat16)
        self._values["bf16"]["check_grad_overflow"] = True  # otherwise stages 1 and 2 would apply NaN gradients
        self._fill("fp16.enabled", "fp16", options.fp16)

    def _check_dtypes(self) -> None:
        """Gradients may be summed in float32, but not rounded to a dtype that the run does not compute in."""
        ours = _DTYPE_NAMES[self._options.compute_dtype or torch.float32]
        for path in ("communication_data_type", "data_types.grad_accum_dtype", "data_types.param_dtype"):
            allowed = ours if path == "data_types.param_dtype" else ours + _DTYPE_NAMES[torch.float32]
            if (name := self._get(path)) is not None and str(name).lower() not in allowed:
                raise self._contradiction(path, "precision", ours[0])

    def _take_round_robin(self) -> None:
        """Removes `round_robin_gradients`, which the backend applies itself.

        DeepSpeed would reorder its flat buffers, but not the map that says where each master weight lies in them.
        """
        # With these settings DeepSpeed uses its BF16_Optimizer, which like stage 3 has no round robin.
        is_bf16_optimizer = (
            (self.backend, self.offload) == ("zero1", "none")
            and self._get("bf16.enabled")
            and self._get("data_types.grad_accum_dtype") in _DTYPE_NAMES[torch.float32]
        )
        is_asked = self._values["zero_optimization"].pop("round_robin_gradients", False) not in (False, "auto")
        self.is_round_robin = is_asked and self.backend != "zero3" and not is_bf16_optimizer

    def _take_optimizer(self) -> None:
        """Removes the optimizer section, which may only repeat the run's settings. Every backend steps our own."""
        if "optimizer" not in self._values:
            return
        options, kind = self._options, str(self._get("optimizer.type")).lower()
        if kind not in (("sgd",) if options.optim == "sgd" else ("adamw", "adam")):
            raise self._contradiction("optimizer.type", "optim", options.optim)
        ours: dict[str, tuple[str, Any]] = {
            "lr": ("learning_rate", options.learning_rate),
            "betas": ("adam_beta1 and adam_beta2", [options.adam_beta1, options.adam_beta2]),
            "eps": ("adam_epsilon", options.adam_epsilon),
            "weight_decay": ("weight_decay", options.weight_decay),
            "adam_w_mode": ("decoupled weight decay", True),
            "torch_adam": ("use of torch's optimizer", True),
        }
        for key in self._get("optimizer.params") or {}:
            if key not in ours:
                raise self.error(f"optimizer.params.{key} is not supported; remove it")
            self._fill(f"optimizer.params.{key}", *ours[key])
        del self._values["optimizer"]

    def _take_scheduler(self) -> None:
        """Removes the scheduler section and keeps it for `schedule`, since our loop sets the learning rate."""
        if "scheduler" in self._values:
            kind, options = self._get("scheduler.type"), self._options
            if kind not in _SCHEDULES:
                raise self.error(f"scheduler.type is {kind}; use one of {', '.join(_SCHEDULES)}, or remove the section")
            if options.is_given("lr_scheduler_type") and options.lr_scheduler_type not in _SCHEDULES[kind]:
                raise self._contradiction("scheduler.type", "lr_scheduler_type", options.lr_scheduler_type)
            if options.lr_scheduler_kwargs:
                raise self.error("its scheduler would ignore the run's lr_scheduler_kwargs; remove one of them")
        self._scheduler = self._values.pop("scheduler", None)

    def _get(self, path: str) -> Any:
        value = self._values
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def _fill(self, path: str, name: str, value: Any) -> None:
        """Sets `path` to the `value` of the run's setting `name`, or raises `UsageError` if the file has another."""
        if self._get(path) not in (None, "auto", value):
            raise self._contradiction(path, name, value)
        *parents, key = path.split(".")
        section = self._values
        for parent in parents:
            section = section.setdefault(parent, {})
        section[key] = value

    def _refuse_auto(self, section: dict[str, Any], prefix: str) -> None:
        for key, value in section.items():
            if isinstance(value, dict):
                self._refuse_auto(value, f"{prefix}{key}.")
            elif value == "auto" and key != "keep_in_fp32_modules":  # for that key, DeepSpeed itself reads "auto"
                raise self.error(f'{prefix}{key} is "auto", but no key of the run settles it; give a value')

    def _contradiction(self, path: str, name: str, ours: Any, theirs: Any = None) -> UsageError:
        theirs = self._get(path) if theirs is None else theirs
        return self.error(
            f"{path} is {json.dumps(theirs)}, but the run's {name} is {json.dumps(ours)}; make them agree"
        )

    def error(self, fault: str) -> UsageError:
        return UsageError(f"{self._file}: {fault}.")


def _bundled(options: EngineOptions) -> str:
    backend = "zero2" if options.backend == "auto" else options.backend
    suffix = "" if options.cpu_offload == "none" else f"_offload_{options.cpu_offload}"
    return str(resources.files("dist_pref") / "ds_configs" / f"{backend}{suffix}.json")
