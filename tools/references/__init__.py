"""Records what other libraries compute, for the tests to compare with. See docs/testing.md."""
