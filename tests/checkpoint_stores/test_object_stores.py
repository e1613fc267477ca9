"""Blob on Azurite and S3 on MinIO, with a proxy that plays the faults of the real services."""

import asyncio
import itertools
import json
import re
import shutil
import time
import traceback
from collections import Counter
from datetime import UTC, datetime, timedelta

import boto3
import pytest
import trustme
from azure.storage.blob import ContainerClient, generate_container_sas
from azure.storage.blob.aio import ContainerClient as AsyncContainerClient

from checkpoint_stores import BlobPartitionManager, S3PartitionManager, blob, s3
from eventproc import (
    ConfigurationError,
    EventHubClient,
    EventPosition,
    EventProcessor,
    OwnershipLostError,
    PartitionManager,
    StoreError,
)
from eventproc.coordination.records import Keys
from tests import FIXTURES, ROOT
from tests.conftest import extra, on_clouds, started
from tests.support.helpers import QUICK, checkpoint, fill, numbered, recorder, run_to_end, until
from tests.support.http_proxy import Reply, refusal
from tests.support.object_stores import ACCOUNT, ACCOUNT_KEY, running_azurite
from tests.support.secured import Credential

SLOWER = {**QUICK, "load_balancing": {"interval": 1, "lease_duration": 30}}


def is_listing(request):
    return request.method == "GET" and re.search("comp=list|list-type=2", request.path)


async def refused_start(client, manager):
    await client.create_topic()
    with pytest.raises(ConfigurationError) as caught:
        await EventProcessor(client, "g", recorder(), **QUICK).start(manager)
    return "".join(traceback.format_exception(caught.value))


@on_clouds("blob", "s3")
async def test_any_names_are_stored_safely_and_never_collide(cloud, url):
    groups = ["g", "G", "g.", "g/", "..", "../g", "a b", "a+b", "a%20b", "a~20b"]
    groups += ["\u00e9", "e\u0301", "$Default", "a\\b?#&"]
    groups += ["x" * 254 + "1", "x" * 254 + "2", "汉" * 255, "g/partitions/0", "g@record"]
    pairs = [("t", group) for group in groups] + [("T", "g"), ("t.", "g"), ("t" * 249, "汉" * 255)]
    manager = cloud.manager("p" * 200 + "/ü +&/" + "p" * 200)
    for topic in {topic for topic, _ in pairs}:
        async with EventHubClient(url, topic) as client:
            await fill(client, 1)
    for expected in [0], []:
        for topic, group in pairs:
            handler = recorder()
            job = EventProcessor(url, group, handler, topic, stop_at=EventPosition.latest(), **QUICK)
            async with job.running(manager):
                await job.wait()
            assert handler.offsets() == expected, (topic, group)
    plans = [json.loads(manager.read(key)[0]) for key in manager.list("groups/") if key.endswith("/plan")]
    assert sorted((plan["topic"], plan["group"]) for plan in plans) == sorted(pairs)


@on_clouds("blob", "s3")
def test_prefixes_keep_managers_apart_and_other_objects_are_left_out(cloud):
    managers = [cloud.manager(prefix) for prefix in ("", "a", "ab", "a/b")]
    versions = [manager.write("k", b"1", None) for manager in managers]
    cloud.put("a/format-1/groups", b"")  # a directory, as a hierarchical namespace lists it
    assert [manager.list("") for manager in managers] == [{"k": version} for version in versions]
    assert cloud.manager("/a/").read("k") == (b"1", versions[1])
    for bad in "a//b", "a/../b", "a\\b", "x" * 501, "a\n", 5:
        with pytest.raises(ConfigurationError, match="prefix must be"):
            cloud.manager(bad)
    with pytest.raises(ConfigurationError, match="not a key"):
        managers[1].write("../k", b"", None)


