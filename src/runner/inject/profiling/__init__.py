"""What runs in each rank. That is the training environment, so this imports only the standard library and torch."""
