"""The RAFT loss, fused with the language-model head so that full-vocabulary logits are never built."""

from raft_kernels.logprobs import token_logprobs
from raft_kernels.loss import FusedLinearRAFTLoss, RAFTLossOutput, raft_loss

__all__ = ["FusedLinearRAFTLoss", "RAFTLossOutput", "raft_loss", "token_logprobs"]
