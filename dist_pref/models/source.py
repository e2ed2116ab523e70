"""Reads a model or an adapter from its files: the config, the tokenizer and the weights."""

import copy
import itertools
import json
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from accelerate import init_empty_weights
from accelerate.utils import patch_environment
from peft import PeftConfig, load_peft_weights
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoProcessor,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from dist_pref import private
from dist_pref.common.host_memory import Spiller
from dist_pref.errors import UsageError
from dist_pref.models import packed, reward
from dist_pref.models.files import ModelFiles
from dist_pref.models.options import ModelOptions
from dist_pref.models.vocabulary import TokenChanges, check_can_take, grow

logger = logging.getLogger(__name__)

_EMBEDDING = re.compile(r"\.(embed_tokens|wte|shared|lm_head)(\.base_layer|\.token_adapter\.base_layer)?\.weight$")
_CLASSIFIER = re.compile(r"For\w*(Classification|Regression|Reward\w*|QuestionAnswering|MultipleChoice)$")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_FILES_THAT_NAME_CODE = ("config.json", "tokenizer_config.json", "processor_config.json", "preprocessor_config.json")
_SHORTEST_ROTARY_CONTEXT = 1024
# transformers can turn these formats back into plain weights. Unless asked, it does so only on GPUs that lack them.
_DEQUANTISED = ("fp8", "mxfp8", "mxfp4")


