"""The result of a run, as files that transformers or peft opens."""

import shutil
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.utils import ModulesToSaveWrapper
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GenerationConfig

from dist_pref import private
from dist_pref.backends.base import Backend
from dist_pref.models.load import Shell
from dist_pref.models.lora import TRAINED
from dist_pref.models.source import ModelSource
from dist_pref.parallel.broadcast import fill
from dist_pref.training.setup.inputs import Inputs
from dist_pref.training.setup.models import Models

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_PEFT_PREFIX = "base_model.model."


class TrainedModel:
    def __init__(self, models: Models, backend: Backend, inputs: Inputs) -> None:
        """Gathers the weights on rank 0. Every rank calls it."""
        config, wrapper = inputs.config, models.policy.wrapper
        self._shell: Any = models.shell
        self._inputs, self._dtype = inputs, config.save_dtype and getattr(torch, config.save_dtype)
        is_exact = self._dtype not in (None, torch.bfloat16)
        self._weights = backend.weights_on_main(wrapper, only_trained=inputs.trains_adapter, exact=is_exact)
        self._buffers = {
            private.without_fsdp_wrappers(name): buffer for name, buffer in models.policy.model.named_buffers()
        }

    def write(self, folder: Path) -> None:
        """On rank 0 alone, once."""
        shell, inputs = self._shell, self._inputs
        self._fill_shell()
        if isinstance(shell.root, PeftModel):
            _save_adapter(shell, folder, inputs.policy)
        else:
            _save_whole(shell, folder)
        (inputs.processor or inputs.tokenizer).save_pretrained(folder)
        if hasattr(inputs.policy.config, "vision_config") and not inputs.processor:
            for source in filter(None, map(inputs.policy.base.path_of, _PROCESSOR_FILES)):
                shutil.copyfile(source, folder / Path(source).name)

    def _fill_shell(self) -> None:
        shell, weights = self._shell, self._weights
        for name, parameter in shell.root.named_parameters():
            # A frozen weight that the shell holds is the loaded one, which no backend has rounded.
            is_unchanged = name not in weights or not (parameter.is_meta or parameter.requires_grad)
            values = parameter.detach() if is_unchanged else weights.pop(name)
            if not values.is_meta:
                fill(parameter, values.to(self._dtype or parameter.dtype))
        # Training may change a buffer, such as a batch norm's mean. A backend may also have rounded it.
        for name in self._buffers.keys() & shell.model.state_dict().keys():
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
        weights = {_PEFT_PREFIX + origin.rename(name.removeprefix(_PEFT_PREFIX)): weights[name] for name in weights}
        saved = [name for name, module in shell.model.named_modules() if isinstance(module, ModulesToSaveWrapper)]
        written = type(adapted.peft_config[TRAINED]).from_pretrained(str(folder))
        origin.adapter_config(written, adapted.base_model.targeted_module_names, saved).save_pretrained(str(folder))
    save_file(weights, file, {"format": "pt"})


def _save_whole(shell: Shell, folder: Path) -> None:
    model: Any = shell.model
    if origin := shell.origin:
        trained = {origin.rename(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}
        origin.whole.to(model.dtype).load_state_dict(trained, strict=False, assign=True)
        model = origin.whole
    tensors: dict[str, Tensor] = model.state_dict() | shell.unloaded
    # transformers may refuse to save generation settings that it has loaded, which must not cost a finished run.
    settings, model.generation_config = model.generation_config, GenerationConfig()
    private.save_unwrapped(model, folder, tensors)
    settings.to_json_file(folder / "generation_config.json")
