"""Marks that keep tests on one of pytest's workers, so that a slow start is paid for only once."""

import pytest

# openai, anthropic, mcp and pydantic_ai take ten seconds to import. Every worker imports every test file,
# so these are imported inside the functions that use them.
with_sdks = pytest.mark.xdist_group("sdks")
# Before its first test in a process, Hypothesis reads all of the source for constants to try.
with_hypothesis = pytest.mark.xdist_group("hypothesis")
