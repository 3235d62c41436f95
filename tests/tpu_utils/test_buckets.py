"""Bucket folders, the access probe, and TensorFlow's own client, against loopback servers."""

# ruff: noqa: F811
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cloud_storage import gcs, s3  # noqa: F401
from tests.conftest import raises
from tests.gcs_api import ACCOUNT
from tpu_utils import access, buckets, storage


@pytest.fixture(params=["gcs", "s3"])
def service(request):
    return request.getfixturevalue(request.param)


def upload(folder, tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content)
    folder.upload(str(path), name, buckets.crc32c(str(path)))


def test_crc32c_gives_the_standard_check_value(tmp_path):
    (tmp_path / "digits").write_bytes(b"123456789")
    assert buckets.crc32c(str(tmp_path / "digits")) == "4waSgw=="  # 0xE3069283


def test_a_folder_stores_lists_reads_and_deletes(service, tmp_path):
    folder = buckets.open_folder(service.url("my data/"))
    folder.check_access()
    assert service.objects == {} == folder.checksums()
    upload(folder, tmp_path, "digits", b"123456789")
    upload(folder, tmp_path, "é +%[1]", b"")
    folder.write("nested/state.json", b"{}")
    buckets.open_folder(service.url()).write("my data-2", b"a neighbour")
    assert folder.checksums() == {"digits": "4waSgw==", "é +%[1]": "AAAAAA=="}
    assert service.objects["my data/digits"] == folder.read("digits") == b"123456789"
    assert folder.read("é +%[1]") == b""
    assert folder.read("nested/state.json") == b"{}"
    folder.delete("digits")
    folder.delete("digits")
    assert folder.read("digits") is None
    assert "my data/digits" not in service.objects


def test_a_missing_bucket_is_named(service):
    folder = buckets.open_folder(service.url("data").replace(service.bucket, "absent"))
    for call in (folder.check_access, folder.checksums):
        with raises("no_such_bucket") as raised:
            call()
        assert "absent" in str(raised.value)


def test_threads_upload_through_503s(gcs, tmp_path):
    contents = {f"shard-{i}": random.Random(i).randbytes(100) for i in range(25)}
    contents["large"] = random.Random(0).randbytes(9 << 20)  # Over 8 MiB, uploads are resumable.
    gcs.fail("POST.*shard", times=3)
    gcs.fail("PUT")
    folder = buckets.open_folder(gcs.url("data"))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: upload(folder, tmp_path, name, contents[name]), contents))
    assert gcs.failures == 4
    assert gcs.objects == {f"data/{name}": content for name, content in contents.items()}
    assert folder.checksums().keys() == contents.keys()


def test_an_upload_damaged_on_the_way_is_not_stored(gcs, tmp_path):
    gcs.corrupt_uploads = True
    folder = buckets.open_folder(gcs.url("data"))
    with raises("storage_request_failed"):
        upload(folder, tmp_path, "shard", b"records")
    with raises("storage_request_failed"):
        folder.write("manifest.json", b"{}")
    assert gcs.objects == {}


@pytest.mark.parametrize("url", ["gs://", "gs:///data", "gs://My Bucket/x", "s3://", "/data"])
def test_a_url_without_a_bucket_is_refused(url):
    with raises("bad_bucket_url"):
        buckets.open_folder(url)


def test_missing_google_credentials_are_reported(gcs, monkeypatch, tmp_path):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "missing.json"))
    with raises("no_credentials"):
        buckets.open_folder(gcs.url("data"))


