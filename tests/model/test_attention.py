import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raft_fast.batch.tree import pack
from raft_fast.model import attention, block_attention
from raft_fast.model.attention import tree_attention
from raft_fast.model.fast_path import FAST_PATHS
from reference.loss import relative_error
from tests.batch.test_tree import sequence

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


def packed(backend, batch, inputs, **options):
    output, _ = tree_attention(
        None, *inputs, None, packed_batch=batch, attention_backend=backend, scaling=0.3, **options
    )
    return with_gradients(output, inputs)


def dense(batch, inputs, sliding_window=1000, softcap=None):
    """One masked softmax over all tokens, in which a token sees its path up to its own position."""
    mask = torch.zeros(len(batch.tokens), len(batch.tokens), dtype=torch.bool)
    for path, count in zip(batch.key_rows.split(batch.key_lengths), batch.query_lengths, strict=True):
        for row in path[-count:]:
            mask[row, path[: batch.positions[row] + 1][-sliding_window:]] = True
    query, key, value = inputs[0], *(part.repeat_interleave(3, dim=1) for part in inputs[1:])
    scores = query @ key.mT * 0.3
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~mask, -torch.inf)
    return with_gradients((scores.softmax(-1) @ value).transpose(1, 2), inputs)


def documented_flash_attn(
    q,
    k,
    v,
    *,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale,
    causal,
    window_size=(-1, -1),
    softcap=0.0,
):
    """Stands in for `flash_attn_varlen_func` on a CPU, to test how it is called. Its versions share these keywords."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
    left, right = window_size[0], 0 if causal else window_size[1]
    outputs = []
    for index in range(len(cu_seqlens_q) - 1):
        queries = q[cu_seqlens_q[index] : cu_seqlens_q[index + 1]]
        keys, values = (
            part[cu_seqlens_k[index] : cu_seqlens_k[index + 1]].repeat_interleave(q.shape[1] // k.shape[1], 1)
            for part in (k, v)
        )
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * softmax_scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        ahead = torch.arange(len(keys)) - torch.arange(len(keys) - len(queries), len(keys))[:, None]
        hidden = ((ahead > right) & (right >= 0)) | ((-ahead > left) & (left >= 0))
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values))
    return torch.cat(outputs)


def use_stand_ins(monkeypatch):
    """torch's call passes its own front end first."""

    def varlen_operator(q, k, v, cu_q, cu_k, max_q, max_k, is_causal, scale, window, *rest):
        lengths = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "max_seqlen_q": max_q, "max_seqlen_k": max_k}
        return (
            documented_flash_attn(q, k, v, **lengths, softmax_scale=scale, causal=is_causal, window_size=window),
            None,
            None,
        )

    import torch.nn.attention.varlen

    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", varlen_operator)
    functions = dict.fromkeys(MODULES.values(), documented_flash_attn)
    functions["flash_attn.cute"] = lambda *arguments, **keywords: (documented_flash_attn(*arguments, **keywords), None)
    for module, function in functions.items():
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(flash_attn_varlen_func=function))


def family_with(has_softcap, head_size=128):
    return SimpleNamespace(softcaps=lambda: (50.0 * has_softcap, None), text_config=SimpleNamespace(head_dim=head_size))


def skip_unless_it_runs(backend, device, has_softcap):
    arguments = family_with(has_softcap), torch.bfloat16, torch.device(device), True
    if reason := FAST_PATHS["attention"][backend].why_unavailable(*arguments):
        pytest.skip(reason)


MODULES = {
    "flash_attn_3": "flash_attn_interface",
    "flash_attn_4": "flash_attn.cute",
    "flash_attn": "flash_attn.flash_attn_interface",
}
OPTIONS = [{}, {"sliding_window": 50}, {"sliding_window": 200, "softcap": 2.0}]
CASES = [(backend, options) for backend in ("sdpa", *MODULES) for options in OPTIONS]
CASES += [(backend, options) for backend in ("torch_varlen", "blocks") for options in OPTIONS[:2]]


