"""AWS's chain of credentials, regions and endpoints, on mocks. test_s3.py checks signatures."""

import datetime
import json
import re
import sys
import time
from urllib.parse import parse_qsl

import pytest

from support.bits import assert_ranks_hold
from support.command import run
from support.every_format import MODEL

ADDRESS = "s3://checkpoint"
ROLE = "arn:aws:iam::1:role/reader"


def error(code):
    return f"<Error><Code>{code}</Code><Message>hush</Message></Error>"


def signer_of(asked):
    """The key, the region and the session token."""
    scope = re.search(r"Credential=(.*?)/\d+/(.*?)/", asked.headers["Authorization"] or "")
    return (*scope.groups(), asked.headers["x-amz-security-token"]) if scope else None


def issued(key, seconds=3600, token="Token"):
    expiry = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=seconds)
    keys = {"AccessKeyId": key, "SecretAccessKey": "hush", token: f"token-of-{key}"}
    return keys | {"Expiration": expiry.isoformat()}


def as_sts(keys):
    parts = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
    return f'<R xmlns="urn:sts"><Result><Credentials>{parts}</Credentials></Result></R>'


class Aws:
    def __init__(self, serve, checkpoint, patch):
        self.checkpoint, self.patch, self.serve = checkpoint, patch, serve
        self.s3 = serve(self.as_bucket)
        self.set(AWS_ENDPOINT_URL_S3=self.s3.url)

    def as_bucket(self, exchange):
        if "list-type" not in exchange.asked.query:
            return exchange.send_file("checkpoint/" + exchange.asked.path.rpartition("/")[2])
        names = sorted(path.name for path in self.checkpoint.iterdir())
        keys = "".join(f"<Contents><Key>{name}</Key></Contents>" for name in names)
        return exchange.answer(200, f"<ListBucketResult>{keys}</ListBucketResult>")

    def set(self, **variables):
        for name, value in variables.items():
            self.patch.setenv(name, str(value))

    def write(self, variable, text):
        path = self.checkpoint.parent / variable
        path.write_text(text)
        self.set(**{variable: path})

    def signers(self):
        self.s3.log.clear()
        run("inspect", ADDRESS).succeeded()
        return {signer_of(each) for each in self.s3.log}


@pytest.fixture
def aws(serve, checkpoint, monkeypatch):
    return Aws(serve, checkpoint, monkeypatch)


def test_each_source_gives_way_to_those_before_it(aws):
    assert aws.signers() == {None}

    def as_instance(exchange):
        if exchange.command == "PUT":
            return exchange.answer(200, "session")
        if exchange.headers["X-aws-ec2-metadata-token"] != "session":
            return exchange.answer(401)
        is_role = exchange.path == "/latest/meta-data/iam/security-credentials/reader"
        return exchange.answer(200, json.dumps(issued("INSTANCE")) if is_role else "reader")

    aws.set(AWS_EC2_METADATA_SERVICE_ENDPOINT=aws.serve(as_instance).url)
    assert aws.signers() == {None}
    aws.set(AWS_EC2_METADATA_DISABLED="false")
    assert aws.signers() == {("INSTANCE", "us-east-1", "token-of-INSTANCE")}

    container = aws.serve(lambda it: it.answer(200, json.dumps(issued("CONTAINER"))))
    aws.set(AWS_CONTAINER_CREDENTIALS_FULL_URI=container.url + "/keys")
    aws.write("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "pod\n")
    assert aws.signers() == {("CONTAINER", "us-east-1", "token-of-CONTAINER")}
    assert [each.headers["Authorization"] for each in container.log] == ["pod"]

    long_token = "t" * 2000 + "=="
    aws.write("AWS_CONFIG_FILE", "# Mine\r\n[default]\r\nregion = eu-west-1\r\n")
    keys = f"aws_access_key_id=FILE\naws_secret_access_key = s\naws_session_token = {long_token}"
    aws.write("AWS_SHARED_CREDENTIALS_FILE", f"[other]\naws_access_key_id = X\n[default]\n{keys}")
    assert aws.signers() == {("FILE", "eu-west-1", long_token)}

    sts = aws.serve(lambda it: it.answer(200, as_sts(issued("WEB", token="SessionToken"))))
    aws.set(AWS_ENDPOINT_URL_STS=sts.url, AWS_ROLE_ARN=ROLE)
    aws.write("AWS_WEB_IDENTITY_TOKEN_FILE", "a.b+c\n")
    assert aws.signers() == {("WEB", "eu-west-1", "token-of-WEB")}
    [form] = [dict(parse_qsl(each.body)) for each in sts.log]
    assert (form["Action"], form["RoleArn"]) == ("AssumeRoleWithWebIdentity", ROLE)
    assert form["WebIdentityToken"] == "a.b+c"

    aws.set(AWS_ACCESS_KEY_ID="ENV", AWS_SECRET_ACCESS_KEY="s", AWS_SESSION_TOKEN="t")
    aws.set(AWS_REGION="ap-south-1")
    assert aws.signers() == {("ENV", "ap-south-1", "t")}


def test_a_profile_that_takes_a_role_with_a_programs_keys(aws, tmp_path):
    sts = aws.serve(lambda it: it.answer(200, as_sts(issued("ROLE", token="SessionToken"))))
    (tmp_path / "keys.py").write_text(f"print({json.dumps(issued('PROGRAM'))!r})")
    aws.patch.delenv("AWS_ENDPOINT_URL_S3")
    aws.set(AWS_PROFILE="reader")
    config = f"""[profile reader]
role_arn = {ROLE}
source_profile = base
services = mine
[profile base]
credential_process = {sys.executable} {tmp_path / "keys.py"}
[services mine]
s3 =
  endpoint_url = {aws.s3.url}
sts =
  endpoint_url = {sts.url}
"""
    aws.write("AWS_CONFIG_FILE", config)
    assert aws.signers() == {("ROLE", "us-east-1", "token-of-ROLE")}
    assert [signer_of(each)[0] for each in sts.log] == ["PROGRAM"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("", "in neither"),
        ("[profile mine]\nsso_session = work", "export-credentials"),
        ("[profile mine]\nrole_arn = r\nsource_profile = mine", "no credentials to take its role"),
        ("[profile mine]\ncredential_process = echo hush", "gave no AccessKeyId"),
        ("[profile mine]\ncredential_process = false", "run it by hand"),
    ],
)
def test_a_profile_that_cannot_be_used_is_not_passed_over(config, words, aws):
    aws.set(AWS_PROFILE="mine")
    aws.write("AWS_CONFIG_FILE", config)
    outcome = run("inspect", ADDRESS)
    assert "hush" not in outcome.failed(outcome.status or 1, ADDRESS, words)
    assert aws.s3.log == []


