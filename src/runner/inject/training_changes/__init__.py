"""The changes that `job=tune_training` tries on a training script, and that `exec --tuning` applies."""