def test_missing_aws_credentials_are_reported(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with raises("no_credentials"):
        buckets.open_folder(s3.url("data")).check_access()


def test_missing_boto3_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with raises("missing_extra"):
        buckets.open_folder("s3://bucket/data")


@pytest.mark.parametrize(
    "probe",
    [
        lambda url: access.check(url, write=True),
        lambda url: buckets.open_folder(url).check_access(),
    ],
    ids=["tensorflow", "google-cloud-storage"],
)
def test_a_refusal_names_the_bucket_the_account_and_the_grant(gcs, probe):
    probe(gcs.url("run"))
    assert gcs.written and gcs.objects == {}
    gcs.access = "read"
    with raises("permission_denied") as refusal:
        probe(gcs.url("run"))
    assert str(refusal.value).endswith(
        f"gcloud storage buckets add-iam-policy-binding gs://{gcs.bucket} "
        f"--member=serviceAccount:{ACCOUNT} --role=roles/storage.objectAdmin"
    )
    gcs.access = "anonymous"
    with raises("no_credentials"):
        probe(gcs.url("run"))


def test_a_refusal_that_names_no_account_keeps_its_reason():
    error = access.refusal("gs://pets/run", True, "Provided scope(s) are not authorized")
    assert "Provided scope(s) are not authorized" in str(error)
    assert error.code == "permission_denied"


@pytest.mark.both_stacks
def test_the_read_probe_needs_only_read_access(gcs):
    gcs.access = "read"
    access.check(gcs.url("data"), write=False)
    with raises("no_such_bucket"):
        access.check("gs://absent/data", write=False)
    gcs.access = "none"
    with raises("permission_denied") as refusal:
        access.check(gcs.url("data"), write=False)
    assert f"{ACCOUNT} --role=roles/storage.objectViewer" in str(refusal.value)


def test_a_local_probe_leaves_nothing(tmp_path):
    access.check(str(tmp_path / "new" / "run"), write=True)
    access.check(str(tmp_path / "new" / "run"), write=False)
    assert os.listdir(tmp_path) == []


def test_paths_that_cannot_be_written_are_refused(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    for path in ("file", "file/run", "link/run"):
        with raises("not_a_folder"):
            access.check(str(tmp_path / path), write=True)
    with raises("unsupported_url"):
        access.check("s3://bucket/data", write=False)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read and write anywhere")
def test_local_permissions_are_probed(tmp_path):
    (tmp_path / "closed").mkdir(mode=0)
    with raises("permission_denied"):
        access.check(str(tmp_path / "closed" / "run"), write=False)
    with raises("not_writable"):
        access.check(str(tmp_path / "closed" / "run"), write=True)
    (tmp_path / "closed").chmod(0o700)


@pytest.mark.both_stacks
def test_storage_works_through_tensorflows_client(gcs, tmp_path):
    content = random.Random(0).randbytes(3 << 20)
    storage.write_bytes(gcs.url("run[1]/large"), content)
    storage.write_bytes(gcs.url("run[1]/empty"), b"")
    storage.copy(gcs.url("run[1]/large"), gcs.url("run[1]/archive/copy"))
    storage.gfile().rename(gcs.url("run[1]/archive"), gcs.url("run[1]/best"))
    assert gcs.names("run[1]") == ["best/copy", "empty", "large"]
    assert storage.names_in(gcs.url("run[1]")) == ["best", "empty", "large"]
    assert storage.read_bytes(gcs.url("run[1]/best/copy")) == content
    assert storage.read_bytes(gcs.url("run[1]/empty")) == b""
    assert not storage.is_folder(gcs.url("run[1]/large"))
    storage.remove(gcs.url("run[1]"))
    assert gcs.objects == {}


@pytest.mark.both_stacks
def test_a_folder_that_cannot_be_listed_does_not_look_empty(gcs):
    import tensorflow as tf

    gcs.put("run/model.ckpt-5.index", b"")
    gcs.access = "none"
    with pytest.raises(tf.errors.PermissionDeniedError):
        storage.names_in(gcs.url("run"))


@pytest.mark.both_stacks
def test_a_failed_copy_leaves_the_target_as_it_was(gcs):
    import tensorflow as tf

    gcs.put("archive/model.index", b"the best so far")
    with pytest.raises(tf.errors.NotFoundError):
        storage.copy(gcs.url("run/pruned.index"), gcs.url("archive/model.index"))
    assert gcs.objects == {"archive/model.index": b"the best so far"}
