"""How the trainer calls a model for points, and what such a model says of itself."""

import inspect

from torch import Tensor, nn

from ...errors import UserError
from ..config.schema import Config
from ..model import FieldToField, model_for

EDGES = ("edges", "edge_index")  # the names of an argument that takes the graph


class PointsToPoints(FieldToField):
    """Calls another's model with features, positions and perhaps edges, and checks what comes back."""

    def forward(self, x: Tensor, positions: Tensor | None = None, edges: Tensor | None = None) -> Tensor:
        argument = edges_argument(self)
        if argument and edges is None and argument.default is argument.empty:
            raise UserError(f"the model needs `{argument.name}`, which only the cells of a mesh can give it.")
        graph = {argument.name: edges} if argument and edges is not None else {}
        y, expected = self.module(x, positions, **graph), (*x.shape[:2], self.out_channels)
        if not isinstance(y, Tensor) or y.shape != expected:
            found = tuple(y.shape) if isinstance(y, Tensor) else type(y).__name__
            raise UserError(f"the model returned {found}, but the targets have shape {expected}. Change model.*.")
        return y


def build_point_model(config: Config, sizes: dict[str, int]) -> nn.Module:
    model = model_for(config, sizes)
    return PointsToPoints(model.module, model.out_channels, True) if isinstance(model, FieldToField) else model


def own_module(model: nn.Module) -> nn.Module:
    """Return the model without what the trainer has put round it."""
    model = inspect.unwrap(model)
    return model.module if isinstance(model, FieldToField) else model


def edges_argument(model: nn.Module) -> inspect.Parameter | None:
    arguments = inspect.signature(own_module(model).forward).parameters
    return next((arguments[name] for name in EDGES if name in arguments), None)


def is_local(model: nn.Module) -> bool:
    """Whether points exchange values with their neighbours, which should then lie on the same rank."""
    return getattr(own_module(model), "uses_neighbors", True)
