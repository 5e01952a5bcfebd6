"""The real chat templates that TRL ships, against Transformers' text and masks."""

import json
import re
import subprocess

import pytest
from jinja2 import TemplateError
from packages import trl_templates
from referees import PROGRAM
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

TEMPLATES = trl_templates()
MARKER = re.compile(r"<\|[^<>\s'\"]+>|<[^<>\s'\"|]+\|>|<｜[^<>]+｜>|<\w+_of_\w+>|\[/?[A-Z_]+\]|</s>")
# These want every content as a list of parts, and given a string they leave it out.
FOR_IMAGES = re.compile("idefics|llava|smolvlm")

SYSTEM = {"role": "system", "content": "Be brief, Zed."}
TURNS = [
    {"role": "user", "content": " What's 12 + 30? 🙂\n"},
    {"role": "assistant", "content": "Forty-two."},
    {"role": "user", "content": 'Quite "sure"?'},
    {"role": "assistant", "content": "Oui, très sûr"},
]
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Which <one>", "enum": ["Oslo", "Köln"]},
        "days": {"type": "array", "description": "When", "items": {"type": "number"}},
    },
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts", "parameters": PARAMETERS}}]
CALL = {
    "type": "function",
    "id": "abcdefghi",
    "function": {"name": "weather", "arguments": {"city": "Köln", "days": [1.5]}},
}
TOOL_TURNS = [
    {"role": "user", "content": "Umbrella?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "Drizzle"},
    {"role": "assistant", "content": "Take it."},
]
CHATS = [
    {"messages": TURNS},
    {"messages": [SYSTEM, *TURNS]},
    {"messages": TURNS, "tools": TOOLS},
    {"messages": [SYSTEM, *TOOL_TURNS], "tools": TOOLS},
    {"messages": [TURNS[0], {**TURNS[1], "reasoning_content": "Add them up."}]},
]


def tokenizer_for(template):
    """An id for each byte and for each marker."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(MARKER.findall(template))))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<B>", eos_token="<E>", chat_template=template)


def said(chat, *roles):
    """Pieces of the conversation that the text must have."""
    messages = [message for message in chat["messages"] if message["role"] in roles]
    texts = [message.get(key, "").strip(' \n"🙂') for message in messages for key in ["content", "reasoning_content"]]
    calls = ["1.5" for message in messages if "tool_calls" in message]
    return [text.split('"')[0] for text in texts if text] + calls


def inspect(folder, chat):
    (folder / "chat.jsonl").write_text(json.dumps(chat))
    command = [PROGRAM, "inspect", folder / "chat.jsonl", "--tokenizer", folder, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    assert done.returncode in {0, 2}, done.stderr
    return (json.loads(done.stdout)["examples"][0], "") if done.returncode == 0 else (None, done.stderr)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_text_is_transformers_and_only_replies_count(name, tmp_path):
    theirs = tokenizer_for(TEMPLATES[name])
    theirs.save_pretrained(tmp_path)
    marked = re.search(r"\{%-?\s*generation", TEMPLATES[name]) is not None
    rendered = 0
    for chat in CHATS:
        ours, refusal = inspect(tmp_path, chat)
        try:
            expected = theirs.apply_chat_template(
                chat["messages"], tools=chat.get("tools"), return_assistant_tokens_mask=marked
            )
        except (TemplateError, TypeError):
            assert "chat template" in refusal
            continue
        text = theirs.decode(expected["input_ids"])
        wanted = said(chat, "system", "user", "assistant", "tool") + ["Forecasts"] * ("tools" in chat)
        if not all(part in text for part in wanted):
            assert "leaves out" in refusal
            continue
        assert ours, refusal
        assert theirs.decode(ours["ids"]) == text
        assert ours["ids"] == expected["input_ids"]
        rendered += 1

        counted = theirs.decode([token for token, counts in zip(ours["ids"], ours["counted"], strict=True) if counts])
        assert not any(part in counted for part in [*said(chat, "system", "user"), "Forecasts"]), counted
        if marked:
            assert all(a >= b for a, b in zip(ours["counted"], expected["assistant_masks"], strict=True))
        else:
            assert all(part in counted for part in said(chat, "assistant")), counted
            assert not any(part in counted for part in said(chat, "tool")), counted
    assert rendered > 0 or FOR_IMAGES.match(name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen2_5", "Forty-two.<|im_end|>Oui, très sûr<|im_end|>"),
        ("qwen3", "Forty-two.<|im_end|><think>\n\n</think>\n\nOui, très sûr<|im_end|>"),
        ("llama3_2", "Forty-two.<|eot_id|>Oui, très sûr<|eot_id|>"),
        ("mistral", " Forty-two.<E> Oui, très sûr<E>"),
        ("gemma3", "Forty-two.<end_of_turn>Oui, très sûr<end_of_turn>"),
        ("phi3", "Forty-two.<|end|>Oui, très sûr<|end|>"),
        ("phi4", "Forty-two.<|im_end|>Oui, très sûr<|im_end|>"),
    ],
)
def test_what_counts_is_what_generation_would_write(name, expected, tmp_path):
    theirs = tokenizer_for(TEMPLATES[name])
    theirs.save_pretrained(tmp_path)
    ours, _ = inspect(tmp_path, CHATS[1])
    assert (
        theirs.decode([token for token, counts in zip(ours["ids"], ours["counted"], strict=True) if counts]) == expected
    )
