"""Pure functions of tensors, each a mean over the rows of a batch."""
