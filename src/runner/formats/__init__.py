"""Reading and writing files: text, tables, settings and run records. Knows nothing of stages."""
