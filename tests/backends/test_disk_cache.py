import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fedra as fd
from fedra.backends import XLA, LiteRT, compiling
from fedra.backends.disk_cache import DiskCache
from tests.backends import models
from tests.backends.models import COMPILERS, at_clients, run
from tests.support.workers import run_python


@pytest.fixture
def compiles(caplog):
    caplog.set_level(logging.INFO, "fedra.backends")
    return lambda: sum(" compiled " in message for message in caplog.messages)


def test_a_second_process_compiles_nothing(tmp_path):
    specs = [f"{name}:cache_dir={tmp_path / 'cache'}" for name in [*COMPILERS, "xla:fuse=false"]]
    fixed = fd.tf_computation(lambda x: models.mlp(x), "float32[6,12]")
    fd.save(at_clients(fixed), tmp_path / "mlp.fedra")
    for spec in specs:
        run(spec, at_clients(fixed), [models.ROWS] * 4)
    np.save(tmp_path / "rows.npy", models.ROWS)
    code = """
        import asyncio, sys
        import fedra as fd, iree.compiler, numpy as np, tensorflow as tf
        from fedra.backends import stablehlo
        from fedra.backends.xla import engine
        del iree.compiler.compile_str, engine.compiled, stablehlo.lower_leaf
        tf.lite.TFLiteConverter.convert = None
        for spec in sys.argv[1:]:
            call = fd.local(backends=spec).run(fd.load("mlp.fedra"), [np.load("rows.npy")] * 4)
            result = asyncio.run(call)
            print(result.report.stages[0].path, result.value[3][5, 2])
    """
    lines = [
        line.split() for line in run_python(code, *specs, cwd=tmp_path, is_forked=True).splitlines()
    ]
    assert [path for path, _ in lines] == ["fused", "general", "general", "general"]
    models.assert_close([float(v) for _, v in lines], models.mlp_in_numpy(models.ROWS)[5, 2])


@pytest.mark.parametrize("backend", COMPILERS)
def test_models_that_differ_only_in_their_weights_have_their_own_entries(backend, tmp_path):
    for weight in (2, 3):
        matrix = weight * np.eye(2, dtype=np.float32)
        scale = fd.tf_computation(lambda x: x @ matrix, "float32[1,2]")  # noqa: B023
        value, _ = run(f"{backend}:cache_dir={tmp_path}", scale, [[1, 2]])
        assert value.tolist() == [[weight, 2 * weight]]


def test_the_key_has_shapes_options_versions_and_the_cpu(tmp_path, compiles, monkeypatch):
    def compiles_for(rows=models.ROWS, **options):
        before = compiles()
        run(XLA(cache_dir=tmp_path, **options), models.mlp, rows)
        return compiles() - before

    assert [compiles_for(), compiles_for(), compiles_for(fuse=False)] == [1, 0, 0]
    assert [compiles_for(models.ROWS[:2]), compiles_for(fast_math=True)] == [1, 1]
    monkeypatch.setattr(compiling, "processor", lambda: "another CPU")
    assert [compiles_for(), compiles_for()] == [1, 0]
    monkeypatch.setattr(compiling, "_version", lambda *_: "99")
    assert compiles_for() == 1


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-1], lambda b: b[:200] + bytes([b[200] ^ 1]) + b[201:]],
    ids=["emptied", "cut short", "one bit"],
)
def test_a_damaged_entry_is_compiled_again_and_replaced(damage, tmp_path, compiles):
    run(LiteRT(cache_dir=tmp_path), models.mlp, models.ROWS)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        value, _ = run(LiteRT(cache_dir=tmp_path), models.mlp, models.ROWS)
        models.assert_close(value, models.mlp_in_numpy(models.ROWS))
    assert compiles() == 2


def test_an_entry_under_another_key_is_not_believed(tmp_path):
    DiskCache(tmp_path).write("a", b"content")
    (tmp_path / "a").rename(tmp_path / "b")
    assert DiskCache(tmp_path).read("b") is None


def test_readers_see_whole_entries_while_others_write(tmp_path):
    contents = [bytes([number]) * 2**18 for number in range(4)]

    def write_and_read(content):
        cache = DiskCache(tmp_path)
        return {cache.write("key", content) or cache.read("key") for _ in range(25)}

    with ThreadPoolExecutor(4) as pool:
        assert set().union(*pool.map(write_and_read, contents)) <= set(contents)
    assert [path.name for path in tmp_path.iterdir()] == ["key"]


def test_a_folder_that_takes_nothing_costs_only_a_warning(tmp_path, caplog):
    backend = LiteRT(cache_dir=tmp_path / "cache")
    (tmp_path / "cache").rmdir()
    (tmp_path / "cache").touch()
    models.assert_close(run(backend, models.mlp, models.ROWS)[0], models.mlp_in_numpy(models.ROWS))
    assert "Cannot write to the cache" in caplog.text
