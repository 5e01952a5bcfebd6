"""Each way of getting lmsmith tunes an adapter on a Parquet file, and generates with it, outside the checkout."""

import os
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from referees import CORIOLANUS, PROGRAM, run

SCRIPT = """
import importlib.util, lmsmith
assert not importlib.util.find_spec("torch")
lmsmith.train(init="base", data=["pairs.parquet"], out="again", lora=8, steps=60, lr=1e-2)
model = lmsmith.LanguageModel("again")
assert model.logits([1, 2]).shape == (2, 256)
print(model.generate("7?", max_tokens=3, temperature=0))
"""


def assert_program_works(program, folder):
    pq.write_table(
        pa.Table.from_pylist([{"prompt": f"{i}?", "completion": "the"} for i in range(40)]), folder / "pairs.parquet"
    )

    def lmsmith(*words):
        return run(program, *words, cwd=folder, env={"HOME": str(folder)}).stdout.decode()

    lmsmith("train", "--data", CORIOLANUS, "--out", "base", "--layers", 1, "--width", 64, "--seq", 16, "--steps", 60)
    lmsmith(
        "train", "--init", "base", "--data", "pairs.parquet", "--out", "run", "--lora", 8, "--steps", 60, "--lr", 1e-2
    )
    assert "the" in lmsmith("generate", "run", "--prompt", "7?", "--max-tokens", 3, "--temperature", 0)


def assert_pip_installs(source, folder, settings):
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", source, env=settings, timeout=3000)
    assert_program_works(folder / "venv/bin/lmsmith", folder)
    assert run(folder / "venv/bin/python", "-c", SCRIPT, cwd=folder).stdout == b"the\n"


def test_the_wheel(wheel, tmp_path):
    assert_pip_installs(wheel, tmp_path, os.environ)
    (program,) = tmp_path.glob("venv/lib/python3.*/site-packages/lmsmith/bin/lmsmith")
    libraries = [line.split() for line in run("ldd", program).stdout.decode().splitlines() if " => " in line]
    outside = {name.split(".")[0] for name, _, path, _ in libraries if not path.startswith(str(tmp_path))}
    assert outside <= {"libc", "libm", "libz", "libgcc_s", "libstdc++"}
    assert list(program.parents[1].glob("share/doc/lmsmith/licences/libarchive*/copyright"))
    for module in program.parents[1].glob("lib/lmsmith/lmsmith-cuda.so"):
        assert b"/usr/local/cuda/lib64" in run("readelf", "--dynamic", module).stdout


def test_a_git_url(build_settings, tmp_path):
    assert_pip_installs(f"git+{Path(__file__).parents[3].as_uri()}", tmp_path, build_settings)


@pytest.mark.parametrize("generator", ["TGZ", "DEB"])
def test_a_package(generator, tmp_path):
    quickly = ("-D", "CPACK_DEBIAN_COMPRESSION_TYPE=gzip")
    run("cpack", "--config", PROGRAM.with_name("CPackConfig.cmake"), "-G", generator, *quickly, "-B", tmp_path)
    (package,) = tmp_path.glob("lmsmith*")
    (tmp_path / "root").mkdir()
    run(
        *(("dpkg-deb", "-x", package, "root") if generator == "DEB" else ("tar", "-xf", package, "-C", "root")),
        cwd=tmp_path,
    )
    (program,) = tmp_path.glob("root/*/bin/lmsmith")
    assert_program_works(program, tmp_path)
