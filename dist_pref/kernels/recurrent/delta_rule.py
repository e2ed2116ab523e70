"""The gated delta rule on a packed row, from the stages of fla's chunked kernels.

Only one stage, which carries the state from chunk to chunk, must finish the prompts before the answers. So that stage
first runs on the prompts alone (in backward, on the answers). Then every stage runs once over all the sequences. This
takes half the launches of two whole calls, and on rows of ordinary length the launches take most of the time.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref import private
from dist_pref.kernels.recurrent.forks import CHUNK, Forks, Sequences


def _layout(sequences: Sequences) -> dict[str, Any]:
    return {"cu_seqlens": sequences.starts, "chunk_indices": sequences.chunks, "chunk_size": CHUNK}


def _carrying(sequences: Sequences) -> dict[str, Any]:
    return _layout(sequences) | {"chunk_offsets": sequences.first_chunks}


class DeltaRule(torch.autograd.Function):
    """Takes the tensors of `scan.scan`. Variables are named as in Yang et al. 2024, arXiv:2412.06464."""

    @staticmethod
    def forward(ctx: Any, forks: Forks, *tensors: Tensor) -> Tensor:
        q, k, v, log_decay, beta = (tensor.contiguous()[None] for tensor in tensors)
        fla, layout = private.delta_rule_stages(), _layout(forks.sequences)
        g = fla.cumsum(log_decay, scale=math.log2(math.e), **layout)
        w, u, solved = fla.within_chunks(k, v, g, beta, **layout)
        finals = fla.states(k, w, u, g, output_final_state=True, save_new_value=False, **_carrying(forks.prompts))[2]
        initial = torch.cat([torch.zeros_like(finals), finals.index_select(0, forks.prompt_of_answer)])
        h, v_new, _ = fla.states(k, w, u, g, initial_state=initial, **_carrying(forks.sequences))
        ctx.forks = forks
        ctx.save_for_backward(q, k, v, g, beta, solved, w, v_new, h)
        return fla.outputs(q, k, v_new, h, g, scale=1.0, **layout)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, g, beta, solved, w, v_new, h = ctx.saved_tensors
        forks, do = ctx.forks, upstream.contiguous()[None]
        fla, layout = private.delta_rule_stages(), _layout(forks.sequences)
        inputs = q, k, w, do, fla.local_value_gradient(q, k, do, g, scale=1.0, **layout), g
        of_finals = h.new_zeros(len(forks.sequences.lengths), *h.shape[2:], dtype=torch.float32)
        # `state_gradients` reads only the shape of `h0`.
        shaped = of_finals[: len(forks.prompt_of_answer)]
        of_initial = fla.state_gradients(*inputs, h0=shaped, scale=1.0, **_carrying(forks.answers))[1]
        of_finals.index_add_(0, forks.prompt_of_answer, of_initial)
        dh, _, dv = fla.state_gradients(*inputs, dht=of_finals, scale=1.0, **_carrying(forks.sequences))
        dq, dk, dv, dbeta, dg = fla.input_gradients(q, k, v, v_new, g, beta, solved, h, do, dh, dv, 1.0, **layout)
        return None, dq[0], dk[0], dv[0], fla.cumsum(dg, reverse=True, **layout)[0], dbeta[0]
