"""Beliefs from sampler output."""
