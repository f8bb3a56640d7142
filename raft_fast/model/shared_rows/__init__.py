"""Shares prefixes in a model without a family file, through its own forward pass on a padded batch.

In a causal model, rows with equal prefixes have equal activations in every layer. So each module that works row by row
(an MLP or MoE block, a projection, a norm) picks the prefix tree's rows, runs on those, and copies its result back out.
Whatever mixes tokens, be it attention, a convolution or a recurrence, sees the padded batch that it expects.
`engine/probe.py` finds out what may be shared in each model.
"""
