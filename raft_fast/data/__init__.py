"""Reads users' files into checked examples, splits them, and writes them back as canonical rows."""
