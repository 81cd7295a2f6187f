"""Everything above the dispatcher: differentiable conversions, the backward pass and gradient reduction."""
