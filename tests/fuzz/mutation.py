"""Seeded damage, for where there is no atheris or no coverage to steer by."""

import random
import zlib


def mutants(seeds, words, seed=0):
    """Endless, and the same each time."""
    chance = random.Random(seed)
    while True:
        data = chance.choice(seeds)
        for _ in range(chance.choice([1, 1, 2, 4])):
            start = chance.randint(0, len(data))
            end = start + chance.choice([0, 0, 1, 1, 2, 8])
            other = chance.choice(seeds)
            place = chance.randint(0, len(other))
            splice = other[place : place + chance.randint(1, 40)]
            patch = chance.choice([b"", chance.randbytes(1), splice, *chance.choices(words, k=3)])
            data = data[:start] + patch + data[end:]
        yield data


def chance_of(data):
    """Choices that depend on the input alone, so that it replays."""
    return random.Random(zlib.crc32(data))


def pieces_of(data, chance):
    sizes = chance.choice([(1,), (1, 2, 3, 7), (1, 20, 60, 200)])
    position = 0
    while position < len(data):
        start, position = position, position + chance.choice(sizes)
        yield data[start:position]
