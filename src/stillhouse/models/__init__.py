"""Architectures, and the classifier that wraps one with its preprocessing."""
