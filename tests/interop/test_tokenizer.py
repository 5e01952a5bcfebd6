"""Token ids, chat templates and prepared shards, against Hugging Face's libraries."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from referees import CORIOLANUS, EXACT, PROGRAM, lmsmith, run, transformers_model
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORDS = "the The THE naïve straße Привет ελληνικά 日本語 한국어 العربية हिन्दी ไทย e\u0301 🙂 👩‍👩‍👧 🇩🇪"
MARKS = "'s 'S 'ſ 't 're 'VE 'm 'll 'Ll 'd ' ’s 1 23 4567 ٣٤ ½ Ⅷ . , ?! ( -- _ <|endoftext|> <|im_end|> <tool>"
PARTS = [
    *WORDS.split(),
    *MARKS.split(),
    *[" ", " ", " ", "  ", " " * 9, "\n", "\n\n", "\r\n", "\t", "\v", "\x85", "\xa0", "\u180e", "\u2003", "\u3000"],
    *["\0", "\x1c", "\ufeff", "\u200b"],
]


def random_text(seed, parts=60_000):
    return "a" + "".join(random.Random(seed).choices(PARTS, k=parts))


def source_code():
    return "".join(path.read_text() for path in sorted((Path(__file__).parents[2] / "src/data").glob("*.cpp")))


def every_code_point():
    """Between a letter and a digit, where its class decides the cuts."""
    return "".join(f"s{chr(code)}1 " for code in range(0x110000) if not 0xD800 <= code < 0xE000)


def their_ids(tokenizer, text):
    return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids


def our_ids(tokenizer, text, *flags):
    return lmsmith("tokenize", "--tokenizer", tokenizer, *flags, "--json", input=text.encode())["ids"]


def assert_same(ours, theirs):
    """Without pytest's comparison, which takes minutes on long lists."""
    if ours != theirs:
        at = next((i for i, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), -5)
        pytest.fail(f"at {at} of {len(theirs)}: {ours[at:][:5]} is not {theirs[at:][:5]}")


def learnt_by_them(path, *steps, use_regex, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*steps, byte_level]), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=byte_level.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([random_text(0), source_code()], trainer)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False)])
    tokenizer.save(str(path))
    return path


@pytest.fixture(scope="module", params=["gpt2", "smollm", "llama3", "digit runs", "ours"])
def tokenizer_json(request, tmp_path_factory):
    if request.param in {"gpt2", "smollm"}:
        return request.getfixturevalue(f"{request.param}_folder") / "tokenizer.json"
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    if request.param == "llama3":
        split = pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "isolated")
        return learnt_by_them(path, split, use_regex=False, ignore_merges=True)
    if request.param == "digit runs":
        return learnt_by_them(path, pre_tokenizers.Digits(individual_digits=False), use_regex=True)
    lmsmith("train-tokenizer", "-", "--vocab", 1000, "--out", path, input=(random_text(0) + source_code()).encode())
    assert Tokenizer.from_file(str(path)).get_vocab_size() == 1000
    return path


def test_ids_are_theirs(tokenizer_json):
    theirs = Tokenizer.from_file(str(tokenizer_json))
    runs = "".join(unit * 20_001 for unit in ["a", " ", "=", "ab", "\n", "7", "語"])
    for text in [CORIOLANUS.read_text(), source_code(), random_text(1), runs]:
        assert_same(our_ids(tokenizer_json, text, "--allow-special"), their_ids(theirs, text))
    theirs.encode_special_tokens = True
    assert_same(our_ids(tokenizer_json, random_text(2)), their_ids(theirs, random_text(2)))


