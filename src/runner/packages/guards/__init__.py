"""Whether a module is still the one that was exported."""
