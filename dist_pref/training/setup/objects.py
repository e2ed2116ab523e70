"""What a Python caller gives in place of the config's names: loaded models, a tokenizer and datasets."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import datasets
import torch
from transformers import PreTrainedTokenizerBase, ProcessorMixin, TrainingArguments

from dist_pref.errors import UsageError
from dist_pref.models.in_memory import check_loaded, in_host_memory
from dist_pref.training.config import Config
from dist_pref.training.recipes.arguments import as_recipe

Dataset: TypeAlias = datasets.Dataset | datasets.IterableDataset


@dataclass(frozen=True)
class Objects:
    # A model may also be the folder to which a checkpoint has been exported.
    model: Any = None
    ref_model: Any = None
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None
    # The datasets, by the placeholder names that the config has for them.
    tables: Mapping[str, Dataset] = field(default_factory=dict)


@contextmanager
def taking_objects(
    config: Config | TrainingArguments,
    model: Any,
    ref_model: Any,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None,
    train_dataset: Dataset | None,
    eval_dataset: Dataset | Mapping[str, Dataset] | None,
) -> Iterator[tuple[Config, Objects]]:
    """Yields the config and the caller's objects. Each object overrides the config keys that would name it."""
    if isinstance(config, TrainingArguments):
        config = Config(**as_recipe(config, Config.model_fields))
    elif not isinstance(config, Config):
        raise UsageError(
            f"config must be a dist_pref.Config or TRL's, such as DPOConfig, but is a {type(config).__name__}."
        )
    keys: dict[str, Any] = {}
    tables: dict[str, Dataset] = {}

    def named(name: str, table: Any) -> str:
        if not isinstance(table, Dataset):
            raise UsageError(f"{name} must be a datasets.Dataset, but is a {type(table).__name__}.")
        if isinstance(table, datasets.IterableDataset) and not config.streaming:
            raise UsageError(f"{name} is an IterableDataset; set streaming: true.")
        tables[f"<{name}>"] = table
        return f"<{name}>"

    if train_dataset is not None:
        keys |= {"dataset_name": named("train_dataset", train_dataset), "datasets": None, "dataset_config": None}
        keys |= {"dataset_train_split": None} | ({} if config.eval_dataset_name else {"dataset_test_split": None})
    if isinstance(eval_dataset, Mapping):
        keys["eval_dataset_name"] = {name: named(f"eval_dataset {name}", each) for name, each in eval_dataset.items()}
    elif eval_dataset is not None:
        keys["eval_dataset_name"] = named("eval_dataset", eval_dataset)
    if eval_dataset is not None:
        keys |= {"dataset_test_split": None, "test_split_size": None}
    if not isinstance(tokenizer, PreTrainedTokenizerBase | ProcessorMixin | None):
        raise UsageError(f"tokenizer must be a tokenizer or a processor, but is a {type(tokenizer).__name__}.")

    models = {"model_name_or_path": model, "ref_model_name_or_path": ref_model}
    loaded = {key: check_loaded(each) for key, each in models.items() if each is not None}
    keys |= {key: each.name_or_path or type(each).__name__ for key, each in loaded.items()}
    if loaded and config.load_in_4bit:
        raise UsageError("load_in_4bit is for a model's files; give model_name_or_path in place of a loaded model.")
    if model is not None and not config.is_given("dtype") and loaded["model_name_or_path"].dtype == torch.bfloat16:
        keys["dtype"] = "bfloat16"
    with ExitStack() as stack:
        for each in loaded.values():
            stack.enter_context(in_host_memory(each))
        yield config.with_keys(keys) if keys else config, Objects(model, ref_model, tokenizer, tables)
