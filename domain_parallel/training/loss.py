"""The training loss."""

from torch import Tensor


def sobolev_norm(error: Tensor, gradient_weight: float) -> Tensor:
    """The mean over a batch (example, channel, *grid) of each example's root mean square.

    With `gradient_weight`, the squares of the differences between neighbouring points count as well, which holds a
    model to the small scales. The root keeps a few hard examples from outweighing all others.
    """
    within = tuple(range(1, error.dim()))
    squares = error.square().sum(within)
    for dim, n in enumerate(error.shape[2:], 2):
        if gradient_weight and n > 1:
            difference = error.narrow(dim, 1, n - 1) - error.narrow(dim, 0, n - 1)
            squares = squares + gradient_weight * difference.square().sum(within)
    # The constant keeps the root's slope finite for an example without any error.
    return (squares / error.shape[1:].numel() + 1e-12).sqrt().mean()
