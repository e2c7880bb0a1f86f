"""Readers of sampler output and of prior distributions."""
