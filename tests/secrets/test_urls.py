"""A URL's credentials reach its server, and nothing else."""

import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import pytest

import hftrain
from hftrain.config.compose import load_config
from hftrain.config.urls import redact_url
from hftrain.readers.remote import download
from hftrain.runs.folder import read_state
from tests.runs.helpers import at

ROWS = b"text\none\n"


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("https://h.test/a.csv?auth=abc&jwt=a.b.c", "https://h.test/a.csv?auth=<redacted>&jwt=<redacted>"),
        ("https://h.test/a?anything=a-long-value&x=1", "https://h.test/a?anything=<redacted>&x=1"),
        ("https://h.test/a?QUJDREVGR0hJSktMTU5PUA==", "https://h.test/a?<redacted>"),
        ("https://h.test/a?file=b%3Fsig%3Dabc#token=abc", "https://h.test/a?file=<redacted>"),
        ("https://h.test/a;jsessionid=abc?page=2", "https://h.test/a;jsessionid=<redacted>?page=2"),
        ("https://h.test/a;token=abc/b.csv;v=1;sig=abc", "https://h.test/a;token=<redacted>/b.csv;v=1;sig=<redacted>"),
        ("https://h.test/a?pw=swordfish&x=correcthorse", "https://h.test/a?pw=<redacted>&x=<redacted>"),
        *((url, url) for url in ("https://h.test/a?category=billing&st=CA#gid=123", "https://h.test/a#usage")),
        *((url, url) for url in ("https://h.test/tq?tqx=out:csv&range=A1:C99", "https://h.test/a?from=2024-01-31")),
        ("https://a-token@h.test/a", "https://<redacted>@h.test/a"),
        ("s3://id:a/b+c@bucket/a", "s3://<redacted>@bucket/a"),
        ("https://hooks.slack.com/services/T1/B2/abc", "https://hooks.slack.com/services/<redacted>"),
        *((url, url) for url in ("https://h.test/export?format=csv&gid=123456", "http://[::1]:80/a@v1.2/b.csv")),
        *((url, url) for url in ("ssh://git@h.test/a", "hf://datasets/me/set@main/a.csv")),
    ],
)
def test_what_is_stored_of_a_url(given, stored):
    assert redact_url(given) == stored == redact_url(stored)


@pytest.mark.parametrize("spell", [str, lambda text: quote(text, safe="")], ids=["as typed", "percent-encoded"])
@pytest.mark.parametrize("password", ["p@ss:w0rd", "a/b?c#d", "größe & 100% [x]", "a,b=c$d+e"])
def test_a_login_downloads(serve, password, spell):
    server = serve({"a.csv": ROWS}, login=f"ann@mail.test:{password}" if spell is not str else f"ann:{password}")
    url = f"http://{spell(server.login.partition(':')[0])}:{spell(password)}@{server.host}/a.csv"
    assert load_config(["model.name=m", f"data.train={url}"]).data.train == url
    assert download(url).read_bytes() == ROWS
    assert redact_url(url) == f"http://<redacted>@{server.host}/a.csv"


@pytest.mark.parametrize("name", ["my données 100%.csv", "my%20donn%C3%A9es%20100%25.csv", "get?key=né ici"])
def test_spaces_and_accents_are_encoded_once(serve, name):
    server = serve({"my%20donn%C3%A9es%20100%25.csv": ROWS, "né ici": ROWS})
    url = load_config(["model.name=m", f"data.train=http://{server.host}/{name}"]).data.train
    assert download(url).read_bytes() == ROWS


def test_a_stored_config_with_a_harmless_url_runs(serve, basic, chats):
    url = f"http://{serve({'my%20chats.jsonl': chats.read_bytes()}).host}/my chats.jsonl?category=billing#token=hunter2"
    hftrain.train([*basic, f"data.train={url}", "args.max_steps=1", "save_final_model=false"])
    assert "hunter2" not in Path("run/config.yaml").read_text()
    hftrain.train(["run/config.yaml", "args.max_steps=2"])
    assert [start["step"] for start in read_state(Path("run"))["starts"]] == [0, 1]


