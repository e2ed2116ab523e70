"""Refuses a run whose checkpoints and model cannot fit on the disk. All sizes are lower bounds."""

import shutil
from pathlib import Path

from dist_pref.backends.base import Backend
from dist_pref.backends.options import in_steps
from dist_pref.common.host_memory import host_budget
from dist_pref.errors import UsageError
from dist_pref.models.load import Shell
from dist_pref.training.config import Config
from dist_pref.training.output.model import saved_dtypes
from dist_pref.training.setup.models import Models


def saved_bytes(models: Models, config: Config, backend: Backend) -> tuple[int, int]:
    """Returns the sizes of a checkpoint and of the final model. Only rank 0, which has the shell, may call it."""
    assert models.shell
    trained = [weight for weight in models.shell.root.parameters() if weight.requires_grad]
    checkpoint = sum(weight.numel() * backend.traits.checkpoint_bytes(weight.itemsize) for weight in trained)
    if config.sync_ref_model:
        checkpoint += sum(weight.nbytes for weight in trained)
    model = _model_bytes(models.shell, config)
    # While the model is saved, the part of it that does not fit in host memory lies in temporary files.
    return checkpoint, model + int(max(0, model - host_budget(config.host_memory_gib)))


def _model_bytes(shell: Shell, config: Config) -> int:
    dtypes, is_adapter = saved_dtypes(shell, config), shell.root is not shell.model
    weights = {
        shell.stored_name(name): weight
        for name, weight in shell.root.named_parameters()
        if weight.requires_grad or not is_adapter
    }
    if shell.origin:
        weights |= {name: weight for name, weight in shell.origin.whole.named_parameters() if not weight.is_meta}
    unloaded = sum(tensor.nbytes for tensor in shell.unloaded.values())
    return unloaded + sum(weight.numel() * dtypes[name].itemsize for name, weight in weights.items())


def count_saves(config: Config, step: int, epoch_steps: int, total_steps: int) -> int:
    """Returns how many checkpoints the run will still write after `step`."""
    if config.save_strategy == "no" or step == total_steps:
        return 0
    every = epoch_steps if config.save_strategy == "epoch" else in_steps(config.save_steps, total_steps)
    return (total_steps - 1) // every - step // every + 1 + config.tracks_best


def check_space(config: Config, checkpoint: int, model: int, saves: int, kept: list[Path], freed: list[Path]) -> None:
    """Raises `UsageError` unless the disk has room for `saves` checkpoints and the model, of the given bytes.

    `kept` are the run's checkpoints so far, oldest first. The `freed` folders will be deleted before the first step.
    """
    limit = config.save_total_limit
    if limit is None:
        needed = saves * checkpoint + model
    else:
        sizes, needed, used = list(map(_bytes_in, kept)), 0, 0
        for _ in range(min(saves, limit + 1)):  # each later save takes as much as it frees
            sizes.append(checkpoint)
            needed = max(needed, used + checkpoint)
            used += checkpoint - sum(sizes[:-limit])
            del sizes[:-limit]
        needed = max(needed, used + model)
    disk = shutil.disk_usage(config.output_dir)
    free = disk.free + sum(map(_bytes_in, freed))
    if disk.total and needed > free:  # some mounts of object stores report no size
        parts, fixes = f"the model takes {_shown(model)}", "Make room, or choose another output_dir"
        if saves:
            parts += f", and each of {min(saves, (limit or saves) + 1)} checkpoints {_shown(checkpoint)}"
            fixes += ", or keep fewer checkpoints with save_total_limit, save_steps or save_strategy: no"
        raise UsageError(
            f"{config.output_dir} has room for {_shown(free)}, but the run needs at least {_shown(needed)}: "
            f"{parts}. {fixes}."
        )


def _bytes_in(folder: Path) -> int:
    """Returns the most that deleting the folder frees. Deleting a link to a folder frees nothing."""
    return 0 if folder.is_symlink() else sum(file.lstat().st_size for file in folder.rglob("*"))


def _shown(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
