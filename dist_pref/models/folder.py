"""A model's *side files*: those beside its weights. Training changes few of them, so they are copied to its result."""

import logging
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import constants, list_repo_tree
from huggingface_hub.hf_api import RepoFile

from dist_pref.models.files import ModelFiles
from dist_pref.models.source import ModelSource

logger = logging.getLogger(__name__)

CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG = "config.json", "generation_config.json", "tokenizer_config.json"
ADAPTER_CONFIG = "adapter_config.json"
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    "tokenizer.json", TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json",
    "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json",
    "vocab.json", "vocab.txt", "merges.txt", *TEMPLATE_FILES,
)  # fmt: skip
# Where side files are looked for. Other subfolders hold checkpoints, logs, or the weights in another format.
_PLACES = ("*", "additional_chat_templates/*", "*_tokenizer/*")
_LEFT_BEHIND = (
    # Weights in any format, and what describes them.
    "*.safetensors*", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.distcp", "*.gguf", "*.onnx*", "*.h5", "*.msgpack", "*.ot",
    "*.tflite", "*.nemo", "*.np[yz]", "*.pkl", "*.index.json", "params.json", "*quant*_config.json",
    ADAPTER_CONFIG, "*.chk", "*.md5", "*.sha256", "*.sig", "*.zip", "*.tar", "*.*gz",
    # The card, and its pictures.
    "README*", "MODEL_CARD.md", "*.png", "*.jp*g", "*.gif", "*.svg", "*.webp", "*.mp4", "*.pdf",
    # The inputs and records of a training run, which may hold paths and private data.
    "dist_pref*", "train*.json", "eval*.json", "*_results.json", "*args.json", "events.out.*", "latest",
    "zero_to_fp32.py", "*.y*ml", "*.jsonl", "*.[ct]sv", "*.parquet", "*.arrow", "*.log", "*.out", "*.ipynb",
    ".*",
)  # fmt: skip
# The files known to belong to a model: what loaders, servers and converters read, and the terms of use.
_OF_A_MODEL = (
    *TOKENIZER_FILES, CONFIG, GENERATION_CONFIG, "*processor_config.json", "*_tokenizer_config.json", "*_tokenizer/*",
    "configuration.json", "tokenizer.model.*", "*.model", "*.spm", "*.codes", "*.tiktoken", "normalizer.json",
    "*_parser.py", "*_parser_plugin.py", "*licen[cs]e*", "notice*", "copying*", "*use*policy*",
)  # fmt: skip
# No tokenizer file is this large, so a larger file is weights or data under a name that we do not know.
_LARGEST_FILE = 2**27


def files_matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    """Returns the files' paths relative to the folder, which is how the manifest names them."""
    return sorted({str(file.relative_to(folder)) for pattern in patterns for file in folder.glob(pattern)})


def side_files_in(folder: Path) -> list[str]:
    """Lists the configs, tokenizer, code, licence, and any other file that stays valid when the weights change."""
    files = {name: folder / name for name in files_matching(folder, _PLACES)}
    return [name for name, file in files.items() if file.is_file() and _is_side_file(file.name, file.stat().st_size)]


def model_files_among(folder: Path, names: Iterable[str]) -> list[str]:
    """Drops from `names` the notes, scripts and keys that a user may keep in a model's folder.

    What remains are the files of a known kind, and every file that a config or the model's own code names.
    """
    others = set(names)
    found = [name for name in sorted(others) if any(fnmatchcase(name.lower(), each) for each in _OF_A_MODEL)]
    others -= set(found)
    for name in found:  # the loop appends to `found`
        text = (folder / name).read_text(errors="replace") if name.endswith(("config.json", ".py")) else ""
        modules = re.findall(r'(?:"|--)(\w+)\.[A-Z]\w*"|(?:from \.|import \.|from \. import )(\w+)', text)
        named = {f"{in_config or imported}.py" for in_config, imported in modules}
        named |= {other for other in others if re.search(rf"[\"']{re.escape(other)}[\"']", text)}
        found += sorted(named & others)
        others -= named
    return found


def _is_side_file(name: str, size: int) -> bool:
    return size <= _LARGEST_FILE and not any(fnmatchcase(name, pattern) for pattern in _LEFT_BEHIND)


def folder_of(source: ModelSource) -> Path:
    """The folder that holds the source's files. For a hub name, that folder is in the cache."""
    return Path(str(source.path_of(ADAPTER_CONFIG if source.adapter else CONFIG))).parent


def side_files(source: ModelSource | None, *, for_adapter: bool) -> dict[str, Path]:
    """The side files that a saved model or adapter gets from `source`, and from its base model if it has one."""
    if source is None:
        return {}
    files = _own_side_files(source.base)
    if source.adapter:
        own = {name: file for name, file in _own_side_files(source).items() if name != CONFIG}
        if not for_adapter:  # a merged model keeps its base model's tokenizer files, for tools that read those
            files |= {name: file for name, file in own.items() if not is_tokenizer_file(name)}
        elif TOKENIZER_CONFIG in own:
            files = {name: file for name, file in files.items() if name == GENERATION_CONFIG} | own
        else:
            files |= own
    return {name: file for name, file in files.items() if not (for_adapter and name == CONFIG)}


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in (*TOKENIZER_FILES, "tokenizer.model.*", "*.tiktoken"))


def _own_side_files(source: ModelSource) -> dict[str, Path]:
    folder = folder_of(source)
    if not Path(source.name).is_dir() and not constants.HF_HUB_OFFLINE:
        try:
            entries = list(list_repo_tree(source.name, revision=folder.name))
        except Exception as error:  # each version of huggingface_hub has another HTTP client, with its own errors
            # A node without a network must still train on a cached model. The files that affect training were checked.
            logger.warning("The result gets only those files of %s that are in the cache: %s", source.name, error)
            entries = []
        # transformers has fetched only the files that it reads itself.
        names = [each.path for each in entries if isinstance(each, RepoFile) and _is_side_file(each.path, each.size)]
        ModelFiles(source.name, folder.name).fetch(*names)
    names = side_files_in(folder)
    # Everything in a hub repository is already published with the model, so only a folder's files are filtered.
    kept = model_files_among(folder, names) if Path(source.name).is_dir() else names
    if left := [name for name in names if name not in kept]:
        logger.info("The result will not get these files of %s: %s.", source.name, ", ".join(left))
    return {name: folder / name for name in kept}
