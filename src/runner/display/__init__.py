"""What every summary is drawn with: blocks, numbers, the terminal and plots."""
