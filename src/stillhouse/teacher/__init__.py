"""The teacher: building it, fitting it to the labels, verifying it, and scoring images with it."""
