"""Compares our head and layouts with a model's own forward, on a few short pairs.

The probes only call modules, and call the same ones on every rank, so they also run within a wrapper's forward.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from dist_pref.data.images import ImagePrompt, sequence_inputs
from dist_pref.data.layout import Layout, lay_out
from dist_pref.data.records import Pair
from dist_pref.errors import UsageError
from dist_pref.kernels.records import HeadOptions
from dist_pref.models.experts import find_top_k
from dist_pref.models.forward import run_model
from dist_pref.models.head import HeadShape
from dist_pref.models.head_probe import find_head_shape
from dist_pref.models.probe_numerics import computing_in_float32, fixed_routing
from dist_pref.models.rotary import RotaryCall, longest_with_fixed_rope, watching_rotaries
from dist_pref.models.scoring import arranged_for, score
from dist_pref.models.slicing import Slice
from dist_pref.models.training_mode import evaluating
from dist_pref.models.traits import ASKED_FOR_PADDING, Traits

_LENGTHS = ((6, 7, 3), (4, 5, 4))
# Of a relative gap between logits.
_FLOAT32_LIMIT, _ROUNDED_LIMIT = 1e-4, 0.1


@torch.no_grad()
def probe(
    model: PreTrainedModel,
    device: torch.device,
    *,
    try_sharing: bool = True,
    prompts: Sequence[tuple[list[int], ImagePrompt]] = (),
    may_upcast: bool = False,
) -> Traits:
    """`prompts` are real ones with images, for the first pairs. `may_upcast` is for a model that is not wrapped."""
    with evaluating(model), fixed_routing(model):
        return _Probe(model, device, prompts, may_upcast).traits(try_sharing)


def sample_batch(model: PreTrainedModel, device: torch.device) -> Slice:
    return _Probe(model, device, (), may_upcast=False).batch()


class _Probe:
    def __init__(
        self,
        model: PreTrainedModel,
        device: torch.device,
        prompts: Sequence[tuple[list[int], ImagePrompt]],
        may_upcast: bool,
    ) -> None:
        self.model, self.device, self.name = model, device, type(model).__name__
        self.padded: Layout = "encoder_decoder" if model.config.is_encoder_decoder else "padded"
        # Special tokens, such as an image's placeholder, lie at the ends of a vocabulary.
        vocab, rng = model.config.get_text_config(decoder=True).vocab_size, np.random.default_rng(0)
        self.text = [Pair(*(rng.integers(vocab // 4, vocab // 2, n).tolist() for n in lengths)) for lengths in _LENGTHS]
        self.pairs = list(self.text)
        self.images: list[ImagePrompt | None] = [None] * len(self.text)
        for index, (ids, image_prompt) in enumerate(prompts):
            self.pairs[index], self.images[index] = self.text[index]._replace(prompt_ids=ids), image_prompt
        dtypes = {parameter.dtype for parameter in model.parameters()}
        uses_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        rounds_matmuls = torch.is_autocast_enabled(device.type) or uses_tf32
        has_16_bits = bool(dtypes & {torch.bfloat16, torch.float16})
        # 4-bit weights compute in 16 bits whatever their input.
        upcasts = has_16_bits and may_upcast and all(dtype.is_floating_point for dtype in dtypes)
        # For forwards of different shapes, which round differently: a context, and the limit of their gap within it.
        self.precisely = partial(computing_in_float32, model) if upcasts else nullcontext
        self.tolerance = _ROUNDED_LIMIT if rounds_matmuls or (has_16_bits and not upcasts) else _FLOAT32_LIMIT
        self.head_tolerance = (_ROUNDED_LIMIT if rounds_matmuls or has_16_bits else _FLOAT32_LIMIT) / 4

    def batch(self, layout: Layout | None = None) -> Slice:
        return Slice(lay_out(self.pairs, layout or self.padded, self.device, self.images), self.device)

    def traits(self, try_sharing: bool) -> Traits:
        padded, text = self.batch(), Slice(lay_out(self.text, self.padded, self.device), self.device)
        try:
            with self.precisely():
                with watching_rotaries(self.model) as rotary_calls:
                    expected = self._logits(padded)
                alone = self._logits_alone()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the model's own code
            raise UsageError(self._explain(f"({type(error).__name__}: {error})")) from error
        if any(hasattr(module, "batch_prioritized_routing") for module in self.model.modules()):  # in training only
            raise UsageError(
                f"{self.name} is not supported: its experts drop tokens by a capacity that the batch shares."
            )
        if not _gap(expected[1, -1, : len(alone)], alone) < min(10 * self.tolerance, 0.3) or self._sees_ahead(text):
            raise UsageError(
                f"{self.name} is not supported: its logits depend on later tokens or on padding. "
                "Use a causal model; BERT and its kin become one with is_decoder: true in their config."
            )
        traits = Traits(
            name=self.name,
            head=find_head_shape(self.model, text),
            is_encoder_decoder=self.padded == "encoder_decoder",
            why_no_sharing=ASKED_FOR_PADDING,
            longest_with_fixed_rope=longest_with_fixed_rope(rotary_calls),
            top_k=find_top_k(self.model, text),
        )
        if isinstance(traits.head, HeadShape) and (reason := self._why_fused_differs(traits, text)):
            traits = replace(traits, head=reason)
        if try_sharing:
            traits = replace(traits, why_no_sharing=self._why_no_sharing(traits, expected, rotary_calls))
        return traits

    def _explain(self, cause: str) -> str:
        """Why the model's forward failed, told by what it does run on."""
        if any(self.images) and not self._runs_on(self.pairs[:1], self.images[:1]):
            if self._runs_on(self.text):
                return f"{self.name} fails on a prompt with an image {cause}. Check that its processor is the model's."
        elif any(self.images) and not all(self.images):
            return (
                f"{self.name} fails on a batch of pairs with and without images {cause}. "
                "Give every row an image, and leave streaming off."
            )
        if any(isinstance(module, BaseTunerLayer) for module in self.model.modules()):
            return f"{self.name} fails with its adapter {cause}. Name only plain linear layers in lora_target_modules."
        return f"{self.name} is not supported: its forward does not give one row of logits for each token {cause}."

    def _runs_on(self, pairs: list[Pair], images: Sequence[ImagePrompt | None] = ()) -> bool:
        try:
            self._logits(Slice(lay_out(pairs, self.padded, self.device, images), self.device))
        except Exception:  # the model's own code
            return False
        return True

    def _logits(self, batch: Slice, objections: list[str] | None = None) -> Tensor:
        """[2, pairs, longest answer, vocab]"""
        return batch.by_answer(batch.predictors(run_model(self.model, batch, objections).logits).float())

    def _logits_alone(self) -> Tensor:
        """Of the last pair's rejected answer, as a user would ask for them: no padding, and the answer cut short."""
        prompt, _, answer = self.pairs[-1]
        if self.padded == "encoder_decoder":
            ids, labels = (torch.tensor([part], device=self.device) for part in (prompt, answer))
            return self.model.forward(input_ids=ids, labels=labels, use_cache=False).logits[0].float()
        inputs = sequence_inputs(prompt, answer[:1], self.images[-1], self.device, self.model.dtype)
        return self.model.forward(**inputs, use_cache=False).logits[0, -2:].float()

    def _sees_ahead(self, batch: Slice) -> bool:
        """Equal shapes round alike, so this is sharp in 16 bits too."""
        if self.padded != "padded":
            return False
        others = [
            pair._replace(chosen_ids=pair.chosen_ids[::-1], rejected_ids=pair.rejected_ids[::-1]) for pair in self.text
        ]
        changed = Slice(lay_out(others, self.padded, self.device), self.device)
        return _gap(self._logits(changed)[:, :, 0], self._logits(batch)[:, :, 0]) > 1e-3

    def _why_fused_differs(self, traits: Traits, batch: Slice) -> str | None:
        expected = score(self.model, replace(traits, head="it is being checked"), batch, HeadOptions()).tokens.logps
        gap = (
            (score(self.model, traits, batch, HeadOptions()).tokens.logps - expected).norm() / expected.norm()
        ).item()
        return None if gap < self.head_tolerance else f"the fused head's log-probs differ from its own by {gap:.1e}"

    def _why_no_sharing(self, traits: Traits, expected: Tensor, rotary_calls: list[RotaryCall]) -> str | None:
        if traits.is_encoder_decoder:
            return "it is an encoder-decoder"
        if not self.model._can_set_attn_implementation():
            return "its attention cannot be replaced"
        # Llama 4 does this only past thousands of tokens, where no probe reaches.
        if any(vars(module).get("attn_temperature_tuning") for module in self.model.modules()):
            return "it scales attention by a token's place in the row"
        if any(self.images) and not all(map(self._counts_plainly, rotary_calls[-1:])):
            return "it gives an image's tokens positions of their own"
        objections: list[str] = []
        text = Slice(lay_out(self.text, "shared_prompt", self.device), self.device)
        first_pair = torch.arange(sum(_LENGTHS[0]), device=self.device)

        def poison_first_pair(module: nn.Module, ids: Tensor, embeddings: Tensor) -> Tensor:
            return embeddings.index_fill(1, first_pair, torch.nan)

        try:
            with arranged_for(text, self.model, traits):
                with self.precisely():
                    logits = self._logits(self.batch("shared_prompt"), objections)
                # NaN shows a leak between pairs that would be lost in 16-bit rounding.
                with self.model.get_input_embeddings().register_forward_hook(poison_first_pair):
                    second_pair = self._logits(text, objections)[:, 1]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the model's own code, on inputs that it was not written for
            objections.append(f"its forward fails on that layout ({type(error).__name__}: {error})")
        if objections:
            return objections[0]
        if second_pair.isnan().any():
            return "it mixes tokens outside attention"
        gap = _gap(logits, expected)
        return None if gap < self.tolerance else f"its logits differ by {gap:.1e} in that layout"

    def _counts_plainly(self, call: RotaryCall) -> bool:
        positions = call.positions[..., 0, : len(self.pairs[0].prompt_ids)]
        return bool((positions == torch.arange(positions.shape[-1], device=self.device)).all())


def _gap(logits: Tensor, expected: Tensor) -> float:
    """Relative, and blind to what the softmax is blind to: a common shift, and logits that are masked out."""
    is_open = (expected > -1e30).flatten(0, -2).all(0)
    logits, expected = (each[..., is_open] - each[..., is_open].mean(-1, keepdim=True) for each in (logits, expected))
    return ((logits - expected).norm() / expected.norm()).item()
