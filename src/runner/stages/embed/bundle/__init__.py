"""Bundles: archives that take a cache to another machine."""
