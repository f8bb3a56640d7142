"""Turns published data sets into canonical rows, and splits them."""
