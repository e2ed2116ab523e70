#!/usr/bin/env bash
# Trains SmolLM2-135M-Instruct on the bundled sample, and shows an answer and its held-out accuracy before and after.
set -euo pipefail
source "$(dirname "$0")/environment.sh" ""
dist-pref train launch/examples/demo.yaml
python - <<'PYTHON'
import json

with open("runs/demo/samples.jsonl") as lines:
    samples = list(map(json.loads, lines))
pairs = list(zip(samples[: len(samples) // 2], samples[len(samples) // 2 :]))
before, after = next((pair for pair in pairs if pair[0]["completion"] != pair[1]["completion"]), pairs[0])
question = before["prompt"].rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]
print(f"\nA held-out question: {question}\nBefore training: {before['completion']}\nAfter: {after['completion']}")
print("(The sample teaches manners, not facts, and a model this small gets many facts wrong.)\n")
with open("runs/demo/metrics.jsonl") as lines:
    before, *_, after = (json.loads(line).get("eval_rewards/accuracies") for line in lines)
print(f"Reward accuracy on held-out pairs: {before:.2f} before, {after:.2f} after.")
print("(Before training the model equals its reference, so every pair is a tie, which counts as wrong.)")
PYTHON
