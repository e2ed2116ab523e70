# LoRA on a bf16 base model, which is its own reference.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset_name: trl-lib/ultrafeedback_binarized
output_dir: runs/lora
num_train_epochs: 1
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
save_total_limit: 2
resume_from_checkpoint: true

backend: ddp
dtype: bfloat16
use_peft: true
lora_target_modules: all-linear
learning_rate: 1e-5
