"""`dist-pref estimate`, on models that have a config and no weights."""

import re

import pytest
from transformers import AutoConfig

from dist_pref.cli.main import main
from tests import tiny
from tests.launching import ROOT
from tests.unit.test_backend_config import write

LLAMA_8B = {
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2**20,
}
PARAMETERS, GIB = 8_030_261_248, 2**30


@pytest.fixture
def estimate(tmp_path, capsys):
    def estimate(flags="", prompt=100, kind="llama", **settings):
        for each in (
            AutoConfig.for_model(kind, **(LLAMA_8B if kind == "llama" else {}) | settings),
            tiny.make_tokenizer(),
        ):
            each.save_pretrained(tmp_path / "model")
        rows = [{"prompt_ids": [3] * prompt, "chosen_ids": [4] * 100, "rejected_ids": [5] * 100}]
        rows *= 16 if prompt < 100_000 else 2  # long rows are slow to read, and one fills a GPU
        paths = f"--model_name_or_path {tmp_path}/model --dataset_name {tiny.write_rows(tmp_path / 'rows.jsonl', rows)}"
        assert main(["estimate", *f"{paths} {flags}".split()]) == 0
        return capsys.readouterr().out

    return estimate


def figure(name, text):
    return float(re.search(rf"{name} ([\d.]+)", text)[1])


@pytest.mark.parametrize(
    "flags, optimizer_bytes",
    [("", 8), ("--dtype bfloat16", 6), ("--optim adamw_8bit", 2), ("--gpus 8", 1), ("--gpus 8 --fsdp_shard_size 4", 2)],
)
def test_the_optimizers_state_is_counted_and_sharded(estimate, flags, optimizer_bytes):
    assert figure("optimizer", estimate(flags)) == pytest.approx(optimizer_bytes * PARAMETERS / GIB, abs=0.06)


def test_a_tied_head_counts_once(estimate):
    tied = figure("weights", estimate(tie_word_embeddings=True))
    assert tied == pytest.approx(4 * (PARAMETERS - 128256 * 4096) / GIB, abs=0.06)


@pytest.mark.parametrize(
    "flags, prompt, needed",
    [
        ("--gpu h200", 100, "--precompute_ref_log_probs true"),
        ("--gpus 8 --backend ddp", 100, "--backend fsdp2"),
        ("--gpus 8 --max_length null", 500_000, "--sequence_parallel_size"),
        ("--gpu rtx4090", 8000, "--use_peft true"),
    ],
)
def test_the_settings_that_it_finds_do_fit(estimate, flags, prompt, needed):
    report = estimate(flags, prompt)
    found = re.search("It fits with: (.*)", report)[1]
    assert report.startswith("It does not fit") and needed in found and "Assumptions:" in report
    assert estimate(f"{flags} {found}", prompt).startswith("It fits on")
    assert ("would change the result" in report) == bool(re.search("dtype|peft", found))


def test_a_coupled_loss_is_made_to_fit_by_a_cap_that_keeps_its_groups(estimate):
    flags = "--loss_type aot --per_device_train_batch_size 16 --max_length 8192 --use_peft --dtype bfloat16"
    assert estimate(f"{flags} --gpu a100-40", 7000).startswith("It fits on")
    # The planner does not predict the memory of padded rows, so it keeps the recipe's micro-batch.
    found = re.search("It fits with: (.*)", estimate(f"{flags} --gpu a100-40 --layout padded", 7000))[1]
    assert re.fullmatch(r"--max_tokens_per_batch \d+", found)


def test_4_bits_are_not_advised_under_a_zero3_file(estimate):
    flags = f"--use_peft --gpu rtx4090 --deepspeed {ROOT}/ds_configs"
    assert "--load_in_4bit true" in estimate(f"{flags}/zero2.json", intermediate_size=32768)
    assert "None of the usual settings" in estimate(f"{flags}/zero3.json", intermediate_size=32768)


def test_later_epochs_go_without_the_reference(estimate):
    one, three = (figure("Time:   ", estimate(f"--use_peft --num_train_epochs {n}", 8000)) for n in (1, 3))
    assert 2 * one < three < 2.8 * one


def test_a_deepspeed_file_offloads_as_the_keys_do(estimate):
    by_file = estimate(f"--deepspeed {ROOT}/ds_configs/zero3_offload_all.json")
    assert by_file.startswith("It fits") and by_file == estimate("--backend zero3 --cpu_offload all")


