"""The result of a run, as files that transformers or peft opens."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.utils import ModulesToSaveWrapper
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GenerationConfig

from dist_pref import private
from dist_pref.backends.base import Backend
from dist_pref.errors import UsageError
from dist_pref.host_memory import Spiller
from dist_pref.models.load import Shell
from dist_pref.models.lora import PEFT_PREFIX, TRAINED
from dist_pref.models.source import PROCESSOR_FILES, ModelSource
from dist_pref.parallel.broadcast import fill
from dist_pref.training.setup.inputs import Inputs
from dist_pref.training.setup.models import Models

_SHARD_BYTES = 5e9


class TrainedModel:
    def __init__(
        self,
        shell: Shell | None,
        weights: dict[str, Tensor],
        inputs: Inputs,
        buffers: dict[str, Tensor] | None = None,
        spiller: Spiller | None = None,
    ) -> None:
        self._shell: Any = shell
        self._spiller = spiller or inputs.config.spiller()
        self._weights, self._buffers, self._inputs = weights, buffers or {}, inputs
        self._dtype = inputs.config.save_dtype and getattr(torch, inputs.config.save_dtype)

    @classmethod
    def gathered(cls, models: Models, backend: Backend, inputs: Inputs) -> "TrainedModel":
        """The policy as it is now, on rank 0. Every rank calls it."""
        spiller = inputs.config.spiller()
        is_exact = inputs.config.save_dtype not in (None, "bfloat16")
        weights = backend.weights_on_main(
            models.policy.wrapper, only_trained=inputs.trains_adapter, exact=is_exact, hold=spiller.hold
        )
        buffers = {private.without_fsdp_wrappers(name): each for name, each in models.policy.model.named_buffers()}
        return cls(models.shell, weights, inputs, buffers, spiller)

    @classmethod
    def of_checkpoint(cls, shell: Shell, stored: dict[str, Tensor], inputs: Inputs) -> "TrainedModel":
        weights = {}
        for name, parameter in shell.root.named_parameters():
            if parameter.requires_grad and name in stored and stored[name].shape == parameter.shape:
                weights[name] = stored.pop(name)
            elif parameter.requires_grad and parameter.is_meta:
                raise UsageError(f"The checkpoint lacks {name}; use the library versions that wrote it.")
        return cls(shell, weights, inputs, {name.removeprefix(PEFT_PREFIX): each for name, each in stored.items()})

    @property
    def is_adapter(self) -> bool:
        return isinstance(self._shell.root, PeftModel)

    def write(self, folder: Path) -> None:
        """On rank 0 alone, once."""
        shell, inputs = self._shell, self._inputs
        self._fill_shell()
        if self.is_adapter:
            _save_adapter(shell, folder, inputs.policy)
        else:
            _save_whole(shell, folder, self._spiller.budget)
        (inputs.processor or inputs.tokenizer).save_pretrained(folder)
        if hasattr(inputs.policy.config, "vision_config") and not inputs.processor:
            for source in filter(None, map(inputs.policy.base.path_of, PROCESSOR_FILES)):
                shutil.copyfile(source, folder / Path(source).name)

    def _fill_shell(self) -> None:
        shell, weights = self._shell, self._weights
        for name, parameter in shell.root.named_parameters():
            # A frozen weight that the shell holds is the loaded one, which no backend has rounded.
            is_unchanged = name not in weights or not (parameter.is_meta or parameter.requires_grad)
            values = parameter.detach() if is_unchanged else weights.pop(name)
            if not values.is_meta:
                dtype = self._dtype or parameter.dtype
                fill(parameter, values if values.dtype == dtype else self._spiller.hold(values.to(dtype)))
        # Training may change a buffer, such as a batch norm's mean. A backend may also have rounded it.
        for name in self._buffers.keys() & shell.model.state_dict().keys() & dict(shell.model.named_buffers()).keys():
            loaded, live = shell.model.get_buffer(name), self._buffers[name].cpu()
            if not torch.equal(loaded.to("cpu", live.dtype), live):
                loaded.copy_(live)


def _save_adapter(shell: Shell, folder: Path, source: ModelSource) -> None:
    adapted: Any = shell.root
    adapted.save_pretrained(str(folder), selected_adapters=[TRAINED], save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's empty card
    if not (source.saved_embedding_rows or shell.origin):
        return
    file = folder / "adapter_model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    if source.saved_embedding_rows:  # the frozen embeddings that the starting adapter brought
        weights = source.adapter_weights() | weights
    if origin := shell.origin:
        weights = {PEFT_PREFIX + origin.rename(name.removeprefix(PEFT_PREFIX)): weights[name] for name in weights}
        saved = [name for name, module in shell.model.named_modules() if isinstance(module, ModulesToSaveWrapper)]
        written = type(adapted.peft_config[TRAINED]).from_pretrained(str(folder))
        origin.adapter_config(written, adapted.base_model.targeted_module_names, saved).save_pretrained(str(folder))
    save_file(weights, file, {"format": "pt"})


def _save_whole(shell: Shell, folder: Path, budget: float) -> None:
    model: Any = shell.model
    if origin := shell.origin:
        trained = {origin.rename(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}
        origin.whole.to(model.dtype).load_state_dict(trained, strict=False, assign=True)
        model = origin.whole
    tensors: dict[str, Tensor] = model.state_dict() | shell.unloaded
    # transformers may refuse to save generation settings that it has loaded, which must not cost a finished run.
    settings, model.generation_config = model.generation_config, GenerationConfig()
    if sum(tensor.nbytes for tensor in tensors.values()) <= budget:
        private.save_unwrapped(model, folder, tensors)
    else:
        _save_in_shards(model, folder, _shards(tensors, min(budget, _SHARD_BYTES)))
    settings.to_json_file(folder / "generation_config.json")


def _shards(tensors: dict[str, Tensor], size: float) -> list[dict[str, Tensor]]:
    """Of whole layers, whose weights transformers may join or split. All else, which may be tied, is in the first."""
    layers: dict[str, dict[str, Tensor]] = {"": {}}
    for name, tensor in tensors.items():
        layers.setdefault(found[0] if (found := re.match(r".*?\.\d+\.", name)) else "", {})[name] = tensor
    shards: list[dict[str, Tensor]] = []
    for layer in layers.values():
        if not shards or sum(tensor.nbytes for tensor in (shards[-1] | layer).values()) > size:
            shards.append({})
        shards[-1] |= layer
    return shards


def _save_in_shards(model: Any, folder: Path, shards: list[dict[str, Tensor]]) -> None:
    """transformers copies all the weights that it converts, such as experts, before it writes the first."""
    files, total = dict[str, str](), 0
    for number, shard in enumerate(shards, start=1):
        private.save_unwrapped(model, folder, shard, max_shard_size=2**60)
        # Under a name that the next call does not take for a stale shard.
        file = (folder / "model.safetensors").rename(folder / f".model-{number:05}-of-{len(shards):05}.safetensors")
        with safe_open(file, "pt") as stored:
            files |= dict.fromkeys(stored.keys(), file.name[1:])
        total += file.stat().st_size
    for name in set(files.values()):
        (folder / f".{name}").rename(folder / name)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))
