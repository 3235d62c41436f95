"""The command line. A command's module has `describe(result)`, the text that stands in for --json,
and `exit_code(request, result)` where a result can be a failure."""
