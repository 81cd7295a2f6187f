"""Other people's models, unmodified, which models/test_other_models.py checks and benchmarks/model_memory.py measures.

Each entry makes a module and the shapes of its inputs from a scale, by which the domain grows in every direction.
"""

import copy
import dataclasses
import datetime
import importlib
import importlib.util
import math
import sys
import types
from collections.abc import Callable
from unittest import mock

import torch
from harness import Input
from torch import nn

import domain_parallel as dp


@dataclasses.dataclass(frozen=True)
class Model:
    build: Callable[[int], tuple[nn.Module, list[Input]]]
    packages: tuple[str, ...]  # as they are imported; the first is the model's own
    scale: int  # at which activations take most of the memory
    float32: bool = False  # it makes such tensors whatever its weights are
    options: dict = dataclasses.field(default_factory=dict)  # for `parallelize`


MODELS: dict[str, Model] = {}


def model(name, *packages, scale, float32=False, **options):
    def register(build):
        MODELS[f"{packages[0]} {name}"] = Model(build, packages, scale, float32, options)
        return build

    return register


def made(target, *args, **options):
    module, _, attribute = target.rpartition(".")
    return getattr(importlib.import_module(module), attribute)(*args, **options)


class Called(nn.Module):
    """Calls `function(module, *inputs)`, for a module that takes more than tensors."""

    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs):
        return self.function(self.module, *inputs)


def image(scale, channels=3, rows=32, columns=24, batch=2):
    return Input((batch, channels, rows * scale, columns * scale), (2, 3))


def cut_like(x, tensor, dim=0):
    """A tensor that is no input of the check, such as a list of edges, cut evenly if `x` is split."""
    if not isinstance(x, dp.ShardTensor):
        return tensor
    return dp.shard(tensor, x.device_mesh, dim)


def local_edges(nodes, degree):
    """Edges into each node from others nearby, as in a mesh that has been partitioned."""
    targets = torch.arange(nodes).repeat_interleave(degree)
    steps = torch.randint(-9, 10, targets.shape, generator=torch.Generator().manual_seed(0))
    return torch.stack([(targets + steps) % nodes, targets])


def in_cube(x):
    """Evenly spread coordinates from -1 to 1, for normally distributed values."""
    return (x.detach() * 40).sin().asin() * (2 / math.pi)


def lattice(*sizes):
    return torch.stack(torch.meshgrid(*(torch.linspace(-1, 1, size) for size in sizes), indexing="ij"), -1)


SMALL = {"in_channels": 3, "out_channels": 2}


# PhysicsNeMo


@model("FNO", "physicsnemo", scale=10, float32=True)
def _(scale):
    options = {"latent_channels": 6, "num_fno_layers": 2, "num_fno_modes": 4, "padding": 3}
    return made("physicsnemo.models.fno.FNO", **SMALL, **options), [image(scale)]


@model("FNO in 3-D", "physicsnemo", scale=5, float32=True)
def _(scale):
    options = {"dimension": 3, "latent_channels": 4, "num_fno_layers": 1, "num_fno_modes": 3, "padding": 2}
    field = Input((1, 3, 13 * scale, 10 * scale, 8 * scale), (2, 4))
    return made("physicsnemo.models.fno.FNO", **SMALL, **options), [field]


@model("AFNO", "physicsnemo", scale=12, float32=True)
def _(scale):
    options = {"inp_shape": [32 * scale, 24 * scale], "patch_size": [2, 2], "embed_dim": 8, "depth": 2, "num_blocks": 2}
    return made("physicsnemo.models.afno.AFNO", **SMALL, **options), [image(scale)]


@model("DiT", "physicsnemo", scale=10, float32=True)
def _(scale):
    options = {"input_size": (32 * scale, 24 * scale), "patch_size": (4, 4), "hidden_size": 16, "depth": 2}
    return made("physicsnemo.models.dit.DiT", **SMALL, **options, num_heads=2), [image(scale), Input((2,))]


@model("UNet", "physicsnemo", scale=5)
def _(scale):
    net = made("physicsnemo.models.unet.UNet", **SMALL, model_depth=2, feature_map_channels=[4, 4, 8, 8])
    return net, [Input((1, 3, 20 * scale, 12 * scale, 8 * scale), (2, 3))]


@model("SongUNet", "physicsnemo", scale=3, float32=True)
def _(scale):
    options = {"img_resolution": 32 * scale, "model_channels": 16, "channel_mult": [1, 2], "num_blocks": 1}
    net = made("physicsnemo.models.diffusion_unets.SongUNet", **SMALL, **options, dropout=0)
    return net, [image(scale, columns=32), Input((2,))]


@model("Pangu", "physicsnemo", scale=4)
def _(scale):
    options = {"patch_size": (2, 4, 4), "embed_dim": 8, "num_heads": (1, 2, 2, 1), "window_size": (2, 2, 4)}
    net = made("physicsnemo.models.pangu.Pangu", img_size=(32 * scale + 1, 32 * scale), **options)
    return net.eval(), [Input((1, 72, 32 * scale + 1, 32 * scale), (2, 3))]  # training would drop paths at random


