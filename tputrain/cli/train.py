from tputrain.api.results import TrainedRun
from training.description import summary


def describe(run: TrainedRun) -> str:
    lines = [f"Trained to step {run.step} in {run.model_dir}."]
    lines += [summary(run.eval.to_json())] if run.eval else []
    return "\n".join(lines + [f"Exported to {run.export_path}"] * bool(run.export_path))
