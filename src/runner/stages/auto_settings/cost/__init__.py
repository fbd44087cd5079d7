"""The memory and the time of a layout."""
