"""`runner.load` and `runner.warm_up`. They run in users' servers, so they import neither Hydra nor rich."""
