"""Profiler traces: reading them as a stream, and measuring where one window's time went. Needs no torch."""
