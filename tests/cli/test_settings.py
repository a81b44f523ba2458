import pytest

from warmroute.settings import SettingsError, load_settings

WORKER = {"worker": ["http://a:1"]}


def from_file(tmp_path, content, flags=None, environ=None):
    path = tmp_path / "router.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(flags or {}, environ or {}, path)


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    settings = from_file(
        tmp_path,
        "workers: [http://a:1]\nport: 1\nadmin-port: 2\npolicy: round-robin",
        {"port": 5, "policy": None, "worker": []},
        {"WARMROUTE_PORT": "3", "WARMROUTE_ADMIN_PORT": "4"},
    )
    assert (settings.port, settings.admin_port, settings.policy) == (5, 4, "round-robin")
    assert settings.workers == ["http://a:1"]


def test_both_ports_default_to_loopback():
    settings = load_settings(WORKER | {"host": None}, {}, None)
    assert settings.host == settings.admin_host == "127.0.0.1"


def test_workers_are_read_as_people_write_them():
    environ = {"WARMROUTE_WORKERS": "http://a:1/, https://b/v1/ http://[::1]:3"}
    assert load_settings({}, environ, None).workers == ["http://a:1", "https://b", "http://[::1]:3"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_a_clean_one(tmp_path, encoding):
    content = "# café\r\nworkers:\r\n  - http://a:1\r\n".encode(encoding)
    assert from_file(tmp_path, content).workers == ["http://a:1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no workers"),
        ("workers: [http://a]\npolcy: x", r"polcy in .*: not a setting; did you mean policy\?"),
        ("workers: [http://a]\nport: many", "port in .*: Input should be a valid integer"),
        ("workers: [http://a]\npolicy: best", "'round-robin' or 'least-requests'"),
        ("workers: [http://a]\nredis: localhost", "redis in .*: Redis URL must"),
        ("workers: [a:8000]", "'a:8000' is not a URL"),
        ("workers: ['http://a:port']", "workers in "),
        ("workers: [http://a, http://a/]", "http://a is listed twice"),
        ("workers: [http://a", "is not valid YAML"),
        ("workers: [http://a]\nworker: [http://b]", "workers is given twice"),
        ("workers: [http://a]\nport: yes", "port in .*: must be a number"),
        ("workers: [http://a]\ntokenizer: 2027-13-45", "is not valid YAML"),
        ("workers: [http://a]\nredis: unix:///a?ssl=true", "an option that Redis does not take"),
        ("workers: [http://a]\nredis: redis+sentinel://a", "ends in the service's name"),
        ("workers: [http://a]\nadmin_host: 0.0.0.0", "needs WARMROUTE_ADMIN_TOKEN"),
        ("workers: [http://a]\napi_keys: [k]\ntenants: {t: {keys: [k]}}", "listed twice"),
        ("workers: [http://a]\ntenants: {t: {keys: [k], rpm: 1}}", r"t\.rpm: not a setting"),
        ("workers: [http://a]\napi_keys: ['']", "api_keys in .*: must be printable"),
        ("workers: [http://a]\nmax_concurrent: 5", "need api_keys or tenants"),
        ("- http://a", "must hold settings"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, content, message):
    with pytest.raises(SettingsError, match=message):
        from_file(tmp_path, content)


def test_an_error_does_not_repeat_a_password():
    with pytest.raises(SettingsError) as raised:
        load_settings({"worker": ["http://me:hunter2@a"], "redis": "rdis://:hunter2@b"}, {}, None)
    assert "--worker" in str(raised.value) and "--redis" in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_an_unknown_variable_is_named(caplog):
    load_settings(WORKER, {"WARMROUTE_PROT": "1", "PORT": "x"}, None)
    assert caplog.messages == ["WARMROUTE_PROT is not a setting; did you mean port?"]


def test_secrets_lose_the_newline_that_echo_gives_them():
    environ = {"WARMROUTE_ADMIN_TOKEN": "t\n", "WARMROUTE_TENANTS": '{"a": {"keys": ["k\\n"]}}'}
    settings = load_settings(WORKER, environ, None)
    assert settings.admin_token.get_secret_value() == "t"
    assert settings.tenants["a"].keys[0].get_secret_value() == "k"


@pytest.mark.parametrize("blank", ["", " \n", ","])
def test_a_blank_variable_of_keys_does_not_open_the_router(blank):
    with pytest.raises(SettingsError, match="WARMROUTE_API_KEYS is empty"):
        load_settings(WORKER, {"WARMROUTE_API_KEYS": blank}, None)
    tenants = {"WARMROUTE_API_KEYS": blank, "WARMROUTE_TENANTS": '{"a": {"keys": ["k"]}}'}
    assert load_settings(WORKER, tenants, None).tenants
