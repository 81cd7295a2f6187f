"""What a run shows: in the terminal, in TensorBoard and on its page."""
