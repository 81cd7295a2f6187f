"""A job's processes: how they start, find each other, and end together."""