def test_a_role_that_is_refused(aws):
    sts = aws.serve(lambda it: it.answer(403, error("AccessDenied")))
    aws.set(AWS_ENDPOINT_URL_STS=sts.url, AWS_ROLE_ARN=ROLE)
    aws.write("AWS_WEB_IDENTITY_TOKEN_FILE", "hush")
    assert "hush" not in run("inspect", ADDRESS).failed(1, ROLE, "AccessDenied")


@pytest.mark.parametrize("is_foretold", [True, False])
def test_keys_that_expire_during_the_load(is_foretold, aws, load):
    def issue(exchange):
        is_first = len(container.log) == 1
        keys = issued("OLD", 2 if is_foretold else 3600) if is_first else issued("NEW")
        exchange.answer(200, json.dumps(keys))

    def respond(exchange):
        if exchange.is_for_weights and signer_of(exchange.asked)[0] == "OLD":
            refused.append(exchange.path)
            return exchange.answer(400, error("ExpiredToken"))
        if is_foretold and "model-00001" in exchange.path and not exchange.is_for_weights:
            time.sleep(1.1)
        return aws.as_bucket(exchange)

    container, refused, aws.s3.respond = aws.serve(issue), [], respond
    aws.set(AWS_CONTAINER_CREDENTIALS_FULL_URI=container.url)
    assert_ranks_hold(load(ADDRESS).ranks, [MODEL.hf_tensors()])
    assert bool(refused) != is_foretold


def test_a_bucket_in_another_region(aws, load):
    def respond(exchange):
        if signer_of(exchange.asked)[1] == "eu-north-1":
            return aws.as_bucket(exchange)
        return exchange.answer(301, error("Moved"), {"x-amz-bucket-region": "eu-north-1"})

    aws.s3.respond = respond
    aws.set(AWS_ACCESS_KEY_ID="ENV", AWS_SECRET_ACCESS_KEY="s")
    assert_ranks_hold(
        load(ADDRESS + "/", "--tp", 1, "--dp", 2, ranks=2).ranks[:1], [MODEL.hf_tensors()]
    )


def test_one_who_may_read_but_not_list(aws):
    def respond(exchange):
        is_there = (aws.checkpoint.parent / exchange.asked.path[1:]).is_file()
        return exchange.send_file() if is_there else exchange.answer(403, error("AccessDenied"))

    aws.s3.respond = respond
    assert aws.signers() == {None}


def test_a_bucket_as_the_hosts_name(aws):
    """The mock is the proxy, so that no name is looked up."""
    aws.set(http_proxy=aws.s3.url, AWS_ENDPOINT_URL_S3="http://store.invalid")
    aws.write("AWS_CONFIG_FILE", "[default]\ns3 =\n    addressing_style = virtual\n")
    aws.signers()
    assert {each.headers["Host"] for each in aws.s3.log} == {"checkpoint.store.invalid"}
