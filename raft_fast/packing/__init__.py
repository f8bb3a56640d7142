"""From examples to token sequences, and from those to one prefix-tree batch."""
