"""Models trained here, in Transformers and llama.cpp."""

import filecmp

import llama_cpp
import pytest
import torch
from referees import (
    CORIOLANUS,
    EXACT,
    assert_same_logits_and_gradients,
    export,
    greedy,
    lmsmith,
    transformers_model,
)
from transformers import AutoTokenizer

SEQ = 64
AWKWARD = "In 1606,  12345 men\n\n\tdidn't   go 🙂 日本 ß \n"
MODELS = {
    "default": "",
    "gpt2": "--model gpt2 --lr 5e-3",
    "one-key-head-tied": "--model llama --kv-heads 1 --tied",
    "two-key-heads": "--model llama --kv-heads 2",
    "four-key-heads": "--model llama --kv-heads 4",
    "own-bpe": "--tokenizer bpe.json",
    "own-bpe-padded-gpt2": "--model gpt2 --lr 5e-3 --tokenizer bpe.json --vocab 320",
}


@pytest.mark.parametrize("name", MODELS)
def test_the_referees_agree(name, tmp_path):
    lmsmith("train-tokenizer", CORIOLANUS, "--vocab", 300, "--out", tmp_path / "bpe.json")
    flags = f"--val-fraction 0 --layers 2 --width 64 --heads 4 --seq {SEQ} --batch 4 --steps 60 {MODELS[name]}"
    lmsmith("train", "--data", CORIOLANUS, "--out", "run", *flags.split(), cwd=tmp_path)
    run = tmp_path / "run"
    folder, gguf = export(run, "hf", tmp_path / "hf"), export(run, "gguf", tmp_path / "model.gguf")
    theirs, tokenizer = transformers_model(folder), AutoTokenizer.from_pretrained(folder)

    ours = lmsmith("tokenize", "--tokenizer", run, "--json", input=AWKWARD.encode())["ids"]
    assert tokenizer.encode(AWKWARD) == ours
    assert tokenizer.decode(ours) == AWKWARD

    text = CORIOLANUS.read_text()[: SEQ - 1]
    (tmp_path / "text.txt").write_text(text)
    ids = ([] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]) + tokenizer.encode(text)
    loss = theirs(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    assert lmsmith("eval", run, "--data", tmp_path / "text.txt", *EXACT, "--json")["loss"] == pytest.approx(
        loss, abs=1e-4
    )
    assert_same_logits_and_gradients(run, theirs, ids, tmp_path / "dump")

    continuation = greedy(run, "First Citizen:", 30)
    assert len(continuation["ids"]) == 30
    with llama_cpp.serving(gguf) as server:
        assert server.ids(AWKWARD) == ours
        assert server.greedy("First Citizen:", 30).items() <= continuation.items()

    again = export(folder, "hf", tmp_path / "again")
    names = sorted(file.name for file in folder.iterdir() if file.is_file())
    assert filecmp.cmpfiles(folder, again, names, shallow=False)[0] == names
    assert filecmp.cmp(export(folder, "gguf", tmp_path / "again.gguf"), gguf, shallow=False)
