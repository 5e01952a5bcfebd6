"""The FP8 pass, against a plain emulation in PyTorch's float8 types that shares nothing with it."""

import json

import pytest
import torch
from referees import PROGRAM, run

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# Each operand's type, and where its largest magnitude is put.
RULES = {"input": (E4M3, 448 / 4), "weight": (E4M3, 448), "gradient": (E5M2, 57344 / 32)}
TOLERANCE = 2e-3  # for each block of 16 rows; e5m2's rounding alone is 30 times this


def bf16(x):
    return x.float().bfloat16().double()


class Scale:
    """Delayed scaling: the unit comes from the magnitudes that were seen before the last `advance`."""

    def __init__(self, dtype, top):
        self.dtype, self.top, self.seen = dtype, top, 0.0
        self.unit = 2.0**-24 if dtype == E5M2 else 1.0

    def __call__(self, x):
        self.seen = max(self.seen, x.abs().max().item())
        limit = torch.finfo(self.dtype).max
        return (x / self.unit).float().clamp(-limit, limit).to(self.dtype).double() * self.unit

    def advance(self):
        self.unit, self.seen = (torch.tensor(self.seen) / self.top).item(), 0.0


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, scales):
        ctx.x, ctx.weight, ctx.scale = scales["input"](x), scales["weight"](weight), scales["gradient"]
        return bf16(ctx.x @ ctx.weight.T + bias)

    @staticmethod
    def backward(ctx, d_out):
        d_out = bf16(d_out)
        copy = ctx.scale(d_out)
        return bf16(copy @ ctx.weight), copy.T @ ctx.x, d_out.sum(0), None


def emulate(dump, fault=lambda layers: None):
    """The losses and gradients of the network in fp8.cpp, by their names in the dump."""
    names = sorted(name for name in dump if name.startswith("parameter"))
    shapes = [json.loads(name[name.index("[") :].replace("x", ",")) for name in names]
    weights = [bf16(torch.tensor(dump[n])).view(s).requires_grad_() for n, s in zip(names, shapes, strict=True)]
    x, up, bias, down, head = weights
    layers = [{operand: Scale(*rule) for operand, rule in RULES.items()} for _ in range(3)]
    fault(layers)
    for _ in range(4):  # three rounds of calibration come first
        active = Linear.apply(x, up, bias[0], layers[0]).relu() ** 2
        hidden = Linear.apply(active + (bf16(active) - active).detach(), down, torch.zeros(len(down)), layers[1])
        logits = Linear.apply(hidden, head, torch.zeros(len(head)), layers[2])
        losses = torch.nn.functional.cross_entropy(
            logits, torch.tensor(dump["targets"]).long(), ignore_index=-1, reduction="none"
        )
        gradients = torch.autograd.grad((losses * torch.tensor(dump["token weights"])).sum() / 4, weights)
        for scale in {scale for layer in layers for scale in layer.values()}:
            scale.advance()
    # Two micro-batches hold the same tokens.
    return {"losses": losses[:, None]} | {f"gradient of {n}": 2 * g for n, g in zip(names, gradients, strict=True)}


def worst_error(dump, wanted):
    errors = [
        (ours - theirs).norm() / theirs.norm()
        for name, tensor in wanted.items()
        for ours, theirs in zip(torch.tensor(dump[name]).view_as(tensor).split(16), tensor.split(16), strict=True)
    ]
    return torch.stack(errors).max().item()  # which keeps a NaN


@pytest.fixture(scope="module")
def dump():
    return json.loads(run(PROGRAM.parent / "tests" / "interop_fp8", "reference").stdout)


def test_the_pass_is_the_emulation(dump):
    assert worst_error(dump, emulate(dump)) < TOLERANCE


FAULTS = {
    "gradients in e4m3": lambda layers: layers[1].update(gradient=Scale(E4M3, 448 / 4)),
    "weights in e5m2": lambda layers: layers[2].update(weight=Scale(E5M2, 448)),
    "one scale for two layers": lambda layers: layers[1].update(weight=layers[0]["weight"]),
    "a unit that is 5% off": lambda layers: layers[0].update(input=Scale(E4M3, 1.05 * 448 / 4)),
    "a unit that saturates": lambda layers: layers[1].update(input=Scale(E4M3, 2 * 448)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_shows(dump, fault):
    assert worst_error(dump, emulate(dump, FAULTS[fault])) > 3 * TOLERANCE


def test_one_wrong_tile_shows(dump):
    wanted = emulate(dump)
    wanted["gradient of parameter 4 [128 x 48]"][64:80, 16:32] *= 1.02
    assert worst_error(dump, wanted) > TOLERANCE
