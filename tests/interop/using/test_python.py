"""The Python package, from its wheel, against the program and Transformers."""

import contextlib
import importlib
import json
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import datasets
import nbclient
import nbformat
import numpy as np
import pytest
import torch
from referees import CORIOLANUS, greedy, run, transformers_model
from referees import lmsmith as program
from test_families import PROMPT, random_model

SMALL = {"layers": 1, "width": 64, "seq": 32, "batch": 4, "threads": 1, "precision": "fp32", "sample_every": 0}
PAIRS = [{"prompt": f"{i} + {i} =", "completion": f" {2 * i}"} for i in range(40)]
TEXTS = [line for line in CORIOLANUS.read_text().split("\n\n") if line]
# Only a thread of Python's fills the pipe, and only once it is being read, so a call that kept the GIL would never end.
FROM_A_THREAD = """
import lmsmith, pathlib, sys, threading
threading.Thread(target=lambda: pathlib.Path("pipe.txt").write_text(open(sys.argv[1]).read())).start()
assert lmsmith.train("pipe.txt", out="run", steps=1).finished
"""


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, wheel)
    return folder


@pytest.fixture
def lmsmith(site, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("LMSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("lmsmith")


def losses_of(out):
    return [json.loads(line)["loss"] for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def commands_losses(data, out, **flags):
    words = [word for name, value in (SMALL | flags).items() for word in ("--" + name.replace("_", "-"), value)]
    program("train", "--data", data, "--out", out, *words)
    return losses_of(out)


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_train_gives_the_commands_losses(lmsmith):
    seen = []
    result = lmsmith.train(
        data=[CORIOLANUS], out=Path("ours"), steps=np.int64(8), lr=1e-3, on_step=seen.append, **SMALL
    )
    expected = commands_losses(CORIOLANUS, "theirs", steps=8, lr=1e-3)
    assert losses_of("ours") == expected
    assert [metrics.loss for metrics in seen] == pytest.approx(expected, rel=1e-7)
    assert (result.finished, result.step, result.val_loss) == (True, 8, seen[-1].val_loss)
    assert result.checkpoint.is_dir() and "val_loss=" in repr(seen[-1]) and "val_loss" not in repr(seen[0])


def test_every_flag_is_a_keyword(lmsmith):
    flags = {
        flag.replace("-", "_") for flag in re.findall(r"^  --([a-z0-9-]+)", program("train", "--help"), re.MULTILINE)
    }
    keywords = {*importlib.import_module("lmsmith._flags").TrainFlags.__annotations__, *lmsmith.train.__annotations__}
    assert len(flags) > 60 and flags - keywords == {"json"}

    Path("settings.toml").write_text("steps = 3\nlr = 1e-3\n")
    assert lmsmith.train(CORIOLANUS, config="settings.toml", steps=5, dry_run=True, **SMALL).steps == 5
    assert lmsmith.train(CORIOLANUS, config="settings.toml", out="one", **SMALL).step == 3
    assert lmsmith.train(CORIOLANUS, config="settings.toml", out="two", gpus=2, device="cpu", **SMALL).finished
    assert losses_of("two") == pytest.approx(losses_of("one"), abs=1e-4)


@pytest.mark.parametrize("records", [PAIRS, [{"text": text} for text in TEXTS]], ids=["examples", "texts"])
def test_data_in_memory_trains_as_its_file_does(lmsmith, records):
    expected = commands_losses(write_records("file.jsonl", records), "file", steps=4)
    dataset = datasets.Dataset.from_list(records)
    forms = [
        records,
        iter(records),
        dataset,
        dataset.to_pandas(),
        [dataset],
        *([TEXTS] if "text" in records[0] else []),
    ]
    for number, data in enumerate(forms):
        lmsmith.train(data, out=f"run{number}", steps=4, **SMALL)
        assert losses_of(f"run{number}") == expected, number
    assert [file.stat().st_mode & 0o077 for file in Path("cache").glob("records/*/*")] == [0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": ["notse.txt"]}, "notse.txt"),
        ({"data": [str(CORIOLANUS), "my notse"]}, "my notse"),
        ({"data": ["one text", "another", str(CORIOLANUS)]}, "looks like texts"),
        ({"data": datasets.DatasetDict(train=datasets.Dataset.from_list(PAIRS))}, "one of its splits"),
        ({"data": [{"text": "a"}, {"text": b"b"}]}, "item 1 .* bytes"),
        ({"data": []}, "empty"),
        ({"data": TEXTS, "step": 3}, "step is not a flag; try steps"),
        ({"data": TEXTS, "steps": "many"}, "steps takes a whole number"),
        ({"data": TEXTS, "steps": True}, "steps takes a whole number"),
        ({"data": TEXTS, "dropout": 2}, "dropout is 2"),
        ({"data": "absent.txt", "gpus": 2, "device": "cpu"}, "absent.txt"),
    ],
)
def test_bad_input_is_refused_by_cause(lmsmith, settings, message):
    with pytest.raises(lmsmith.InputError, match=message) as raised:
        lmsmith.train(out="run", **settings)
    assert isinstance(raised.value, lmsmith.Error) and not Path("run/checkpoints").exists()


def test_ctrl_c_and_a_hook_save_a_run_that_resumes_to_the_same_bits(lmsmith):
    def train(out, on_step=None):
        return lmsmith.train(TEXTS, out=out, steps=3000, on_step=on_step, **SMALL | {"seq": 8})

    def interrupt_soon(metrics):
        if metrics.step == 5:
            threading.Timer(0.001, os.kill, (os.getpid(), signal.SIGINT)).start()

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
    assert train("parts", lambda metrics: metrics.step < 2).step == 2
    with pytest.raises(ZeroDivisionError):
        train("parts", lambda metrics: 1 / (4 - metrics.step))
    with pytest.raises(KeyboardInterrupt):
        train("parts", interrupt_soon)
    done = len(losses_of("parts"))
    assert 5 <= done < 3000
    resumed = []
    train("parts", lambda metrics: resumed.append(metrics.step) or metrics.step < done + 5)
    train("whole", lambda metrics: metrics.step < done + 5)
    assert resumed[0] == done + 1 and losses_of("parts") == losses_of("whole")


def test_ctrl_c_gives_up_data_that_is_still_coming(lmsmith):
    def feed():
        with contextlib.suppress(BrokenPipeError), open("slow.txt", "w") as pipe:
            for count in range(2000):
                pipe.write("one more line\n" * 5000)
                time.sleep(0.01)
                if count == 10:
                    os.kill(os.getpid(), signal.SIGINT)
            ended.set()

    ended = threading.Event()
    os.mkfifo("slow.txt")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=feed, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        lmsmith.train("slow.txt", out="run", steps=1, **SMALL)
    assert not ended.is_set() and not Path("run").exists()


def test_other_threads_run_while_it_reads_its_data(lmsmith):
    os.mkfifo("pipe.txt")
    run(sys.executable, "-c", FROM_A_THREAD, CORIOLANUS, timeout=120)


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "pythia"])
def test_logits_and_hidden_states_are_transformers(lmsmith, name):
    theirs, ids = random_model(name, Path("theirs")), list(PROMPT.encode())
    ours = lmsmith.LanguageModel("theirs", device="cpu", precision="fp32")
    for count in (100, 1, 33):
        with torch.no_grad():
            expected = theirs(torch.tensor([ids[:count]]), output_hidden_states=True)
        np.testing.assert_allclose(ours.logits(ids[:count]), expected.logits[0], atol=1e-3, equal_nan=False)
    np.testing.assert_allclose(ours.hidden_states(np.array(ids[:33])), expected.hidden_states[-1][0], atol=1e-3)
    for bad in ([], [256], [-1], [0] * 257, "text", [[1]]):
        with pytest.raises(lmsmith.InputError):
            ours.logits(bad)


