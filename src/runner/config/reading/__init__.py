"""The command line and users' YAML files as plain data, before Hydra composes them."""
