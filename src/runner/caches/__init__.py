"""What is on disk: fingerprints, MIOpen's databases and built packages. Knows nothing of jobs or stages."""
