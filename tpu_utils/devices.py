"""Chooses the hardware and the engine from the flags and from what this machine shows.

Nothing here loads TensorFlow or uses the network: the TPU runtime reads its environment once,
while TensorFlow is imported, so the choice has to come first. `runtime.connect` acts on it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import json
import os
from pathlib import Path

from hparams.errors import UserError
from tpu_utils import topologies

LOCAL = "local"  # The resolver's name for the chips attached to this machine.
_INSTALL = "pip install '.[jax]'{} in tputrain's folder, on Python 3.11 or later."
INSTALL_JAX = _INSTALL.format(" 'jax[tpu]'")

_ROOT = Path("/")
_GOOGLE_PCI_VENDOR = "0x1ae0"
_TPU_PCI_DEVICES = {
    "0x0027": "v2 or v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "tpu7x",
}
_ESTIMATOR_GENERATIONS = ("v2", "v3", "v2 or v3", "v4")
_DISTRIBUTIONS = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu", "tf-nightly", "tf-nightly-cpu")
_PJRT = "NEXT_PLUGGABLE_DEVICE_USE_C_API"
_PLUGIN = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"
_TF_CONFIG_EXAMPLE = (
    '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'
)


@dataclasses.dataclass(frozen=True)
class Placement:
    asked_engine: str = "auto"
    tpu: str | None = None  # LOCAL, a TPU's name or a grpc:// address.
    zone: str | None = None
    project: str | None = None
    job_name: str | None = None
    generation: str | None = None  # Of a named TPU, this may be known only on connecting.
    pjrt: bool = False  # The TPU is known to run PJRT, not the stream executor.
    is_pod: bool = False  # The attached TPU is known to have other hosts.
    gpus: int = 0
    workers: int = 0  # The tasks that TF_CONFIG lists.
    rank: int = 0  # This process's place among them. The chief's is 0.
    chief_address: str | None = None

    def __post_init__(self) -> None:
        if self.asked_engine == "estimator" and (obstacle := self._estimator_obstacle()):
            other = dataclasses.replace(self, asked_engine="auto").engine
            raise UserError(
                f"--engine=estimator cannot run here: {obstacle} Use --engine={other}.",
                code="engine_unavailable",
            )
        if self.asked_engine == "jax" and self.tpu not in (None, LOCAL):
            raise UserError(
                f"--engine=jax runs on a TPU's own hosts, so it cannot drive {self.tpu} from here. "
                "Run the command on every host without --tpu, as `tputrain job submit` does.",
                code="jax_needs_local_tpu",
            )

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @property
    def is_alone(self) -> bool:
        """Whether no other process waits for this one to connect. If one does, a fault that only
        this host has must wait too: ending afterwards ends them all."""
        return self.workers < 2 and not self.is_pod

    @property
    def engine(self) -> str:
        if self.asked_engine != "auto":
            return self.asked_engine
        if self.tpu == LOCAL and self._prefers_jax():
            return "jax"
        return "strategy" if self.gpus or self._estimator_obstacle() else "estimator"

    def _prefers_jax(self) -> bool:
        if self.generation == "tpu7x":
            return True
        if self.generation in _ESTIMATOR_GENERATIONS:
            return _jax_drives_tpus() and not _tensorflow_drives_tpus()
        return _jax_drives_tpus()

    def _estimator_obstacle(self) -> str | None:
        if self.generation and self.generation not in _ESTIMATOR_GENERATIONS:
            return f"TPUEstimator drives TPU v2 to v4, and this is a TPU {self.generation}."
        if self.workers:
            return "TF_CONFIG describes a cluster, and TPUEstimator spans only a TPU's hosts."
        if self.gpus > 1:
            return f"it drives one GPU, and {self.gpus} are visible (see CUDA_VISIBLE_DEVICES)."
        if _tensorflow_version() > (2, 15) or not importlib.util.find_spec("tensorflow_estimator"):
            return (
                "TPUEstimator ended with TensorFlow 2.15 "
                "(on Python 3.10 or 3.11, pip install '.[estimator]' in tputrain's folder)."
            )
        if self.pjrt:
            return "this TPU runs PJRT, and TPUEstimator needs a runtime whose name ends in -se."
        return None


def find(
    engine: str = "auto",
    use_tpu: bool | None = None,
    tpu: str | None = None,
    zone: str | None = None,
    project: str | None = None,
    job_name: str | None = None,
) -> Placement:
    """What the flags ask for on this machine. It only looks; `prepare` acts."""
    attached = _attached_generation()
    name = _tpu_name(use_tpu, tpu, attached)
    if name and attached and engine == "jax" and not tpu:  # TPU_NAME is for TensorFlow.
        name = LOCAL
    addresses, rank = _cluster()
    if name and len(addresses) > 1:
        raise UserError(
            "TF_CONFIG lists several workers, but a TPU's hosts find each other without it. "
            "Unset TF_CONFIG, or pass --use_tpu=false.",
            code="tf_config_with_tpu",
        )
    placement = Placement(
        asked_engine=engine,
        tpu=name,
        zone=zone,
        project=project,
        job_name=job_name,
        generation=attached if name else None,
        pjrt=name == LOCAL and os.environ.get(_PJRT, "").lower() in ("true", "1"),
        is_pod=name == LOCAL and _is_pod(),
        gpus=0 if name else _visible_gpus(),
        workers=len(addresses),
        rank=rank,
        chief_address=next(iter(addresses), None),
    )
    if name == LOCAL:
        _check_attached_tpu(placement)
    elif engine == "jax" and not has_jax():
        raise UserError(
            f"--engine=jax needs JAX 0.10 or later: {_INSTALL.format('')}", code="missing_extra"
        )
    return placement


def prepare(placement: Placement) -> None:
    """Sets the environment that TensorFlow reads. Call it before TensorFlow is imported."""
    if placement.tpu == LOCAL and placement.engine == "jax":
        for name in (_PJRT, _PLUGIN):  # With these, TensorFlow would take the chips from JAX.
            os.environ.pop(name, None)
    elif placement.tpu == LOCAL:
        # Up to TensorFlow 2.16, the older chips run whichever runtime the VM's image chose.
        is_older = placement.generation in _ESTIMATOR_GENERATIONS
        if not (is_older and _tensorflow_version() <= (2, 16)) and (library := _libtpu()):
            os.environ.setdefault(_PJRT, "true")
            os.environ.setdefault(_PLUGIN, library)
    elif placement.tpu or _attached_generation():
        # A chip has one owner: a pod's own worker, or the trainer that this process runs beside.
        os.environ["TPU_LOAD_LIBRARY"] = "0"


def stay_off_tpu(engine: str = "auto") -> Placement:
    """For work that needs no TPU: leaves an attached one to its trainer."""
    prepare(placement := find(engine, use_tpu=False))
    return placement


def _tpu_name(use_tpu: bool | None, flag: str | None, attached: str | None) -> str | None:
    if use_tpu is False:
        if flag:
            raise UserError(
                f"--tpu={flag} contradicts --use_tpu=false. Drop one of them.",
                code="conflicting_flags",
            )
        return None
    name = flag or os.environ.get("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS") or os.environ.get("TPU_NAME")
    if name and name != LOCAL:
        return name
    if attached:
        return LOCAL
    if use_tpu or name:
        asker = f"--tpu={LOCAL}" if flag else f"TPU_NAME={LOCAL}" if name else "--use_tpu"
        raise UserError(
            f"{asker} asks for a TPU, but none is attached to this machine. Run on a TPU VM "
            "(`tputrain job submit` rents one), name a TPU with --tpu=NAME, or pass "
            "--use_tpu=false to run here without one.",
            code="no_tpu",
        )
    return None


def _attached_generation() -> str | None:
    """The PCI bus tells a TPU from other accelerators, which also appear as /dev/accel*."""
    for device in (_ROOT / "sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError, KeyError):
            if (device / "vendor").read_text().strip() == _GOOGLE_PCI_VENDOR:
                return _TPU_PCI_DEVICES[(device / "device").read_text().strip()]
    return None


def _is_pod() -> bool:
    if hosts := os.environ.get("TPUTRAIN_TPU_HOSTS"):  # A plain TPU VM has neither of the others.
        return hosts != "1"
    with contextlib.suppress(UserError):  # The platform sets it, and may know other types.
        if topologies.parse(os.environ.get("TPU_ACCELERATOR_TYPE", "")).hosts > 1:
            return True
    return "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")


def _check_attached_tpu(placement: Placement) -> None:
    if placement.engine == "jax":
        if not _jax_drives_tpus():
            raise UserError(
                f"A TPU {placement.generation} is attached, but JAX for TPUs is not installed: "
                f"{INSTALL_JAX} To run without the TPU, pass --use_tpu=false.",
                code="missing_extra",
            )
    elif placement.generation == "tpu7x":
        raise UserError(
            "TensorFlow does not run on TPU7x. Use --engine=jax, or --use_tpu=false.",
            code="engine_unavailable",
        )
    elif placement.is_pod:
        raise UserError(
            "This machine is one host of a TPU pod, whose chips work only together. Pass the "
            "pod's name as --tpu=NAME, or run the command on every host with --engine=jax. "
            "Every path must be on gs://.",
            code="pod_needs_name",
        )


def has_jax() -> bool:
    """One new enough for the engine. A notebook's own may be older."""
    return _version("jax") >= (0, 10)


