"""Evaluation of replicates in blocks, on devices and processes, with checkpoints."""
