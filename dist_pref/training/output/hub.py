"""Pushes a run's result to the Hugging Face hub. Only rank 0 calls these functions."""

import json
import logging
import os
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.utils import validate_repo_id

from dist_pref import __version__
from dist_pref.errors import UsageError
from dist_pref.models.folder import ADAPTER_CONFIG, model_files_among
from dist_pref.training.config import Config, HubOptions, read_config_file
from dist_pref.training.output.directory import CONFIG_FILE, MODEL_FILES
from dist_pref.training.output.history import METRICS_FILE
from dist_pref.training.output.manifest import Manifest
from dist_pref.training.output.public import is_hub_name, without_paths
from dist_pref.training.output.reporting import SAMPLES_FILE
from dist_pref.training.output.summary import CURVES_FILE, README, card_name, rewrite_card

logger = logging.getLogger(__name__)

_MAIN = "main"
# These files hold the user's paths and data.
_NOT_PUSHED = (CONFIG_FILE, METRICS_FILE, SAMPLES_FILE)


@dataclass(frozen=True)
class Repository:
    name: str  # with its namespace
    options: HubOptions

    @classmethod
    def for_run(cls, config: Config, model_names: Collection[str]) -> "Repository | None":
        """Returns None unless `push_to_hub` is set. The run reads `model_names`, so a push must not replace them."""
        if not config.push_to_hub:
            if keys := [key for key in HubOptions.model_fields if config.is_changed(key)]:
                logger.info("push_to_hub is off, so these keys have no effect: %s.", ", ".join(keys))
            return None
        is_same_branch = (config.hub_revision or _MAIN) in (config.model_revision or _MAIN, _MAIN)
        return cls.opened(config, Path(config.output_dir), model_names if is_same_branch else ())

    @classmethod
    def opened(cls, options: HubOptions, run: Path, spared: Collection[str] = ()) -> "Repository":
        """Creates the repository and its branch, and checks that the token may write there.

        Refuses a repository that is one of the models in `spared`.
        """
        name = options.hub_model_id or os.path.basename(os.path.abspath(run))
        try:
            validate_repo_id(name)
        except ValueError as error:
            raise UsageError(f"{error} Set hub_model_id to a name such as my-account/my-model.") from None
        fix = "Check hub_model_id, and that the token may write there; `hf auth whoami` says whose it is."
        with _calling_hub(options, f"Cannot push to {name}", fix) as api:
            name = name if "/" in name else f"{api.whoami()['name']}/{name}"
            if name.lower() in (each.lower() for each in spared if is_hub_name(each)):
                raise UsageError(
                    f"A push would replace {name}, which this run reads; set another hub_model_id or hub_revision."
                )
            api.create_repo(name, private=options.hub_private_repo, exist_ok=True)
            api.auth_check(name, write=True)  # `create_repo` accepts a repository that the token can only read
            if options.hub_private_repo and not api.model_info(name).private:
                raise UsageError(
                    f"hub_private_repo is set, but {name} exists and is public. Make it private on the hub, "
                    "set another hub_model_id, or remove hub_private_repo."
                )
            if options.hub_revision:
                _open_branch(api, name, options.hub_revision)
        return cls(name, options)

    def push(self, run: Path) -> None:
        self.upload(run, _result_files(run))

    def upload(self, run: Path, files: dict[str, Path]) -> None:
        """Makes one commit, which adds the result and deletes any files that are left from an earlier model."""
        revision = self.options.hub_revision
        retry = f"The model is safe in {run}. To try again, run: dist-pref push {shlex.quote(str(run))}"
        retry += f" --hub_model_id {self.name}" + (f" --hub_revision {shlex.quote(revision)}" if revision else "")
        retry += " --hub_token TOKEN" if self.options.hub_token else ""
        with _calling_hub(self.options, f"The push to {self.name} failed", retry) as api:
            additions = [CommitOperationAdd(name, self._content(api, name, file)) for name, file in files.items()]
            present = api.list_repo_files(self.name, revision=revision)
            deletions = [CommitOperationDelete(name) for name in present if _is_model_file(name) and name not in files]
            message = f"Upload the result of a dist_pref {__version__} run"
            api.create_commit(self.name, [*additions, *deletions], commit_message=message, revision=revision)
        logger.info("Pushed the result to %s/%s.", api.endpoint, self.name)

    def _content(self, api: HfApi, name: str, file: Path) -> Path | bytes:
        if name == README:
            return rewrite_card(file, repository=self.name, revision=self.options.hub_revision).encode()
        if not name.endswith("config.json"):
            return file
        public = without_paths(stored := json.loads(file.read_bytes()))
        base = public.get("base_model_name_or_path") if name == ADAPTER_CONFIG else None
        # A relative path can look like a hub name, so ask the hub too.
        if base and not (is_hub_name(base) and api.repo_exists(base)):
            logger.warning("%s is not on the hub, so the pushed adapter names no base model. Its users need it.", base)
            public |= {"base_model_name_or_path": None, "revision": None}
        return file if public == stored else json.dumps(public, indent=2).encode()


