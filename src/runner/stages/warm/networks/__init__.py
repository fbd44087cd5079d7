"""Warming the networks that a job describes: their shapes, the four modes, and the closing checks."""
