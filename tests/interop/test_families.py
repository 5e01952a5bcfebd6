"""Each family, as a small random model that Transformers made, and the real Pythia."""

import json

import llama_cpp
import pytest
import torch
from referees import (
    CORIOLANUS,
    assert_same_logits_and_gradients,
    export,
    greedy,
    our_results,
    their_results,
    transformers_greedy,
    transformers_model,
)
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SHAPE = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
GQA = {"num_key_value_heads": 2}
PROMPT = CORIOLANUS.read_text()[:100]
WINDOW = 21  # much shorter than the prompt


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e3, **settings}}


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=64)
ODD_YARN = rope("yarn", factor=4.0, original_max_position_embeddings=64, beta_fast=4.0, mscale=2.0, mscale_all_dim=1.0)
LONGROPE = rope("longrope", partial_rotary_factor=0.75, short_factor=[1, 1.5, 2, 2.5, 3, 4], long_factor=[9] * 6)
STRETCHED = {"original_max_position_embeddings": 256, "max_position_embeddings": 1024}
GEMMA = {**GQA, "num_hidden_layers": 6, "head_dim": 24, "query_pre_attn_scalar": 24, "sliding_window": WINDOW}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
}
SLIDING = {"sliding_window": WINDOW, "max_window_layers": 1}
MODELS = {
    "grouped": ("llama", GQA),
    "tied-with-wide-heads": ("llama", {"num_key_value_heads": 1, "head_dim": 32, "tie_word_embeddings": True}),
    "llama3-scaling": ("llama", LLAMA3),
    "linear-scaling": ("llama", rope("linear", factor=4.0)),
    "dynamic-scaling": ("llama", rope("dynamic", factor=4.0)),
    "odd-yarn": ("llama", ODD_YARN),
    "qwen3": ("qwen3", {**GQA, "head_dim": 24}),
    "qwen3-yarn": ("qwen3", {**GQA, "head_dim": 16, **YARN}),
    "qwen2-unused-window": ("qwen2", {**GQA, **SLIDING, "tie_word_embeddings": True}),
    "qwen2-window": ("qwen2", {**GQA, **SLIDING, "use_sliding_window": True}),
    "mistral": ("mistral", {**GQA, "head_dim": 24, "sliding_window": None}),
    "mistral-window": ("mistral", {**GQA, "sliding_window": WINDOW}),
    "phi3-window": ("phi3", {"sliding_window": WINDOW}),
    "phi4-longrope": ("phi3", {**GQA, **LONGROPE, **STRETCHED, "tie_word_embeddings": True}),
    "smollm3": ("smollm3", {**GQA, "num_hidden_layers": 4}),
    "olmo2": ("olmo2", GQA),
    "pythia": ("gpt_neox", {}),
    "sequential-neox": ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_fast", "rotary_pct": 0.5}),
    "gemma3": ("gemma3_text", {**GEMMA, "rope_parameters": GEMMA_ROPE}),
    "gemma3-query-scalar": ("gemma3_text", {**GEMMA, "query_pre_attn_scalar": 7}),
}
NOT_IN_GGUF = {"odd-yarn", "gemma3-query-scalar"}
NO_WINDOW_IN_LLAMA_CPP = {"qwen2-window", "mistral-window", "phi3-window"}
GELU = {"gpt_neox", "gemma3_text"}  # llama.cpp looks it up in a table of fp16


def with_large_weights(model):
    """Large enough for attention to be sharp, so that a wrong rotation shows."""
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def random_model(name, folder):
    torch.manual_seed(1)
    family, settings = MODELS[name]
    model = with_large_weights(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | settings)))
    model.save_pretrained(folder, max_shard_size="100KB")
    assert (folder / "model.safetensors.index.json").exists()
    return model


def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0].detach()


