"""One module or folder for each `warm.mode`."""
