"""Saves the trained model: that of the last step or, with `load_best_model_at_end`, that of the best step."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from dist_pref.training.checkpoint.folders import checkpoint_folder
from dist_pref.training.checkpoint.format import read_checkpoint
from dist_pref.training.checkpoint.keeper import result_step
from dist_pref.training.loop import RunState
from dist_pref.training.output.directory import OutputDir
from dist_pref.training.output.model import TrainedModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """Every rank makes the same calls, and rank 0 writes."""

    state: RunState
    output: OutputDir

    def save(self) -> None:
        models, backend, step = self.state.models, self.state.backend, self._earlier_best_step()
        current = None if step else TrainedModel.gathered(models, backend)
        backend.world.on_main(lambda: self.output.save_model(current or self._model_of(step), models), no_timeout=True)

    def save_unfinished(self) -> Path:
        """Saves the policy as it is now, for a run that cannot go on. Returns the folder."""
        state = self.state
        model = TrainedModel.gathered(state.models, state.backend)
        return state.backend.world.on_main(
            lambda: self.output.save_unfinished_model(model, state.progress.step), no_timeout=True
        )

    def masters(self) -> Iterable[tuple[str, Tensor]]:
        """Returns the result's trained weights in full precision, on rank 0. Every rank must iterate over them."""
        models, backend = self.state.models, self.state.backend
        if step := self._earlier_best_step():
            return self._model_of(step).weights.items() if backend.world.is_main else ()
        return backend.full_parameters(models.policy.wrapper, only_trained=True)

    def _earlier_best_step(self) -> int:
        """Returns the result's step, or 0 if the result is the policy as it is now."""
        state = self.state
        step = state.backend.world.on_main(lambda: result_step(state.history, state.config), no_timeout=True)
        return 0 if step is None or step == state.progress.step else step

    def _model_of(self, step: int) -> TrainedModel:
        models, config = self.state.models, self.state.config
        assert models.shell
        folder = checkpoint_folder(config.output_dir, step)
        logger.info("%s is the best by %s.", folder, config.best_metric)
        return TrainedModel.of_checkpoint(
            models.shell, read_checkpoint(folder).weights(config.spiller()), models.inputs
        )
