"""The defaults of `domain-parallel train`, as hydra's configuration. docs/command/keys.md lists every key."""
