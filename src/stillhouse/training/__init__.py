"""The one training loop. Teachers and students differ only in their `BatchLoader` and their objective.

A training step is in trainer.py (loop and optimisation), data_loader.py (batches) and objective.py (loss).
"""