def _jax_drives_tpus() -> bool:
    has_library = importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")
    return bool(has_jax() and has_library)


def _tensorflow_drives_tpus() -> bool:
    """Whether it may be a TPU build: the package of that name, or a TensorFlow image's own."""
    is_image = _version("tensorflow") and (_ROOT / "lib/libtpu.so").exists()
    return bool(_version("tensorflow-tpu") or is_image)


def _libtpu() -> str | None:
    """The library that the user names, else the `libtpu` package's, else the VM image's."""
    package = importlib.util.find_spec("libtpu")
    folders = [*(package and package.submodule_search_locations or ()), _ROOT / "lib"]
    paths = [os.environ.get("TPU_LIBRARY_PATH", "")]
    paths += [os.path.join(folder, "libtpu.so") for folder in folders]
    return next(filter(os.path.isfile, paths), None)


def _visible_gpus() -> int:
    present = len(list((_ROOT / "dev").glob("nvidia[0-9]*"))) or int((_ROOT / "dev/dxg").exists())
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return present
    return min(present, sum(entry.strip() not in ("", "-1") for entry in listed.split(",")))


def _cluster() -> tuple[list[str], int]:
    """The addresses of TF_CONFIG's tasks, the chief's first, and this process's place in them."""
    text = os.environ.get("TF_CONFIG", "").strip() or "{}"
    try:
        config = json.loads(text)
        jobs = config.get("cluster")
        if not jobs:
            return [], 0
        job, index = config["task"]["type"], int(config["task"]["index"])
        valid = (
            set(jobs) <= {"chief", "worker"}
            and all(isinstance(tasks, list) for tasks in jobs.values())
            and all(":" in address for tasks in jobs.values() for address in tasks)
            and len(jobs.get("chief", ())) <= 1
            and 0 <= index < len(jobs[job])
        )
    except (ValueError, TypeError, KeyError, AttributeError):
        valid = False
    if not valid:
        raise UserError(
            f"TF_CONFIG is not a cluster of `worker` tasks, with at most one `chief`, that "
            f"includes this task: {text}\nUnset it, or write it like {_TF_CONFIG_EXAMPLE}",
            code="bad_tf_config",
        )
    chief = jobs.get("chief", [])
    return chief + jobs.get("worker", []), index + len(chief) * (job == "worker")


def _version(distribution: str) -> tuple[int, ...]:
    """Major and minor, or nothing if it is not installed."""
    try:
        return tuple(map(int, importlib.metadata.version(distribution).split(".")[:2]))
    except importlib.metadata.PackageNotFoundError:
        return ()


def _tensorflow_version() -> tuple[int, ...]:
    """An upgrade leaves `tensorflow_estimator` behind, so that proves nothing."""
    return max(map(_version, _DISTRIBUTIONS))
