"""What a worker of vLLM knows of each request, from the scheduler's messages."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Request:
    tokens: list[int] = field(default_factory=list)
    computed: int = 0
    prompt_length: int = 0
    scheduled: int = 0
    """Its rows in the current step. The last `drafts` of them are drafts."""
    drafts: int = 0
    last_pass: int = 0
    listed: int = 0
    """Up to where the dump has its tokens."""
    settings: Any = None
    golden_tokens: dict[int, int] = field(default_factory=dict)
    """Those that it is to take, by their positions."""
    adapter: str | None = None
    pages: list[list[int]] = field(default_factory=list)
    """For each group of layers."""
    salts: list[tuple[int, str]] = field(default_factory=list)
    has_own_tokens: bool = False
    """False if it was given embeddings, for which its tokens do not stand."""

    @classmethod
    def of_message(cls, new: Any) -> Request:
        tokens = list(getattr(new, "prefill_token_ids", None) or new.prompt_token_ids or ())
        adapter = getattr(getattr(new, "lora_request", None), "lora_name", None)
        pictures = [(it.mm_position.offset, it.identifier) for it in getattr(new, "mm_features", None) or ()]
        return cls(
            tokens,
            new.num_computed_tokens,
            prompt_length=len(tokens),
            settings=getattr(new, "sampling_params", None),
            adapter=adapter,
            pages=[list(pages) for pages in getattr(new, "block_ids", ())],
            salts=[(0, adapter), *pictures] if adapter else pictures,
            has_own_tokens=bool(tokens) and getattr(new, "prompt_embeds", None) is None,
        )

    def add_pages(self, new: Any, *, is_resumed: bool) -> None:
        if is_resumed:
            self.pages = [list(pages) for pages in new or ()]
        else:
            for pages, more in zip(self.pages, new or ()):
                pages.extend(more)

    def pages_of(self, group: int, which: slice) -> list[int]:
        return self.pages[group][which]

    def final_end(self) -> int:
        """The position after its last row that is no draft."""
        return self.computed + self.scheduled - self.drafts

    def takes_a_token(self) -> bool:
        """After a chunk of a prompt, a token is drawn and thrown away."""
        return self.computed + self.scheduled >= max(self.prompt_length, len(self.tokens))
