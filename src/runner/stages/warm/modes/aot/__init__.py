"""`warm.mode=aot`: compiled packages."""
