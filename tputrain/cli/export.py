from tputrain.api.results import Exported


def describe(exported: Exported) -> str:
    return f"Exported to {exported.export_path}"
