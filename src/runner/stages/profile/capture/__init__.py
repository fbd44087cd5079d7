"""Running the training under accelerate, and recording its traces."""
