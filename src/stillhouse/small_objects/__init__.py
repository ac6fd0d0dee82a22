"""Find out whether the labels depend on small regions, and train a network for them."""
