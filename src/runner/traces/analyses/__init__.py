"""Measurements on a trace that has been read."""