def test_a_deepspeed_file_may_ask_for_bf16_where_there_is_no_gpu(estimate, tmp_path):
    zero = {"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}
    file = write(tmp_path, zero | {"bf16": {"enabled": True}, "communication_data_type": "bf16"})
    assert estimate(f"--gpus 8 --deepspeed {file}") == estimate("--gpus 8 --backend zero2")


@pytest.mark.parametrize(
    "zero, values",
    [
        ({"stage": 2, "reduce_bucket_size": 1e9}, 4e9),
        ({"stage": 3, "reduce_bucket_size": 1e8, "stage3_max_live_parameters": 3e9, "max_reuse_distance": 0}, 3.4e9),
    ],
)
def test_zeros_buffers_follow_its_file(estimate, tmp_path, zero, values):
    report = estimate(f"--gpus 8 --deepspeed {write(tmp_path, {'zero_optimization': zero})}")
    assert figure("buffers", report) == pytest.approx(2 * values / GIB, abs=0.06)


@pytest.mark.parametrize(
    "flags, prompt, has_graphs",
    [
        ("", 100, True),
        ("--gradient_checkpointing false", 100, True),
        ("", 1000, False),
        ("--gpu a100", 100, False),
        ("--backend fsdp2", 100, False),
        ("--layer_memory_gib 30", 100, False),
        ("--activation_offloading", 100, False),
        ("--layout padded --gradient_checkpointing false", 50, False),
    ],
)
def test_graphs_are_counted_where_a_run_has_them(estimate, flags, prompt, has_graphs):
    report = estimate(f"--use_peft --dtype bfloat16 {flags}", prompt)
    assert ("for CUDA graphs" in report) == has_graphs


@pytest.mark.parametrize("kind", ["gemma4_text", "gemma3_text", "qwen3_5_text", "gpt_oss", "lfm2", "olmo3"])
@pytest.mark.parametrize("flags", ["", "--use_peft --lora_target_modules q_proj --use_dora"])
def test_the_fused_families(estimate, kind, flags):
    assert figure("activations", estimate(flags, kind=kind)) > 0


def test_a_hybrids_scan_is_counted(estimate):
    """Without offloading, a step like this one ran out of memory on a GPU that was held to an H100's."""
    flags = "--use_peft --lora_target_modules all-linear --dtype bfloat16 --mlp_tiles 8 --per_device_train_batch_size 1"
    report = estimate(flags, 139_000, "qwen3_5_text", max_position_embeddings=2**18)
    assert report.startswith("It does not fit") and "It fits with: --activation_offloading true" in report


@pytest.mark.parametrize("kind, verdict", [("qwen3_next", "It fits with"), ("deepseek_v3", "It does not fit")])
def test_large_mixtures_of_experts(estimate, kind, verdict):
    assert verdict in estimate("--gpus 8", kind=kind)


QWEN3_30B = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128}
GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
ATTENTION_LORA = "--dtype bfloat16 --use_peft --lora_target_modules q_proj v_proj --per_device_train_batch_size 1"


@pytest.fixture
def from_config(tmp_path, capsys):
    """Estimates a model of which there is only a config.json, without data."""

    def from_config(flags, settings, status=0):
        AutoConfig.for_model(**settings).save_pretrained(tmp_path)
        lengths = "--rows 16 --prompt_tokens 1024 --answer_tokens 512"
        assert main(["estimate", *f"--model_name_or_path {tmp_path} {lengths} {flags}".split()]) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return from_config


def test_only_packed_experts_count_as_packed(from_config):
    """Qwen3-30B-A3B has 29.0 billion weights in its experts, 0.91 in attention, and 0.63 that are never packed."""
    flags = f"{ATTENTION_LORA} --load_in_4bit --gpu rtx4090"
    packed, unpacked = (from_config(f"{flags} --quantize_moe_experts {each}", QWEN3_30B) for each in ("true", "false"))
    assert figure("weights", packed) == pytest.approx((29.9e9 * 0.5625 + 0.635e9 * 2) / GIB, abs=0.1)
    assert figure("weights", unpacked) == pytest.approx((0.906e9 * 0.5625 + 29.63e9 * 2) / GIB, abs=0.1)
    assert packed.startswith("It fits on") and "Time:" in packed and "2,048 tokens" in packed
    assert unpacked.startswith("It does not fit") and "Time:" not in unpacked.partition("\n\n")[0]


def test_the_default_batch_size_is_split_to_fit_a_small_card(from_config):
    flags = ATTENTION_LORA.removesuffix("--per_device_train_batch_size 1") + "--load_in_4bit --gpu rtx4090"
    planned, as_written = (from_config(f"{flags} --plan_steps {each}", QWEN3_30B) for each in ("true", "false"))
    assert planned.startswith("It fits on") and as_written.startswith("It does not fit")


