"""Samples reasoning traces from a teacher (section 4.1.1)."""
