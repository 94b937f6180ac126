"""`python -m hfquant.hub.public_cache FOLDER` leaves in a Hub cache only what anyone may download.

The Action runs it on its own cache before saving that, since pull requests can read what is saved. It also keeps
that cache small enough for a runner's disk, and for GitHub's limit.
"""

import shutil
import sys
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import HfApi, errors, scan_cache_dir

CACHE_BYTES = 5e9  # GitHub keeps 10 GB for a repository, and an entry stands beside the one that it replaces


def keep_only_public(folder: Path) -> None:
    """Raises if the Hub cannot be asked, or if the folder holds something that is not a repo's download."""
    cache = scan_cache_dir(folder)
    if cache.warnings:
        raise cache.warnings[0]
    closed = [repo for repo in cache.repos if not _is_public(repo.repo_id, repo.repo_type)]
    cache.delete_revisions(*(revision.commit_hash for repo in closed for revision in repo.revisions)).execute()
    if left := [repo.repo_id for repo in closed if repo.repo_path.exists()]:
        raise OSError(f"The download of {left[0]} could not be deleted.")


def trim(folder: Path, spared: Collection[str] = ()) -> None:
    """Deletes the largest repos, other than the `spared` ones, until the cache holds no more than CACHE_BYTES."""
    cache = scan_cache_dir(folder)
    size = cache.size_on_disk
    for repo in sorted(cache.repos, key=lambda repo: -repo.size_on_disk):
        if size > CACHE_BYTES and repo.repo_id not in spared:
            shutil.rmtree(repo.repo_path)
            size -= repo.size_on_disk


def cached_repos(folder: Path) -> set[str]:
    return {repo.repo_id for repo in scan_cache_dir(folder).repos} if folder.is_dir() else set()


def _is_public(repo: str, kind: str) -> bool:
    try:
        return not getattr(HfApi(token=False).repo_info(repo, repo_type=kind), "gated", False)
    except errors.RepositoryNotFoundError:  # which is how a private repo looks without a token
        return False


if __name__ == "__main__":
    keep_only_public(Path(sys.argv[1]))
    trim(Path(sys.argv[1]))
