"""Tracing, analysis and rewriting of user code."""
