"""`dist-pref check` passes in bf16 on a few layers of a family's real width, and those layers are fused."""

import pytest

from benchmarks import images, small_card
from benchmarks.common import SHAPES, save_random_model, word_tokenizer
from benchmarks.step_cases import draw_pairs, write_pairs
from dist_pref.cli.main import main
from tests import tiny
from tests.families import rows_of

pytestmark = pytest.mark.gpu

_LORA = ["--use_peft", "--dtype=bfloat16", "--lora_target_modules"]
# Its queries are scaled from position 64 on, and not from 16,384.
_MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "llama_4_scaling_beta": 0.1}
_MINISTRAL_ROPE["original_max_position_embeddings"] = 64
# For each of the benchmarks' shapes: what its config changes, and the flags. Fewer experts leave room for the oracle.
CASES = {
    "smollm3-3b": ({"no_rope_layers": [0, 1]}, []),
    "ministral3-3b": ({"rope_parameters": _MINISTRAL_ROPE, "max_position_embeddings": 1024}, []),
    "granite-2b": ({}, []),
    "mixtral": ({"num_hidden_layers": 1, "num_local_experts": 3}, [*_LORA, "q_proj", "o_proj"]),
    "glm4.7-flash": ({"n_routed_experts": 16}, []),
    "deepseek-v2-lite": ({"n_routed_experts": 16}, []),
    "qwen3-moe": ({"num_experts": 16}, [*_LORA, "all-linear", "--load_in_4bit"]),
    "3b": ({}, [*_LORA, "all-linear", "--use_dora"]),
    "olmo-hybrid-7b": ({"intermediate_size": 2048}, []),
    "nemotron3-nano": (
        {"num_hidden_layers": 3, "layers_block_type": ["mamba", "attention", "moe"]}
        | {"n_routed_experts": 16, "chunk_size": 32},
        [],
    ),
    "deepseek-v3": (
        {"num_hidden_layers": 1, "first_k_dense_replace": 0}
        | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3},
        [*_LORA, "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"],
    ),
}


ROWS = rows_of((300, 200, 150), (90, 260, 310))


@pytest.fixture
def checked(tmp_path, capsys, log):
    """Returns all that `check` printed and logged for the model in `tmp_path`, which must have passed."""

    def checked(data, *flags):
        status = main(
            ["check", f"--model_name_or_path={tmp_path / 'model'}", f"--dataset_name={data}", "--bf16", *flags]
        )
        text = "".join(capsys.readouterr()) + log.text
        assert status == 0 and "gradient: layers" in text and "inconclusive" not in text, text
        return text

    return checked


@pytest.mark.parametrize("shape", CASES)
def test_check_passes_at_real_width(tmp_path, checked, shape):
    changes, flags = CASES[shape]
    changes = {"num_hidden_layers": 2, "vocab_size": 1024} | changes
    save_random_model(shape, tiny.make_tokenizer(), tmp_path / "model", **changes)
    text = checked(tiny.write_rows(tmp_path / "rows.jsonl", ROWS), *flags)
    assert "Layers: {0} of {0} fused".format(changes["num_hidden_layers"]) in text


@pytest.mark.parametrize(
    "shape, in_tower, in_text",
    [
        ("qwen3-vl-2b", {"deepstack_visual_indexes": [0]}, {}),
        ("qwen2.5-vl-3b", {"fullatt_block_indexes": [1]}, {}),
        ("qwen3.5-4b-images", {}, {"layer_types": ["linear_attention", "full_attention"]}),
    ],
)
def test_check_passes_with_images_at_real_width(tmp_path, checked, monkeypatch, shape, in_tower, in_text):
    monkeypatch.setitem(SHAPES[shape], "vision_config", SHAPES[shape]["vision_config"] | {"depth": 2} | in_tower)
    tokenizer = tiny.make_tokenizer() if shape == "qwen3.5-4b-images" else word_tokenizer()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    save_random_model(shape, tokenizer, tmp_path / "model", num_hidden_layers=2, vocab_size=1024, **in_text)
    pairs = images.with_images(draw_pairs("chat", tokenizer="")[:2])
    text = checked(write_pairs(pairs, tmp_path / "rows.jsonl"))
    assert "Layout: shared_prompt" in text and "Layers: 2 of 4 fused" in text


def test_check_passes_with_mxfp4_experts_at_real_width(tmp_path, checked):
    case = small_card.CASES["gpt-oss-20b"]._replace(layers=2, changes={"num_local_experts": 6, "vocab_size": 1024})
    small_card.save_model(case, tmp_path / "model")
    text = checked(tiny.write_rows(tmp_path / "rows.jsonl", ROWS), *_LORA, "q_proj", "o_proj")
    assert "Layers: 2 of 2 fused" in text
