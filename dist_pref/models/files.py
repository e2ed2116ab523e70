"""Reads the small files of a model's folder or hub name, and turns the libraries' errors into ours."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_cached_repo_tree, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from dist_pref.errors import UsageError

# We fetch these ourselves, since transformers silently does without any that the hub fails to send.
_OPTIONAL_TOKENIZER_FILES = (
    "tokenizer_config.json", "tokenizer.json", "chat_template.jinja", "special_tokens_map.json", "added_tokens.json",
)  # fmt: skip


class NotFetched(UsageError):
    """The hub has failed to send a file that may well exist."""


class NoHub(NotFetched):
    """The hub has not even answered, as on a node without a network."""


class ModelFiles:
    """The files of a folder or hub name. They need not include a config or weights: a tokenizer alone will do."""

    def __init__(self, name: str, revision: str | None = None, *, trust_remote_code: bool = False) -> None:
        if Path(name).is_file():
            raise UsageError(f"{name} is a file; name the folder that holds the model's files.")
        self.name, self._revision = name, revision
        self._hub_arguments: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        self._from_hub: dict[str, str | None] = {}

    def has_file(self, file: str) -> bool:
        return self.path_of(file) is not None

    def path_of(self, file: str) -> str | None:
        """Returns None only if the file does not exist. If the hub fails to send a file, this raises an error."""
        if Path(self.name).is_dir():
            return str(path) if (path := Path(self.name, file)).is_file() else None
        if file not in self._from_hub:
            with self._reading():
                self._from_hub[file] = self._download(file)
        return self._from_hub[file]

    def fetch(self, *files: str) -> None:
        """Downloads the files that exist, so that transformers finds them in the cache even if the hub fails later."""
        for file in files:
            self.path_of(file)

    def _download(self, file: str) -> str | None:
        try:
            return hf_hub_download(self.name, file, revision=self._revision)  # or the cache's copy, if the hub fails
        except RemoteEntryNotFoundError:
            return None
        except ValueError:  # the name is not a valid hub name
            raise
        except Exception as error:  # each version of huggingface_hub has another HTTP client, with its own errors
            if self._cache_shows_absent(file):
                return None
            cause = (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error
            if isinstance(cause, (RepositoryNotFoundError, RevisionNotFoundError)):
                raise
            # A mirror of the hub may report a missing file without the hub's own error code.
            if isinstance(cause, HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND:
                return None
            advice = "Try again later or, if the cache holds the whole model, set HF_HUB_OFFLINE=1."
            raise (NotFetched if isinstance(cause, HfHubHTTPError) else NoHub)(
                f"Cannot load {self.name} (there is no such folder, so it was taken as a hub name): {file} is not in "
                f"the cache, and cannot be fetched: {cause}\n"
                + ("Download it first." if constants.HF_HUB_OFFLINE else advice)
            ) from error

    def _cache_shows_absent(self, file: str) -> bool:
        """The cache records each file that the hub lacked, and `hf download` leaves a list of the hub's files."""
        if not isinstance(try_to_load_from_cache(self.name, file, revision=self._revision), str | None):
            return True
        with suppress(CachedRepoTreeNotFoundError):
            return all(entry.path != file for entry in get_cached_repo_tree(self.name, revision=self._revision))
        return constants.HF_HUB_OFFLINE  # the user has said that the cache is all there is

    def open_as(self, auto_class: Any, **arguments: Any) -> Any:
        """Calls `from_pretrained` on these files, at their revision."""
        with self._reading():
            return auto_class.from_pretrained(self.name, **self._hub_arguments, **arguments)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        self.fetch(*_OPTIONAL_TOKENIZER_FILES)
        # If mistral-common is installed, transformers prefers its tokenizer, which has no chat template.
        tokenizer = self.open_as(AutoTokenizer, mistral_format=False)
        # If there are no tokenizer files, transformers makes up an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.get_added_vocab()):
            raise UsageError(f"{self.name} holds no tokenizer; save one there with tokenizer.save_pretrained.")
        return tokenizer

    def listed_stop_ids(self, default: int | list[int] | None = None) -> list[int]:
        """The `eos_token_id` of the generation config."""
        with self._reading():
            file = self.path_of("generation_config.json")
            return as_ids(json.loads(Path(file).read_bytes()).get("eos_token_id", default) if file else default)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except NotFetched:  # its message already names the model
            raise
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            where = "" if Path(self.name).is_dir() else " (there is no such folder, so it was taken as a hub name)"
            raise UsageError(f"Cannot load {self.name}{where}: {error}") from error


def as_ids(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
