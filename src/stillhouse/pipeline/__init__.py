"""The DVC pipeline: the stage graph, fingerprints, result records, and the processes that run stages."""
