"""Builds a tiny model of every causal-LM class in transformers, and compares one step of ours with the oracle's.

python -m tests.every_model [MODEL_TYPE ...]

Heads are enlarged. Windows, chunks and other thresholds are set beyond the start-up probe, but within the pairs.
"""

import logging
import os
import re
import resource
import sys
import tempfile
import warnings
from collections import defaultdict
from multiprocessing import Pool
from pathlib import Path

import datasets
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import dist_pref
from tests import oracle, tiny
from tests.distributed.worker import Messages
from tests.parity import read_metrics, run

ROWS = [
    {key: [3 + token % 200 for token in ids] for key, ids in row.items()} for row in tiny.random_rows(3, longest=20)
]
ROWS[1] |= {"prompt_ids": list(range(3, 33)), "chosen_ids": list(range(40, 75)), "rejected_ids": [9, 8, 7]}
LEARNING_RATE, TOLERANCE, MOST_PARAMETERS = 64.0, 1e-3, 60e6
SIZES = {
    64: "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size hidden_size_global projection_dim",
    96: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner d_ff dff dim_ff ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size mlp_intermediate_size prefix_dense_intermediate_size "
    "feed_forward_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size",
    16: "head_dim d_head dim_head d_kv kv_channels kv_lora_rank q_lora_rank o_lora_rank qk_rope_head_dim v_head_dim "
    "index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim global_head_dim swa_head_dim "
    "hidden_size_per_layer_input mamba_chunk_size mamba_d_state ssm_state_size state_size attention_head_size",
    8: "qk_nope_head_dim rotary_dim laurel_rank",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num index_n_heads linear_num_key_heads "
    "linear_num_value_heads linear_num_heads swa_num_attention_heads",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups",
    40: "sliding_window sliding_window_size attention_chunk_size window_size attention_window_size "
    "original_max_position_embeddings floor_scale index_topk keep_window_size local_attention",
    tiny.VOCAB: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
}
SIZES = {key: size for size, keys in SIZES.items() for key in keys.split()}
LAYER_KEYS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "num_blocks",
)
# What the rules above do not settle.
ROPE = {"rope_type": "default", "rope_theta": 1e4}
INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 40, "hc_lowrank": 8}
INDEXER |= {"indexer_compress_ratio": 4}
SHARED_KEYS = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 3}
OVERRIDES = {
    "bailing_hybrid": {"num_expert_group": 1},
    "blt": {"encoder_hash_byte_group_vocab": 100},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    # Its sparsity is a ReLU, and rounding decides the gradient of a value that falls on the kink.
    "gemma3n_text": SHARED_KEYS | {"activation_sparsity_pattern": [0.0] * 6},
    "inkling_text": {"unpadded_vocab_size": 260},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 128},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
} | {kind: {"text_config": INDEXER} for kind in ("qwen4", "qwen4_exp", "qwen4_moe")}
NOISE = re.compile("dropout|pdrop|layerdrop|jitter")
UNSET = ("head_dim", "num_experts_per_tok", "n_routed_experts")


def shrunk(config, layers):
    """Arguments for a small config of the same kind. They go through its constructor, which derives others."""
    values, arguments = config.to_dict(), {}
    for key, value in values.items():
        if isinstance(vars(config).get(key), PreTrainedConfig):
            arguments[key] = {"model_type": value.get("model_type")} | shrunk(getattr(config, key), layers)
        elif key in SIZES and (type(value) is int or key in UNSET):
            arguments[key] = SIZES[key]
        elif NOISE.search(key) and isinstance(value, float):
            arguments[key] = 0.0
        elif key.endswith("key_value_heads"):
            arguments[key] = 4 if value in (None, values.get("num_attention_heads")) else 2
        elif key in LAYER_KEYS and value:
            arguments[key] = min(value, layers)
        elif isinstance(value, list) and len(value) > layers and len(value) in map(values.get, LAYER_KEYS):
            arguments[key] = value[:layers]
        elif key in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            arguments[key] = ["bos", "eos", "pad"].index(key[:3])
        elif key == "rope_parameters" and value and "original_max_position_embeddings" in value:
            arguments[key] = value | {"original_max_position_embeddings": 40}
    flags = {"is_decoder": True, "is_encoder_decoder": False, "initializer_range": 0.08, "first_k_dense_replace": 1}
    return arguments | {key: value for key, value in flags.items() if key in values}


