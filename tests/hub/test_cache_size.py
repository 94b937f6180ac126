"""The Action's downloads stay within a runner's disk and GitHub's cache."""

from hfquant.hub import public_cache


def test_the_largest_repos_go_first_unless_they_are_spared(tmp_path, monkeypatch):
    for name, size in {"small": 10, "middle": 300, "large": 500, "needed": 600}.items():
        (snapshot := tmp_path / f"models--them--{name}" / "snapshots" / f"{size:040}").mkdir(parents=True)
        (snapshot / "model.safetensors").write_bytes(bytes(size))
    monkeypatch.setattr(public_cache, "CACHE_BYTES", 1000)
    public_cache.trim(tmp_path, spared={"them/needed"})
    assert public_cache.cached_repos(tmp_path) == {"them/small", "them/middle", "them/needed"}
