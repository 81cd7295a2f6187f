"""Point clouds: their order along a curve, and neighbours between two of them."""

from .neighbours import knn, radius_search
from .partitioning import Partition, partition

__all__ = ["Partition", "knn", "partition", "radius_search"]
