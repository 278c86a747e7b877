"""The run whose tokens a recording takes in the place of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from .._messages import say
from .._native import DumpError, OpenDump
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
