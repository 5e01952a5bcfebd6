"""Each kind of tokenizer.json, and RWKV's World vocabulary, against the programs that made them."""

import json
import random
import runpy
import unicodedata

import llama_cpp
import pytest
import torch
from packages import rwkv_package
from referees import CORIOLANUS, export, lmsmith
from test_tokenizer import assert_same, our_ids, random_text, source_code, their_ids
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K = (
    rf"{LEAD}{UPPER}*{LOWER}+{SUFFIX}|{LEAD}{UPPER}+{LOWER}*{SUFFIX}|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
SPACES = normalizers.Replace(" ", "▁")


def isolating(*patterns):
    return pre.Sequence([*(pre.Split(Regex(pattern), "isolated") for pattern in patterns), BYTES])


# A normalizer, a pre-tokenizer, and whether the vocabulary is of bytes.
PIPELINES = {
    "qwen": (normalizers.NFC(), isolating(PRETOKENIZE_REGEX), True),
    "phi4-mini": (None, isolating(O200K), True),
    "three splits": (
        normalizers.NFKD(),
        isolating(r"\p{N}{1,3}+", "[一-龥ぁ-ヿ]+", r"\p{Han}| ?[\p{P}\p{S}]+|[\p{L}\p{M}]+|\s+$"),
        True,
    ),
    "prefix space": (
        normalizers.NFKC(),
        pre.Sequence([pre.Split(Regex("[.,]"), "merged_with_next"), pre.ByteLevel(add_prefix_space=True)]),
        True,
    ),
    "llama2": (normalizers.Sequence([normalizers.Prepend("▁"), SPACES]), None, False),
    "mistral": (None, pre.Metaspace(prepend_scheme="first", split=False), False),
    "gemma": (SPACES, pre.Split(" ", "merged_with_previous"), False),
    "metaspace": (normalizers.NFD(), pre.Metaspace(prepend_scheme="always", split=True), False),
}


def learnt(name):
    normalizer, pre_tokenizer, of_bytes = PIPELINES[name]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer if of_bytes else pre.Metaspace(split=name != "gemma")
    alphabet = {"initial_alphabet": BYTES.alphabet()} if of_bytes else {"limit_alphabet": 120}
    trainer = trainers.BpeTrainer(vocab_size=1200, max_token_length=12, show_progress=False, **alphabet)
    text = random_text(0, 9000).replace("\0", "") + source_code()[:60_000]  # llama.cpp ends a token at a NUL
    tokenizer.train_from_iterator(text.splitlines(), trainer)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoders.ByteLevel()
    if not of_bytes:
        strip = [] if name == "gemma" else [decoders.Strip(" ", 1, 0)]
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
        tokenizer.decoder = decoders.Sequence(steps)
        spec = json.loads(tokenizer.to_str())
        for token in ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]:
            spec["model"]["vocab"][token] = len(spec["model"]["vocab"])
        spec["model"].update(byte_fallback=True, fuse_unk=True, unk_token="<unk>")
        tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def random_unicode(seed, count=60_000):
    """Any code points, with many that normalizers change, next to what patterns look for."""
    rng = random.Random(seed)
    blocks = [(0x20, 0x7F), (0x80, 0x250), (0x300, 0x370), (0x1100, 0x1200), (0, 0xD800), (0xE000, 0x33000)]
    return "a" + "".join(chr(rng.randrange(*rng.choice(blocks))) + rng.choice(["", "", " "]) for _ in range(count))


@pytest.mark.parametrize("name", PIPELINES)
def test_ids_and_text_are_theirs(name, tmp_path):
    theirs, path = learnt(name), tmp_path / "tokenizer.json"
    theirs.add_special_tokens([AddedToken("<|im_end|>", rstrip=True, normalized=False)])
    theirs.add_tokens([AddedToken("<tool>", lstrip=True, normalized=False), AddedToken("straße", single_word=True)])
    theirs.save(str(path))
    for text in [random_text(1, 20_000), random_unicode(2), " " + CORIOLANUS.read_text()]:
        assert_same(our_ids(path, text, "--allow-special"), their_ids(theirs, text))

    ids = their_ids(theirs, random_unicode(3, 2000))
    ours = lmsmith("tokenize", "--tokenizer", path, "--decode", "--json", input=str(ids).encode())["text"]
    assert ours == theirs.decode(ids, skip_special_tokens=False)
    theirs.encode_special_tokens = True
    assert_same(our_ids(path, random_text(4, 5000)), their_ids(theirs, random_text(4, 5000)))


