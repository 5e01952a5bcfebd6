"""The public models that the tests share."""

from pathlib import Path

import pytest
import torch  # noqa: F401 (it needs a newer C++ runtime than the one that pyarrow would load first)
from huggingface_hub import snapshot_download

pytest.register_assert_rewrite("referees")

MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
]


@pytest.fixture(scope="session")
def gpt2_folder():
    return Path(snapshot_download("openai-community/gpt2", allow_patterns=MODEL_FILES))


@pytest.fixture(scope="session")
def smollm_folder():
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=MODEL_FILES))


@pytest.fixture(scope="session")
def pythia_folder():
    return Path(snapshot_download("EleutherAI/pythia-70m", allow_patterns=MODEL_FILES))
