"""Scripts on accelerate: TRL's trainer, ours in its place, and the manual's loop. They run here or in a worker."""

import os
from unittest import mock

import datasets
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from peft import LoraConfig
from safetensors.torch import save_file

from tests import oracle
from tests.distributed.jobs.own_loop import LEARNING_RATE, MANUAL, STEPS, padded, whole_weights, wrap

ROWS = [
    {"prompt": "Say" + " more" * (n % 5) + ":", "chosen": " yes" + "!" * (n % 7), "rejected": " no" + " way" * (n % 3)}
    for n in range(40)
]
ZERO3 = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 5000},
}


def afresh():
    """accelerate keeps its set-up in singletons and in the environment."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return mock.patch.dict(os.environ)


def trl_trainer(
    ours,
    model_name_or_path,
    output_dir,
    ref_model_name_or_path=None,
    reference=None,
    set_up=None,
    lora=False,
    rows=ROWS,
    **keys,
):
    import trl

    from dist_pref.integrations.trl import DPOTrainer

    automatic = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    defaults = {
        "max_steps": 5,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.02,
        "max_grad_norm": 0,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    } | {
        "fsdp": {"fsdp": True, "fsdp_config": {"version": 1}},
        "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2}},
        "zero3": {"deepspeed": ZERO3 | automatic},
    }.get(set_up, {})
    with afresh():
        config, data = trl.DPOConfig(output_dir, **defaults | keys), datasets.Dataset.from_list(rows)
        trainer = (DPOTrainer if ours else trl.DPOTrainer)(
            model_name_or_path,
            ref_model=reference or (ref_model_name_or_path and oracle.load(ref_model_name_or_path)),
            args=config,
            train_dataset=data,
            eval_dataset=data.select(range(4)),
            peft_config=LoraConfig(r=4, init_lora_weights=False) if lora else None,
        )
        trainer.train()
        trainer.evaluate()
        generated = None
        if not set_up:
            ids = torch.tensor([[0, 5, 9]], device=trainer.model.device)
            generated = trainer.model.generate(input_ids=ids, max_new_tokens=3, do_sample=False).tolist()
        return {"lines": trainer.state.log_history, "generated": generated, "wrapper": describe(trainer.model_wrapped)}


def describe(wrapper):
    return f"{type(wrapper).__name__}, partitioned: {any(hasattr(p, 'ds_id') for p in wrapper.parameters())}"


def accelerate_example(set_up, model_name_or_path, ref_model_name_or_path, output, use_cpu):
    from accelerate import DeepSpeedPlugin, FullyShardedDataParallelPlugin

    with afresh():
        plugins = {}
        if set_up == "fsdp2":
            plugins["fsdp_plugin"] = FullyShardedDataParallelPlugin(
                fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
            )
        if set_up == "zero3":
            plugins["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=dict(ZERO3), zero3_init_flag=False)
        accelerator = Accelerator(cpu=use_cpu, **plugins)
        plain, reference = oracle.load(model_name_or_path), oracle.load(ref_model_name_or_path, accelerator.device)
        model, optimizer = accelerator.prepare(plain, torch.optim.SGD(plain.parameters(), LEARNING_RATE))
        reference = reference if set_up == "ddp" else wrap(reference.requires_grad_(False), set_up, trained=False)
        batches = (padded(rows[accelerator.process_index :: 2], accelerator.device) for rows in STEPS)
        losses = [metrics["loss"] for metrics in MANUAL["train"](accelerator, model, reference, optimizer, batches)]
        save_file(whole_weights(model, plain), f"{output}-{accelerator.process_index}")
        return {"losses": losses, "wrapper": describe(model)}
