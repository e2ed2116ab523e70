"""A model that the caller has loaded. A run trains a copy, which it is free to fuse and shard, and then writes back."""

import copy
import logging
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from dist_pref import private
from dist_pref.errors import UsageError
from dist_pref.models.load import Shell, digest
from dist_pref.models.lora import PEFT_PREFIX, TRAINED
from dist_pref.models.options import ModelOptions
from dist_pref.models.source import ModelSource
from dist_pref.parallel.world import World

logger = logging.getLogger(__name__)


class InMemorySource(ModelSource):
    """What the model itself does not hold, such as a tokenizer, comes from the files that it was loaded from."""

    def __init__(self, model: Any, options: ModelOptions) -> None:
        inner = check_loaded(model)
        self._model = _plain(inner)
        self.name, self._options = inner.name_or_path or type(inner).__name__, options
        self.config, self.adapter, self.base = copy.deepcopy(inner.config), None, self
        self.keeps_towers = options.keep_vision_tower
        self.with_vision = type(inner) is MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(inner.config), None)
        self._files = None
        with suppress(UsageError):
            self._files = ModelSource(inner.name_or_path, options).base if inner.name_or_path else None
        if name := _adapter_name(model):
            self.adapter = copy.deepcopy(model.peft_config[name])
            weights = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
            self._adapter_weights = {
                PEFT_PREFIX + key.removeprefix(PEFT_PREFIX): each.to("cpu", copy=True) for key, each in weights.items()
            }

    def load(
        self, device: torch.device, *, unquantised: Collection[str] = (), as_oracle: bool = False
    ) -> PreTrainedModel:
        return self._copy("cpu")

    def skeleton(self, *, whole: bool = False) -> PreTrainedModel:
        return self._copy("meta")

    def _copy(self, device: str) -> PreTrainedModel:
        """Frozen weights stay frozen. Those that the model keeps in float32 beside 16-bit ones stay so."""
        arguments, own = self._model_arguments(as_oracle=False), self._model
        copies = {
            id(p): nn.Parameter(
                p.detach().to(device, arguments["dtype"] if p.dtype == own.dtype else p.dtype, copy=True),
                p.requires_grad,
            )
            for p in own.parameters()
        }
        model = copy.deepcopy(own, memo=copies)
        model.config.dtype = arguments["dtype"]
        model.name_or_path = self.name if self._files else ""
        if arguments["attn_implementation"] or private.attention_implementation(model.config) not in ("eager", "sdpa"):
            model.set_attn_implementation(arguments["attn_implementation"] or "sdpa")
        return model

    def store_unless_stored(self, parent: Path, tokenizer: Any) -> str:
        """An adapter names its base model's files, so a model that differs from its own gets new ones in `parent`."""
        if self._files and self._equals(self._files):
            return self.name
        tensors = self._model.state_dict()
        folder = parent.absolute() / f"base-model-{digest(tensors, _settings(self.config.to_diff_dict()))[:8]}"
        if not folder.exists():
            logger.warning("The model differs from any files that it came from, so it is saved to %s.", folder)
            with tempfile.TemporaryDirectory(dir=parent) as staging:
                private.save_unwrapped(_sharing_weights(self._model), Path(staging, "model"), tensors)
                tokenizer.save_pretrained(Path(staging, "model"))
                Path(staging, "model").rename(folder)
        self.name, self._files = str(folder), ModelSource(str(folder), self._options)
        self.config.architectures = self._files.config.architectures
        return self.name

    def _equals(self, files: ModelSource) -> bool:
        own = self._model.state_dict()
        if _settings(files.config.to_diff_dict()) != _settings(self.config.to_diff_dict()) and not files.can_see:
            return False
        files.with_vision = self.with_vision
        stored = files.load(torch.device("cpu")).state_dict()
        return stored.keys() == own.keys() and all(torch.equal(stored[key], own[key].to(stored[key])) for key in own)

    @property
    def can_see(self) -> bool:
        return self.with_vision

    @property
    def saved_embedding_rows(self) -> dict[str, int]:
        return {}

    def adapter_weights(self) -> dict[str, Tensor]:
        return dict(self._adapter_weights)

    def _stop_tokens(self) -> int | list[int] | None:
        return self._model.generation_config.eos_token_id

    def stored_config(self) -> dict[str, Any]:
        """The file's, if it is unchanged, so that a checkpoint knows the model in both forms."""
        own, files = self.config.to_diff_dict(), self._files
        return files.stored_config() if files and _settings(files.config.to_diff_dict()) == _settings(own) else own

    def path_of(self, file: str) -> str | None:
        return self._files.path_of(file) if self._files else None

    def unloaded_tensors(self, model: PreTrainedModel) -> dict[str, Tensor]:
        return self._files.unloaded_tensors(model) if self._files else {}

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._needed_files().tokenizer()

    def processor(self) -> ProcessorMixin:
        return self._needed_files().processor()

    def _needed_files(self) -> ModelSource:
        if not self._files:
            raise UsageError(f"{self.name} was not loaded from files that hold a tokenizer; give tokenizer too.")
        return self._files


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Without the dtype, which loading sets."""
    return {key: _settings(each) if isinstance(each, dict) else each for key, each in config.items() if key != "dtype"}


def check_loaded(model: Any) -> PreTrainedModel:
    """Returns the model within any peft wrapper."""
    inner = model.get_base_model() if isinstance(model, PeftModel) else model
    if not isinstance(inner, PreTrainedModel) or not inner.can_generate():
        raise UsageError(
            f"A model must be one of transformers' that generates text, or peft's around one, but this is a "
            f"{type(model).__name__}. Give a name or folder as model_name_or_path, and leave wrapping to the backend."
        )
    if getattr(inner.config, "quantization_config", None):
        raise UsageError("A quantised model cannot be copied; give its name as model_name_or_path, with load_in_4bit.")
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or devices.pop().type == "meta":
        raise UsageError("The model is spread over devices or offloaded; load it without device_map, and set backend.")
    if not inner.use_kernels and any("forward" in vars(module) for module in inner.modules()):
        raise UsageError("A module of the model has had its forward replaced, which a copy cannot keep; load it anew.")
    return inner


def _adapter_name(model: Any) -> str | None:
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    if not layers:
        return None
    if len(model.peft_config) > 1 or any(layer.merged or layer.disable_adapters for layer in layers):
        raise UsageError("The model must have one adapter, enabled and not merged; delete or unload the others.")
    return next(iter(model.peft_config))


def _sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, memo={id(parameter): parameter for parameter in model.parameters()})


def _plain(model: Any) -> PreTrainedModel:
    """On the same weights, without its adapter, its checkpointing or the hub's kernels."""
    plain = _sharing_weights(model)

    def strip(parent: nn.Module) -> None:
        for name, child in list(parent.named_children()):
            if isinstance(child, AuxiliaryTrainingWrapper):
                child = child.original_module
            setattr(parent, name, child := child.get_base_layer() if isinstance(child, BaseTunerLayer) else child)
            strip(child)

    strip(plain)
    private.forget_adapters(plain)
    if plain.use_kernels:
        plain.use_kernels = False
        for module in plain.modules():
            vars(module).pop("forward", None)
    kind = "activation" if hasattr(plain, "activation_checkpointing_disable") else "gradient"  # the older name
    if getattr(plain, f"is_{kind}_checkpointing"):
        getattr(plain, f"{kind}_checkpointing_disable")()
    return plain