@on_clouds("blob", "s3")
async def test_format_1_objects_are_resumed(cloud, tmp_path, errors):
    fixtures = FIXTURES / "format-1"
    shutil.copytree(fixtures / "log", tmp_path / "log")
    for name, record in json.loads((fixtures / "objects.json").read_text()).items():
        cloud.put(name, json.dumps(record).encode())
    handler = recorder()
    async with EventHubClient(f"local://{tmp_path}/log", "Orders") as client:
        await run_to_end(client, handler, cloud.manager("app"), errors)
    assert handler.seen == [("0", 2)] and sorted(handler.starts) == [("0", 3), ("1", 3)] and not errors


@on_clouds("blob", "s3")
async def test_start_names_a_container_or_bucket_that_is_missing(cloud, client):
    manager = cloud.manager(name="mistyped")
    assert re.search("'mistyped'.*create it", await refused_start(client, manager))
    for call in lambda: manager.read("k"), lambda: manager.write("k", b"", "1"), lambda: manager.list(""):
        with pytest.raises(ConfigurationError, match="mistyped"):
            call()


@on_clouds("blob", "s3")
async def test_start_names_wrong_credentials(cloud, client):
    said = await refused_start(client, cloud.manager(key="d3Jvbmcta2V5"))
    assert cloud.name in said and "check the credentials" in said and "d3Jvbmcta2V5" not in said


@on_clouds()
@pytest.mark.parametrize("denied", ["GET", "PUT", "DELETE", "list"])
async def test_start_needs_each_of_the_four_permissions(cloud, client, denied):
    def handle(request, forward):
        if denied == ("list" if is_listing(request) else request.method):
            return refusal(403, "AccessDenied")
        return forward(request)

    cloud.proxy.handle = handle
    assert "check the credentials, and that they allow" in await refused_start(client, cloud.manager())


@on_clouds("s3-proxied")
def test_a_403_is_never_taken_for_an_absent_record(cloud):
    cloud.proxy.handle = lambda *_: refusal(403, "AccessDenied")
    with pytest.raises(ConfigurationError, match="s3:ListBucket"):
        cloud.manager().read("k")


@on_clouds("s3-proxied")
@pytest.mark.parametrize(
    ("dropped", "words"), [("if-none-match", "a second create"), ("if-match", "a stale version")]
)
async def test_a_service_that_ignores_a_condition_is_refused(cloud, client, dropped, words):
    direct = cloud.direct

    def ignoring(request, forward):
        if dropped not in request.headers:
            return forward(request)
        name = request.path.split("/", 2)[2].replace("%40", "@")
        return Reply(200, {"etag": direct.put_object(Bucket=cloud.name, Key=name, Body=request.body)["ETag"]})

    cloud.proxy.handle = ignoring
    assert words in await refused_start(client, cloud.manager())
    assert cloud.names() == []


@on_clouds("s3-proxied")
async def test_a_service_that_rejects_conditions_is_refused(cloud, client):
    cloud.proxy.handle = lambda r, forward: (
        refusal(501, "NotImplemented") if r.method == "PUT" else forward(r)
    )
    assert "lacks conditional writes" in await refused_start(client, cloud.manager())


@on_clouds("s3-proxied")
@pytest.mark.parametrize("wants_quotes", [True, False])
async def test_the_form_of_etag_that_a_service_wants_is_found_once(
    cloud, client, topic, errors, wants_quotes
):
    def in_wrong_form(request):
        return "if-match" in request.headers and request.headers["if-match"].startswith('"') != wants_quotes

    cloud.proxy.handle = lambda r, forward: (
        refusal(412, "PreconditionFailed") if in_wrong_form(r) else forward(r)
    )
    await fill(client, 2)
    await run_to_end(client, recorder(), manager := cloud.manager(), errors)
    assert checkpoint(manager, topic) == 2 and not errors
    assert sum(map(in_wrong_form, cloud.proxy.requests)) == (0 if wants_quotes else 1)