@pytest.mark.parametrize("sharing", ["all", "none"])
@pytest.mark.parametrize(("backend", "options"), CASES)
def test_attention_matches_a_dense_mask(backend, options, sharing, monkeypatch):
    """SDPA and the blocks really run. Of the others, the call runs on a stand-in."""
    use_stand_ins(monkeypatch)
    batch = pack(SEQUENCES, sharing)
    results = packed(backend, batch, states(batch), **options), dense(batch, states(batch), **options)
    for ours, plain in zip(*results, strict=True):
        assert relative_error(ours, plain) < 1e-5


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=14), min_size=1, max_size=12),
    st.sampled_from([1, 4, 1000]),
)
def test_blocks_match_a_dense_mask_on_any_tree_with_weights_kept_or_not(paths, window):
    batch = pack([sequence(path[:1], path[1:]) for path in paths], "all")
    with mock.patch.multiple(block_attention, _BLOCK_TOKENS=5, _KEY_MULTIPLE=4, MOST_KEPT_KEYS=8):
        results = packed("blocks", batch, states(batch), sliding_window=window)
    for ours, plain in zip(results, dense(batch, states(batch), window), strict=True):
        torch.testing.assert_close(ours, plain, atol=2e-5, rtol=1e-5)


def test_what_blocks_keep_for_a_token_does_not_grow_with_a_long_sequence():
    def kept_bytes(length):
        batch, saved = pack([sequence([0], [1] * length)], "all"), []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
            tree_attention(None, *states(batch), None, packed_batch=batch, attention_backend="blocks")
        return sum(saved)

    assert kept_bytes(2000) < 2 * kept_bytes(1000)


@pytest.mark.parametrize(
    ("device", "backend", "options"),
    [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in CASES] + [("cpu", *case) for case in CASES[-2:]],
)
def test_attention_errs_at_most_twice_as_much_as_eager_bf16(device, backend, options):
    skip_unless_it_runs(backend, device, "softcap" in options)
    batch = pack(SEQUENCES, "all")
    ours = packed(backend, batch.to(torch.device(device)), states(batch, device, torch.bfloat16), **options)
    eager, exact = dense(batch, states(batch, dtype=torch.bfloat16), **options), dense(batch, states(batch), **options)
    for result, rounded, truth in zip(ours, eager, exact, strict=True):
        assert relative_error(result, truth) <= 2 * relative_error(rounded, truth)


@pytest.mark.parametrize(("kv_heads", "expected"), [(2, {"enable_gqa": True}), (6, {})])
def test_torchs_varlen_call_is_told_of_grouped_heads_only_where_there_are_some(monkeypatch, kv_heads, expected):
    """Its backward pass is not told, and for equal heads would then choose another kernel than the forward pass."""
    monkeypatch.setattr(attention, "_torch_varlen", lambda: (lambda *_, scale, window_size, **rest: rest, True))
    states, lengths = [torch.zeros(3, heads, 8) for heads in (6, kv_heads, kv_heads)], attention.Lengths(*[None] * 4)
    assert attention.flash_attention("torch_varlen", *states, lengths, attention.Scoring(1.0)) == expected


def test_torchs_varlen_call_always_gets_a_window_since_none_would_select_cudnn(monkeypatch):
    monkeypatch.setattr(attention, "_torch_varlen", lambda: (lambda *_, scale, window_size: window_size, False))
    states, lengths = [torch.zeros(3, 2, 8)] * 3, attention.Lengths(None, None, 200, 200)
    scoring = attention.Scoring(1.0, is_causal=False)
    assert attention.flash_attention("torch_varlen", *states, lengths, scoring) == (200, 200)


def test_off_the_cpu_sdpa_gets_repeated_keys_and_the_same_result(monkeypatch):
    batch, calls, stock = pack(SEQUENCES, "all"), [], torch.nn.functional.scaled_dot_product_attention

    def spy(query, key, *arguments, **options):
        calls.append((key.shape[1], options["enable_gqa"]))
        return stock(query, key, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert max(map(relative_error, packed("sdpa", batch, states(batch)), dense(batch, states(batch)))) < 1e-5
    assert set(calls) == {(6, False)}
