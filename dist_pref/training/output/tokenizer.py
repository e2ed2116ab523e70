"""Writes a result's tokenizer and processor by copying the source's files, and setting only what the run changed.

transformers 5 would write files that transformers 4 cannot open, and omit `tokenizer.model`, which converters need.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, AutoTokenizer, ProcessorMixin

from dist_pref.errors import as_usage_error
from dist_pref.models.folder import TEMPLATE_FILES, TOKENIZER_CONFIG, files_matching, is_tokenizer_file, side_files_in
from dist_pref.models.source import PROCESSOR_FILES
from dist_pref.training.config import Config, ExportOptions
from dist_pref.training.output.configs import Json, read_json, write_json

_SETTINGS = (
    "model_max_length", "padding_side", "truncation_side", "clean_up_tokenization_spaces", "split_special_tokens",
)  # fmt: skip
# The parts of tokenizer.json that new tokens and a new end token change.
_PATCHED_PARTS = ("added_tokens", "post_processor")


def open_preprocessor(folder: Path, options: Config | ExportOptions, *, as_processor: bool) -> Any:
    auto_class: Any = AutoProcessor if as_processor else AutoTokenizer
    keys = options.model_dump(include={"trust_remote_code", "code_revision"}, exclude_none=True)
    with as_usage_error(f"Cannot load the tokenizer in {folder}", ValueError):
        return auto_class.from_pretrained(folder, mistral_format=False, **keys)


def write_preprocessor(folder: Path, live: Any, options: Config) -> None:
    """Edits the source's files in `folder` until they load as `live`, which is a tokenizer or a processor."""
    wanted = _described(live)

    def stored() -> Json:
        try:
            return _described(open_preprocessor(folder, options, as_processor=isinstance(live, ProcessorMixin)))
        except Exception:  # the source has no tokenizer, or none that opens without the model's config
            return {}

    if (found := stored()) == wanted:
        return
    # mistral-common would load these files, which do not have the run's changes.
    _remove(folder, files_matching(folder, ["tekken.json", "tokenizer.model.v*"]))
    with tempfile.TemporaryDirectory() as temporary:
        live.save_pretrained(anew := Path(temporary))
        if found.get("vocabulary") == wanted["vocabulary"]:
            _patch(folder, found, wanted, anew)
            if stored() == wanted:
                return
        else:
            _remove(folder, list(filter(is_tokenizer_file, side_files_in(folder))))
        _remove(folder, files_matching(folder, ["special_tokens_map.json", "added_tokens.json", *TEMPLATE_FILES]))
        shutil.copytree(anew, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    write_json(folder / TOKENIZER_CONFIG, _for_transformers_4(read_json(folder / TOKENIZER_CONFIG)))


def _described(preprocessor: Any) -> Json:
    """Returns everything that decides a tokenizer's or processor's output, so that two of them can be compared."""
    is_processor = isinstance(preprocessor, ProcessorMixin)
    tokenizer = preprocessor.tokenizer if is_processor else preprocessor
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        vocabulary = json.loads(backend.to_str()) | {"padding": None, "truncation": None}  # each call sets these two
    else:
        added = tokenizer.get_added_vocab()
        vocabulary = {"model": {token: id for token, id in tokenizer.get_vocab().items() if token not in added}}
    parts = {part: vocabulary.pop(part, None) for part in _PATCHED_PARTS}
    return {
        "vocabulary": vocabulary,
        "parts": parts,
        "added": {str(id): token.__getstate__() for id, token in sorted(tokenizer.added_tokens_decoder.items())},
        "special": tokenizer.special_tokens_map,
        "extra": list(map(str, tokenizer.extra_special_tokens)),
        "settings": {key: getattr(tokenizer, key) for key in _SETTINGS},
        "template": preprocessor.chat_template or tokenizer.chat_template,
        "processor": json.loads(preprocessor.to_json_string()) if is_processor else None,
    }


def _patch(folder: Path, found: Json, wanted: Json, anew: Path) -> None:
    """Edits the files in `folder` from `found` to `wanted`. `anew` holds the same files as transformers writes them."""

    def changed(part: str) -> Json:
        keys = found[part] | wanted[part]
        return {key: wanted[part].get(key) for key in keys if wanted[part].get(key) != found[part].get(key)}

    def update(name: str, changes: Json) -> None:
        if (folder / name).is_file():
            write_json(folder / name, read_json(folder / name) | changes)

    def replace(patterns: tuple[str, ...]) -> None:
        _remove(folder, files_matching(folder, patterns))
        for name in files_matching(anew, patterns):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(anew / name, folder / name)

    config, special = read_json(folder / TOKENIZER_CONFIG), changed("special")
    if wanted["extra"] != found["extra"]:
        is_new_form = isinstance(config.get("extra_special_tokens"), list)
        special["extra_special_tokens" if is_new_form else "additional_special_tokens"] = wanted["extra"]
    config |= special | changed("settings")
    update("special_tokens_map.json", special)
    update("tokenizer.json", changed("parts"))
    if added := changed("added"):
        config["added_tokens_decoder"] = wanted["added"]
        update("added_tokens.json", {token["content"]: int(id) for id, token in added.items() if token})
    if wanted["processor"] != found["processor"]:
        replace(PROCESSOR_FILES)
    if (template := wanted["template"]) != found["template"]:
        replace(TEMPLATE_FILES)
        if "chat_template" in config:  # older readers look only here
            if isinstance(template, dict):
                template = [{"name": name, "template": text} for name, text in template.items()]
            config["chat_template"] = template
    write_json(folder / TOKENIZER_CONFIG, config)


def _for_transformers_4(config: Json) -> Json:
    """Gives the keys and the class their older names, which transformers 5 also reads."""
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if named := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = named
    return config


def _remove(folder: Path, names: list[str]) -> None:
    for name in names:
        (folder / name).unlink()
