import difflib
import re

import pytest
from public_names import PINNED, public_names

RELEASED = sorted(PINNED.parent.glob("formats/*/public_names.txt"))


def test_the_public_names_and_signatures_are_the_pinned_ones():
    pinned = PINNED.read_text("utf-8").splitlines()
    changes = "\n".join(difflib.unified_diff(pinned, public_names(), lineterm="", n=0))
    assert not changes, (
        f"{changes}\nAll that is pinned must keep working, and what is added is promised for good. "
        "If these changes keep to that, run `python tests/support/public_names.py`."
    )


@pytest.mark.parametrize("released", RELEASED, ids=lambda path: path.parent.name)
def test_what_a_release_had_has_gained_only_optional_parameters(released):
    def extends(now, before):
        start, _, end = before.rpartition(")")
        if not (start and now.startswith(start) and now.endswith(f"){end}")):
            return False
        added = now[len(start) : -len(end) - 1]
        return bool(re.fullmatch(r"((, )?(\*|\*\*\w+|\w+=[^,]+))*", added))

    pinned = set(PINNED.read_text("utf-8").splitlines())
    changed = set(released.read_text("utf-8").splitlines()) - pinned
    assert not [x for x in changed if not any(extends(now, x) for now in pinned)]
