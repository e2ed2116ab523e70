"""The longest pair on which TRL takes a LoRA step, to the nearest 8k tokens. Its settings are long_context.py's.

python -m benchmarks.long_context_trl MODEL [--best]
"""

import argparse
import itertools
import tempfile
import time

import datasets
import torch
from peft import LoraConfig
from transformers import PrinterCallback
from trl import DPOConfig, DPOTrainer

from benchmarks.common import DEVICE, describe_machine, long_pair, take_peak_gib, word_tokenizer


def step(trainer: DPOTrainer, length: float) -> float:
    """Prints a row, and returns the peak memory."""
    batch, began = trainer.data_collator([long_pair(length, 0)]), time.perf_counter()
    take_peak_gib()
    loss = trainer.training_step(trainer.model, batch, None)
    trainer.optimizer.step()
    trainer.model.zero_grad()
    figures = f"{loss.item():.4f} | {time.perf_counter() - began:.1f}"
    print(f"| {length:g}k | {figures} | {(peak := take_peak_gib()):.1f} |", flush=True)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--best", action="store_true", help="with activation offloading and Liger's layer kernels")
    parser.add_argument("--up-to", type=int, default=128, help="offloading more than 128k pins 128 GiB of host memory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        config = DPOConfig(
            scratch,
            per_device_train_batch_size=1,
            max_steps=1,
            max_length=None,
            activation_offloading=arguments.best,
            use_liger_kernel=arguments.best,
            model_init_kwargs={"dtype": torch.bfloat16},
            use_cpu=DEVICE == "cpu",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = DPOTrainer(
            arguments.model,
            args=config,
            train_dataset=datasets.Dataset.from_list([{"prompt": "w1", "chosen": " w2", "rejected": " w3"}]),
            processing_class=word_tokenizer(),
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    print(describe_machine(), "| Length | Loss | Seconds | Peak GiB |", sep="\n")
    # Long steps are slow, so start just below where a line through two short ones meets the GPU's memory.
    short, longer = step(trainer, 8), step(trainer, 16)
    room = 0.98 * torch.cuda.mem_get_info()[1] / 2**30 - longer
    for length in itertools.count(min(16 + 8 * int(room / (longer - short)), arguments.up_to), 8):
        if length > arguments.up_to:
            return
        try:
            step(trainer, length)
        except torch.OutOfMemoryError:
            print(f"| {length}k | out of memory |")
            return


if __name__ == "__main__":
    main()
