"""Runs a model on one rank or many, for training and for evaluation."""
