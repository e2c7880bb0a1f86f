"""The answer: curves, cells, regions, strength and the ascent."""
