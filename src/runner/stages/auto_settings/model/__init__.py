"""A transformer's sizes, and reading them from a Hugging Face config."""
