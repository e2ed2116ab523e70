"""DeepSpeed ZeRO, stages 1 to 3. Importing this module imports DeepSpeed."""

import copy
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.runtime import lr_schedules
from deepspeed.utils import logger as deepspeed_logger
from deepspeed.utils import safe_get_full_fp32_param, set_z3_leaf_module, z3_leaf_module
from peft.tuners import lora
from torch import Tensor, nn

from dist_pref import private
from dist_pref.backends.base import Backend, Hold, Write
from dist_pref.backends.deepspeed import overhead
from dist_pref.backends.deepspeed.order import GradientOrder
from dist_pref.backends.deepspeed.state import (
    cast_masters,
    check_masters,
    free,
    load_checkpoint,
    save_checkpoint,
    set_master,
    stage_checkpoint,
)
from dist_pref.backends.optimizer import build_optimizer, step
from dist_pref.backends.traits import Traits
from dist_pref.backends.upgrade import has_deepspeeds_round_robin
from dist_pref.common.host import Pending
from dist_pref.errors import UsageError
from dist_pref.kernels.rounding import follows_the_rule
from dist_pref.parallel.broadcast import broadcast_parameters, sharding_units
from dist_pref.parallel.experts import blocks_of_separate_experts
from dist_pref.parallel.world import World
from dist_pref.parallel.wrappers import unwrap

logger = logging.getLogger(__name__)


