"""The checks of `probe doctor` that need Python. Each runs in a process of its own, since it may crash or hang."""

import json
from typing import Literal, NamedTuple

State = Literal["ok", "failed", "absent"]


class Line(NamedTuple):
    subject: str
    state: State
    text: str

    def append_to(self, path: str) -> None:
        with open(path, "a") as file:
            print(json.dumps(self), file=file)
