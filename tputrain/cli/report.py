from tputrain.api.results import ComparedRun, Page


def describe(page: Page) -> str:
    return "\n".join([*map(_line, page.runs or ()), f"Wrote {page.path}"])


def _line(run: ComparedRun) -> str:
    if run.scores is None:
        return f"{run.name}: not scored"
    ends = run.intervals.get("acc_top1")
    interval = f" (95% interval {ends[0]:.1%} to {ends[1]:.1%})" if ends else ""
    count = f"{run.scores.num_examples:,} {run.scores.split} images"
    return f"{run.name}: top-1 {run.scores.acc_top1:.1%}{interval} on {count}"