def build(kind, folder):
    """Saves a policy and a reference, once the model's own forward and backward are seen to work."""
    errors = []
    for layers in (6, 4, 100):
        try:
            arguments = shrunk(CONFIG_MAPPING[kind](), layers)
            for key, value in OVERRIDES.get(kind, {}).items():
                arguments[key] = arguments.get(key, {}) | value if isinstance(value, dict) else value
            config = CONFIG_MAPPING[kind](**arguments)
            with torch.device("meta"):
                size = AutoModelForCausalLM.from_config(config, attn_implementation="eager").num_parameters()
            assert size < MOST_PARAMETERS, f"{size} parameters"
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
            model.generation_config = transformers.GenerationConfig()
            for name in ("reference", "policy"):
                with torch.no_grad():
                    for parameter in model.parameters():
                        parameter += 0.01 * torch.randn_like(parameter)
                    if name == "reference" and (head := model.get_output_embeddings()) is not None:
                        head.weight *= 1 / head.weight.std() / 2
                model.save_pretrained(folder / name)
                config.save_pretrained(folder / name)  # the model may have kept only the text's part
                tiny.make_tokenizer().save_pretrained(folder / name)
            return oracle_step(folder, 0)
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
    raise RuntimeError(errors[0])


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def oracle_step(folder, balancing):
    policy = load(folder / "policy").train()  # some routers estimate their gradient only in this mode
    loss, metrics = oracle.score(policy, load(folder / "reference"), ROWS, beta=0.01, router_aux_loss_coef=balancing)
    loss.backward()
    assert loss.isfinite()
    return policy, metrics


def compare(kind):
    """(outcome, detail)"""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            policy, want = build(kind, folder)
        except RuntimeError as error:
            return "does not build", str(error)
        logging.getLogger("dist_pref").handlers = [log := Messages()]
        paths = {"model_name_or_path": str(folder / "policy"), "ref_model_name_or_path": str(folder / "reference")}
        try:
            config = run(folder, ROWS, **paths, beta=0.01, learning_rate=LEARNING_RATE)
        except dist_pref.UsageError as error:
            return "refused", str(error)
        except Exception as error:
            return "CRASHED", f"{type(error).__name__}: {error}"
        (got,), trained = (
            read_metrics(config.output_dir),
            dict(type(policy).from_pretrained(config.output_dir, attn_implementation="eager").named_parameters()),
        )
        if "aux_loss" in got:
            policy, want = oracle_step(folder, None)

    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in policy.named_parameters()}
    floor = 1e-2 * max(gradient.norm() for gradient in gradients.values())
    errors = {
        name: (
            ((p - trained[name]) / LEARNING_RATE - gradients[name]).norm() / max(gradients[name].norm(), floor)
        ).item()
        for name, p in policy.named_parameters()
    }
    errors |= {name: 10 * abs(got[name] / want[name] - 1) for name in ("loss", "logps/chosen", "logps/rejected")}
    worst = max(errors, key=errors.get)
    if not all(error < TOLERANCE for error in errors.values()):
        return "WRONG", f"{worst} is off by {errors[worst]:.1e}. {log.text[log.text.find('Head') :]}"
    notes = [line.strip() for line in log.text.splitlines() if "cannot" in line or "reports no" in line]
    layout = "shared prompt" if "Layout: shared_prompt" in log.text else "padded"
    return "unfused" if "Head: unfused" in log.text else f"fused, {layout}", " ".join(dict.fromkeys(notes))


def compare_quietly(kind):
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (9 * 2**30,) * 2)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    logging.getLogger("dist_pref").setLevel(logging.INFO)
    return kind, *compare(kind)


def main(kinds):
    by_class = {name: kind for kind, name in reversed(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items())}
    outcomes = defaultdict(list)
    with Pool(os.cpu_count(), maxtasksperchild=20) as pool:
        for kind, outcome, detail in pool.imap_unordered(compare_quietly, kinds or sorted(by_class.values())):
            print(f"{kind}: {outcome}. {' '.join(detail.split())[:300]}", flush=True)
            outcomes[outcome].append(kind)
    print(f"\ntransformers {transformers.__version__}")
    for outcome, names in sorted(outcomes.items()):
        print(f"{outcome}: {len(names)}: {', '.join(sorted(names))}")
    return "WRONG" in outcomes or "CRASHED" in outcomes


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
