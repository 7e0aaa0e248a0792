import difflib

from public_names import PINNED, public_names


def test_the_public_names_and_signatures_are_the_pinned_ones():
    pinned = PINNED.read_text("utf-8").splitlines()
    changes = "\n".join(difflib.unified_diff(pinned, public_names(), lineterm="", n=0))
    assert not changes, (
        f"{changes}\nAll that is pinned must keep working, and what is added is promised for good. "
        "If these changes keep to that, run `python tests/support/public_names.py`."
    )