@on_clouds()
@pytest.mark.parametrize(
    ("status", "code"),
    [(503, "SlowDown"), (503, "ServerBusy"), (500, "InternalError"), (409, "ConditionalRequestConflict")],
)
async def test_throttling_and_conflicts_are_waited_out_quietly(cloud, client, topic, errors, status, code):
    count = itertools.count()
    cloud.proxy.handle = lambda r, forward: refusal(status, code) if next(count) % 3 == 0 else forward(r)
    await fill(client, 3)
    handler = recorder()
    await run_to_end(client, handler, cloud.manager(), errors, **SLOWER)
    cloud.proxy.handle = lambda request, forward: forward(request)
    assert handler.offsets() == [0, 1, 2] and checkpoint(cloud.manager(), topic) == 3 and not errors


@on_clouds()
async def test_lasting_throttling_is_reported_and_met_with_fewer_requests(cloud, client, errors):
    await client.create_topic()
    async with EventProcessor(client, "g", recorder(), **SLOWER).running(
        cloud.manager(), errors
    ) as processor:
        before, cloud.proxy.handle = cloud.proxy.handle, lambda *_: refusal(503, "SlowDown")
        await until(lambda: len(errors) >= 2)
        assert "SlowDown (HTTP 503)" in str(errors[0][0]) and not processor.status().healthy
        since, count = time.monotonic(), len(cloud.proxy.requests)
        await until(lambda: len(errors) >= 4)
        # The heartbeat and the listing each pause for a quarter of an interval or more.
        assert len(cloud.proxy.requests) - count <= 2 * (4 * (time.monotonic() - since) + 1)
        cloud.proxy.handle = before
        await until(lambda: processor.status().healthy)


@on_clouds("s3-proxied")
async def test_a_service_that_allows_one_write_a_second_to_a_key(cloud, client, topic, errors):
    written = {}

    def limited(request, forward):
        if request.method == "PUT":
            if time.monotonic() < written.get(request.path, 0) + 1:
                return refusal(429, "TooManyRequests")
            written[request.path] = time.monotonic()
        return forward(request)

    cloud.proxy.handle = limited
    await fill(client, 2)
    await run_to_end(client, recorder(), manager := cloud.manager(), errors, load_balancing={})
    assert checkpoint(manager, topic) == 2 and not errors


@on_clouds()
@pytest.mark.parametrize("fault", ["cut", "resent on the way"])
async def test_every_write_may_be_stored_and_lose_its_reply(cloud, client, topic, errors, fault):
    seen = set()

    def losing(request, forward):
        reply = forward(request)
        if request.method != "PUT" or request.body in seen:
            return reply
        seen.add(request.body)
        return None if fault == "cut" else forward(request)

    cloud.proxy.handle = losing
    await fill(client, 3, 3)
    handler, manager = recorder(), cloud.manager()
    await run_to_end(client, handler, manager, errors, **SLOWER)
    assert len(handler.seen) == 6 and sorted(handler.starts) == [("0", 1), ("1", 1)] and not errors
    assert checkpoint(manager, topic, 0) == checkpoint(manager, topic, 1) == 3


@on_clouds()
def test_a_call_to_a_silent_service_is_made_once_and_ends_on_the_users_own_client(cloud, monkeypatch):
    monkeypatch.setattr(s3, "TIMEOUT", 0.1)
    monkeypatch.setitem(blob.ONE_ATTEMPT, "read_timeout", 0.1)
    cloud.proxy.handle = lambda *_: cloud.proxy.closing.wait() and None
    manager = cloud.manager()
    calls = [(manager.read, "k"), (manager.list, ""), (manager.write, "k", b"1", None), (manager.delete, "k")]
    for method, *arguments in calls:
        with pytest.raises(StoreError, match=r"(?i)time"):
            method(*arguments)
    assert len(cloud.proxy.requests) == len(calls)


@on_clouds("s3-proxied")
@pytest.mark.parametrize(
    ("code", "kind"), [("RequestTimeout", StoreError), ("ExpiredToken", ConfigurationError)]
)
def test_s3s_400s_are_told_apart_and_not_retried_by_boto3(cloud, code, kind):
    cloud.proxy.handle = lambda *_: refusal(400, code)
    with pytest.raises(kind, match=code):
        cloud.manager().read("k")
    assert len(cloud.proxy.requests) == 1


