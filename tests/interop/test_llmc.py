"""`lmsmith llmc` against llm.c's training loop and files, which are restated here in PyTorch and NumPy."""

import re
import signal
import subprocess

import numpy as np
import pytest
import torch
from referees import PROGRAM, lmsmith, run, write_shard
from transformers import GPT2Config, GPT2LMHeadModel

ROWS, LENGTH, VOCAB, PADDED, LAYERS, HEADS, WIDTH = 2, 8, 100, 128, 2, 2, 16
RATE, DECAY, PASSES = 1e-2, 0.1, 2
LAYER_NAMES = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]


def header(*slots, **numbered):
    words = np.zeros(256, "<i4")
    words[: len(slots)] = slots
    for name, value in numbered.items():
        words[int(name.removeprefix("slot"))] = value
    return words.tobytes()


class Loader:
    def __init__(self, shards, rank, ranks):
        self.shards, self.rank, self.ranks = shards, rank, ranks
        self.generator = np.random.RandomState(42 + rank)
        self.order = list(range(len(shards)))
        self.enter(0)

    def permute(self, items):
        for i in range(len(items) - 1, 0, -1):
            j = int.from_bytes(self.generator.bytes(4), "little") % (i + 1)
            items[i], items[j] = items[j], items[i]

    def enter(self, place):
        if place == 0:
            self.permute(self.order)
        self.place, self.taken, self.tokens = place, 0, self.shards[self.order[place]]
        self.blocks = list(range((len(self.tokens) - 1) // (self.ranks * ROWS * LENGTH)))
        self.permute(self.blocks)

    def next(self):
        if self.taken == len(self.blocks):
            self.enter((self.place + 1) % len(self.shards))
        first = (self.blocks[self.taken] * self.ranks + self.rank) * ROWS * LENGTH
        self.taken += 1
        return torch.tensor(self.tokens[first : first + ROWS * LENGTH + 1])

    def tail(self):
        _, words, used, _, _ = self.generator.get_state()
        orders = b"".join(
            len(order).to_bytes(8, "little") + np.array(order, "<i4").tobytes() for order in (self.order, self.blocks)
        )
        return orders + np.array([0, 0, 625 - used, used, *words, 0, 0x9908B0DF], "<u4").tobytes()


class Trainer:
    def __init__(self, shards, ranks):
        torch.manual_seed(0)
        config = GPT2Config(
            vocab_size=VOCAB,
            n_positions=LENGTH,
            n_layer=LAYERS,
            n_head=HEADS,
            n_embd=WIDTH,
            bos_token_id=None,
            eos_token_id=None,
        )
        self.model = GPT2LMHeadModel(config).eval()
        groups = [
            {"params": [p for p in self.model.parameters() if p.dim() == rank], "weight_decay": decay}
            for rank, decay in ((2, DECAY), (1, 0))
        ]
        self.optimizer = torch.optim.AdamW(groups, lr=RATE, betas=(0.9, 0.95))
        self.loaders = [Loader(shards, rank, ranks) for rank in range(ranks)]
        self.steps = 0

    def loss(self, tokens):
        logits = self.model(tokens[:-1].view(-1, LENGTH)).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:])

    def step(self):
        self.optimizer.zero_grad()
        loss = torch.stack([self.loss(loader.next()) for loader in self.loaders for _ in range(PASSES)]).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.optimizer.step()
        self.steps += 1
        return loss.item()

    def tensors(self, of):
        """What `of` gives for each parameter, flat and in the order of llm.c's files."""
        body = self.model.transformer
        parts = [torch.nn.functional.pad(of(body.wte.weight), (0, 0, 0, PADDED - VOCAB)), of(body.wpe.weight)]
        for name in LAYER_NAMES:
            for kind in "weight", "bias":
                parts += [of(block.get_parameter(f"{name}.{kind}")).t() for block in body.h]
        return [part.flatten().numpy() for part in [*parts, of(body.ln_f.weight), of(body.ln_f.bias)]]

    def model_file(self):
        return (
            header(20240326, 3, LENGTH, VOCAB, LAYERS, HEADS, WIDTH, PADDED)
            + np.concatenate(self.tensors(lambda p: p.data)).tobytes()
        )

    def state_file(self, rank):
        """As ZeRO-1 cuts it."""
        ranks, loader, state = len(self.loaders), self.loaders[rank], self.optimizer.state
        arrays = (
            self.tensors(lambda p: state[p]["exp_avg"])
            + self.tensors(lambda p: state[p]["exp_avg_sq"])
            + self.tensors(lambda p: p.data)
        )
        seed = 13371337 + rank
        start = header(
            20240527,
            1,
            ranks,
            rank,
            1,
            1,
            slot10=self.steps,
            slot20=seed,
            slot22=seed,
            slot30=loader.place,
            slot32=loader.taken,
        )
        return start + b"".join(np.split(array, ranks)[rank].tobytes() for array in arrays) + loader.tail()


