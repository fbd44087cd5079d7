"""Builds, validates and benchmarks packages for live modules: a job's networks, or the modules of a user's program.

It runs in the program's own process too, so it imports only the standard library, torch and the engines.
"""
