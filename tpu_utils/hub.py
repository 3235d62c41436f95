"""Downloads weights from the Hugging Face Hub, named as `hf://OWNER/MODEL[@REVISION]`."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from hparams.errors import UserError, abbreviate
from tpu_utils import storage

PREFIX = "hf://"
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
FILES = (CONFIG, WEIGHTS)  # Every model needs these.
PROCESSOR = "preprocessor_config.json"  # A transformers model may have one.
TOKENIZER = "spiece.model"  # That of SigLIP's text tower.
REPO_PATTERN = r"\w[\w.-]*/\w[\w.-]*"  # OWNER/NAME
# As in the Hub's own addresses, any other slash in a revision is written %2F.
REVISION_PATTERN = r"refs/convert/\w+|refs/pr/\d+|[^/]+"

_log = logging.getLogger(__name__)
_LOCATION = re.compile(rf"hf://({REPO_PATTERN})(?:@({REVISION_PATTERN}))?/?")
# transformers also saves training_args.bin, which holds no weights.
_PICKLE = re.compile(r"(?!training_args).*\.(bin|pt|pth|pth\.tar)")
_SHARD_INDEX = f"{WEIGHTS}.index.json"


class Address(NamedTuple):
    repo: str
    revision: str | None


def is_hub(location: str) -> bool:
    return location.startswith(PREFIX)


def parse(location: str) -> Address:
    match = _LOCATION.fullmatch(location)
    if not match:
        raise UserError(
            f"{location} does not name a model. Write hf://OWNER/MODEL, as in "
            "hf://timm/resnet18.a1_in1k. A revision follows an @, as in @main or @refs/pr/1.",
            code="bad_hub_name",
        )
    repo, revision = match.groups()
    return Address(repo, unquote(revision) if revision else None)


def base_name(location: str) -> str:
    """Returns the last part of a path, or MODEL[@REVISION] as a name for one folder."""
    if not is_hub(location):
        return os.path.basename(location)
    repo, revision = parse(location)
    name = os.path.basename(repo)
    return f"{name}@{revision.replace('/', '-')}" if revision else name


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


def check_format(location: str) -> None:
    """Refuses a file or a folder whose weights are only in a format that tputrain does not read."""
    if storage.is_folder(location):
        _check_file_names(location, storage.names_in(location))
    elif storage.exists(location):
        _check_file_names(location, [os.path.basename(location)])


def _check_file_names(location: str, names: Sequence[str]) -> None:
    has_checkpoint = any(name.endswith(".index") for name in names)
    if WEIGHTS in names or has_checkpoint:
        return
    if _SHARD_INDEX in names:
        raise UserError(
            f"{location} has its weights in several files, and tputrain reads only a single "
            f"{WEIGHTS}. Load the model in transformers, save it with "
            '`save_pretrained(FOLDER, max_shard_size="100GB")`, and give --init_from=FOLDER.',
            code="unsupported_weights_format",
        )
    pickles = [name for name in names if _PICKLE.fullmatch(name)]
    if not pickles:
        return
    message = (
        f"{location} has its weights only as {abbreviate(pickles)}. tputrain does not read "
        f"PyTorch's pickle files, since they can run code. It needs {WEIGHTS}: load the model in "
        "its library, save it with `save_pretrained(FOLDER)` (transformers) or "
        "`timm.models.save_for_hf(model, FOLDER, safe_serialization=True)`, and give "
        "--init_from=FOLDER."
    )
    if is_hub(location):
        message += (
            "\nOr look on the model's page for a pull request that adds safetensors, and give its "
            f"number: --init_from={PREFIX}{parse(location).repo}@refs/pr/N"
        )
    raise UserError(message, code="unsupported_weights_format")


@contextlib.contextmanager
def explained_errors(what: str, repo_kind: str) -> Iterator[None]:
    """Turns the client's errors into advice. `repo_kind` is "model" or "data set"."""
    from huggingface_hub import errors

    sign_in = "sign in with `hf auth login`, or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        advice = f"The {repo_kind} is gated. Accept its terms on its page, and {sign_in}."
        raise _download_failed(what, error, advice) from error
    except errors.RepositoryNotFoundError as error:
        advice = f"Check the name. If the {repo_kind} is private, {sign_in}."
        raise _download_failed(what, error, advice) from error
    except errors.RevisionNotFoundError as error:
        raise _download_failed(what, error, "Check the revision after the @.") from error
    except Exception as error:  # The client and its HTTP library have no common exception class.
        if isinstance(error, OSError) and error.errno:  # The disk's fault, not the Hub's.
            raise
        advice = "Check the connection, HF_ENDPOINT and HF_HUB_OFFLINE, or give a local folder."
        raise _download_failed(what, error, advice) from error


def _download_failed(what: str, error: Exception, advice: str) -> UserError:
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
    repo, revision = parse(location)
    folder = cached(repo, revision)
    if folder is None:
        folder = _download_required_file(location, CONFIG, revision)
    commit = os.path.basename(folder)
    check(folder)
    config = storage.read_json(os.path.join(folder, CONFIG))
    if is_transformers(config):
        _download_optional_file(repo, PROCESSOR, folder, commit)
        if config["model_type"] == "siglip":
            _download_optional_file(repo, TOKENIZER, folder, commit)
    if not os.path.exists(os.path.join(folder, WEIGHTS)):
        _log.info("Downloading %s of %s from the Hugging Face Hub.", WEIGHTS, repo)
        _download_required_file(location, WEIGHTS, commit)
    return folder


def _download_required_file(location: str, name: str, revision: str | None) -> str:
    """Like `_download_file`. If the model has no such file, the error says what it has instead."""
    import huggingface_hub

    repo = parse(location).repo
    try:
        return _download_file(repo, name, revision)
    except UserError:
        if not _is_known_absent(repo, name, revision):
            raise
    with explained_errors(f"{name} of {location}", "model"):
        names = huggingface_hub.list_repo_files(repo, revision=revision)
    _check_file_names(location, names)
    raise no_weights(location)


def _download_optional_file(repo: str, name: str, folder: str, commit: str) -> None:
    """Downloads a file, if the model has it."""
    if os.path.exists(os.path.join(folder, name)) or _is_known_absent(repo, name, commit):
        return
    try:
        _download_file(repo, name, commit)
    except UserError:
        if not _is_known_absent(repo, name, commit):
            raise


def _is_known_absent(repo: str, name: str, revision: str | None) -> bool:
    """Whether the Hub has said that this model lacks the file."""
    import huggingface_hub

    return _from_cache(repo, name, revision) is huggingface_hub._CACHED_NO_EXIST


def cached(repo: str, revision: str | None = None) -> str | None:
    """Returns the model's folder in the Hugging Face cache, if it holds all of `FILES`."""
    paths = [_from_cache(repo, name, revision) for name in FILES]
    return os.path.dirname(paths[0]) if all(isinstance(path, str) for path in paths) else None


def _from_cache(repo: str, name: str, revision: str | None) -> Any:
    import huggingface_hub

    try:
        return huggingface_hub.try_to_load_from_cache(repo, name, revision=revision)
    except ValueError:  # The name is not valid. The download will report that.
        return None


def _download_file(repo: str, name: str, revision: str | None) -> str:
    """Downloads one file into the Hugging Face cache, and returns the folder that holds it."""
    import huggingface_hub

    with explained_errors(f"{name} of {PREFIX}{repo}", "model"):
        return os.path.dirname(huggingface_hub.hf_hub_download(repo, name, revision=revision))
