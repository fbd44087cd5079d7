"""The auto-settings stage: the fastest parallel layout and recompute count that fit in memory."""
