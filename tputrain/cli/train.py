from hparams.config import PROBE_STEP
from tputrain.api.results import TrainedRun
from training.description import figures, summary


def describe(run: TrainedRun) -> str:
    is_probe = run.probe is not None and run.step == PROBE_STEP
    if run.already_done:
        lines = [f"{run.model_dir} is up to date, at step {run.step}. Nothing was trained."]
    elif is_probe:
        lines = [f"Fitted a probe in {run.model_dir}."]
    else:
        lines = [f"Trained to step {run.step} in {run.model_dir}."]
    if run.probe and run.model_step != PROBE_STEP:
        lines.append(f"The probe, step {PROBE_STEP}: {figures(run.probe.to_json())}")
    if run.last:
        lines.append(f"The last step: {figures(run.last.to_json())}")
    if run.model_step != run.step:
        which = (
            "the probe" if run.probe and run.model_step == PROBE_STEP else f"step {run.model_step}"
        )
        lines.append(f"The run's model is {which}, which is the best on validation.")
    if run.eval:
        lines.append(summary(run.eval.to_json()))
    if run.export_path:
        lines.append(f"Exported to {run.export_path}")
    return "\n".join(lines)
