import sys
from types import SimpleNamespace

import pytest
import torch

from raft_fast.errors import UserError
from raft_fast.packing.attention import gather_rows, resolve_attention, tree_attention
from raft_fast.packing.tree import pack
from tests.naive import relative_error
from tests.packing.test_tree import sequence

PROMPT = list(range(140))
# Segments of 170, 131, 1 and 3 queries, on both sides of FlashAttention's block of 128.
SEQUENCES = [
    sequence(PROMPT, [1] * 31),
    sequence(PROMPT, [2] * 132),
    sequence(PROMPT, [3] * 2),
    sequence([7, 8], [9, 9]),
]


def states(batch, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(1, heads, len(batch.tokens), 32).to(device, dtype).requires_grad_() for heads in (6, 2, 2)]


def with_gradients(output, inputs):
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return [output, *torch.autograd.grad(output, inputs, upstream)]


def packed(backend, batch, inputs):
    output, _ = tree_attention(None, *inputs, None, packed_batch=batch, attention_backend=backend, scaling=0.3)
    return with_gradients(output, inputs)


def dense(batch, inputs):
    """One masked softmax over all tokens, in which a token sees its path up to its own position."""
    mask = torch.zeros(len(batch.tokens), len(batch.tokens), dtype=torch.bool)
    for path, count in zip(batch.key_rows.split(batch.key_lengths), batch.query_lengths, strict=True):
        for row in path[-count:]:
            mask[row, path[: batch.positions[row] + 1]] = True
    query, key, value = inputs[0], *(part.repeat_interleave(3, dim=1) for part in inputs[1:])
    scores = (query @ key.mT * 0.3).masked_fill(~mask, -torch.inf)
    return with_gradients((scores.softmax(-1) @ value).transpose(1, 2), inputs)


def documented_flash_attn(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False
):
    """Stands in for `flash_attn_varlen_func` on a CPU, to test how it is called."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
    outputs = []
    for index in range(len(cu_seqlens_q) - 1):
        queries = q[cu_seqlens_q[index] : cu_seqlens_q[index + 1]]
        keys, values = (part[cu_seqlens_k[index] : cu_seqlens_k[index + 1]].repeat_interleave(3, 1) for part in (k, v))
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * softmax_scale
        future = torch.ones_like(scores[0]).triu(len(keys) - len(queries) + 1).bool() & causal
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), values))
    return torch.cat(outputs)


@pytest.mark.parametrize("sharing", ["all", "none"])
@pytest.mark.parametrize("backend", ["sdpa", "flash_attn", "torch_varlen"])
def test_attention_matches_a_dense_mask(backend, sharing, monkeypatch):
    """SDPA really runs. Of the other two, the call runs on a stand-in; torch's passes its own front end first."""

    def varlen_operator(q, k, v, cu_q, cu_k, max_q, max_k, is_causal, scale, *rest):
        return documented_flash_attn(q, k, v, cu_q, cu_k, max_q, max_k, 0.0, scale, is_causal), None, None

    import torch.nn.attention.varlen

    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=documented_flash_attn))
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", varlen_operator)
    batch = pack(SEQUENCES, sharing)
    for ours, plain in zip(packed(backend, batch, states(batch)), dense(batch, states(batch)), strict=True):
        assert relative_error(ours, plain) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["sdpa", "flash_attn", "torch_varlen"])
def test_attention_on_cuda_errs_at_most_twice_as_much_as_eager_bf16(backend):
    if backend == "flash_attn":
        pytest.importorskip("flash_attn")
    batch = pack(SEQUENCES, "all")
    ours = packed(backend, batch.to(torch.device("cuda")), states(batch, "cuda", torch.bfloat16))
    eager, exact = dense(batch, states(batch, dtype=torch.bfloat16)), dense(batch, states(batch))
    for result, rounded, truth in zip(ours, eager, exact, strict=True):
        assert relative_error(result, truth) <= 2 * relative_error(rounded, truth)


def test_gradients_of_a_shared_row_are_summed_in_float32():
    source = torch.zeros(1, 1, dtype=torch.bfloat16, requires_grad=True)
    upstream = torch.tensor([[1024.0], [1.0], [-1024.0]], dtype=torch.bfloat16)
    gather_rows(source, torch.zeros(3, dtype=torch.long)).backward(upstream)
    assert source.grad.item() == 1.0


@pytest.mark.parametrize(
    ("capability", "dtype", "installed", "expected", "reason"),
    [
        ((9, 0), torch.bfloat16, True, "flash_attn", ""),
        ((9, 0), torch.bfloat16, False, "torch_varlen", "does not import"),
        ((9, 0), torch.float32, True, "sdpa", "float32"),
        ((7, 5), torch.bfloat16, True, "sdpa", "8.0"),
    ],
)
def test_a_fallback_says_why(capability, dtype, installed, expected, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", SimpleNamespace() if installed else None)
    backend, obstacle = resolve_attention("auto", torch.device("cuda"), dtype)
    assert backend == expected
    assert reason in obstacle if reason else obstacle is None


def test_a_back_end_that_was_asked_for_is_never_replaced():
    with pytest.raises(UserError, match="--attention torch_varlen cannot run"):
        resolve_attention("torch_varlen", torch.device("cpu"), torch.bfloat16)
