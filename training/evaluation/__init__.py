"""Scoring checkpoints: the evaluator, the metrics, leakage and diagnosis."""
