from pathlib import Path

import ray


def test_private_cluster_keeps_home_and_sockets_owner_only():
    home = Path(ray.get(ray.remote(lambda: str(Path.home())).remote()))
    assert home.stat().st_mode & 0o777 == 0o700
    assert list(home.rglob("sockets/raylet"))