@pytest.mark.parametrize("name", MODELS)
def test_a_random_model_in_transformers(name, tmp_path):
    folder = tmp_path / "theirs"
    theirs, ids = random_model(name, folder), list(PROMPT.encode())
    assert_same_logits_and_gradients(folder, theirs, ids, tmp_path / "dump")
    continuation = transformers_greedy(theirs, ids, 20)
    assert greedy(folder, PROMPT, 20)["ids"] == continuation

    exported = export(folder, "hf", tmp_path / "back")
    back = transformers_model(exported)
    assert back.config.max_position_embeddings == theirs.config.max_position_embeddings
    rounding = 1e-4 if name.startswith("gemma3") else 0  # of 1 + weight
    assert (logits_of(back, ids) - logits_of(theirs, ids)).abs().max() <= rounding
    assert greedy(exported, PROMPT, 20)["ids"] == continuation


@pytest.mark.parametrize("name", sorted(MODELS.keys() - NOT_IN_GGUF))
def test_a_random_model_in_llama_cpp(name, tmp_path):
    folder = tmp_path / "theirs"
    theirs = random_model(name, folder)
    prompt = PROMPT[: WINDOW - 12] if name in NO_WINDOW_IN_LLAMA_CPP else PROMPT
    ids = list(prompt.encode())
    narrow = (("fp16", 0.05), ("bf16", 0.4)) if MODELS[name][0] in ("llama", "qwen3") else ()
    for dtype, tolerance in (*narrow, ("fp32", 0.02 if MODELS[name][0] in GELU else 1e-3)):
        gguf = export(folder, "gguf", tmp_path / "model.gguf", dtype)
        assert (llama_cpp.logits(gguf, prompt) - logits_of(theirs, ids)[-1]).abs().max() < tolerance, dtype
    banned = list(range(128, 256))  # the server fails on text that is not UTF-8
    with llama_cpp.serving(gguf) as server:
        assert server.greedy(prompt, 10, banned)["ids"] == transformers_greedy(theirs, ids, 10, suppress_tokens=banned)


def test_the_top_level_original_context_wins(tmp_path):
    random_model("llama3-scaling", tmp_path / "theirs")
    config = tmp_path / "theirs/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"original_max_position_embeddings": 16}))
    theirs = transformers_model(config.parent)
    assert_same_logits_and_gradients(config.parent, theirs, list(PROMPT.encode()), tmp_path / "dump")


@pytest.mark.parametrize("tied", [True, False])
def test_gemma_with_a_vision_tower_gives_its_text_model(tied, tmp_path):
    torch.manual_seed(1)
    text = SHAPE | GEMMA | {"tie_word_embeddings": tied}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, tie_word_embeddings=tied)
    theirs = with_large_weights(AutoModelForCausalLM.from_config(config))
    theirs.save_pretrained(tmp_path / "theirs")
    ids = list(PROMPT.encode())
    back = transformers_model(export(tmp_path / "theirs", "hf", tmp_path / "back"))
    assert (logits_of(back, ids) - logits_of(theirs, ids)).abs().max() < 1e-4


def test_pythia(pythia_folder, tmp_path):
    theirs = transformers_model(pythia_folder)
    ids = AutoTokenizer.from_pretrained(pythia_folder).encode(PROMPT)
    ours = greedy(pythia_folder, PROMPT, 20)
    assert ours["prompt_ids"] == ids
    assert ours["ids"] == transformers_greedy(theirs, ids, 20)
    with llama_cpp.serving(export(pythia_folder, "gguf", tmp_path / "pythia.gguf")) as server:
        assert server.greedy(PROMPT, 20)["ids"] == ours["ids"]

    # Its logits are over 1,000, so fp32 itself is rough. lmsmith must be about as near to fp64 as PyTorch's fp32 is.
    exact_logits, _, exact_gradients = their_results(transformers_model(pythia_folder).double(), ids)

    def errors(logits, _, gradients):
        apart = torch.stack([(gradients[name] - exact).norm() for name, exact in exact_gradients.items()])
        return torch.stack([(logits - exact_logits).norm(), apart.norm()])

    mine, pytorch = errors(*our_results(pythia_folder, ids, tmp_path / "dump")), errors(*their_results(theirs, ids))
    assert (mine < 3 * pytorch).all()

    back = export(pythia_folder, "hf", tmp_path / "back", "fp16")
    original, written = load_file(pythia_folder / "model.safetensors"), load_file(back / "model.safetensors")
    assert all(torch.equal(written[name], original[name]) for name in written)
    assert torch.equal(logits_of(transformers_model(back), ids), logits_of(theirs, ids))
