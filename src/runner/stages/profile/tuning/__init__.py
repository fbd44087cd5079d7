"""`job=tune_training`: trying changes on a script, and keeping those that are faster and train the same."""
