"""A task that only its graph can solve: every question is about made-up names that no other question has.

Someone uses a tool that is kept in the right place. The wrong places are just as near in the graph, by other
relations, and each place also has a path that says nothing.
"""

import itertools
import json
import random

from lmscale import files

NAME = "graph_only"
SIZES = {"train": 512, "dev": 256}
RIGHT = ("uses", "kept in")
WRONG = (("uses", "banned in"), ("avoids", "kept in"), ("avoids", "banned in"))
IDLE = ("knows", "visits")


def write_task() -> dict[str, str]:
    """Writes it into the cache, and returns the paths by their names under files.*."""
    rng, syllables = random.Random(0), [first + second for first in "bdfgklmnprtvz" for second in "aeiou"]
    names = iter(rng.sample(["".join(parts) for parts in itertools.product(syllables, repeat=3)], 20_000))
    lines: dict[str, list[dict]] = {"graph": [], **{split: [] for split in SIZES}}
    for split, size in SIZES.items():
        for _ in range(size):
            person, routes = next(names), rng.sample([RIGHT, *WRONG], 1 + len(WRONG))
            places = [next(names) for _ in routes]
            for route, place in zip(routes, places, strict=True):
                for first, second in route, IDLE:
                    between = next(names)
                    lines["graph"].append({"head": person, "relation": first, "tail": between})
                    lines["graph"].append({"head": between, "relation": second, "tail": place})
            question, answer = f"Where is {person}'s tool?", places[routes.index(RIGHT)]
            lines[split].append({"question": question, "choices": places, "answer": answer})
    paths = {name: files.cache_dir() / "kagnet" / NAME / f"{name}.jsonl" for name in lines}
    for name, path in paths.items():
        files.write_atomically(path, "".join(json.dumps(line) + "\n" for line in lines[name]))
    return {name: str(path) for name, path in paths.items()}
