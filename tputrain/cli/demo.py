from tputrain.api.results import DemoRun
from tputrain.cli import evaluate, predict


def describe(demo: DemoRun) -> str:
    return (
        f"{predict.describe(demo)}\n\n{evaluate.describe(demo.test)}\n\n"
        f"The demo's model gets {demo.test.acc_top1:.1%} of {demo.test.num_examples} test images "
        f"right. Its files are in {demo.work_dir}."
    )