def test_short_pairs_are_merged_on_a_card_that_frozen_weights_nearly_fill(from_config):
    """Each micro-batch unpacks all the experts, so four pairs at once are far faster than one or two."""
    flags = f"{ATTENTION_LORA} --load_in_4bit --gpu rtx4090 --prompt_tokens 500 --answer_tokens 250"
    one, four = (
        from_config(
            f"{flags} --per_device_train_batch_size {size} --gradient_accumulation_steps {16 // size}", QWEN3_30B
        )
        for size in (1, 4)
    )
    assert figure("steps, at", one) <= figure("steps, at", four)


def test_mxfp4_counts_as_packed_only_where_it_stays_so(from_config):
    model = GPT_OSS_20B | {"quantization_config": {"quant_method": "mxfp4"}}
    report = from_config(f"{ATTENTION_LORA} --gpu_gib 16", model)
    assert report.startswith("It fits on 1 x GPU, of 16 GiB each.") and "Time:" not in report
    assert figure("weights", report) == pytest.approx((19.11e9 * 17 / 32 + 1.8e9 * 2) / GIB, abs=0.1)
    report = from_config(f"{ATTENTION_LORA} --gpu_gib 16 --deepspeed {ROOT}/ds_configs/zero3.json", model)
    assert figure("weights", report) > 2 * 20.9e9 / GIB and "load_in_4bit" not in report


def test_auto_shards_a_4_bit_model_that_one_gpu_cannot_hold(from_config):
    flags = f"{ATTENTION_LORA} --load_in_4bit --gpus 4 --gpu_gib"
    assert "Backend: ddp" in from_config(f"{flags} 24", QWEN3_30B)
    report = from_config(f"{flags} 12", QWEN3_30B)
    assert report.startswith("It fits on") and "Backend: fsdp2" in report


def test_what_is_offloaded_must_fit_the_host(from_config):
    """A parameter takes 16 bytes, and the reference's 2 more."""
    flags, model = "--gpu rtx4090 --backend fsdp2 --cpu_offload all", LLAMA_8B | {"model_type": "llama"}
    report = from_config(flags, model)
    assert figure("if each node also has", report) == pytest.approx(18 * PARAMETERS / GIB, abs=0.06)
    assert from_config(f"{flags} --host_gib 256", model).startswith("It fits on 1 x rtx4090, of 23.5 GiB each.\n")
    assert from_config(f"{flags} --host_gib 128", model).startswith("It does not fit")


SMALL_LLAMA = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8}


def reference_flag(folder, settings):
    AutoConfig.for_model(**settings).save_pretrained(folder / "reference")
    return f"--ref_model_name_or_path {folder}/reference"


def test_a_reference_whose_scores_are_precomputed_must_still_fit(from_config, tmp_path):
    flags = f"{ATTENTION_LORA} {reference_flag(tmp_path, LLAMA_8B | {'model_type': 'llama'})}"
    policy = SMALL_LLAMA | {"vocab_size": LLAMA_8B["vocab_size"]}
    report = from_config(f"{flags} --precompute_ref_log_probs --gpu_gib 12", policy)
    assert report.startswith("It does not fit")
    assert figure("reference", report) == pytest.approx(2 * PARAMETERS / GIB, abs=0.06)
    assert "precompute_ref_log_probs" not in from_config(f"{flags} --gpu_gib 12", policy)


@pytest.mark.parametrize("when", ["", "--precompute_ref_log_probs"])
def test_a_larger_reference_takes_its_own_time_and_host_memory(from_config, tmp_path, when):
    flags = f"{ATTENTION_LORA} {reference_flag(tmp_path, LLAMA_8B | {'model_type': 'llama'})} {when}"
    policy, reference_gib = SMALL_LLAMA | {"vocab_size": LLAMA_8B["vocab_size"]}, 2 * PARAMETERS / GIB
    report = from_config(f"{flags} --gradient_accumulation_steps 4", policy)
    assert figure("Loading: up to", report) == pytest.approx(reference_gib, abs=0.06)
    # Its layers have 6.98 billion weights, and an H100's peak is 989 TFLOP/s.
    assert 1 < figure("steps, at", report) / (2 * 6.98e9 * 8192 / 989e12) < 3
    report = from_config(f"{flags} --backend fsdp2 --cpu_offload all", policy)
    assert reference_gib - 0.06 < figure("if each node also has", report) < reference_gib + 1


