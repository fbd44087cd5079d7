"""Scoring the predictions against measured runs, and fitting them to those runs."""
