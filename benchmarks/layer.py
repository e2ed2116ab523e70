"""One decoder layer, sped up in each way, through the reference's forward, forward, recomputation and backward.

python -m benchmarks.layer
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial

import torch
from liger_kernel.transformers import LigerRMSNorm, LigerSwiGLUMLP, liger_rotary_pos_emb
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama as llama

from benchmarks.common import DEVICE, config_of, describe_machine, milliseconds
from benchmarks.step_cases import CASES, Case
from dist_pref.kernels.layer import ops
from dist_pref.kernels.layer.attention import Attend, PlainHeads, ThroughAutograd
from dist_pref.kernels.layer.decoder import DecoderLayer, Sublayer
from dist_pref.kernels.layer.torch_impl import RmsNorm
from dist_pref.models.fuse.linear import as_projection
from dist_pref.parallel.wrappers import replaced

ROWS, TOKENS = 8, 768
FULL_SIZE = ["1b", "3b", "8b-lora"]


def attend(*heads: Tensor) -> Tensor:
    """As the other ways do, so that only the rest of the layer differs."""
    rows = (states.unflatten(0, (ROWS, TOKENS)).transpose(1, 2) for states in heads)
    return (
        nn.functional.scaled_dot_product_attention(*rows, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(0, 1)
    )


def fused(layer: nn.Module, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    tape, attention = ops.Tape(states.device, torch.bfloat16), layer.self_attn
    *heads, output = (as_projection(getattr(attention, f"{name}_proj")) for name in "qkvo")
    rotation = PlainHeads(tape, attention.config.num_key_value_heads, cos, sin)
    mixing = ops.Chain(
        ops.Linear(tape, heads), rotation, Attend(tape, ThroughAutograd(attend)), ops.Linear(tape, [output])
    )
    mlp = ops.GatedMlp(tape, [as_projection(linear) for linear in list(layer.mlp.children())[:3]], "silu")
    norms = (
        ops.Norm(tape, RmsNorm(norm.weight, 1e-6)) for norm in (layer.input_layernorm, layer.post_attention_layernorm)
    )
    whole = DecoderLayer(tape, list(map(Sublayer, norms, (mixing, mlp))))
    return whole.run(states.flatten(0, 1), recomputes=True)[0].view_as(states)  # it takes one packed sequence


def build(case: Case) -> dict[str, Callable[[], None]]:
    config = config_of(case.shape, attn_implementation="sdpa")
    dtype = getattr(torch, case.dtype)
    with torch.device(DEVICE):
        layers = {way: llama.LlamaDecoderLayer(config, 0) for way in ("transformers", "Liger", "compiled", "dist_pref")}
        liger = layers["Liger"]
        liger.mlp, liger.input_layernorm = LigerSwiGLUMLP(config), LigerRMSNorm(config.hidden_size)
        liger.post_attention_layernorm = copy.deepcopy(liger.input_layernorm)
        states = torch.randn(ROWS, TOKENS, config.hidden_size, dtype=dtype, requires_grad=True)
        angles = llama.LlamaRotaryEmbedding(config)(states, torch.arange(TOKENS)[None])
    for layer in layers.values():
        layer.to(dtype)
        if case.lora:
            inject_adapter_in_model(LoraConfig(r=16, target_modules=r".*_proj"), layer)
            for parameter in layer.parameters():
                parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    by_token = [angle[0].repeat(ROWS, 1) for angle in angles]
    layers["compiled"].compile()

    def forward(way: str, layer: nn.Module) -> Tensor:
        if way == "dist_pref":
            return fused(layer, states, *by_token)
        if not torch.is_grad_enabled():
            return layer(states, position_embeddings=angles)
        return checkpoint(layer, states, position_embeddings=angles, use_reentrant=False)

    def passes(way: str, layer: nn.Module) -> None:
        rotation = liger_rotary_pos_emb if way == "Liger" else llama.apply_rotary_pos_emb
        with replaced(llama, "apply_rotary_pos_emb", rotation):
            with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
                with torch.no_grad():
                    forward(way, layer)
                output = forward(way, layer)
            torch.autograd.grad(
                output, [states, *filter(lambda p: p.requires_grad, layer.parameters())], output.detach()
            )

    return {way: partial(passes, way, layer) for way, layer in layers.items()}


def measure(name: str, ways: dict[str, Callable[[], None]]) -> None:
    def repeated(run: Callable[[], None]) -> float:  # so that the host runs ahead, as it does in a step
        return milliseconds(lambda: [run() for _ in range(5)]) / 5

    rounds = [[repeated(run) for run in ways.values()] for _ in range(8)]
    medians = map(statistics.median, zip(*rounds[1:], strict=True))
    print(f"| {name} | {' | '.join(f'{way} {ms:.2f}' for way, ms in zip(ways, medians, strict=True))} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=FULL_SIZE, default=FULL_SIZE)
    print(f"{describe_machine()}. Milliseconds for {ROWS} x {TOKENS} tokens.")
    for name in parser.parse_args().cases:
        measure(name, build(CASES[name]))