class DeepSpeed(Backend):
    def __init__(self, traits: Traits, world: World) -> None:
        super().__init__(traits, world)
        options, zero = traits.options, traits.zero
        assert zero
        if options.fp16 and not options.on_gpu:
            raise UsageError("DeepSpeed has no fp16 on the CPU; use bf16.")
        self._zero = zero
        self._torch_linear = nn.functional.linear
        private.disable_shared_memory_op(deepspeed)
        # On the CPU, DeepSpeed's calls would repeat these warnings dozens of times a step.
        warnings.filterwarnings("ignore", r".*(all_gather_into|reduce_scatter)_tensor` is deprecated", FutureWarning)
        deepspeed_logger.addFilter(_is_not_about_leaves)
        deepspeed.init_distributed(dist_init_required=False)
        private.use_default_group(deepspeed)
        try:
            deepspeed.DeepSpeedConfig(zero.for_model(hidden_size=64))
        except (AssertionError, ValueError, deepspeed.DeepSpeedConfigError) as error:
            raise zero.error(f"DeepSpeed refuses it: {error}") from error
        if zero.ignored:
            logger.info("These keys of %s have no effect here: %s.", options.deepspeed, ", ".join(zero.ignored))
        self._moves_reference = False
        # Each model that has not been freed, with its engine if it has one.
        self._held: dict[nn.Module, Any] = {}

    def wrap_policy(self, model: nn.Module, layers: list[nn.Module]) -> nn.Module:
        self.traits.check_weights(in_bfloat16=any(weight.dtype == torch.bfloat16 for weight in model.parameters()))
        originals = {
            parameter: parameter.detach()
            for parameter in model.parameters()
            if parameter.requires_grad and self.compute_dtype not in (None, parameter.dtype)
        }
        config = self._distribute(model, layers) | {"gradient_clipping": self.options.max_grad_norm}
        optimizer = build_optimizer(model, self.options)
        if self._zero.is_round_robin:
            ranks = self.world.size
            for group in optimizer.param_groups:
                group["params"] = [parameter for rank in range(ranks) for parameter in group["params"][rank::ranks]]
        self._engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        self._policy = self._held[model] = self._engine
        overhead.norm_gradients_together(self._engine)
        if self.shards_weights:
            for leaf in _leaves(model):
                leaf.register_forward_pre_hook(_with_input_gradient, prepend=True)
            model.register_forward_pre_hook(overhead.TraceOfTraining(self._engine), prepend=True)
            for module in (model, *_leaves(model)):
                overhead.remember_members(module)
        self._order = GradientOrder(self._engine)
        # This check comes before we set the masters, since a write and a read through the same wrong map would agree.
        if name := check_masters(model, self.world):
            raise self._zero.error(f"DeepSpeed's master copy of {name} is not that weight; use backend fsdp2 or ddp")
        # DeepSpeed makes its master weights from the 16-bit ones, which would lose an earlier run's small updates.
        for parameter, original in originals.items():
            set_master(parameter, self._from_main(original), self.world)
        if self.compute_dtype:
            self._shift_masters(model, optimizer)
        return self._engine

    def _shift_masters(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Shifts the masters, so that ZeRO's cast after each step rounds them by our rule, and puts in our update."""
        for name, parameter in model.named_parameters():
            # ZeRO-3 keeps a few weights in float32, where transformers would.
            if parameter.requires_grad and parameter.dtype == self.compute_dtype and follows_the_rule(name):
                self._masters.shifted_names.add(name)
                if part := private.zero_master_place(self._engine, parameter, self.world.rank):
                    flat, place, start = part
                    self._masters.add(name, flat, place=place, start=start)
        # When ZeRO calls `step`, it has already clipped the gradients and found them finite.
        one, true = (torch.tensor(value, device=self.world.device) for value in (1.0, True))
        vars(optimizer)["step"] = partial(step, optimizer, self._masters, one, true)

    def keep_masters_of(self, reference: nn.Module, hold: Hold) -> None:
        super().keep_masters_of(reference, hold)
        self._moves_reference = True

    def wrap_frozen(self, model: nn.Module, layers: list[nn.Module]) -> nn.Module:
        config = self._distribute(model, layers)
        if not self.shards_weights:
            return model
        config["zero_optimization"].pop("offload_optimizer", None)
        self._held[model] = deepspeed.initialize(model=model, config=config)[0]
        return self._held[model]

    def _distribute(self, model: Any, layers: list[nn.Module]) -> dict[str, Any]:
        """Broadcasts rank 0's weights, and under ZeRO-3 shards them. Returns the DeepSpeed config for this model."""
        self._held[model] = None
        config = self._zero.for_model(model.config.get_text_config().hidden_size, layers)
        dtype = self.compute_dtype or torch.float32
        # ZeRO-3 gathers each module when it is called, and ranks call different experts. So gather the whole block.
        for block in blocks_of_separate_experts(model):
            set_z3_leaf_module(block, True)
        # peft's wrapper of a bare parameter reads the parameter and LoRA's factors without calling their modules.
        for module in model.modules():
            if isinstance(module, lora.ParamWrapper):
                set_z3_leaf_module(module, True)
        for _, parameters in sharding_units(model, layers if self.shards_weights else []):
            broadcast_parameters(parameters, self.world, dtype)
            if self.shards_weights:
                deepspeed.zero.Init(
                    nn.ParameterList(parameters.values()), config_dict_or_path=copy.deepcopy(config), dtype=dtype
                )
        return config

    def _from_main(self, values: Tensor) -> Tensor:
        """Returns rank 0's `values` on this rank's device. The other ranks' `values` only give the shape."""
        copied = torch.empty_like(values, device=self.world.device)
        return self.world.from_main(copied.copy_(values) if self.world.is_main else copied)

    def why_weights_unreadable(self, module: nn.Module) -> str | None:
        is_gathered_apart = self.shards_weights and isinstance(module, lora.LoraLayer)
        return "ZeRO-3 gathers a LoRA factor only when it is called" if is_gathered_apart else None

    def gather_whole(self, layers: list[nn.Module]) -> None:
        for layer in layers:
            set_z3_leaf_module(layer, True)

    def release(self, wrapper: nn.Module) -> None:
        model = unwrap(wrapper)
        free(model, self._held.pop(model))

    def close(self) -> None:
        nn.functional.linear = self._torch_linear  # ZeRO-3 replaces this function, and never restores it
        self._masters.runs.clear()
        self._reference_masters.clear()
        while self._held:
            free(*self._held.popitem())

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def micro_batch(self, *, is_last: bool) -> AbstractContextManager[Any]:
        # DeepSpeed must not count the micro-batches itself, since an epoch's last step may have fewer.
        self._engine.set_gradient_accumulation_boundary(is_last)
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)
        self._order.end_micro_batch()
        if not self._engine.is_gradient_accumulation_boundary():
            self._engine.step()

    def step(self, learning_rate: float) -> Pending[float]:
        self._order.check(self.world)
        for group in self._engine.optimizer.param_groups:
            group["lr"] = learning_rate
        with (
            self._update_threads(),
            private.zero_loss_scale_held(self._engine.optimizer) if self.options.fp16 else nullcontext(),
        ):
            self._engine.step()
        grad_norm = float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf
        return lambda: grad_norm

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

    def _gathered(self, wrapper: nn.Module, *, only_trained: bool, write: bool) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in unwrap(wrapper).named_parameters():
            if parameter.requires_grad:
                yield name, safe_get_full_fp32_param(parameter).detach()
            elif not only_trained:
                with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0 if write else None):
                    yield name, parameter.detach()

    @property
    def state_format(self) -> str:
        return f"{self.name} on {self.world.size} processes, {self._zero.describe()}"

    def save_state(self, folder: Path) -> None:
        with self._masters.in_parameters():
            save_checkpoint(self._engine, folder)

    def stage_state(self, folder: Path) -> Write:
        with self._masters.in_parameters():
            return stage_checkpoint(self._engine, folder)

    def load_state(self, folder: Path) -> None:
        with self._masters.in_parameters():
            stored_config = load_checkpoint(self._engine, folder, self.world)
        if self.compute_dtype:
            cast_masters(self._engine.module)
        # Misplaced masters only harmed a run that read or set them through DeepSpeed's map.
        used_map = self.compute_dtype is not None or self._moves_reference
        if has_deepspeeds_round_robin(stored_config, self.world.size) and self._zero.is_round_robin and used_map:
            raise UsageError(
                f"Cannot resume from {folder}: an earlier dist_pref wrote it with round_robin_gradients, which "
                "scrambled the weights in 16 bits and under sync_ref_model. Start a new run in another output_dir."
            )


def _is_not_about_leaves(record: logging.LogRecord) -> bool:
    """DeepSpeed warns that its config names no leaves, and overlooks those that we have marked."""
    return "leaf module configuration did not match" not in record.getMessage()


def _leaves(module: nn.Module) -> list[nn.Module]:
    """Returns the outermost leaves, which are the modules that ZeRO-3 gathers whole."""
    return [module] if z3_leaf_module(module) else [leaf for child in module.children() for leaf in _leaves(child)]


def _with_input_gradient(leaf: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Makes a leaf's input require a gradient. Otherwise ZeRO-3 would reduce the leaf's gradients before they exist."""
    if (
        torch.is_grad_enabled()
        and args
        and not args[0].requires_grad
        and any(p.requires_grad for p in leaf.parameters())
    ):
        return args[0].detach().requires_grad_(), *args[1:]
    return None
