"""Nothing compiles after the first steps, whatever the later rows' lengths. A compilation stalls a run for seconds."""

import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import pytest
import triton

from dist_pref.training.loop import Hook
from tests import tiny
from tests.families import lora_keys, models_of, rows_of
from tests.parity import run
from tests.tiny_vision import as_conversation, rows_with_images

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

_FIRST_STEPS, _PAIRS = 2, 3
# A short step stays within the window and keeps all its activations and logits. A long step does none of that.
_WINDOW = {"sliding_window": 100}
_TIGHT = {"layer_memory_gib": 0.002, "head_memory_gib": 1e-4}
_SHORT, _LONG = [(4, 3, 7)] * _PAIRS * _FIRST_STEPS, [(300, 150, 201)] * _PAIRS * _FIRST_STEPS
# For each family: the rows of its first steps, what its model changes, and its keys. Llama replays CUDA graphs.
CASES = {
    "llama": (_SHORT, {"mlp_bias": False}, {}),
    "qwen3.5": (_SHORT, {}, _TIGHT),
    "gpt-oss": (_SHORT, _WINDOW, _TIGHT),
    "gemma2": (_LONG, _WINDOW, _TIGHT | lora_keys("gemma2")),
    "olmo-hybrid": (_LONG, {}, _TIGHT),
    "nemotron-h": (_SHORT, {}, _TIGHT),
    "glm4.7-flash": (_SHORT, {}, _TIGHT),
    "deepseek-v2": (_LONG, {}, _TIGHT),
    "qwen3_vl": (_SHORT, {}, _TIGHT),
}
_WITH_IMAGES = "qwen3_vl"


def heavy_tailed_lengths():
    """They include steps with counts that Triton could specialise on: 1, and multiples of 16."""
    rng = random.Random(0)
    drawn = [[min(1 + int(rng.lognormvariate(3, 1.6)), 700) for _ in range(3)] for _ in range(8 * _PAIRS)]
    return [*drawn, *_LONG[:_PAIRS], *_SHORT[:_PAIRS], *[(16, 32, 16)] * _PAIRS, (1, 1, 2)]


class Compilations(Hook):
    """Lists each kernel that Triton compiles or loads from its disk, as the step, the kernel's name and its key."""

    def __init__(self):
        self.step, self.seen = 0, []

    def before_step(self, state, step):
        self.step = step

    def note(self, *, key, fn, **_):
        self.seen.append((self.step, f"{fn.module}.{fn.name}", str(key)))


def rows_with_images_of(folder, *lengths):
    """A character is a token. The rows have from none to three images."""
    rows = rows_with_images(folder, [number % 4 for number in range(len(lengths))])
    texts = [{"prompt": "a" * prompt, "chosen": "b" * one, "rejected": "c" * other} for prompt, one, other in lengths]
    return [as_conversation(row | text) for row, text in zip(rows, texts, strict=True)]


def compilations_in_run(folder, rows, keys):
    """The last `rows` are long ones, for evaluation."""
    triton.knobs.runtime.jit_cache_hook = (compilations := Compilations()).note
    rows, held_out = rows[: -len(_LONG)], rows[-len(_LONG) :]
    evaluation = {"eval_dataset_name": tiny.write_rows(folder / "eval.jsonl", held_out), "eval_steps": 6}
    keys |= evaluation | {"eval_strategy": "steps", "bf16": True, "optim": "adamw", "learning_rate": 1e-5}
    run(folder, rows, "cuda", [compilations], **keys)
    return compilations.seen


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model_pair):
    """Each run has a new process, which has compiled nothing yet. They run side by side."""
    with ProcessPoolExecutor(len(CASES), multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        started = {}
        for family, (first, changes, keys) in CASES.items():
            folder, lengths = tmp_path_factory.mktemp(family), [*first, *heavy_tailed_lengths(), *_LONG]
            if family == _WITH_IMAGES:
                models, rows = model_pair(family), rows_with_images_of(folder, *lengths)
            else:
                models, rows = models_of(model_pair, family, **changes), rows_of(*lengths)
            started[family] = processes.submit(compilations_in_run, folder, rows, models | keys)
    return started


def test_nothing_compiles_after_the_first_steps(runs):
    seen = [(family, *each) for family, started in runs.items() for each in started.result()]
    late = [f"{family}, step {step}: {name} {key}" for family, step, name, key in seen if step > _FIRST_STEPS]
    assert not late, "\n".join(late)
    assert {family for family, _, name, _ in seen if name.endswith("logit_tiles")} == set(CASES)
