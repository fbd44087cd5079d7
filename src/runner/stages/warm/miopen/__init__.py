"""A plan's convolution problems: listing them, warming them in MIOpen, and counting them."""
