"""Answers that the policy generates to a few evaluation prompts."""

from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import GenerationConfig

from dist_pref import private
from dist_pref.data.read.images import ImagePrompt, sequence_inputs
from dist_pref.models.layers import evaluating
from dist_pref.models.score.scorer import Scorer
from dist_pref.parallel.wrappers import redirect_forward, replaced
from dist_pref.training.config import MEAN_LENGTH, STOPPED_SHARE
from dist_pref.training.output.reporting import eval_prefix
from dist_pref.training.output.trackers import Sample
from dist_pref.training.setup.data import BatchedData
from dist_pref.training.setup.inputs import Inputs

# Prompts longer than this are chosen last, since generation cannot split a prompt over ranks.
_LONG_PROMPT = 2048


class _Prompt(NamedTuple):
    label: Sample  # the prompt's file, row and evaluation set
    ids: list[int]
    images: ImagePrompt | None


class Sampler:
    """Decoding is greedy, so that a change in an answer comes from the model alone."""

    def __init__(self, sets: dict[str, BatchedData], inputs: Inputs) -> None:
        self._config, self._tokenizer = inputs.config, inputs.tokenizer
        self._positions = inputs.policy.max_positions
        self._stops = inputs.stop_ids()
        self._prompts = [prompt for name, batched in sets.items() for prompt in self._first_prompts(name, batched)]

    def _first_prompts(self, name: str, batched: BatchedData) -> Iterator[_Prompt]:
        data, seen = batched.data, set()
        for index in np.argsort(data.lengths.prompts.clip(min=_LONG_PROMPT), kind="stable").tolist():
            ids = data.take([index])[0].prompt_ids
            if (key := index if data.has_image[index] else tuple(ids)) not in seen:
                seen.add(key)
                yield _Prompt(data.place(index) | ({"set": name} if name else {}), ids, *data.image_prompts([index]))
            if len(seen) == self._config.num_eval_samples:
                return

    def generate(self, policy: Scorer, check_for_stop: Callable[[], None]) -> list[Sample]:
        """Every rank generates the same answers, since each forward of a sharded model needs all the ranks."""
        samples = []
        for prompt in self._prompts:
            check_for_stop()
            answer = self._answer(policy, prompt)
            texts = {"prompt": self._tokenizer.decode(prompt.ids), "completion": self._tokenizer.decode(answer)}
            samples.append(prompt.label | texts | {"stopped": answer[-1] in self._stops, "length": len(answer)})
        return samples

    def _answer(self, policy: Scorer, prompt: _Prompt) -> list[int]:
        model: Any = policy.model
        world, is_seq2seq = policy.backend.world, model.config.is_encoder_decoder
        inputs = sequence_inputs(prompt.ids, [], prompt.images, world.device, model.dtype)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        start, tokens = 1 if is_seq2seq else len(prompt.ids), self._config.eval_max_new_tokens
        settings = GenerationConfig(
            max_new_tokens=min(tokens, self._positions - start) if self._positions else tokens,
            do_sample=False,
            use_cache=True,
            eos_token_id=self._stops or None,
            pad_token_id=(self._stops or [0])[0],
            decoder_start_token_id=model.generation_config.decoder_start_token_id,
        )

        def run() -> list[int]:
            # The wrapper's hooks have run once, and must not run again for each token.
            with private.called_without_hooks(model, model.forward), replaced(model, "generation_config", settings):
                is_synced = policy.backend.shards_weights and world.size > 1
                return model.generate(**inputs, synced_gpus=is_synced)[0].tolist()

        with torch.no_grad(), evaluating(model), policy.backend.autocast():
            return redirect_forward(policy.wrapper, run)[start:]


def sample_metrics(samples: list[Sample]) -> dict[str, float]:
    """Returns the metrics of each evaluation set's samples. An answer that was cut off counts with its cut length."""
    metrics = {}
    for name in dict.fromkeys(sample.get("set", "") for sample in samples):
        own = [sample for sample in samples if sample.get("set", "") == name]
        metrics[eval_prefix(name) + STOPPED_SHARE] = fmean(sample["stopped"] for sample in own)
        metrics[eval_prefix(name) + MEAN_LENGTH] = fmean(sample["length"] for sample in own)
    return metrics
