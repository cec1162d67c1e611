import threading

from bubblenet.cluster.user_code import load_user_code, serialize_user_code
from bubblenet.search import Float, Space, create, list_searchers, register_searcher

REGISTRY = "bubblenet.search.registry._registered_searchers"


def test_user_code_restores_picklable_registered_searchers(monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr(REGISTRY, {})
    register_searcher(
        "small-woa", lambda space, **options: create("woa", space, population=3, **options)
    )
    register_searcher("unpicklable", lambda space, **options: lock)
    user_code = serialize_user_code([])
    monkeypatch.setattr(REGISTRY, {})
    load_user_code(user_code)
    assert create("small-woa", Space(x=Float(0, 1)), budget=9).population == 3
    assert "unpicklable" not in list_searchers()
