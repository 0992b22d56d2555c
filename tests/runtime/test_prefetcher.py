import os
from queue import Queue

from nntcli import system
from nntcli.runtime.prefetcher import prefetcher, request


def test_requests_are_followed_only_once_the_disk_is_read(monkeypatch):
    counts, looks, advice = iter([5, 5, 6]), Queue(), Queue()

    def blocks_read():
        looks.put(None)
        return next(counts, 6)

    monkeypatch.setattr(system, "blocks_read", blocks_read)
    monkeypatch.setattr(os, "posix_fadvise", lambda *given: advice.put(given[:3]))
    with prefetcher() as pipe:
        looks.get(timeout=60)
        for start in (100, 200, 300):
            request(pipe, 7, [start], 10)
            looks.get(timeout=60)
        assert [advice.get(timeout=60) for _ in range(2)] == [(7, 200, 10), (7, 300, 10)]
