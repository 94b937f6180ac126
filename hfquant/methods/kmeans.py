"""Seeded k-means for many short vectors."""

import torch
from torch import Tensor

POINTS_PER_CENTROID = 128  # more add time and no accuracy
DISTANCES_AT_ONCE = 1 << 18  # few enough to stay in the CPU's cache


def nearest(points: Tensor, centroids: Tensor) -> Tensor:
    """Returns the index of each point's nearest centroid, as the argmin of |c|^2 - 2 p.c."""
    lengths, doubled = centroids.square().sum(1), -2 * centroids.T
    if not points.is_cpu:
        return torch.cat([torch.addmm(lengths, some, doubled).argmin(1) for some in points.split(1 << 16)])
    step = max(1, DISTANCES_AT_ONCE // len(centroids))
    found = torch.empty(len(points), dtype=torch.int64)
    distances = points.new_empty(min(step, len(points)), len(centroids))
    for some, into in zip(points.split(step), found.split(step), strict=True):
        torch.addmm(lengths, some, doubled, out=distances[: len(some)])
        distances[: len(some)].numpy().argmin(1, out=into.numpy())  # NumPy's argmin is vectorised, unlike torch's
    return found


def kmeans(points: Tensor, count: int, iterations: int, seed: int) -> Tensor:
    """Returns [count, width] centroids by Lloyd's algorithm. They are exact for up to `count` distinct points."""
    generator = torch.Generator().manual_seed(seed)
    points = points[torch.randperm(len(points), generator=generator)[: count * POINTS_PER_CENTROID]]
    centroids = _initial_centroids(points[: max(4096, 16 * count)], count, generator)
    for _ in range(iterations):
        assigned = nearest(points, centroids)
        counts = assigned.bincount(minlength=count)
        sums = torch.stack([assigned.bincount(column, minlength=count) for column in points.double().T], 1)
        moved = torch.where(counts[:, None] > 0, sums / counts[:, None], centroids).float()
        if len(empty := (counts == 0).nonzero()[: len(points), 0]):  # reseed at the points with the most error
            moved[empty] = points[(points - moved[assigned]).square().sum(1).topk(len(empty)).indices]
        if torch.equal(moved, centroids):
            break
        centroids = moved
    return centroids


def _initial_centroids(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Picks centroids by k-means++ (Arthur and Vassilvitskii, 2007), drawing several a round for speed."""
    centroids = points[:1]
    distances = (points - centroids).square().sum(1)
    while len(centroids) < count:
        draws = min(count - len(centroids), 1 + len(centroids) // 4, int(distances.count_nonzero()))
        if not draws:
            return torch.cat([centroids, centroids[:1].expand(count - len(centroids), -1)])
        drawn = points[torch.multinomial(distances.double(), draws, generator=generator)]
        distances = torch.minimum(distances, (points - drawn[nearest(points, drawn)]).square().sum(1))
        centroids = torch.cat([centroids, drawn])
    return centroids