class ModelSource(ModelFiles):
    """A folder or hub name that holds a model, or an adapter that names its base model.

    A source never changes. `changed` makes a copy with other values of the attributes below.
    """

    tokens = TokenChanges()
    # Whether a vision-language model is loaded whole, and not as its language model alone.
    with_vision: bool
    # Whether its vision towers stay in the model that runs. Otherwise they are set aside until the result is saved.
    keeps_towers: bool

    # A reward model is read at the last token that is not this one. None until the run's tokenizer is known.
    pad_token_id: int | None = None

    # The tokens that an earlier run has added to a caller's model. The model's files do not have them.
    learnt_tokens: Mapping[str, int] = {}

    def __init__(
        self,
        name: str,
        options: ModelOptions,
        revision: str | None = None,
        code_revision: str | None = None,
        *,
        base_of: Sequence[str] = (),
    ) -> None:
        """`base_of` lists the adapters that are built on this model, so that a cycle can be refused."""
        super().__init__(name, revision, trust_remote_code=options.trust_remote_code)
        self.code_revision, self.options = code_revision or revision, options
        if code_revision:
            self._hub_arguments["code_revision"] = code_revision
        if revision is not None and Path(name).is_dir():
            raise UsageError(f"{name} is a folder, which has no revisions; remove model_revision.")
        self.adapter: PeftConfig | None = None
        self._base: ModelSource | None = None
        with self._reading():
            if options.trust_remote_code and revision and not code_revision:
                self._check_holds_its_code()
            if self.has_file("adapter_config.json"):
                self.adapter = PeftConfig.from_pretrained(name, revision=revision)
                adapters = [*base_of, name]
                base = _base_name(self.adapter, adapters)
                self._base = ModelSource(base, options, self.adapter.revision, code_revision, base_of=adapters)
                self.config: PreTrainedConfig = self.base.config
            else:
                self.config = AutoConfig.from_pretrained(name, **self._hub_arguments)
        if options.is_reward:
            self._check_is_reward_model()
            self.config.num_labels = 1
        else:
            self._check_is_language_model()
        self._check_quantisation(options)
        self.keeps_towers = options.keep_vision_tower
        self.with_vision = self.can_see and (
            self.keeps_towers
            or options.is_reward  # transformers' classifier for such a config has the towers too
            or not self._has_text_class
            or (self.adapter is not None and has_language_model(self.adapter_weights()))
        )

    @property
    def base(self) -> "ModelSource":
        """The source of an adapter's base model. A whole model is its own base."""
        return self._base or self

    def changed(self, **values: Any) -> Self:
        vars(other := copy.copy(self)).update(values)
        return other

    def with_options(self, options: ModelOptions) -> Self:
        """Returns a copy that loads the model with another dtype or quantisation."""
        self._check_quantisation(options)
        return self.changed(options=options)

    def _check_holds_its_code(self) -> None:
        for file in filter(None, map(self.path_of, _FILES_THAT_NAME_CODE)):
            classes = json.dumps(json.loads(Path(file).read_bytes()).get("auto_map"))
            if others := set(re.findall(r'"([^"]+)--', classes)) - {self.name}:
                raise UsageError(
                    f"its code comes from {others.pop()}, which model_revision does not pin. "
                    "Set code_revision to a commit of that repository, or to main."
                )

    @property
    def _classifier_names(self) -> list[str]:
        return list(filter(_CLASSIFIER.search, self.config.architectures or ()))

    @property
    def lacks_head(self) -> bool:
        """Whether a reward model is made from a language model's files. An adapter still brings its own head."""
        return self.options.is_reward and not self._classifier_names

    def _check_is_reward_model(self) -> None:
        reward.check_can_be_reward_model(self.base.name, self.config, self._classifier_names)
        if self.adapter and self.adapter.task_type != reward.ADAPTER_TASK:
            raise UsageError(
                f"{self.name} is an adapter for a language model, and has no reward head. Merge it first, with "
                "`dist-pref export --merge_adapter`, and train a reward model on the result."
            )

    def _check_is_language_model(self) -> None:
        """transformers would load a classifier with tied embeddings as a language model, and drop its own head."""
        kinds = self._classifier_names
        if self.adapter and self.adapter.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
            kinds.append(f"adapter for {getattr(self.adapter.task_type, 'value', self.adapter.task_type)}")
        if kinds:
            raise UsageError(
                f"{self.name} is not a language model, but a classifier or a reward model ({kinds[0]}). "
                "Set task: reward to train or score it as one, or give the language model that it was made from."
            )

    @property
    def stored_quantisation(self) -> dict[str, Any]:
        configs = self.config, self.config.get_text_config(decoder=True)
        return next(filter(None, (getattr(config, "quantization_config", None) for config in configs)), {})

    def _check_quantisation(self, options: ModelOptions) -> None:
        stored, name = self.stored_quantisation, self.base.name
        method = stored.get("quant_method", "bitsandbytes")
        if stored and not stored.get("load_in_4bit"):
            if method not in _DEQUANTISED:
                bits = " to 8 bits" if stored.get("load_in_8bit") else ""
                raise UsageError(
                    f"{name} is quantised with {method}{bits}, which cannot "
                    "be trained or scored here. Use the model that it was made from; load_in_4bit gives QLoRA."
                )
            if options.load_in_4bit:
                raise UsageError(
                    f"{name} is stored in {method}, which cannot be loaded in 4 bits. Remove load_in_4bit"
                    + (
                        ": under LoRA, its experts stay in 4 bits anyway."
                        if method == packed.MXFP4
                        else ", or use the model's bfloat16 release."
                    )
                )
        if (options.load_in_4bit or stored.get("load_in_4bit")) and find_spec("bitsandbytes") is None:
            raise UsageError("4-bit weights need bitsandbytes; run: pip install bitsandbytes")

    @property
    def needs_processor(self) -> bool:
        """Whether even text needs the processor. A vision-only model's chat template takes no plain strings."""
        return self.can_see and not self.options.is_reward and type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING

    @property
    def _has_text_class(self) -> bool:
        """Whether the language model of a vision-language model also loads alone, which is all that text needs."""
        kind = type(self.config)
        return MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None) not in (None, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind])

    @cached_property
    def lacks_towers(self) -> bool:
        """Whether the config cannot build the vision towers, as when the language model was saved alone."""
        try:
            self.skeleton(whole=True)
        except (AttributeError, TypeError):  # an ImportError must propagate, or the towers would be lost
            return True
        return False

    @property
    def sets_towers_aside(self) -> bool:
        return self.with_vision and not self.keeps_towers

    @property
    def can_see(self) -> bool:
        return type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not self.config.is_encoder_decoder

    @property
    def is_quantised(self) -> bool:
        """Whether the loaded linear layers are in bitsandbytes' 4 bits."""
        return self.options.load_in_4bit or bool(self.stored_quantisation.get("load_in_4bit"))

    @cached_property
    def saved_embedding_rows(self) -> dict[str, int]:
        """The number of rows of each embedding or head that the adapter's file holds."""
        weights = self.adapter_weights() if self.adapter else {}
        return {name: len(weight) for name, weight in weights.items() if _EMBEDDING.search(name)}

    @cached_property
    def _adapter_vocab_size(self) -> int | None:
        """The vocabulary's size if the adapter's run added tokens to its base model. Otherwise None."""
        trained = trainable_tokens(self.adapter)
        if self.base is self or not (self.saved_embedding_rows or trained):
            return None
        base = self.base.skeleton()
        for name, rows in self.saved_embedding_rows.items():
            own: Any = base.get_output_embeddings() if ".lm_head." in name else base.get_input_embeddings()
            if rows != len(own.weight):
                return rows
        # An adapter may hold only the rows of its added tokens, and no copy of the whole embedding.
        rows = 1 + max(trained, default=0)
        return rows if rows > len(base.get_input_embeddings().weight) else None

    @property
    def own_vocab_size(self) -> int:
        """The vocabulary's size before this run adds any token."""
        return self._adapter_vocab_size or self.config.get_text_config(decoder=True).vocab_size

    @property
    def vocab_size(self) -> int:
        return max([self.own_vocab_size, *(token + 1 for token in self.tokens.new_ids)])

    @property
    def max_positions(self) -> int | None:
        """The size of the table of learned positions. None for rotary positions, which have no hard limit."""
        config = self.config.get_text_config()
        size = getattr(config, "max_position_embeddings", None) or 0
        return None if getattr(config, "rope_parameters", None) or size < 1 else size

    @property
    def context_length(self) -> int | None:
        """The longest sequence that the model is made for, if its config says."""
        config = self.config.get_text_config()
        size = getattr(config, "max_position_embeddings", None) or 0
        rope = getattr(config, "rope_parameters", None) or {}
        # Users often stretch RoPE by a factor without raising `max_position_embeddings`.
        stretched = (rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or size)
        # Rotary positions have no hard limit, and a toy config may give only a few.
        return max(size, int(stretched), _SHORTEST_ROTARY_CONTEXT if rope else 0) if size > 0 else None

    def stop_token_ids(self) -> list[int]:
        """Returns the tokens at which `generate` would stop, apart from the tokenizer's end token."""
        return list(dict.fromkeys([*self.tokens.stops, *self._own_stop_ids]))

    @cached_property
    def _own_stop_ids(self) -> list[int]:
        """Read once, since the files may be gone by the time that the result is saved."""
        files = self if self.has_file("generation_config.json") else self.base
        return files.listed_stop_ids(getattr(self.config.get_text_config(decoder=True), "eos_token_id", None))

    def stored_config(self) -> dict[str, Any]:
        """Returns the model's config as its file has it, without the defaults of this version of transformers."""
        revision = self.adapter.revision if self.adapter else self._revision
        return PreTrainedConfig.get_config_dict(self.base.name, revision=revision)[0]

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self.base is not self and not self.has_file("tokenizer_config.json"):
            return self.base.tokenizer()
        return super().tokenizer()

    def processor(self) -> ProcessorMixin:
        if self.base is not self and not any(map(self.has_file, PROCESSOR_FILES[:2])):
            return self.base.processor()
        self.fetch(*PROCESSOR_FILES[:2], "chat_template.json", "chat_template.jinja")
        processor = self.open_as(AutoProcessor, mistral_format=False)
        if not hasattr(processor, "image_processor"):
            raise UsageError(f"{self.name} holds no image processor; save one there with processor.save_pretrained.")
        return processor

    def load(
        self,
        device: torch.device,
        *,
        unquantised: Collection[str] = (),
        as_oracle: bool = False,
        keeps_mxfp4: bool = False,
        to_host: bool = False,
    ) -> PreTrainedModel:
        """Loads the model without any adapter, into host memory. With `as_oracle`, in float32 and with eager attention.

        bitsandbytes' weights are packed on `device`, one at a time. Such a model stays there, unless `to_host` is set.
        """
        base, options = self.base, self.options
        arguments, kind = self._model_arguments(as_oracle), self.stack_kind(unquantised, keeps_mxfp4=keeps_mxfp4)
        if options.load_in_4bit and options.quantize_moe_experts and not kind and unquantised and self.stack_kind(()):
            logger.warning("The adapter trains some experts in full, so no stacked experts are held in 4 bits.")
        if self.is_quantised:
            arguments["device_map"] = {"": device}
        if options.load_in_4bit:
            arguments["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_compute_dtype=arguments["dtype"],
                bnb_4bit_quant_type=options.bnb_4bit_quant_type,
                bnb_4bit_use_double_quant=options.use_bnb_nested_quant,
                llm_int8_skip_modules=self._with_head(unquantised) if unquantised else None,
            )
            # The oracle too packs the run's dtype, since the slightest change to a weight may give it another 4 bits.
            arguments["dtype"] = getattr(torch, options.dtype)
        with self._packing(kind, to_host=to_host):
            model, missing = self._from_pretrained(self._auto_class, keeps_mxfp4=kind == packed.MXFP4, **arguments)
        if self.lacks_head and reward.HEAD_WEIGHT in missing:
            missing = set(missing) - {reward.HEAD_WEIGHT}
            reward.output_layer(model).weight.detach().zero_()  # `start_new_head` draws it
            if self.adapter:
                logger.info(
                    "The base model lacks %s, as transformers may have said. The adapter holds it.", reward.HEAD_WEIGHT
                )
        check_complete(base.name, missing)
        for module in model.modules():
            private.keep_4_bit_layout(module)
        packed.unpack_in_forwards(model)
        return self._with_added_tokens(model)

    def stack_kind(self, unquantised: Collection[str], *, keeps_mxfp4: bool = False) -> str | None:
        """Returns the format in which `load` holds stacked experts. None if it packs none, as it packs all or none."""
        stored, options = self.stored_quantisation, self.options
        is_mxfp4 = keeps_mxfp4 and stored.get("quant_method") == packed.MXFP4 and self.config.model_type == "gpt_oss"
        if not (is_mxfp4 or (options.load_in_4bit and options.quantize_moe_experts)):
            return None
        with torch.device("meta"):
            modules = dict(self.skeleton().named_modules())
        spared = [name for name in modules if name.endswith(tuple(unquantised))]
        spared += stored.get("modules_to_not_convert") or []
        packs = [should_convert_module(name, spared) for name, module in modules.items() if packed.stack_names(module)]
        return None if not (packs and all(packs)) else packed.MXFP4 if is_mxfp4 else options.bnb_4bit_quant_type

    def packed_bytes(self, skeleton: Any, unquantised: Collection[str], *, keeps_mxfp4: bool) -> dict[Tensor, float]:
        """Returns the weights of a skeleton that `load` would pack, each with the bytes that it would then take."""
        modules, stored, sizes = dict(skeleton.named_modules()), self.stored_quantisation, dict[Tensor, float]()
        if kind := self.stack_kind(unquantised, keeps_mxfp4=keeps_mxfp4):
            stacks = (getattr(module, name) for module in modules.values() for name in packed.stack_names(module))
            sizes |= dict.fromkeys(stacks, packed.bytes_per_value(kind, is_nested=self.options.use_bnb_nested_quant))
        if self.is_quantised:
            asked = self._with_head(unquantised) if unquantised else None
            spared = HfQuantizer.get_modules_to_not_convert(
                skeleton,
                stored.get("llm_int8_skip_modules") if stored else asked,
                private.float32_patterns(skeleton, torch.float16),
            )
            is_nested = stored.get("bnb_4bit_use_double_quant", self.options.use_bnb_nested_quant)
            for name, module in modules.items():
                if (type(module) is nn.Linear or isinstance(module, Conv1D)) and should_convert_module(name, spared):
                    sizes[module.weight] = packed.bytes_per_value("nf4", is_nested=is_nested)
        return {weight: weight.numel() * size for weight, size in sizes.items()}

    @contextmanager
    def _packing(self, kind: str | None, *, to_host: bool) -> Iterator[None]:
        """Makes transformers finish with each weight before it reads the next, so that no 16-bit model builds up."""
        spiller = self.options.spiller()

        def hold(values: Tensor) -> Tensor:
            return spiller.hold(values.cpu()) if to_host else values

        def move(module: nn.Module, name: str, weight: Any) -> None:
            if weight is not None and not weight.is_meta and not (kind and name in packed.stack_names(module)):
                weight.data = hold(weight.data)
                if state := getattr(weight, "quant_state", None):
                    state.to("cpu")

        with ExitStack() as stack:
            if kind == packed.MXFP4:
                stack.enter_context(packed.expecting_mxfp4())
            elif kind:
                stack.enter_context(packed.packing_stacks(kind, is_nested=self.options.use_bnb_nested_quant, hold=hold))
            if self.is_quantised:
                stack.enter_context(patch_environment(HF_DEACTIVATE_ASYNC_LOAD=1))
                stack.enter_context(private.without_allocator_warmup())
            if self.is_quantised and to_host:
                stack.enter_context(register_module_parameter_registration_hook(move))
            yield

    def load_whole(self) -> PreTrainedModel | None:
        """Loads a vision-language model with its towers, in its stored dtype. Returns None if its files lack them."""
        model, missing = self._from_pretrained(AutoModelForImageTextToText, dtype="auto")
        return None if missing else model

    def _from_pretrained(
        self, auto_class: Any, *, keeps_mxfp4: bool = False, **arguments: Any
    ) -> tuple[PreTrainedModel, Collection[str]]:
        """Returns the model, and the names of the tensors that its files lack."""
        config = self._plain_config() if keeps_mxfp4 else copy.deepcopy(self.config)
        if dequantises := self.stored_quantisation.get("quant_method") in _DEQUANTISED and not keeps_mxfp4:
            config = self._plain_config()
            config.quantization_config = self.stored_quantisation | {"dequantize": True}
        spiller = self.options.spiller()
        with nullcontext() if self.is_quantised else self._loading_within(spiller):
            # The hub's kernels would run on this rank alone, and each `train()` or `eval()` would undo our forwards.
            model, report = self.base.open_as(
                auto_class, config=config, output_loading_info=True, use_kernels=False, **arguments
            )
        if dequantises:  # otherwise it would be saved under the quantised names
            private.forget_weight_conversions(model)
        if dequantises and isinstance(dtype := arguments["dtype"], torch.dtype):
            for parameter in model.parameters():  # dequantising gives bfloat16, whatever was asked for
                if parameter.itemsize < dtype.itemsize:
                    parameter.data = spiller.hold(parameter.data.to(dtype))
        return model, report["missing_keys"]

    @contextmanager
    def _loading_within(self, spiller: Spiller) -> Iterator[None]:
        """If the model may not fit in host memory, makes transformers read one weight at a time, into `spiller`."""

        def hold(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
            if parameter is not None:
                parameter.data = spiller.hold(parameter.data)

        with torch.device("meta"):
            parameters = self.skeleton().num_parameters()
        if 4 * parameters <= spiller.budget:
            yield
            return
        with patch_environment(HF_DEACTIVATE_ASYNC_LOAD=1), register_module_parameter_registration_hook(hold):
            yield

    def _plain_config(self) -> PreTrainedConfig:
        config = copy.deepcopy(self.config)
        for holder in (config, config.get_text_config(decoder=True)):
            vars(holder).pop("quantization_config", None)
        return config

    def skeleton(self, *, whole: bool = False) -> PreTrainedModel:
        """Builds the model with parameters that take no memory. With `whole`, it always has its vision towers."""
        auto_class, config = AutoModelForImageTextToText if whole else self._auto_class, self._plain_config()
        arguments = self._model_arguments(as_oracle=False) | {"trust_remote_code": self.options.trust_remote_code}
        has_own_code = self.options.trust_remote_code and auto_class.__name__ in getattr(config, "auto_map", ())
        known = private.registered_model_class(auto_class, config)
        is_imported = known is not None and not known.__module__.startswith("transformers.")
        if has_own_code and not is_imported and self.base.code_revision:  # `from_config` would import the newest
            arguments["code_revision"] = self.base.code_revision
        with self._reading(), init_empty_weights(include_buffers=False):
            return self._with_added_tokens(auto_class.from_config(config, **arguments))

    def adapter_weights(self) -> dict[str, Tensor]:
        with self._reading():
            return load_peft_weights(self.name, device="cpu", revision=self._revision)

    @property
    def _auto_class(self) -> Any:
        if self.options.is_reward:
            return AutoModelForSequenceClassification
        if self.config.is_encoder_decoder:
            return AutoModelForSeq2SeqLM
        return AutoModelForImageTextToText if self.with_vision else AutoModelForCausalLM

    def _with_head(self, endings: Collection[str]) -> list[str]:
        """Returns the full names of these modules and of the head, which transformers spares only by default."""
        model = self.skeleton()
        head = reward.output_layer(model)
        return [name for name, module in model.named_modules() if module is head or name.endswith(tuple(endings))]

    def _with_added_tokens(self, model: PreTrainedModel) -> PreTrainedModel:
        if self.options.is_reward:
            reward.set_up_classifier(model, self.pad_token_id)
        if self.tokens.new:
            check_can_take(model, self.tokens, self.name)
        if self._adapter_vocab_size or self.vocab_size > self.own_vocab_size:
            grow(model, self.vocab_size)
        return model

    def _model_arguments(self, as_oracle: bool) -> dict[str, Any]:
        # SDPA has no soft cap, and some versions of transformers silently drop the cap.
        has_cap = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        return {
            "dtype": torch.float32 if as_oracle else getattr(torch, self.options.dtype),
            "attn_implementation": "eager" if has_cap or as_oracle else None,
        }


def _base_name(adapter: PeftConfig, adapters: Sequence[str]) -> str:
    """Returns the name of the adapter's base model. `adapters` is the chain of adapters so far, with this one last."""
    base, fix = adapter.base_model_name_or_path, "Set base_model_name_or_path in its adapter_config.json to the model"
    if not base or not isinstance(base, str):
        raise UsageError(f"the adapter names no base model. {fix} that it was trained on.")
    if Path(base).resolve() in [Path(each).resolve() for each in adapters]:
        raise UsageError(
            f"the adapter is its own base model ({' -> '.join([*adapters, base])}). {fix} that it was trained on, "
            "which must be in a folder without an adapter."
        )
    return base


def trainable_tokens(adapter: PeftConfig | None) -> set[int]:
    """peft takes one list for the embedding, or a list for each of several modules."""
    tokens = getattr(adapter, "trainable_token_indices", None) or []
    return set(itertools.chain(*tokens.values()) if isinstance(tokens, dict) else tokens)


def has_language_model(names: Collection[str]) -> bool:
    """Whether these names come from a whole vision-language model, and not from its language model alone."""
    return any(re.search(r"\.(language|text)_model\.", f".{name}") for name in names)


def check_complete(name: str, missing: Collection[str]) -> None:
    if missing:
        raise UsageError(
            f"The files of {name} lack {len(missing)} tensors, which would be random: "
            f"{', '.join(sorted(missing)[:5])}. Download or save the model again."
        )
