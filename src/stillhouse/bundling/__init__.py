"""Package an exported model for other runtimes."""
