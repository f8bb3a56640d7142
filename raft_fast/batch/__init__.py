"""From examples to packed micro-batches: sampling, the chat format, tokens, the prefix tree and the loader."""
