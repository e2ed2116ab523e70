# Several nodes of 8 GPUs: weights are sharded within a node, and only gradients cross between nodes.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset_name: trl-lib/ultrafeedback_binarized
output_dir: runs/fsdp2-hybrid
num_train_epochs: 1
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
save_total_limit: 2
resume_from_checkpoint: true

backend: fsdp2
fsdp_shard_size: 8
