"""Runs calls on packages, for `runner.load` and `exec`. It runs in users' programs, so it needs only torch."""