def test_a_model_does_what_the_commands_do(lmsmith):
    chats = [[{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": "yes"}] for pair in PAIRS]
    lmsmith.train(chats, out="run", model="llama", steps=80, lr=1e-2, **SMALL | {"seq": 64})
    model = lmsmith.LanguageModel("run", precision="fp32")
    pieces = []
    text = model.generate("user", max_tokens=9, temperature=0, on_text=pieces.append)
    assert text == "".join(pieces) == greedy("run", "user", 9)["text"]
    assert model.chat(chats[3][:1], temperature=0) == model.chat("3 + 3 =", temperature=0) == "yes"
    assert model.chat("3 + 3 =", temperature=0, stop="s") == "ye"
    assert model.detokenize(model.tokenize("naïve")) == "naïve"
    expected = program("eval", "run", "--data", write_records("pairs.jsonl", PAIRS), "--precision", "fp32", "--json")
    assert model.evaluate(PAIRS).loss == model.evaluate(["pairs.jsonl"]).loss == pytest.approx(expected["loss"])
    with pytest.raises(lmsmith.InputError, match="still generating"):
        model.generate("user", on_text=model.generate)

    model.export("hf", format="hf")
    theirs = transformers_model("hf")(torch.tensor([[1, 2, 3]])).logits[0].detach()
    np.testing.assert_allclose(model.logits([1, 2, 3]), theirs, atol=1e-3)
    Path("mine.gguf").write_text("mine")
    with pytest.raises(lmsmith.InputError, match="force"):
        model.export("mine.gguf")


def test_a_notebook_shows_progress(lmsmith):
    code = f"import lmsmith, time\nlmsmith.train({str(CORIOLANUS)!r}, out='run', steps=3, **{SMALL}, "
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code + "on_step=lambda m: time.sleep(0.15))")])
    nbclient.execute(notebook)
    shown = "".join(output.get("text", "") for output in notebook.cells[0].outputs)
    assert re.search("\rtrain █+░* +[0-9]+%  step", shown) and "validation loss" in shown and "\033" not in shown


def test_the_manuals_program_runs_and_mypy_accepts_it_and_the_package(lmsmith):
    page = (Path(__file__).parents[3] / "docs/python.md").read_text()
    manuals = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    Path("right.py").write_text(manuals.replace("steps=1000", "steps=9, seq=32").replace("range(500)", "range(20)"))
    Path("notes.txt").write_text(CORIOLANUS.read_text())
    run(sys.executable, "right.py")
    mypy = (sys.executable, "-m", "mypy", "--strict")
    run(*mypy, "-p", "lmsmith", "-m", "right")
    Path("wrong.py").write_text(
        "import lmsmith\nlmsmith.train(steps='3', stepz=3)\nlmsmith.LanguageModel('m').generate() + 1"
    )
    assert b"Found 3 errors" in run(*mypy, "wrong.py", status=1).stdout
