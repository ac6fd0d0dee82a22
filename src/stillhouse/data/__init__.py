"""Data preparation: file discovery, label files, deduplication, splitting, and storage as arrays."""