@on_clouds("s3-proxied")
@pytest.mark.parametrize(
    ("status", "code"), [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")]
)
def test_a_bucket_is_followed_to_its_region(cloud, status, code):
    def elsewhere(request, forward):
        if "/eu-west-1/" in request.headers["authorization"]:
            return forward(request)
        body = f"<Error><Code>{code}</Code><Region>eu-west-1</Region></Error>".encode()
        return Reply(status, {"x-amz-bucket-region": "eu-west-1"}, body)

    cloud.proxy.handle = elsewhere
    assert cloud.manager().write("k", b"1", None) and len(cloud.proxy.requests) == 2


@on_clouds("s3-proxied")
def test_the_users_own_calls_on_a_shared_client_keep_their_retries(cloud):
    client, count = cloud.client(), itertools.count()
    S3PartitionManager(cloud.name, client=client).list("")
    cloud.proxy.handle = lambda r, forward: forward(r) if next(count) else refusal(503, "SlowDown")
    assert client.list_objects_v2(Bucket=cloud.name)["ResponseMetadata"]["RetryAttempts"] == 1


@on_clouds()
async def test_a_store_that_is_silent_past_the_lease_stops_work_until_it_is_back(cloud, client, errors):
    await fill(client, 1)
    handler, timings = recorder(), {"interval": 0.3, "lease_duration": 3}
    processor = EventProcessor(client, "g", handler, **QUICK | {"load_balancing": timings})
    async with processor.running(cloud.manager(), errors):
        await until(lambda: processor.status().partitions["0"].checkpoint == 1)
        before = cloud.proxy.handle
        cloud.proxy.handle = lambda request, forward: forward(request) and cloud.proxy.closing.wait() and None
        await until(lambda: errors.of(OwnershipLostError))
        await client.send(numbered(1))
        assert "no answer" in str(errors[0][0]) and not processor.status().healthy
        cloud.proxy.handle = before
        await until(lambda: len(handler.seen) == 2)
    assert handler.offsets() == [0, 1] and handler.starts == [("0", 1), ("0", 2)]


@on_clouds("s3")
async def test_a_late_heartbeat_that_minio_lets_through_revives_nobody(cloud, client, topic):
    await fill(client, 1)
    manager, key = cloud.manager(), Keys(topic, "g").member("gone-1")
    beat = b'{"format": 1, "lease_duration": 0.2, "closed": false}'
    version = manager.write(key, beat, None)
    manager.delete(key)
    assert manager.write(key, beat, version), "MinIO replaces a record that is absent"
    handler, timings = recorder(), {"interval": 0.3, "lease_duration": 3}
    async with EventProcessor(client, "g", handler, load_balancing=timings).running(manager):
        await until(lambda: handler.seen and manager.read(key) is None)


@on_clouds("s3-proxied")
def test_a_write_does_not_wait_between_its_headers_and_its_body(cloud):
    assert cloud.manager().write("k", b"1", None) and "expect" not in cloud.proxy.requests[0].headers


@on_clouds("blob")
def test_a_leased_blob_is_an_error_and_not_a_lost_race(cloud):
    manager = cloud.manager()
    version = manager.write("k", b"1", None)
    cloud.direct.get_blob_client("format-1/k@record").acquire_lease()
    with pytest.raises(StoreError, match="LeaseIdMissing"):
        manager.write("k", b"2", version)


@on_clouds("blob-proxied")
def test_a_large_blob_replaced_between_its_parts_is_not_taken_for_absent(cloud):
    parts = {"max_single_get_size": 1024, "max_chunk_get_size": 1024}
    container = ContainerClient.from_connection_string(cloud.connection_string(), cloud.name, **parts)
    cloud.put("format-1/k@record", bytes(3000))

    def replacing(request, forward):
        reply = forward(request)
        cloud.direct.upload_blob("format-1/k@record", bytes(3000), overwrite=True)
        return reply

    cloud.proxy.handle = replacing
    with pytest.raises(StoreError, match="ConditionNotMet"):
        BlobPartitionManager(container).read("k")


@on_clouds("s3-proxied", extra("blob-proxied"))
@pytest.mark.parametrize("partitions", [32, pytest.param(1024, marks=pytest.mark.extra)])
async def test_a_quiet_group_makes_two_requests_per_worker_per_interval(cloud, client, errors, partitions):
    await client.create_topic(partitions)
    await client.send(numbered(partitions))
    interval, handler, manager = 1, recorder(), cloud.manager()
    options = {"load_balancing": {"interval": interval, "lease_duration": 60, "handoff_timeout": 60}}
    workers = [EventProcessor(client, "g", handler, checkpoint_interval=1, **options) for _ in range(3)]

    def settled():
        shares = [worker.status().partitions.values() for worker in workers]
        done = [sum(each.checkpoint == 1 and each.state == "running" for each in share) for share in shares]
        return sum(done) == partitions and max(done) - min(done) <= 1

    async def each_worker_beats(times):
        first = len(cloud.proxy.requests)

        def done():
            beats = Counter(heartbeats_in(cloud.proxy.requests[first:]))
            return len(beats) == len(workers) and min(beats.values()) >= times

        await until(done, pause=0.05)

    def heartbeats_in(requests):
        return [request.path for request in requests if request.method == "PUT" and "member" in request.path]

    await asyncio.gather(*(worker.start(manager, errors) for worker in workers))
    try:
        await until(settled, timeout=600, pause=0.2)
        await each_worker_beats(3)  # two whole intervals, for the last worker to read the last plan
        since, before = time.monotonic(), len(cloud.proxy.requests)
        await each_worker_beats(5)
        requests, intervals = cloud.proxy.requests[before:], (time.monotonic() - since) / interval
    finally:
        await asyncio.gather(*(worker.stop(120) for worker in workers))
    print(f"\n{len(requests) / len(workers) / intervals:.2f} requests per worker per interval")
    heartbeats = heartbeats_in(requests)
    listings = [request for request in requests if is_listing(request)]
    assert len(heartbeats) + len(listings) == len(requests) and len(set(heartbeats)) == len(workers)
    # A window that is not a whole number of intervals can hold one more of each.
    assert max(len(heartbeats), len(listings)) <= len(workers) * (int(intervals) + 1)


@on_clouds("blob", "s3")
def test_a_url_leads_to_the_same_records_as_a_client(cloud):
    version = cloud.manager("a b/c").write("k", b"1", None)
    url = cloud.url.replace(cloud.name, f"{cloud.name}/a%20b/c")
    kind = type(PartitionManager.from_url(url))
    for manager in PartitionManager.from_url(url), kind(url), kind(cloud.url, "a b/c"):
        assert manager.read("k") == (b"1", version)
    with pytest.raises(ConfigurationError, match="only one"):
        kind(url, "other")


@on_clouds("blob-proxied")
async def test_a_signed_url_with_the_documented_permissions_is_enough_and_stays_secret(cloud, client, topic):
    expiry = datetime.now(UTC) + timedelta(hours=1)
    token = generate_container_sas(ACCOUNT, cloud.name, ACCOUNT_KEY, permission="rwdl", expiry=expiry)
    manager = BlobPartitionManager(f"http://127.0.0.1:{cloud.port}/{ACCOUNT}/{cloud.name}?{token}")
    await fill(client, 2)
    await run_to_end(client, recorder(), manager)
    assert checkpoint(manager, topic) == 2
    for reply in None, refusal(403, "AuthenticationFailed"):
        cloud.proxy.handle = lambda *_, reply=reply: reply
        with pytest.raises((StoreError, ConfigurationError)) as caught:
            manager.read("k")
        assert token.partition("sig=")[2][:10] not in repr(
            [manager, traceback.format_exception(caught.value)]
        )


@on_clouds("s3")
async def test_the_documented_policy_is_enough_and_none_of_it_can_go(cloud, client, topic, errors):
    page = (ROOT / "docs/operating/cloud.md").read_text()
    policy = re.search("```json\n(.*?)```", page, re.DOTALL)[1].replace("BUCKET", cloud.name)
    endpoint = f"http://127.0.0.1:{cloud.port}"

    def manager_under(policy):
        role = {"RoleArn": "arn:minio:iam:::role/unused", "RoleSessionName": "test", "Policy": policy}
        keys = boto3.client("sts", endpoint_url=endpoint).assume_role(**role)["Credentials"]
        session = boto3.Session(keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"])
        return S3PartitionManager(cloud.name, "PREFIX", session.client("s3", endpoint_url=endpoint))

    await fill(client, 2)
    await run_to_end(client, recorder(), manager := manager_under(policy), errors)
    assert checkpoint(manager, topic) == 2 and not errors
    for action in "ListBucket", "GetObject", "PutObject", "DeleteObject":
        other = "GetBucketLocation" if action == "ListBucket" else "GetObjectTagging"
        with pytest.raises(ConfigurationError, match="AccessDenied"):
            await EventProcessor(client, "g", recorder()).start(manager_under(policy.replace(action, other)))


@pytest.fixture
def azurite_with_tokens(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    authority.cert_pem.write_to_path(tmp_path / "trust.pem")
    yield from started(
        running_azurite("--oauth", "basic", "--cert", tmp_path / "cert.pem", "--key", tmp_path / "key.pem")
    )


@pytest.mark.slow
def test_a_url_with_no_secret_signs_in_with_the_default_credential(
    azurite_with_tokens, tmp_path, monkeypatch
):
    claims = {"aud": "https://storage.azure.com", "iss": "https://sts.windows.net/tenant/", "nbf": 1}
    credential, account = Credential(**claims), f"https://127.0.0.1:{azurite_with_tokens}/{ACCOUNT}"
    monkeypatch.setattr("azure.identity.DefaultAzureCredential", lambda: credential)
    with pytest.raises(ConfigurationError, match="CERTIFICATE_VERIFY_FAILED"):
        BlobPartitionManager(f"{account}/box").read("k")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "trust.pem"))
    ContainerClient(account, "box", credential).create_container()
    version = BlobPartitionManager(f"{account}/box").write("k", b"1", None)
    assert PartitionManager.from_url(f"blob://box?account_url={account}").read("k") == (b"1", version)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: S3PartitionManager("s3://key:secret@bucket"), "no credentials in it"),
        (lambda: S3PartitionManager("s3://bucket?password=secret"), "s3://BUCKET"),
        (lambda: S3PartitionManager("https://bucket.invalid/secret"), "s3://BUCKET"),
        (lambda: S3PartitionManager("s3://b?endpoint_url=http://me:secret@127.0.0.1:1"), "no credentials"),
        (lambda: S3PartitionManager("s3://b?endpoint_url=nowhere"), "Invalid endpoint"),
        (lambda: S3PartitionManager("b", client=object()), r"boto3.client\('s3'\)"),
        (lambda: S3PartitionManager(object()), "client="),
        (lambda: BlobPartitionManager("blob://box"), "set AZURE_STORAGE_CONNECTION_STRING"),
        (lambda: BlobPartitionManager("AccountName=a;AccountKey=secret"), "blob://CONTAINER"),
        (lambda: BlobPartitionManager("https://a.blob.invalid/box/path?sig=secret"), "prefix="),
        (lambda: BlobPartitionManager("https://a.blob.invalid/?sig=secret"), "malformed"),
        (lambda: BlobPartitionManager("https://a.blob.invalid/box&sig=secret?sig=1"), "precedes a SAS"),
        (lambda: BlobPartitionManager(object.__new__(AsyncContainerClient)), "not the aio one"),
    ],
)
def test_bad_arguments_are_explained_and_not_repeated(make, words):
    with pytest.raises(ConfigurationError, match=words) as caught:
        make()
    assert "secret" not in str(caught.value)
