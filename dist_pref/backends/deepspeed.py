"""DeepSpeed ZeRO, stages 1 to 3. Importing this module imports DeepSpeed."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.runtime import lr_schedules
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param, set_z3_leaf_module
from torch import Tensor, nn

from dist_pref.backends.base import Backend
from dist_pref.backends.deepspeed_config import ZeroConfig
from dist_pref.backends.optimizer import build_optimizer
from dist_pref.backends.options import EngineOptions
from dist_pref.errors import UsageError
from dist_pref.models.experts import blocks_of_separate_experts
from dist_pref.parallel.redirect import unwrap
from dist_pref.parallel.spreading import in_units, receive
from dist_pref.parallel.world import World

_TAG = "zero"


class DeepSpeed(Backend):
    casts_weights = True

    def __init__(self, name: str, options: EngineOptions, world: World, zero: ZeroConfig) -> None:
        super().__init__(name, options, world)
        if options.fp16 and not options.on_gpu:
            raise UsageError("DeepSpeed has no fp16 on the CPU; use bf16.")
        self.shards_weights = name == "zero3"
        self._zero = zero
        self._torch_linear = nn.functional.linear
        # On the CPU this takes a minute to compile, and only serves inference.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # On the CPU, DeepSpeed's calls would repeat these dozens of times a step.
        warnings.filterwarnings("ignore", r".*(all_gather_into|reduce_scatter)_tensor` is deprecated", FutureWarning)
        deepspeed.init_distributed(dist_init_required=False)
        try:
            deepspeed.DeepSpeedConfig(zero.for_model(hidden_size=64))
        except (AssertionError, ValueError, deepspeed.DeepSpeedConfigError) as error:
            raise zero.error(f"DeepSpeed refuses it: {error}") from error
        # Rank 0's float32 values of frozen parameters that will be written: DeepSpeed keeps only 16 bits of them.
        self._masters: dict[nn.Parameter, Tensor] = {}

    def wrap_policy(self, model: nn.Module, layers: list[nn.Module]) -> nn.Module:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if any(parameter.dtype != torch.float32 for parameter in trained):
            raise UsageError(
                "DeepSpeed keeps float32 master weights; remove dtype (save_dtype rounds the saved model)."
            )
        if self.compute_dtype is None and any(parameter.dtype == torch.bfloat16 for parameter in model.parameters()):
            raise UsageError("DeepSpeed holds all weights in one dtype; with dtype: bfloat16, set bf16: true.")
        originals = [parameter.detach() for parameter in trained] if self.compute_dtype else []
        config = self._spread(model, layers) | {"gradient_clipping": self.options.max_grad_norm}
        self._engine, *_ = deepspeed.initialize(
            model=model, optimizer=build_optimizer(model, self.options), config=config
        )
        # DeepSpeed makes its master weights from the 16-bit ones, which would lose an earlier run's small updates.
        for parameter, original in zip(trained, originals, strict=False):
            safe_set_full_fp32_param(parameter, self._from_main(original))
        return self._engine

    def wrap_frozen(self, model: nn.Module, layers: list[nn.Module], *, will_be_written: bool = False) -> nn.Module:
        if will_be_written and self.compute_dtype:
            self._masters |= {parameter: parameter.detach() for parameter in model.parameters()}
        config = self._spread(model, layers)
        if not self.shards_weights:
            return model
        config["zero_optimization"].pop("offload_optimizer", None)
        return deepspeed.initialize(model=model, config=config)[0]

    def _spread(self, model: Any, layers: list[nn.Module]) -> dict[str, Any]:
        config = self._zero.for_model(model.config.get_text_config().hidden_size)
        dtype = self.compute_dtype or torch.float32
        # ZeRO-3 gathers each module as it is called, which ranks that use different experts would do out of step.
        for block in blocks_of_separate_experts(model):
            set_z3_leaf_module(block, True)
        for _, parameters in in_units(model, layers if self.shards_weights else []):
            receive(parameters, self.world, dtype)
            if self.shards_weights:
                deepspeed.zero.Init(
                    nn.ParameterList(parameters), config_dict_or_path=copy.deepcopy(config), dtype=dtype
                )
        return config

    def _from_main(self, values: Tensor) -> Tensor:
        """On the other ranks, `values` gives only the shape."""
        copied = torch.empty_like(values, device=self.world.device)
        return self.world.from_main(copied.copy_(values) if self.world.is_main else copied)

    def release(self, wrapper: Any) -> None:
        if self.shards_weights:
            wrapper.destroy()
            for parameter in wrapper.module.parameters():  # DeepSpeed's global tables outlive the engine
                parameter.data = parameter.ds_tensor.data = parameter.data.new_empty(0)

    def close(self) -> None:
        nn.functional.linear = self._torch_linear  # ZeRO-3 puts its own there for good

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def micro_batch(self, *, is_last: bool) -> AbstractContextManager[Any]:
        # Told, not counted: an epoch's last step may have fewer micro-batches.
        self._engine.set_gradient_accumulation_boundary(is_last)
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)
        if not self._engine.is_gradient_accumulation_boundary():
            self._engine.step()

    def step(self, learning_rate: float) -> float:
        for group in self._engine.optimizer.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        if not self._engine.was_step_applied():
            return math.inf
        if not 0 <= (grad_norm := float(self._engine.get_global_grad_norm())) < math.inf:
            raise self._zero.error("a gradient that is not finite was applied; remove bf16.check_grad_overflow")
        return grad_norm

    def learning_rates(self, total_steps: int) -> Callable[[int], float]:
        if (schedule := self._zero.schedule(total_steps)) is None:
            return super().learning_rates(total_steps)
        kind, arguments = schedule
        optimizer = torch.optim.SGD([torch.zeros(())], lr=self.options.learning_rate)
        try:
            scheduler = getattr(lr_schedules, kind)(optimizer, **arguments)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self.options.deepspeed}: scheduler.params do not fit {kind}: {error}") from error
        first = optimizer.param_groups[0]["lr"]

        def after(steps: int) -> float:
            scheduler.step(max(steps - 1, 0))
            return optimizer.param_groups[0]["lr"] if steps else first

        return after

    def whole_parameters(
        self, wrapper: nn.Module, *, only_trained: bool = False, write: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in unwrap(wrapper).named_parameters():
            if parameter.requires_grad:
                yield name, safe_get_full_fp32_param(parameter).detach()
            elif not only_trained:
                with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0 if write else None):
                    master = self._masters.get(parameter)
                    whole = parameter.detach() if master is None else self._from_main(master)
                    yield name, whole
                    if write and master is not None:
                        parameter.detach().copy_(whole)
                        self._masters[parameter] = whole.to("cpu" if self.world.is_main else "meta")

    @property
    def state_format(self) -> str:
        return f"{self.name} on {self.world.size} processes, {self._zero.describe()}"

    def save_state(self, folder: Path) -> None:
        try:
            self._engine.save_checkpoint(str(folder), _TAG, save_latest=False, exclude_frozen_parameters=True)
        except RuntimeError as error:
            if "inline_container" not in str(error):  # how torch.save reports a failed write
                raise
            raise OSError(f"a file of DeepSpeed's was cut short ({error.__context__ or error})") from error

    def load_state(self, folder: Path) -> None:
        loaded, _ = self._engine.load_checkpoint(str(folder), _TAG, load_module_strict=False)
        if loaded is None:
            raise UsageError(f"Cannot read DeepSpeed's files in {folder}.")
