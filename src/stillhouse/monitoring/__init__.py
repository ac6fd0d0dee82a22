"""Check a deployed model on new images: accuracy, drift and heat maps."""
