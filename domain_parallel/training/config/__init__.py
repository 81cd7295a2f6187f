"""A run's configuration, from the command line and from files."""
