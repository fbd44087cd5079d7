"""The profile stage: record training under accelerate, and say where the time goes."""