@pytest.mark.parametrize("step", [pre.Punctuation("contiguous"), pre.Whitespace(), pre.WhitespaceSplit(), pre.Digits()])
def test_the_rarer_steps_agree_on_long_established_characters(step, tmp_path):
    """Hugging Face takes each of these from another version of Unicode."""
    theirs = learnt("prefix space")
    theirs.normalizer = normalizers.Sequence([normalizers.Strip(), normalizers.Lowercase()])
    theirs.pre_tokenizer = pre.Sequence([step, pre.ByteLevel(add_prefix_space=True, use_regex=False)])
    theirs.save(str(tmp_path / "tokenizer.json"))
    stable = (
        c for c in random_unicode(6, 20_000) if unicodedata.ucd_3_2_0.category(c) == unicodedata.category(c) != "Cn"
    )
    text = " " + random_text(7, 5000) + "".join(stable)
    assert_same(our_ids(tmp_path, text, "--allow-special"), their_ids(theirs, text))


@pytest.mark.parametrize("name", ["phi4-mini", "llama2"])
def test_a_text_of_several_blocks_has_the_ids_of_the_whole(name, tmp_path):
    theirs = learnt(name)
    theirs.save(str(tmp_path / "tokenizer.json"))
    text = CORIOLANUS.read_text() * (2_200_000 // CORIOLANUS.stat().st_size)
    assert_same(our_ids(tmp_path, text), their_ids(theirs, text))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama2", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("llama2", {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False}),
        ("qwen", {"tokenizer_class": "Qwen2Tokenizer", "additional_special_tokens": ["<|im_end|>"]}),
        ("qwen", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "pad_token": "<tool>"}),
    ],
)
def test_a_folder_is_read_as_transformers_reads_it(name, config, tmp_path):
    tokenizer = learnt(name)
    if name == "qwen":
        tokenizer.model.save(str(tmp_path))  # vocab.json and merges.txt
        config = {**config, "added_tokens_decoder": {1200: {"content": "<|endoftext|>", "special": True}}}
    else:
        tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    text = random_text(5, 5000)
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=False)
    assert_same(our_ids(tmp_path, text, "--allow-special"), expected)


def test_pythias_own_files():
    text = random_text(8, 20_000) + random_unicode(9, 20_000) + source_code()[:50_000]
    expected = AutoTokenizer.from_pretrained("EleutherAI/pythia-70m").encode(text, add_special_tokens=False)
    assert_same(our_ids("EleutherAI/pythia-70m", text, "--allow-special"), expected)


def save_model(folder, vocab):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=vocab, bos_token_id=None, eos_token_id=None, **shape)).save_pretrained(
        folder
    )


@pytest.mark.parametrize("name", ["qwen", "phi4-mini", "llama2", "gemma"])
def test_llama_cpp_gives_the_same_ids(name, tmp_path):
    theirs = learnt(name)
    save_model(tmp_path / "model", theirs.get_vocab_size())
    theirs.save(str(tmp_path / "model/tokenizer.json"))
    text = CORIOLANUS.read_text() + " naïve  日本語 🙂 12345\n\n" + source_code()[:3000]
    with llama_cpp.serving(export(tmp_path / "model", "gguf", tmp_path / "a.gguf")) as server:
        assert_same(server.ids(text), their_ids(theirs, text))


def test_the_world_vocabulary_is_rwkvs(tmp_path):
    path = rwkv_package() / "rwkv_vocab_v20230424.txt"
    theirs = runpy.run_path(rwkv_package() / "rwkv_tokenizer.py")["TRIE_TOKENIZER"](str(path))
    text = random_text(1, 20_000) + random_unicode(2, 20_000) + source_code()[:50_000]
    assert_same(our_ids(path, text), theirs.encode(text))

    short = "Hello,  naïve 日本語\n\n🙂"
    save_model(tmp_path / "model", 65536)
    for kind in ["hf", "gguf"]:
        lmsmith("export", tmp_path / "model", "--tokenizer", path, "--format", kind, "--out", tmp_path / kind)
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").encode(short) == theirs.encode(short)
    with llama_cpp.serving(tmp_path / "gguf") as server:
        assert server.ids(short) == theirs.encode(short)