@model("Transolver", "physicsnemo", scale=20)
def _(scale):
    options = {"functional_dim": 2, "out_dim": 1, "embedding_dim": 3, "n_layers": 2, "n_hidden": 16, "use_te": False}
    inputs = [Input((2, 51 * scale**2, width), (1, 0)) for width in (2, 3)]
    return made("physicsnemo.models.transolver.Transolver", **options), inputs


@model("GeoTransolver", "physicsnemo", scale=15, float32=True)
def _(scale):
    options = {"functional_dim": 3, "out_dim": 2, "geometry_dim": 3, "global_dim": 2, "n_layers": 2, "n_hidden": 16}
    local = {"include_local_features": True, "radii": [0.4, 0.9], "neighbors_in_radius": [2, 4], "n_hidden_local": 4}
    net = made("physicsnemo.models.geotransolver.GeoTransolver", **options, **local, n_head=2, slice_num=8)
    points, geometry = (Input((2, count * scale**2, 3), (1, 0)) for count in (51, 37))
    return net, [points, points, Input((2, 1, 2)), geometry]


@model("DoMINO", "physicsnemo", scale=4, float32=True)
def _(scale):
    from physicsnemo.models.domino.config import DEFAULT_MODEL_PARAMS

    config = copy.deepcopy(DEFAULT_MODEL_PARAMS)
    sizes = [8 * scale, 8 * scale, 8 * scale]
    # With more neighbours in the volume it would draw them, and a split tensor's random numbers are not a plain one's.
    config.update(interp_res=sizes, num_neighbors_surface=3, num_neighbors_volume=1)
    radii = {"volume_radii": [0.6], "volume_neighbors_in_radius": [4]}
    radii |= {"surface_radii": [0.5], "surface_neighbors_in_radius": [3]}
    config.geometry_rep.geo_conv.update(radii, base_neurons=4)
    config.geometry_rep.geo_processor.base_filters = 2
    config.geometry_local.update(radii, base_layer=8)
    config.nn_basis_functions.base_layer = config.aggregation_model.base_layer = (
        config.position_encoder.base_neurons
    ) = 8

    def call(net, geometry, volume, surface, around, distances):
        grid = cut_like(distances, lattice(*sizes)[None], 1)
        return net(
            {
                **{"geometry_coordinates": geometry, "grid": grid, "surf_grid": grid},
                **{"sdf_grid": distances, "sdf_surf_grid": distances * 2, "sdf_nodes": volume[..., :1]},
                **{"global_params_values": torch.ones(1, 2, 1), "global_params_reference": torch.ones(1, 2, 1)},
                **{"volume_mesh_centers": in_cube(volume), "surface_mesh_centers": in_cube(surface)},
                **{"pos_volume_closest": volume, "pos_volume_center_of_mass": volume.cos()},
                **{"pos_surface_center_of_mass": surface, "surface_normals": surface.sin()},
                **{"surface_mesh_neighbors": around, "surface_neighbors_normals": around.sin()},
                **{"surface_areas": surface[..., 0].exp(), "surface_neighbors_areas": around[..., 0].exp()},
            }
        )

    clouds = [Input((1, count * scale**3, *rest, 3), (1,)) for count, *rest in ([37], [51], [43], [43, 2])]
    net = made("physicsnemo.models.domino.DoMINO", 3, 2, 1, model_parameters=config)
    return Called(net, call), [*clouds, Input((1, *sizes), (1, 2))]


def import_mesh_graph_net():
    """It refuses to run without torch_scatter, which has no wheel. PyG has the one function that it calls, too."""
    if importlib.util.find_spec("torch_scatter"):
        return
    scatter = importlib.import_module("torch_geometric.utils").scatter
    versions = importlib.import_module("physicsnemo.core.version_check")
    usual, sys.modules["torch_scatter"] = versions.check_version_spec, types.SimpleNamespace(scatter=scatter)
    with mock.patch.object(
        versions, "check_version_spec", lambda n, *a, **k: n == "torch_scatter" or usual(n, *a, **k)
    ):
        importlib.import_module("physicsnemo.models.meshgraphnet")
    del sys.modules["torch_scatter"]


@model("MeshGraphNet", "physicsnemo", "torch_geometric", scale=20)
def _(scale):
    import_mesh_graph_net()
    nodes, widths = 41 * scale**2, ("processor", "node_encoder", "edge_encoder", "node_decoder")
    options, edges = {f"hidden_dim_{part}": 8 for part in widths}, local_edges(nodes, 4)

    def call(net, x, features):
        return net(x, features, made("torch_geometric.data.Data", edge_index=cut_like(x, edges, 1), num_nodes=nodes))

    net = made("physicsnemo.models.meshgraphnet.MeshGraphNet", 3, 2, 2, processor_size=2, **options)
    return Called(net, call), [Input((nodes, 3), (0,)), Input((4 * nodes, 2), (0,))]


