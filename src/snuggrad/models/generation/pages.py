"""Which pages of the KV cache are in use, and the prefix cache that finds them again."""

from __future__ import annotations

import hashlib
import secrets
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from snuggrad.models.kv_cache import PAGE, pages_for


@dataclass
class BlockTable:
    """The pages of one sequence."""

    root: bytes  # stands for the weights that computed them
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of the full ones
    length: int = 0  # tokens whose keys and values are stored

    def following_keys(self, ids: Sequence[int], length: int) -> Iterator[bytes]:
        """A page's key is a hash of all tokens up to its end."""
        key = self.keys[-1] if self.keys else self.root
        for start in range(len(self.keys) * PAGE, length - PAGE + 1, PAGE):
            key = hashlib.sha256(key + array("q", ids[start : start + PAGE]).tobytes()).digest()
            yield key


class Pages:
    """A full page is never written again, so sequences share it.

    One that nobody uses keeps its contents until it is the oldest such page and another is needed.
    """

    def __init__(self) -> None:
        self.count = 0
        self._users: Counter[int] = Counter()
        self._unused: OrderedDict[int, None] = OrderedDict()  # the first is the next to be taken
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._root = secrets.token_bytes(16)

    @property
    def used(self) -> int:
        return self.count - len(self._unused)

    def grow_to(self, count: int) -> None:
        for page in reversed(range(self.count, count)):
            self._put_back(page)
        self.count = count

    def forget(self) -> None:
        """No page that is stored, or that a running sequence goes on to store, is found again."""
        self._root = secrets.token_bytes(16)
        self._by_key.clear()
        self._key_of.clear()

    def longest_prefix(self, ids: Sequence[int], length: int, salt: bytes = b"") -> BlockTable:
        """The stored pages of the first `length` of `ids`, as far as they go. See `claim`."""
        table = BlockTable(self._root + salt)
        for key in table.following_keys(ids, length):
            if (page := self._by_key.get(key)) is None:
                break
            table.pages.append(page)
            table.keys.append(key)
        table.length = len(table.pages) * PAGE
        return table

    def needed(self, table: BlockTable, length: int) -> int:
        """How many more pages are in use once `table` is claimed and holds `length` tokens."""
        missing = max(pages_for(length) - len(table.pages), 0)
        return missing + sum(page in self._unused for page in table.pages)

    def claim(self, table: BlockTable) -> None:
        self._users.update(table.pages)
        for page in table.pages:
            self._unused.pop(page, None)

    def extend(self, table: BlockTable, length: int) -> None:
        while len(table.pages) < pages_for(length):
            page, _ = self._unused.popitem(last=False)
            self._by_key.pop(self._key_of.pop(page, b""), None)
            self._users[page] = 1
            table.pages.append(page)

    def publish(self, table: BlockTable, ids: Sequence[int]) -> None:
        """Let later sequences find the pages that have filled."""
        for key in list(table.following_keys(ids, table.length)):
            page = table.pages[len(table.keys)]
            table.keys.append(key)
            if key not in self._by_key:
                self._key_of[page], self._by_key[key] = key, page

    def release(self, table: BlockTable) -> None:
        """Its last page is the first to be taken, since a prefix is of use without its end."""
        for page in reversed(table.pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._put_back(page)

    def release_all(self) -> None:
        """It holds whatever an interrupt has left of the counts."""
        self._users.clear()
        for page in reversed(range(self.count)):
            if page not in self._unused:
                self._put_back(page)

    def _put_back(self, page: int) -> None:
        self._unused[page] = None
        self._unused.move_to_end(page, last=page in self._key_of)
