import rare_collections  # noqa: F401
