"""Torch's private APIs, and our patches of it. No other package uses either."""
