# A full fine-tune on few GPUs: the optimizer state is in host memory, and the reference is freed before training.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset_name: trl-lib/ultrafeedback_binarized
output_dir: runs/zero3-offload
num_train_epochs: 1
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
save_total_limit: 2
resume_from_checkpoint: true

backend: zero3
cpu_offload: optimizer
precompute_ref_log_probs: true
