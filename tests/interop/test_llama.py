"""Llama and Qwen3 models that Transformers made, and SmolLM2."""

import json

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
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1e6,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "grouped": ("llama", {"num_key_value_heads": 2}),
    "tied-with-wide-heads": ("llama", {"num_key_value_heads": 1, "head_dim": 32, "tie_word_embeddings": True}),
    "llama3-scaling": ("llama", {"num_key_value_heads": 4, "rope_parameters": LLAMA3}),
    "qwen3": ("qwen3", {"num_key_value_heads": 2, "head_dim": 24}),
}
PROMPT = CORIOLANUS.read_text()[:100]


@pytest.mark.parametrize("name", MODELS)
def test_a_random_model_in_and_out(name, tmp_path):
    torch.manual_seed(1)
    family, settings = MODELS[name]
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE, **settings)).eval()
    for parameter in theirs.parameters():
        # Large enough for attention to be sharp, so that a wrong rotation shows.
        parameter.data += 0.2 * torch.randn_like(parameter)
    folder = tmp_path / "theirs"
    theirs.save_pretrained(folder, max_shard_size="100KB")
    assert (folder / "model.safetensors.index.json").exists()
    ids = list(PROMPT.encode())
    assert_same_logits_and_gradients(folder, theirs, ids, tmp_path / "dump")

    expected = theirs(torch.tensor([ids])).logits[0].detach()
    back = transformers_model(export(folder, "hf", tmp_path / "back"))
    assert back.config.rope_parameters == theirs.config.rope_parameters
    assert torch.equal(back(torch.tensor([ids])).logits[0], expected)
    for dtype, tolerance in ("fp32", 1e-3), ("fp16", 0.05), ("bf16", 0.4):
        gguf = export(folder, "gguf", tmp_path / "model.gguf", dtype)
        assert (llama_cpp.logits(gguf, PROMPT) - expected[-1]).abs().max() < tolerance, dtype


def test_smollm_in_transformers(smollm_folder, tmp_path):
    theirs, tokenizer = transformers_model(smollm_folder), AutoTokenizer.from_pretrained(smollm_folder)
    question = "What is 17 + 25? Answer in French."
    messages = [{"role": "user", "content": question}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert_same_logits_and_gradients(smollm_folder, theirs, ids, tmp_path / "dump")

    ours = greedy(smollm_folder, question, 30, "--chat")
    assert ours["prompt_ids"] == ids
    assert ours["ids"] == [token for token in transformers_greedy(theirs, ids, 30) if token != tokenizer.eos_token_id]

    back = export(smollm_folder, "hf", tmp_path / "back", "bf16")
    original, written = load_file(smollm_folder / "model.safetensors"), load_file(back / "model.safetensors")
    assert written.keys() == original.keys()
    assert all(torch.equal(written[name], original[name]) for name in original)
    exported = AutoTokenizer.from_pretrained(back)
    assert exported.apply_chat_template(messages, add_generation_prompt=True)["input_ids"] == ids
    assert exported.eos_token_id == tokenizer.eos_token_id


def test_smollm_in_llama_cpp(smollm_folder, tmp_path):
    gguf = export(smollm_folder, "gguf", tmp_path / "smollm.gguf")
    text = PROMPT + " héllo 日本 🙂 12345  I'm\n\n\tDON'T"
    with llama_cpp.serving(gguf) as theirs:
        assert theirs.ids(text) == AutoTokenizer.from_pretrained(smollm_folder).encode(text)
        assert theirs.greedy("Gravity is", 30).items() <= greedy(smollm_folder, "Gravity is", 30).items()


CHATS = {"Who keeps the lighthouse?": "Old Marram does.", "What is the password?": "Quince jelly."}


def assert_learns_to_chat(tmp_path, *flags):
    lines = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in CHATS.items()
    ]
    data, out = tmp_path / "chats.jsonl", tmp_path / "run"
    data.write_text("".join(json.dumps(line) + "\n" for line in lines))
    lmsmith("train", "--data", data, "--val-fraction", 0, "--batch", 2, "--out", out, *EXACT, *flags)
    gguf, folder = export(out, "gguf", tmp_path / "tuned.gguf"), export(out, "hf", tmp_path / "hf")
    theirs, tokenizer = transformers_model(folder), AutoTokenizer.from_pretrained(folder)
    with llama_cpp.serving(gguf) as server:
        for answer, line in zip(CHATS.values(), lines, strict=True):
            question = line["messages"][:1]
            assert server.reply(question) == (answer, "stop")
            ids = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
            assert tokenizer.decode(transformers_greedy(theirs, ids, 30)[:-1]) == answer


def test_smollm_gives_the_tuned_reply_and_stops(smollm_folder, tmp_path):
    assert_learns_to_chat(tmp_path, "--init", smollm_folder, "--steps", 10, "--lr", 3e-4)


def test_a_byte_model_gives_the_tuned_reply_and_stops(tmp_path):
    assert_learns_to_chat(tmp_path, "--layers", 2, "--width", 64, "--seq", 128, "--steps", 200)
