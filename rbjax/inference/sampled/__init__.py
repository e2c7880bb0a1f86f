"""Inference by sampling: the prior of ψ as a table, and the posterior relative to it."""
