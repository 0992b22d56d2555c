import os

import numpy as np
import pytest

from nntcli import system
from nntcli.engine import Engine
from nntcli.errors import InputError
from nntcli.kernels.cache import KernelCache, chosen_target
from nntcli.memory.pool import allocate_each
from nntcli.ops.formula import value
from nntcli.ops.map import assign
from nntcli.ops.tensor import Role, new_tensor


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NNTCLI_CACHE_DIR", str(tmp_path / "cache"))
    return KernelCache(chosen_target()).folder


def load_one():
    messages = []
    return KernelCache(chosen_target(), messages.append).get(["shuffle"])["shuffle"], messages


def test_a_kernel_is_built_once_and_again_when_damaged(empty_cache):
    code, messages = load_one()
    assert "Compiling 1 kernel for this CPU" in messages[0]
    assert load_one() == (code, [])
    (path,) = empty_cache.iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert load_one() == (code, messages)


def test_building_reports_its_progress(empty_cache):
    shares = []
    KernelCache(chosen_target(), progress=lambda _, share: shares.append(share)).get(
        ["shuffle", "advance"]
    )
    assert (shares[0], shares[-1]) == (0, 1)
    assert shares == sorted(shares)


def test_a_cache_that_others_can_write_is_refused(empty_cache):
    empty_cache.chmod(0o777)
    with pytest.raises(InputError, match="another user can write"):
        load_one()


def test_kernels_are_built_even_without_a_cache(monkeypatch):
    monkeypatch.setenv("NNTCLI_CACHE_DIR", os.devnull)
    code, messages = load_one()
    assert code.code
    assert "cannot be written" in messages[0]


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_every_task_runs_exactly_once_and_in_order(threads):
    total, one = (new_tensor(name, (100_000,), Role.ACTIVATION) for name in "ab")
    memory = allocate_each([total.tensor, one.tensor])
    memory.array(one)[:] = 1
    with Engine(threads) as engine:
        program = engine.load_ops([assign(total, value(total) + one)] * 100, memory)
        for _ in range(50):
            program.run()
    assert set(memory.array(total)) == {5000}


def test_denormals_are_zero_in_kernels_but_not_in_python(engine):
    out, tiny = (new_tensor(name, (200_000,), Role.ACTIVATION) for name in "ab")
    memory = allocate_each([out.tensor, tiny.tensor])
    memory.array(tiny)[:] = 1e-40
    engine.load_ops([assign(out, value(tiny) + tiny)], memory).run()
    assert not memory.array(out).any()
    assert np.float32(1e-40) * np.float32(2) > 0


@pytest.mark.parametrize(
    ("files", "is_limited"),
    [
        ({}, False),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu.max": "50000 100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, True),
    ],
)
def test_threads_respect_a_containers_quota(tmp_path, files, is_limited):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert system.usable_cpus(tmp_path) == (1 if is_limited else len(os.sched_getaffinity(0)))
