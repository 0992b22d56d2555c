import ctypes
from queue import Queue

from nntcli import system
from nntcli.engine import Engine
from nntcli.memory.pool import Memory
from nntcli.runtime.prefetcher import request

WORD = ctypes.c_int64
RU_INBLOCK = 11


def test_requests_are_followed_only_once_the_disk_is_read(monkeypatch):
    counts, looks, advice = iter([5, 5, 6]), Queue(), Queue()

    @ctypes.CFUNCTYPE(None, WORD, ctypes.POINTER(WORD))
    def getrusage(who, usage):
        usage[RU_INBLOCK] = next(counts, 6)
        looks.put(None)

    @ctypes.CFUNCTYPE(None, WORD, WORD, WORD)
    def posix_fadvise(*given):
        advice.put(given)

    def address_of(name, real=system.c_function_address):
        mock = {"getrusage": getrusage, "posix_fadvise": posix_fadvise}.get(name)
        return ctypes.cast(mock, ctypes.c_void_p).value if mock else real(name)

    monkeypatch.setattr(system, "c_function_address", address_of)
    with Engine(1) as engine:
        engine.load_ops([], Memory({}))
        pipe = engine.prefetcher
        looks.get(timeout=60)
        for start in (100, 200, 300):
            request(pipe, 7, [start], 10)
            looks.get(timeout=60)
        assert [advice.get(timeout=60) for _ in range(2)] == [(7, 200, 10), (7, 300, 10)]
