"""Finding trace files and reading them into arrays."""
