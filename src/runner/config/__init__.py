"""From YAML and overrides to checked dataclasses. The only place that composes with Hydra."""
