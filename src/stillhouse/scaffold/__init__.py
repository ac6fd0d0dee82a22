"""Create a project, relocate its data, and migrate one from an earlier release."""
