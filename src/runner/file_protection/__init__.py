"""The journal of the files that a profiled script changes, and putting them back from it."""
