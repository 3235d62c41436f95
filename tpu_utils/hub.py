"""Downloads weights from the Hugging Face Hub, named as `hf://OWNER/MODEL[@REVISION]`."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Container

from hparams.errors import UserError
from tpu_utils import storage

PREFIX = "hf://"
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
FILES = (CONFIG, WEIGHTS)  # Every model needs these.
PROCESSOR = "preprocessor_config.json"  # A transformers model may have one.
REPO_PATTERN = r"\w[\w.-]*/\w[\w.-]*"  # OWNER/NAME

_log = logging.getLogger(__name__)
_LOCATION = re.compile(rf"hf://({REPO_PATTERN})(?:@([^/]+))?/?")


def is_hub(location: str) -> bool:
    return location.startswith(PREFIX)


def is_transformers(config: Container[str]) -> bool:
    """Whether the content of a config.json is in the format of transformers, and not timm's."""
    # transformers can wrap a timm model. It then saves timm's config, plus a model_type.
    return "model_type" in config and "architecture" not in config


def no_weights(location: str) -> UserError:
    """Returns the error for an --init_from that holds no weights."""
    return UserError(
        f"Found no weights at {location}. Give --init_from a run's model_dir, an EfficientNet "
        f"checkpoint, a folder with the {' and '.join(FILES)} of timm or transformers, "
        "or hf://OWNER/MODEL. `tputrain models` lists some.",
        code="no_weights",
    )


def download_failed(what: str, error: Exception, advice: str) -> UserError:
    """Returns the error for one that the Hub's client raised."""
    reason = " ".join(str(error).split())[:300]
    return UserError(f"Could not download {what}: {reason}\n{advice}", code="download_failed")


def fetch(location: str, check: Callable[[str], None] = lambda folder: None) -> str:
    """Downloads an hf:// model and returns its local folder. Other locations are returned as is.

    A cached model is used without asking the Hub for a newer one. So a run can start offline, and
    resumes with the weights that it began with.

    `check` is called with the folder as soon as that holds `CONFIG`. It can raise to avoid
    downloading the weights.
    """
    if not is_hub(location):
        return location
    match = _LOCATION.fullmatch(location)
    if not match:
        raise UserError(
            f"{location} does not name a model. Write hf://OWNER/MODEL, as in "
            "hf://timm/resnet18.a1_in1k.",
            code="bad_hub_name",
        )
    repo, revision = match.groups()
    folder = cached(repo, revision) or _download_file(repo, CONFIG, revision)
    commit = os.path.basename(folder)
    check(folder)
    config = storage.read_json(os.path.join(folder, CONFIG))
    names = [PROCESSOR, WEIGHTS] if is_transformers(config) else [WEIGHTS]
    for name in names:
        if os.path.exists(os.path.join(folder, name)) or _is_absent_optional_file(
            repo, name, commit
        ):
            continue
        _log.info("Downloading %s of %s from the Hugging Face Hub.", name, repo)
        try:
            _download_file(repo, name, commit)
        except UserError:
            if not _is_absent_optional_file(repo, name, commit):
                raise
    return folder


def _is_absent_optional_file(repo: str, name: str, commit: str) -> bool:
    """Whether the file is optional, and the Hub has said that this model lacks it."""
    import huggingface_hub

    if name in FILES:
        return False
    known = huggingface_hub.try_to_load_from_cache(repo, name, revision=commit)
    return known is huggingface_hub._CACHED_NO_EXIST


def cached(repo: str, revision: str | None = None) -> str | None:
    """Returns the model's folder in the Hugging Face cache, if it holds all of `FILES`."""
    import huggingface_hub

    try:
        paths = [huggingface_hub.try_to_load_from_cache(repo, f, revision=revision) for f in FILES]
    except ValueError:  # The name is not valid. The download will report that.
        return None
    return os.path.dirname(paths[0]) if all(isinstance(path, str) for path in paths) else None


def _download_file(repo: str, name: str, revision: str | None) -> str:
    """Downloads one file into the Hugging Face cache, and returns the folder that holds it."""
    import huggingface_hub

    try:
        return os.path.dirname(huggingface_hub.hf_hub_download(repo, name, revision=revision))
    except Exception as error:  # The client and its HTTP library have no common exception class.
        advice = (
            f"Check the name and the connection, or give a folder that holds {' and '.join(FILES)}."
        )
        raise download_failed(f"{name} of {PREFIX}{repo}", error, advice) from error