def test_a_precomputed_reference_is_gone_before_the_policy_comes(from_config, tmp_path):
    model = LLAMA_8B | {"model_type": "llama"}
    flags = f"{ATTENTION_LORA} {reference_flag(tmp_path, model)} --gpu_gib 24"
    assert from_config(flags, model).startswith("It does not fit")
    assert from_config(f"{flags} --precompute_ref_log_probs", model).startswith("It fits on")


def test_a_precomputed_reference_does_not_change_how_training_is_planned(from_config, tmp_path):
    model = LLAMA_8B | {"model_type": "llama"}
    flags = f"{ATTENTION_LORA} --gpu rtx4090 --per_device_train_batch_size 8"
    alone = from_config(flags, model)
    beside = from_config(f"{flags} {reference_flag(tmp_path, model)} --precompute_ref_log_probs", model)
    assert beside.startswith("It fits on") and figure("steps, at", beside) == figure("steps, at", alone)


def test_precomputing_is_split_to_fit_a_larger_reference(from_config, tmp_path):
    """The policy has room for all 16 pairs at once, and the reference's weights take 15 of the 17.5 GiB."""
    flags = f"{ATTENTION_LORA} {reference_flag(tmp_path, LLAMA_8B | {'model_type': 'llama'})} --gpu_gib 17.5"
    flags += " --precompute_ref_log_probs --gradient_accumulation_steps 16 --max_length 2048"
    policy = SMALL_LLAMA | {"vocab_size": LLAMA_8B["vocab_size"]}
    assert from_config(flags, policy).startswith("It fits on")
    assert from_config(f"{flags} --precompute_ref_batch_size 16", policy).startswith("It fits on")
    assert from_config(f"{flags} --precompute_ref_batch_size 16 --plan_steps false", policy).startswith("It does not")


@pytest.mark.parametrize("when", ["", "--precompute_ref_log_probs"])
def test_auto_shards_a_reference_that_one_gpu_cannot_hold(from_config, tmp_path, when):
    flags = f"{ATTENTION_LORA} {reference_flag(tmp_path, LLAMA_8B | {'model_type': 'llama'})} {when} --gpus 4 --gpu_gib"
    policy = SMALL_LLAMA | {"vocab_size": LLAMA_8B["vocab_size"]}
    assert "Backend: ddp" in from_config(f"{flags} 40", policy)
    report = from_config(f"{flags} 12", policy)
    assert report.startswith("It fits on") and "Backend: fsdp2" in report


def test_rows_are_not_merged_into_recomputing_on_a_gpu_that_the_host_keeps_up_with(from_config):
    flags = "--dtype bfloat16 --use_peft --lora_target_modules all-linear --gpu rtx4090 --prompt_tokens 300"
    flags += " --answer_tokens 150 --per_device_train_batch_size 1 --gradient_accumulation_steps 16 --plan_steps"
    model = LLAMA_8B | {"model_type": "llama"}
    planned, as_written = (from_config(f"{flags} {each}", model) for each in ("true", "false"))
    assert figure("steps, at", planned) <= figure("steps, at", as_written)


def test_adapters_on_all_experts_are_named_as_what_does_not_fit(from_config):
    report = from_config(f"{ATTENTION_LORA} --lora_target_modules all-linear --load_in_4bit --gpu rtx4090", QWEN3_30B)
    assert "It fits with: --lora_target_modules q_proj k_proj v_proj o_proj\n" in report
    assert "would change the result: lora_target_modules" in report


@pytest.mark.parametrize(
    "flags, family, tokens",
    [
        ("", "llama", "8,192"),
        ("--bf16 false", "llama", "2,048"),
        ("", "mistral", "2,048"),
        ("--precompute_ref_log_probs", "mistral", "8,192"),
        ("--use_peft", "llama", "8,192"),
        ("--use_peft --backend fsdp", "llama", "2,048"),
        ("--use_peft --lora_modules_to_save input_layernorm", "llama", "2,048"),
        ("--use_peft --use_dora --lora_target_modules q_proj lm_head", "llama", "2,048"),
    ],
)
def test_rows_are_merged_only_where_a_run_would_merge_them(from_config, tmp_path, flags, family, tokens):
    recipe = "--per_device_train_batch_size 1 --gradient_accumulation_steps 4"
    reference = reference_flag(tmp_path, SMALL_LLAMA | {"model_type": family})
    assert f"Largest micro-batch: {tokens} tokens" in from_config(f"{recipe} {reference} {flags}", SMALL_LLAMA)


def test_lengths_that_a_run_would_cut_are_refused(from_config):
    assert "would cut them to 1000" in from_config("--max_length 1000", QWEN3_30B, status=2)