@pytest.fixture
def shards(tmp_path):
    """Of unlike lengths and contents, so that a wrong order shows."""
    generator = np.random.default_rng(0)
    made = [generator.integers(0, top, size).tolist() for top, size in ((10, 100), (50, 170), (100, 70))]
    for number, ids in enumerate(made):
        write_shard(tmp_path / f"train_{number}.bin", ids)
    return made


def llmc(folder, ranks, flags):
    common = f"-i train_*.bin -j train_1.bin -b {ROWS} -t {LENGTH} -d {ranks * PASSES * ROWS * LENGTH} -l {RATE} -c {DECAY} -f 0 -s 0 -o out"
    out = lmsmith("llmc", *common.split(), *flags.split(), cwd=folder)
    return [float(loss) for loss in re.findall(r"\| loss (\S+)", out)], float(re.findall(r"val loss (\S+)", out)[-1])


def assert_same_file(ours, expected, floats):
    ours, end = ours.read_bytes(), 1024 + 4 * floats
    assert (ours[:1024], ours[end:]) == (expected[:1024], expected[end:])
    np.testing.assert_allclose(
        np.frombuffer(ours[1024:end], "<f4"), np.frombuffer(expected[1024:end], "<f4"), atol=2e-4, equal_nan=False
    )


def test_a_new_run_takes_the_same_steps(shards, tmp_path):
    theirs = Trainer(shards, 1)
    (tmp_path / "start.bin").write_bytes(theirs.model_file())
    losses, validation = llmc(tmp_path, 1, "-e start.bin -x 25")
    assert losses == pytest.approx([theirs.step() for _ in range(25)], abs=1e-4)
    assert validation == pytest.approx(theirs.loss(torch.tensor(shards[1][:161])).item(), abs=1e-4)


@pytest.mark.parametrize("ranks", [1, 2])
def test_their_run_resumes_and_can_go_back(ranks, shards, tmp_path):
    theirs, out = Trainer(shards, ranks), tmp_path / "out"
    for _ in range(4):
        theirs.step()
    out.mkdir()
    (out / "model_00000004.bin").write_bytes(theirs.model_file())
    for rank in range(ranks):
        (out / f"state_00000004_{rank:05}.bin").write_bytes(theirs.state_file(rank))
    (out / "DONE_00000004").touch()

    losses, _ = llmc(tmp_path, ranks, "-y 1 -z 1 -n 4 -x 12")
    assert losses == pytest.approx([theirs.step() for _ in range(8)], abs=1e-4)
    size = (len(theirs.model_file()) - 1024) // 4
    assert_same_file(out / "model_00000012.bin", theirs.model_file(), size)
    for rank in range(ranks):
        assert_same_file(out / f"state_00000012_{rank:05}.bin", theirs.state_file(rank), 3 * size // ranks)


@pytest.mark.parametrize("flags", ["-wd 0.1", "-d 0.5", "-v 0", "-l -1", "-l fast", "-h"])
def test_flags_that_llmc_misreads_are_refused(flags):
    assert flags.split()[0] in run(PROGRAM, "llmc", *flags.split(), status=2).stderr.decode()


def test_sigterm_saves_and_stops(shards, tmp_path):
    (tmp_path / "start.bin").write_bytes(Trainer(shards, 1).model_file())
    flags = f"-e start.bin -i train_0.bin -j train_0.bin -t {LENGTH} -x 1e9 -s 0 -o out"
    with subprocess.Popen([PROGRAM, "llmc", *flags.split()], cwd=tmp_path, stdout=subprocess.PIPE) as trainer:
        next(line for line in trainer.stdout if line.startswith(b"step "))
        trainer.send_signal(signal.SIGTERM)
        saved = int(re.findall(rb"Writing checkpoint at step (\d+)", trainer.stdout.read())[0])
    assert trainer.returncode == 75
    assert (tmp_path / f"out/DONE_{saved:08}").exists()
