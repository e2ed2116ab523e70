"""The head's bf16 gradient error on a pretrained model's own weight and hidden states, whose top logits are large.

python -m benchmarks.pretrained_head states.safetensors --capture PAIRS.json   # needs the model, but no GPU
python -m benchmarks.pretrained_head states.safetensors                        # needs a GPU, but no network
"""

import argparse
import itertools

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.common import describe_machine
from benchmarks.head import Head, full_logits, ours, relative_errors, trl
from dist_pref import Config
from dist_pref.training.setup.data import train_sources
from dist_pref.training.setup.inputs import Inputs


@torch.no_grad()
def capture(model_name: str, dataset: str, pairs: int, file: str) -> None:
    inputs = Inputs.resolve(Config(model_name_or_path=model_name, dataset_name=dataset))
    model = inputs.policy.load(torch.device("cpu"))
    hidden, targets = [], []
    for prompt, answers, *_ in itertools.islice(inputs.prepare(train_sources(inputs.config)), pairs):
        for answer in answers:
            hidden.append(model.base_model(torch.tensor([prompt + answer]))[0][0, len(prompt) - 1 : -1])
            targets += answer
    weight = model.get_output_embeddings().weight
    save_file(
        {"hidden": torch.cat(hidden).bfloat16(), "weight": weight.bfloat16(), "targets": torch.tensor(targets)}, file
    )


def compare(file: str) -> None:
    states = load_file(file, device="cuda")

    def gradients(head: Head, dtype: torch.dtype) -> tuple[Tensor, ...]:
        leaves = [states[name].to(dtype).requires_grad_() for name in ("hidden", "weight")]
        logps = head(*leaves, states["targets"], None)
        return torch.autograd.grad(logps, leaves, upstream)

    torch.manual_seed(0)
    upstream = torch.randn(len(states["targets"]), device="cuda")
    want = gradients(full_logits, torch.float32)
    print(f"{describe_machine()}; {len(upstream)} tokens\n| Head | Error of dH / dW |\n|---|---|")
    for name, head in {"dist_pref": ours(), "TRL": trl, "full bf16 logits": full_logits}.items():
        print(f"| {name} | {relative_errors(gradients(head, torch.bfloat16), want)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("states")
    parser.add_argument("--capture", metavar="DATASET")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=16)
    arguments = parser.parse_args()
    if arguments.capture:
        capture(arguments.model, arguments.capture, arguments.pairs, arguments.states)
    else:
        compare(arguments.states)


if __name__ == "__main__":
    main()
