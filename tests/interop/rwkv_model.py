"""RWKV-7 and RWKV-X in PyTorch, written from the papers' equations, over the tensors of a .pth file."""

import math

import torch
from torch.nn import functional

HEAD = CHUNK = 64
BUDGET = 4


def under(weights, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def layer_norm(w, name, x):
    return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], 1e-5)


def mix(x, share):
    return x + share.flatten() * (functional.pad(x, (0, 0, 1, -1)) - x)


def heads(x):
    return x.unflatten(-1, (-1, HEAD))


def time_mix(w, x, first_value):
    xr, xw, xk, xv, xa, xg = (mix(x, w[f"x_{letter}"]) for letter in "rwkvag")
    r, k, v = xr @ w["receptance.weight"].T, xk @ w["key.weight"].T, xv @ w["value.weight"].T
    decay = torch.exp(-math.exp(-0.5) * torch.sigmoid(w["w0"].flatten() + torch.tanh(xw @ w["w1"]) @ w["w2"]))
    rate = torch.sigmoid(w["a0"].flatten() + xa @ w["a1"] @ w["a2"])
    gate = torch.sigmoid(xg @ w["g1"]) @ w["g2"]
    if first_value is None:
        first_value = v
    else:
        v = v + (first_value - v) * torch.sigmoid(w["v0"].flatten() + xv @ w["v1"] @ w["v2"])
    removed = functional.normalize(heads(k * w["k_k"].flatten()), dim=-1)
    k = k * (1 + (rate - 1) * w["k_a"].flatten())
    r, k, v, decay, rate = map(heads, (r, k, v, decay, rate))

    state, read = x.new_zeros(r.shape[1], HEAD, HEAD), []
    for t in range(len(x)):
        transition = torch.diag_embed(decay[t]) - removed[t, :, :, None] * (removed[t] * rate[t])[:, None, :]
        state = state @ transition + v[t, :, :, None] * k[t, :, None, :]
        read.append((state @ r[t, :, :, None]).flatten())
    y = functional.group_norm(torch.stack(read), r.shape[1], w["ln_x.weight"], w["ln_x.bias"], 64e-5)
    bonus = (r * k * w["r_k"]).sum(-1, keepdim=True) * v
    return ((y + bonus.flatten(1)) * gate) @ w["output.weight"].T, first_value


def channel_mix(w, x):
    return torch.relu(mix(x, w["x_k"]) @ w["key.weight"].T).square() @ w["value.weight"].T


def sparse_attention(w, x):
    q, k, v = (heads(x @ w[f"{name}.weight"].T).transpose(0, 1) for name in ("receptance", "key", "value"))
    scores = q @ k.mT / math.sqrt(HEAD)
    chunk = torch.arange(len(x)) // CHUNK
    seen = (chunk[:, None] == chunk).tril().repeat(len(q), 1, 1)
    for own in range(1, int(chunk[-1]) + 1):
        means = scores[:, chunk == own, : own * CHUNK].unflatten(-1, (own, CHUNK)).mean(-1)
        best = means.topk(min(BUDGET - 1, own)).indices
        seen[:, chunk == own] |= (best[..., None] == chunk).any(-2)
    return (scores.masked_fill(~seen, -math.inf).softmax(-1) @ v).transpose(0, 1).flatten(1) @ w["output.weight"].T


def logits(weights, ids):
    w = under(weights, "rwkv.") or weights
    layers = sum(name.endswith(".ln1.weight") for name in w)
    period = min(layers, 3)
    x, first_value = layer_norm(w, "blocks.0.ln0", w["emb.weight"][ids]), None
    for layer in range(layers):
        block = under(w, f"blocks.{layer}.")
        mixed, first_value = time_mix(under(block, "att."), layer_norm(block, "ln1", x), first_value)
        x = x + mixed
        x = x + channel_mix(under(block, "ffn."), layer_norm(block, "ln2", x))
        if (layer + 1) % period == 0 and (block := under(weights, f"moba.{layer // period}.")):
            x = x + sparse_attention(under(block, "att."), layer_norm(block, "ln1", x))
            x = x + channel_mix(under(block, "ffn."), layer_norm(block, "ln2", x))
    return layer_norm(w, "ln_out", x) @ w["head.weight"].T