@pytest.mark.parametrize("tokenizer_json", ["gpt2", "smollm", "llama3"], indirect=True)
def test_every_code_point_is_cut_as_they_cut_it(tokenizer_json, tmp_path):
    """With merges that join any byte to the letter before and the digit after, so that each cut shows in the ids."""
    spec = json.loads(tokenizer_json.read_bytes())
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [["s", byte] for byte in alphabet] + [[byte, "1"] for byte in alphabet if byte != "s"]
    spec["model"]["vocab"] = {token: i for i, token in enumerate(alphabet + ["".join(pair) for pair in merges])}
    spec["model"]["merges"], spec["added_tokens"] = merges, []
    path = tmp_path / "probe.json"
    path.write_text(json.dumps(spec))

    text, theirs = every_code_point(), Tokenizer.from_file(str(path))
    parts = [text[max(at - 1, 0) : at + 39_999] for at in range(0, len(text), 40_000)]  # each ends before a space
    expected = [token for part in theirs.encode_batch_fast(parts, add_special_tokens=False) for token in part.ids]
    assert_same(our_ids(path, text), expected)


def test_any_bytes_come_back(gpt2_folder):
    data = random.Random(3).randbytes(300_000)
    ids = lmsmith("tokenize", "--tokenizer", gpt2_folder, "--raw", input=data)
    assert run(PROGRAM, "tokenize", "--tokenizer", gpt2_folder, "--decode", input=ids.encode()).stdout == data


def test_gpt2_is_the_same_in_every_form(gpt2_folder, tmp_path):
    text = random_text(4, 5000)
    expected = their_ids(Tokenizer.from_file(str(gpt2_folder / "tokenizer.json")), text)
    for name in ["vocab.json", "merges.txt"]:
        shutil.copy(gpt2_folder / name, tmp_path)

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocab = json.loads((tmp_path / "vocab.json").read_bytes())
    header = np.array([20240328, 2, 50257, 50256, *[0] * 252], "<i4").tobytes()
    tokens = (bytes([len(token), *map(byte_of.get, token)]) for token in sorted(vocab, key=vocab.get))
    (tmp_path / "llmc.bin").write_bytes(header + b"".join(tokens))

    for form in ["gpt2", "openai-community/gpt2", tmp_path, tmp_path / "llmc.bin"]:
        assert_same(our_ids(form, text, "--allow-special"), expected)


def test_prepared_shards_hold_each_document_after_a_delimiter(gpt2_folder, tmp_path):
    documents = [random_text(seed, 300) for seed in range(400)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    out = tmp_path / "out"
    done = lmsmith(
        "prepare", tmp_path / "a.jsonl", "--tokenizer", gpt2_folder, "--out", out, "--val-fraction", 0, "--json"
    )

    theirs = AutoTokenizer.from_pretrained(out, split_special_tokens=True)
    expected = [token for text in documents for token in [50256, *theirs.encode(text)]]
    assert_same(np.fromfile(out / "train_000000.bin", "<u2", offset=1024).tolist(), expected)
    assert (done["documents"], done["tokens"], done["bytes"]) == (400, len(expected), len("".join(documents).encode()))


CHAT = [
    {"role": "user", "content": "\nWhat is 12 + 30? 🙂"},
    {"role": "assistant", "content": "It is 42."},
    {"role": "user", "content": "Sure? "},
    {"role": "assistant", "content": "Yes"},
]


@pytest.mark.parametrize("chat", [CHAT, [{"role": "system", "content": "Be brief."}, *CHAT]])
def test_the_loss_of_a_chat_covers_the_replies_in_the_models_own_template(smollm_folder, tmp_path, chat):
    theirs = AutoTokenizer.from_pretrained(smollm_folder)

    def ids_of(messages, **options):
        return theirs.apply_chat_template(messages, return_dict=False, **options)

    ids = torch.tensor([ids_of(chat)])
    labels = torch.full_like(ids, -100)
    for turn in [-3, -1]:
        start = len(ids_of(chat[:turn], add_generation_prompt=True))
        end = len(ids_of([*chat[:turn], chat[turn]])) - 1  # without the newline after the end of the turn
        labels[0, start:end] = ids[0, start:end]
    with torch.no_grad():
        loss = transformers_model(smollm_folder)(ids, labels=labels).loss.item()

    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    ours = lmsmith("eval", smollm_folder, "--data", tmp_path / "chat.jsonl", "--seq", 96, *EXACT, "--json")
    assert ours["tokens"] == (labels >= 0).sum()
    assert ours["loss"] == pytest.approx(loss, abs=1e-3)
