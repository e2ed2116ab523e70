"""Has a release write the runs that every later one must resume. From that release's checkout:

    PYTHONPATH=. python THIS_FILE ARCHIVE.tar.xz

Each run takes 4 steps on two CPU ranks, or one under `single`. It keeps checkpoint-2, its config, its metrics, any
reference cache, and the final weights to compare with. Paths are relative to the archive's root.
"""

import contextlib
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from transformers import AutoConfig, AutoModelForImageTextToText

import dist_pref
from tests import tiny, tiny_vision, vision_families
from tests.launching import run_jobs

SMALL = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 4}
COMMON = {
    "model_name_or_path": "model",
    "dataset_name": "rows.jsonl",
    "use_cpu": True,
    "learning_rate": 0.05,
    "adam_epsilon": 0.01,
    "weight_decay": 0.1,
    "per_device_train_batch_size": 2,
    "max_steps": 4,
    "save_steps": 2,
    "logging_steps": 1,
    "disable_tqdm": True,
}
LORA = {"use_peft": True, "lora_r": 4, "lora_target_modules": ["q_proj", "v_proj"]}
KINDS = {
    "full": {"precompute_ref_log_probs": True},
    "bf16": {"bf16": True, "dtype": "bfloat16"},
    "lora": LORA | {"model_name_or_path": "tied"},
}
RUNS = {f"{backend}-{kind}": keys for backend in ("single", "fsdp2", "zero3") for kind, keys in KINDS.items()} | {
    "zero3-bf16": {"bf16": True},
    "single-adapter": {"model_name_or_path": "adapter"},
    "single-qwen3_5": {"model_name_or_path": "qwen3_5", "dataset_name": "text.jsonl"},
    "zero2-gemma3": {"model_name_or_path": "gemma3", "dataset_name": "text.jsonl"},
}


def save_qwen3_5(folder):
    text = vision_families.TEXT | vision_families.LINEAR_ATTENTION | {"model_type": "qwen3_5_text"}
    text |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 4}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    tiny.save_random(folder, AutoModelForImageTextToText, config, tiny.make_tokenizer(), 0.0)


def write():
    tiny.save_model("model", **SMALL)
    tiny.save_adapter("adapter", tiny.save_model("tied", tied=True, **SMALL))
    save_qwen3_5("qwen3_5")
    tiny_vision.save_model("gemma3", "gemma3")
    tiny.write_rows(Path("rows.jsonl"), tiny.random_rows(16))
    rows = [{column: [id % 256 for id in ids] for column, ids in row.items()} for row in tiny.random_rows(16)]
    tiny.write_rows(Path("text.jsonl"), rows)
    runs = {name: COMMON | keys | {"backend": name.split("-")[0], "output_dir": name} for name, keys in RUNS.items()}
    for keys in runs.values():
        if keys["backend"] == "single":
            dist_pref.train(dist_pref.Config(**keys))
    jobs = {name: ("train", keys) for name, keys in runs.items() if keys["backend"] != "single"}
    results = run_jobs(jobs, nodes=[Path.cwd()])
    assert not [ranks for ranks in results.values() if "error" in ranks[0]], results
    for folder in ("cache", *(f"{name}/checkpoint-4" for name in runs)):
        shutil.rmtree(folder)
    for name in runs:
        for file in Path(name).iterdir():
            if file.is_file() and file.suffix not in (".yaml", ".jsonl", ".safetensors"):
                file.unlink()
    Path("adapter/README.md").unlink()


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "w:xz") as archive, tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        write()
        archive.add(".")
