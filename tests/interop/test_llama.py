"""SmolLM2, and models that are tuned to chat."""

import json

import llama_cpp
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
from transformers import AutoTokenizer

PROMPT = CORIOLANUS.read_text()[:100]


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
