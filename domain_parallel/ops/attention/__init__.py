"""Attention over split tokens: global, causal and in neighbourhoods."""
