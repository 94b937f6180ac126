"""hfquant's k-means beside faiss's, each in its own process, since faiss brings its own OpenMP."""

import subprocess
import sys
import time

import numpy as np

CENTROIDS, ITERATIONS, POINTS_PER_CENTROID = 256, 10, 128


def run(name: str, width: int) -> None:
    points = np.random.default_rng(0).standard_normal((589_824 // width, width), dtype=np.float32)  # a 384 x 1536 layer
    if name == "faiss":
        import faiss

        start = time.perf_counter()
        clusters = faiss.Kmeans(width, CENTROIDS, niter=ITERATIONS, max_points_per_centroid=POINTS_PER_CENTROID)
        clusters.train(points)
        rounded = clusters.centroids[clusters.assign(points)[1]]
    else:
        import torch

        from hfquant.methods.kmeans import kmeans, nearest

        start = time.perf_counter()
        centroids = kmeans(torch.from_numpy(points), CENTROIDS, ITERATIONS, 0)
        rounded = centroids[nearest(torch.from_numpy(points), centroids)].numpy()
    print(f"| {name} | {width} | {time.perf_counter() - start:.2f} s | {np.square(rounded - points).mean():.4f} |")


if __name__ == "__main__" and sys.argv[1:]:
    run(sys.argv[1], int(sys.argv[2]))
elif __name__ == "__main__":
    print("| | Block | Train and assign | Squared error |\n|---|--:|--:|--:|", flush=True)
    for block in ("2", "4"):
        for library in ("hfquant", "faiss"):
            subprocess.run([sys.executable, __file__, library, block], check=True)
