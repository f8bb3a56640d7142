"""From a file to checked examples, and from examples to the batch of each step."""
