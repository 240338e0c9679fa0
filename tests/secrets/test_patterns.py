"""Credentials are found by name and within lines, and what only resembles one is kept."""

import pytest

from hftrain.config.compose import load_config
from hftrain.config.credentials import has_lost_a_secret, redact_settings
from hftrain.masking import masked
from hftrain.publish.privacy import public_config
from hftrain.runs.secrets import redact

SECRETS = ["correcthorse", "pw", "Zq8sEcr3tVal9x"]


def stored(name, value):
    return redact_settings(value, ("callbacks", "c", *name.split(".")))


@pytest.mark.parametrize(
    "name",
    [
        *("clientSecret", "openai_key", "headers.PRIVATE-TOKEN", "dbPassword", "pwd", "smtp_pass", "api_keys"),
        *("accessToken", "APIKey", "passwords", "api_keys.judge", "env.JUDGE_KEY", "headers.X-Judge-Key"),
    ],
)
def test_a_credentials_name_is_enough(name):
    assert stored(name, "swordfish") == "<redacted>"
    assert has_lost_a_secret(("callbacks", "c", *name.split(".")), "<redacted>")


def test_an_unclear_name_is_judged_by_its_value():
    settings = {"pad_token": "reserved_token_250", "answer_key": "GoldAnswer2024", "sortKey": "created_at", "key": "id"}
    settings |= {"metric_key": "eval_rouge1_f", "first_pass": "draft", "max_api_tokens": 5, "stop_tokens": ["END"]}
    settings |= {"bypass": "all", "monkey": "Zq8sEcr3tVal9x", "ssh_key": "/home/ann/.ssh/id_ed25519"}
    assert redact({"trainer": settings}) == {"trainer": settings}
    assert {stored(name, SECRETS[-1]) for name in ("key", "judge_key", "judgeToken", "ldap_pass")} == {"<redacted>"}


def test_the_working_folder_is_no_password(tmp_path, monkeypatch):
    monkeypatch.setenv("PWD", str(tmp_path))
    settings = {"data": {"train": f"{tmp_path}/a.csv", "system": f"Look in {tmp_path}"}}
    assert redact(settings) == settings


@pytest.mark.parametrize(
    ("argument", "before"),
    [
        ("see https://{}@h.test/x now, pw", "ann:"),
        ("see (postgresql://{}@h.test/db).", "ann:it's/"),
        ("see https://h.test/x?key=billing&token={}, now", ""),
        ("see https://h.test/my file;apiKey={} now", ""),
        ("see /x?next=/y#access_token={}", ""),
        ("post to https://hooks.slack.com/services/{} now", "T1/B2/"),
        ("password={}&user=ann", ""),
        ("Server=h;Password={};", ""),
        ("ann:{}@proxy:8080", ""),
    ],
)
@pytest.mark.parametrize("secret", SECRETS)
def test_an_argument_loses_its_credential_and_nothing_else(argument, before, secret):
    given = argument.format(before + secret)
    values = {"callbacks": {"c": {"body": given}}, "data": {"system": given}}
    expected = values | {"callbacks": {"c": {"body": argument.format("<redacted secret>")}}}
    assert redact(values) == redact(expected) == public_config(values) == expected


def test_an_arguments_credential_is_kept_out_of_messages():
    body = "callbacks.c.body=see https://h.test/?token=correcthorse now"
    load_config(["model.name=m", "data.train=d", "callbacks.c._target_=a.b", body])
    assert masked("correcthorse was refused") == "<redacted> was refused"


@pytest.mark.parametrize(
    "text",
    [
        *("See https://h.test/?key=billing&policy=returns#top", "Get https://h.test/?token={token} or ?sig=$SIG"),
        *("Write to mailto:ann@h.test or cc:bob@h.test", "Password: ask the user", "Bearer responsibilities"),
    ],
)
def test_prose_in_an_argument_is_kept(text):
    assert stored("body", text) == text


@pytest.mark.parametrize(
    "line",
    [
        *('curl -H "Authorization: Token @@" h', "curl -H 'authorization: bearer @@' h", "curl -H X-Api-Key:@@ h"),
        *('curl --header "X-Api-Key:@@" h', 'curl -d "user=a&password=@@" h', 'curl --data "password=@@&a=b" h'),
        *("PGPASSWORD=@@ psql", "export OPENAI_KEY=@@; run", "export JUDGE_TOKEN=@@", "run --quiet --api-key @@ x"),
        *("curl --user=ann:@@ h", "curl -uann:@@ h", "curl -u 'ann:@@' h", "curl -x ann:@@@proxy:80 h"),
        *("wandb login @@ && run", "wandb login --relogin @@", "docker login -u ann -p @@ h", "mysql -u ann -p@@ db"),
    ],
)
def test_a_shell_line_loses_its_credential_and_keeps_a_variable(line):
    for secret in [*SECRETS, "<redacted>"]:
        assert stored("command", line.replace("@@", secret, 1)) == line.replace("@@", "<redacted>", 1)
    for variable in ("$TOKEN", "${MY_TOKEN}"):
        assert stored("command", kept := line.replace("@@", variable, 1)) == kept


@pytest.mark.parametrize(
    "line",
    [
        *("""curl -d '{"a":1,"token":"@@"}' h""", r"""curl -d "{\"clientSecret\": \"@@\"}" h"""),
        *('curl -H "Authorization: SSWS @@" h', 'curl -H "Cookie: a=b; id=@@" h', "export DB_PASS='a @@'"),
    ],
)
def test_a_quoted_credential_goes_whole(line):
    assert "swordfish" not in stored("command", line.replace("@@", "swordfish"))


@pytest.mark.parametrize(
    "line",
    [
        *("wandb login --relogin", "mkdir -p out && date -u +%H:%M", "docker run -u 1000:1000 a:b@sha256:12"),
        *("run --sort-key name --pad_token=x", 'echo "${HF_TOKEN:?unset}"', "echo Basic instructions_finished"),
        *("curl https://h.test/notify?msg=finished", 'curl -H "Authorization: Bearer $(cat token)" http://auth:80'),
    ],
)
def test_a_harmless_shell_line_is_kept(line):
    assert stored("command", line) == line
