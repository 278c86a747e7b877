"""The run whose tokens and noise a recording takes in the place of its own."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

from .._messages import say
from .._native import NOISE, DumpError, OpenDump
from .._reading.dump import Tensor, open_dump
from .config import ConfigError


class Golden:
    def __init__(self, path: Path) -> None:
        try:
            dump = OpenDump(path)
            self._texts = dump.texts()
        except (DumpError, LookupError) as error:
            raise ConfigError(f"follow: {error}") from None
        self.path = path
        self.run = dump.run()[0]
        self.was_asked = False
        self._uses: Counter[int] = Counter()

    def continuation(self, prompt: Sequence[int]) -> list[int]:
        """The tokens that came after this prompt. A prompt that was sent several times has its texts in turn."""
        if not self.was_asked:
            say(f"following {self.path}: the program is given that run's tokens, and not those that its sampler chose")
        self.was_asked = True
        prompt, length = list(prompt), len(prompt)
        fitting = [
            index for index, (_, text) in enumerate(self._texts) if len(text) > length and text[:length] == prompt
        ]
        if not fitting:
            raise ConfigError(
                f"{self.path}: it cannot be followed, because it generated nothing from this prompt of {length} "
                "tokens; give both runs the same prompts"
            )
        chosen = min(fitting, key=lambda index: (self._texts[index][0] != length, self._uses[index]))
        self._uses[chosen] += 1
        return self._texts[chosen][1][length:]

    def next_noise(self, shape: tuple[int, ...]) -> Tensor:
        """The draws of one shape come in the order in which the golden run made them."""
        if not self.was_asked:
            say(f"following {self.path}: the program is given that run's noise, and not what it has drawn")
        self.was_asked = True
        if not self._draws[shape]:
            raise ConfigError(
                f"{self.path}: it cannot be followed, because it holds no more noise of the shape {list(shape)}; "
                "give both runs the same size and steps, and record all steps of the golden run"
            )
        return self._draws[shape].popleft()

    @functools.cached_property
    def _draws(self) -> defaultdict[tuple[int, ...], deque[Tensor]]:
        dump = open_dump(self.path)
        draws: defaultdict[tuple[int, ...], deque[Tensor]] = defaultdict(deque)
        for entry in dump.entries(NOISE, rank=dump.ranks[0]):
            if isinstance(entry.value, Tensor):
                draws[tuple(entry.value.shape)].append(entry.value)
        return draws
