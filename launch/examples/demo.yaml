# Teaches a small chat model to prefer plain answers to rude ones. The sample's 64 pairs are model-written and
# model-labelled, for this demonstration only.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: launch/examples/sample.jsonl
dataset_train_split: train[:48]
dataset_test_split: train[48:]
output_dir: runs/demo
overwrite_output_dir: true

learning_rate: 1e-5
num_train_epochs: 1
per_device_train_batch_size: 4
gradient_checkpointing: false
logging_steps: 4
eval_on_start: true
num_eval_samples: 4
eval_max_new_tokens: 32
save_strategy: no