def test_a_wrong_or_unclear_login_is_named_but_not_shown(serve):
    server = serve({"a.csv": ROWS}, login="ann:right")
    for password, message in (("hunter2", "401.*Check its login"), ("a@hunter2/b", "%40")):
        with pytest.raises(hftrain.UserError, match=message) as caught:
            download(f"http://ann:{password}@{server.host}/a.csv")
        assert "hunter2" not in str(caught.value)


def test_a_login_follows_a_redirect_only_on_its_own_server(serve):
    own, other = serve({"b.csv": ROWS}, login="ann:pw"), serve({"c.csv": ROWS})
    own.redirects = {"/near": "/b.csv", "/far": f"http://{other.host}/c.csv"}
    for path in own.redirects:
        assert download(f"http://ann:pw@{own.host}{path}").read_bytes() == ROWS
    assert other.logins == [None]


def test_parallel_downloads_log_in_alike(serve):
    pytest.importorskip("hf_transfer")
    own, other = serve({"big": ROWS * 999}, login="ann:pw"), serve({"big": ROWS * 999})
    own.redirects = {"/far": f"http://{other.host}/big"}
    # In a process of its own, because hf_transfer holds the GIL that the servers need.
    code = "from hftrain.readers import remote; remote.PARALLEL_BYTES = remote._CHUNK_BYTES = 1000\n"
    code += f"for name in ('big', 'far'): print(remote.download('http://ann:pw@{own.host}/' + name))"
    paths = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).splitlines()
    assert [Path(path).read_bytes() for path in paths] == [ROWS * 999] * 2
    assert len(own.logins) > 8 and all(own.logins) and len(other.logins) > 8 and not any(other.logins)


def folder_for(url):
    return load_config(["model.name=m", f"data.train={url}"]).output_dir


@pytest.mark.parametrize("name", ["key", "file", "id", "topic"])
def test_urls_of_different_data_are_kept_apart(serve, name):
    server = serve({"first-set": b"1", "other-set": b"2", "get": b"3"})
    urls = [f"http://{server.host}/get?{name}={value}&sig=abc" for value in ("first-set", "other-set")]
    assert len(set(map(folder_for, urls))) == len(set(map(download, urls))) == 2


@pytest.mark.parametrize(
    "signed",
    [
        "https://ann:{0}@h.test/a?v=1",
        "https://h.test/a?X-Amz-Date={0}&v=1&X-Amz-Credential={0}&X-Amz-Signature={0}",
        "https://h.test/a?v=1&Expires={0}&Policy={0}&Key-Pair-Id={0}&Signature={0}",
        "https://h.test/a?v=1&sp=r&st={0}&se={0}&spr=https&sv=2024&sr=b&sig={0}",
        "https://h.test/a?v=1&auth={0}&jwt={0}&api_key={0}#{0}",
    ],
)
def test_a_signature_is_no_part_of_the_folders_name(signed):
    assert folder_for(signed.format("old")) == folder_for(signed.format("new")) == folder_for("https://h.test/a?v=1")


def test_a_renewed_signature_continues_the_run(serve, basic, chats):
    server = serve({"chats.jsonl": chats.read_bytes()})
    words, url = [*basic, "output_dir=", "save_final_model=false"], f"http://{server.host}/chats.jsonl"
    with pytest.raises(hftrain.Interrupted):
        hftrain.train([*words, f"data.train={url}?Expires=100&Signature=old", *at(2, "SIGTERM")])
    run = hftrain.train([*words, f"data.train={url}?Expires=200&Signature=new"]).output_dir
    assert [start["step"] for start in read_state(run)["starts"]] == [0, 2]


@pytest.mark.parametrize(
    "word",
    [
        "data.train=[{url},",
        "data.train=[[{url}]",
        "data.train=[{url},a.csv]",
        "data.trian={url}",
        "seed={url}",
        "{url}",
        "model.name={url}",
    ],
)
def test_no_mistake_shows_a_credential(basic, word):
    with pytest.raises(hftrain.UserError) as caught:
        hftrain.train([*basic, word.format(url="ftp://ann:hunter2@h.test/a.csv?auth=hunter3")])
    assert "hunter" not in str(caught.value)
