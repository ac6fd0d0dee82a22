"""Metrics, calibration, confidence intervals and model selection, computed from stored logits."""
