"""Built-in Hydra groups and recipes. Installed as `trainer.configs`."""
