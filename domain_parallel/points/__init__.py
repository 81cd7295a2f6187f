"""Point clouds: their order along a curve, neighbours between two of them, and their distance to a surface."""

from .distance import signed_distance
from .neighbours import knn, radius_search
from .partitioning import Partition, partition

__all__ = ["Partition", "knn", "partition", "radius_search", "signed_distance"]
