"""The quick, seeded version of scripts/fuzz.py."""

import random

import pytest
from support.fuzz_targets import SEEDS, attempt


@pytest.mark.parametrize("parser", SEEDS)
def test_every_input_gives_a_result_or_one_of_our_errors(tmp_path, parser):
    seeds, chance, outcomes = SEEDS[parser](), random.Random(0), set()
    assert any(attempt(parser, seed, tmp_path / "input") for seed in seeds)
    for _ in range(150):
        data = bytearray(chance.choice(seeds))
        for _ in range(chance.randint(1, 3)):
            at, other = (chance.randrange(min(len(data), 2000)) * chance.choice([1, 1, -1]) for _ in range(2))
            data[at : at + chance.choice([0, 1, 1, 1, 4]) or None] = chance.choice(
                [chance.randbytes(1), data[other:][:8]]
            )
        outcomes.add(attempt(parser, bytes(data), tmp_path / "input"))
    assert False in outcomes
