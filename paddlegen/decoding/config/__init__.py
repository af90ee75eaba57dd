"""The options of `generate`: their checks, their precedence, and their stored form."""
