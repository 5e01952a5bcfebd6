"""RWKV-7 and RWKV-X against a float64 PyTorch model and llama.cpp."""

from collections import OrderedDict

import llama_cpp
import pytest
import rwkv_model
import torch
from referees import CORIOLANUS, PROGRAM, export, greedy, lmsmith, run
from safetensors.torch import load_file

PROMPT = "First Citizen:"


def train(folder, flags):
    common = "--val-fraction 0 --layers 2 --seq 32 --batch 4 --sample-every 0"
    lmsmith("train", "--data", CORIOLANUS, "--out", folder / "run", *common.split(), *flags.split())
    return folder / "run"


@pytest.mark.parametrize(("family", "length"), [("rwkv7", 70), ("rwkvx", 400)])
def test_logits_and_gradients_match_float64(family, length, tmp_path):
    start = torch.load(export(train(tmp_path, f"--model {family} --width 128 --steps 1"), "rwkv", tmp_path / "a.pth"))
    # Noise leaves no layer at zero. PyTorch saves the result in bf16, with every matrix stored by columns.
    torch.manual_seed(1)
    noisy = OrderedDict((name, (w + 0.1 * torch.randn_like(w)).bfloat16()) for name, w in start.items())
    noisy.update({name: w.T.contiguous().T for name, w in noisy.items() if w.ndim == 2})
    torch.save(noisy, tmp_path / "noisy.pth")

    ids = torch.randint(256, (length + 1,))
    text = " ".join(map(str, ids.tolist())).encode()
    run(PROGRAM.parent / "tests/interop_dump", tmp_path / "noisy.pth", tmp_path, input=text)
    outputs, gradients = load_file(tmp_path / "outputs.safetensors"), torch.load(tmp_path / "gradients.pth")

    weights = {name: w.double().requires_grad_() for name, w in noisy.items()}
    logits = rwkv_model.logits(weights, ids[:-1])
    loss = torch.nn.functional.cross_entropy(logits, ids[1:])
    (loss + 0.5e-4 * logits.amax(-1).square().mean()).backward()
    assert (outputs["logits"] - logits).abs().max() < 1e-4
    assert (outputs["loss"] - loss).abs() < 1e-5
    assert gradients.keys() == weights.keys()
    for name, weight in weights.items():
        if name[:-1].endswith("blocks.0.att.v"):
            continue
        assert (gradients[name] - weight.grad).norm() < 1e-4 * weight.grad.norm(), name


def test_llama_cpp_continues_with_the_same_text(tmp_path):
    model = train(tmp_path, "--model rwkv7 --width 128 --steps 40")
    continuation = greedy(model, PROMPT, 50)
    assert len(set(continuation["ids"])) > 3
    with llama_cpp.serving(export(model, "gguf", tmp_path / "model.gguf")) as server:
        assert server.greedy(PROMPT, 50).items() <= continuation.items()


def test_llama_cpp_unpacks_ternary_weights(tmp_path):
    model = train(tmp_path, "--model rwkv7 --width 256 --ternary --opt sr4w --steps 10")
    gguf, pth = export(model, "gguf", tmp_path / "model.gguf"), export(model, "rwkv", tmp_path / "model.pth")
    assert gguf.stat().st_size < pth.stat().st_size / 3
    wanted = rwkv_model.logits(torch.load(pth), torch.tensor(list(PROMPT.encode())))[-1]
    assert (llama_cpp.logits(gguf, PROMPT) - wanted).norm() < 0.02 * wanted.norm()  # it rounds inputs to 8 bits
