"""Listing the possible layouts, and choosing the fastest that fits."""
