"""Makes a program's convolutions use the problems that MIOpen has searched already."""
