from tputrain.api.requests import Preflight
from tputrain.api.results import Checks, Compiler
from tputrain.checks.checks import table


def describe(found: Checks | Compiler) -> str:
    if isinstance(found, Compiler):
        return f"The TPU compiler is ready: {found.compiler_python}"
    return table(found.checks)


def exit_code(request: Preflight, found: Checks | Compiler) -> int:
    return 2 if isinstance(found, Checks) and not found.ok else 0