# Other packages


@model("FNO", "neuralop", scale=10, float32=True)
def _(scale):
    options = {"n_modes": (6, 6), "hidden_channels": 6, "n_layers": 2, "domain_padding": 0.1}
    return made("neuralop.models.FNO", **SMALL, **options), [image(scale)]


@model("GINO", "neuralop", scale=8, float32=True)
def _(scale):
    graph = {"gno_coord_dim": 2, "in_gno_radius": 0.5 / scale, "out_gno_radius": 0.5 / scale, "gno_embed_channels": 2}
    graph |= {"in_gno_channel_mlp_hidden_layers": [32], "out_gno_channel_mlp_hidden_layers": [32]}
    fourier = {"fno_n_modes": (4, 4), "fno_hidden_channels": 6, "fno_n_layers": 1}
    net = made("neuralop.models.GINO", **SMALL, **graph, **fourier, gno_use_open3d=False)
    latent = lattice(6 * scale, 5 * scale)[None]

    def call(net, points, queries, x):
        return net(in_cube(points), cut_like(x, latent, 1), in_cube(queries), x)

    points, queries = (Input((1, count * scale**2, 2), (1,)) for count in (51, 37))
    return Called(net, call), [points, queries, Input((2, 51 * scale**2, 3), (1, 0))]


@model("Aurora", "aurora", scale=6, float32=True)
def _(scale):
    rows, columns = 32 * scale + 1, 32 * scale
    depths = {
        "encoder_depths": (2, 2),
        "encoder_num_heads": (2, 4),
        "decoder_depths": (2, 2),
        "decoder_num_heads": (4, 2),
    }
    variables = {"surf_vars": ("2t",), "static_vars": ("lsm",), "atmos_vars": ("t",)}
    net = made("aurora.Aurora", **depths, **variables, window_size=(2, 2, 4), embed_dim=32, num_heads=2, use_lora=False)
    place = torch.linspace(90, -90, rows), torch.linspace(0, 360, columns + 1)[:-1]
    metadata = made("aurora.Metadata", *place, (datetime.datetime(2020, 6, 1),), (250, 850))

    def call(net, surface, static, air):
        found = net(made("aurora.Batch", {"2t": surface * 20 + 280}, {"lsm": static}, {"t": air * 10 + 250}, metadata))
        return (found.surf_vars["2t"] - 280) / 20, (found.atmos_vars["t"] - 250) / 10

    shapes = (1, 2, rows, columns), (rows, columns), (1, 2, 2, rows, columns)
    return Called(net, call), [Input(shape, (len(shape) - 2, len(shape) - 1)) for shape in shapes]


@model("UNet2DModel", "diffusers", scale=4, float32=True)
def _(scale):
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    options = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    net = made("diffusers.UNet2DModel", **SMALL, **blocks, **options)
    return Called(net, lambda net, x: net(x, torch.tensor([3, 500])).sample), [image(scale)]


@model("UNet with DiceCELoss", "monai", scale=5, float32=True)
def _(scale):
    net = made("monai.networks.nets.UNet", 3, 1, 3, channels=(4, 8), strides=(2,), num_res_units=1)
    loss = made("monai.losses.DiceCELoss", to_onehot_y=True, softmax=True)
    volume = Input((2, 1, 20 * scale, 12 * scale, 8 * scale), (2, 3))
    return Called(net, lambda net, x: loss(net(x), (x > -0.5).long() + (x > 0.5))), [volume]


@model("GCNConv and GATConv", "torch_geometric", scale=25)
def _(scale):
    nodes = 41 * scale**2
    edges, layers = local_edges(nodes, 4), importlib.import_module("torch_geometric.nn")

    def call(net, x):
        index = cut_like(x, edges, 1)
        return net[1](net[0](x, index).tanh(), index)

    return Called(nn.ModuleList([layers.GCNConv(3, 8), layers.GATConv(8, 8, heads=2)]), call), [Input((nodes, 3), (0,))]


@model("odeint and odeint_adjoint", "torchdiffeq", scale=6)
def _(scale):
    solvers = importlib.import_module("torchdiffeq")

    def call(net, x):
        times = torch.tensor([0, 0.1, 0.2], dtype=x.dtype)
        x = solvers.odeint(net, x, times, rtol=1e-2, atol=1e-2)[-1]
        return solvers.odeint_adjoint(net, x, times, method="midpoint")

    net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 3, 1))
    return Called(Called(net, lambda net, t, x: net(x) * t.cos()), call), [image(scale)]


@model("ResNet", "timm", scale=6)
def _(scale):
    return made("timm.create_model", "resnet10t", num_classes=5), [image(scale, rows=96, columns=80)]


@model("ViT", "timm", scale=10)
def _(scale):
    options = {"patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 5}
    return made("timm.models.VisionTransformer", img_size=(32 * scale, 24 * scale), **options), [image(scale)]