@contextmanager
def in_host_memory(model: nn.Module) -> Iterator[None]:
    """Leaves the GPU to the run's copy."""
    device = next(model.parameters()).device
    model.to("cpu")
    try:
        yield
    finally:
        model.to(device)


@torch.no_grad()
def write_back(model: Any, shell: Shell | None, world: World) -> None:
    """Gives `model`, on every rank, the weights and any new adapter that rank 0 has saved from its `shell`."""
    saved: Any = shell and shell.root
    if (adapter := world.on_main(lambda: getattr(saved, "peft_config", {}).get(TRAINED))) and not _adapter_name(model):
        model.add_adapter(copy.deepcopy(adapter), TRAINED)
    inner, own_name = check_loaded(model), f".{_adapter_name(model) or TRAINED}"
    tensors = dict(inner.state_dict(keep_vars=True))
    trained: dict[str, Tensor] = {}
    if shell:
        state = shell.model.state_dict(keep_vars=True)
        trained = {
            name: each for name, each in state.items() if each.requires_grad or not isinstance(each, nn.Parameter)
        }
    for name in world.on_main(lambda: list(trained)):
        own = tensors[name.replace(f".{TRAINED}", own_name)]
        values = trained[name].detach().to(world.device, own.dtype) if shell else own.to(world.device)
        own.copy_(world.from_main(values.contiguous()))