def push_run(run: Path, flags: dict[str, Any]) -> None:
    """Pushes a finished run. Hub keys that are not in `flags` come from the run's config."""
    files = _result_files(run)  # first, so that a refusal creates no repository
    stored = read_config_file(run / CONFIG_FILE, ())
    options = HubOptions(**{key: stored[key] for key in HubOptions.model_fields if key in stored} | flags)
    spared = []
    if ADAPTER_CONFIG in files:
        adapter = json.loads((run / ADAPTER_CONFIG).read_bytes())
        if (options.hub_revision or _MAIN) == (adapter.get("revision") or _MAIN):
            spared = [adapter["base_model_name_or_path"]]
    Repository.opened(options, run, spared).upload(run, files)


@contextmanager
def _calling_hub(options: HubOptions, failure: str, fix: str) -> Iterator[HfApi]:
    token = options.hub_token.get_secret_value() if options.hub_token else get_token()
    if not token:
        raise UsageError("Pushing to the hub needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
    if not re.fullmatch("[!-~]+", token):  # the HTTP client's error would show the token
        raise UsageError("The hub's token holds a space or another character that no token has; copy it again.")
    try:
        yield HfApi(token=token, library_name="dist_pref", library_version=__version__)
    except UsageError:
        raise
    except Exception as error:  # the hub's library, its HTTP client and its storage each have errors of their own
        cause = str(error).replace(token, "[token]").strip() or type(error).__name__
        raise UsageError(f"{failure}: {cause}\n{fix}") from None


def _open_branch(api: HfApi, name: str, revision: str) -> None:
    refs = api.list_repo_refs(name, include_pull_requests=True)
    if any(revision in (ref.name, ref.ref) for ref in refs.branches):
        return
    if any(revision == ref.ref for ref in refs.pull_requests or ()):
        return
    if any(revision == ref.name for ref in refs.tags) or re.fullmatch("[0-9a-f]{40}|refs/.*", revision):
        raise UsageError(f"Cannot add a commit to {revision}; set hub_revision to a branch or an open pull request.")
    api.create_branch(name, branch=revision, exist_ok=True)


def _is_model_file(name: str) -> bool:
    return any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in MODEL_FILES)


def _result_files(run: Path) -> dict[str, Path]:
    """Returns the files to push, by their names on the hub: the model and its card, as the run wrote them."""
    manifest = Manifest.read(run)
    if not (manifest and manifest.finished):
        raise UsageError(f"{run} has no record of a finished run. `dist-pref export` and `hf upload` can publish it.")
    names = [name for name in manifest.written if name not in _NOT_PUSHED]
    changed = [name for name in names if not manifest.is_ours(name)]
    if of_model := list(filter(_is_model_file, changed)):
        raise UsageError(
            f"Only what the run wrote is pushed, and {', '.join(of_model)} in {run} changed since. "
            "`dist-pref export` and `hf upload` can publish the model as it is now."
        )
    card, unchanged = card_name(run), [name for name in names if name not in changed]
    side_files = [card, CURVES_FILE, *model_files_among(run, unchanged)]
    pushed = [name for name in unchanged if _is_model_file(name) or name in side_files]
    if left := ", ".join(name for name in names if name not in pushed):
        logger.warning("Left %s behind, as edited or as no part of the model. `hf upload` can add files.", left)
    return {README if name == card else name: run / name for name in pushed}
