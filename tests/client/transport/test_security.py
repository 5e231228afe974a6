"""Bearer tokens, TLS and mutual TLS, from the client's side."""

import datetime
import ipaddress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from calibfeed import Client, InvalidRequest, NotFound, Tls, Unauthorized, Unavailable
from harness.server import Server
from harness.words import served_rows, word_rows, write_words


def self_signed(folder, name):
    """A certificate for 127.0.0.1 that is its own CA. Returns its path and its key's."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(host, critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    paths = folder / f"{name}.pem", folder / f"{name}.key"
    paths[0].write_bytes(certificate.public_bytes(pem))
    paths[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    return paths


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    return {name: self_signed(folder, name) for name in ("server", "client", "stranger")}


@pytest.fixture(scope="module")
def locked(tmp_path_factory, keys):
    server = Server(
        tmp_path_factory.mktemp("locked"),
        auth_token="reader",
        admin_token="admin",
        tls_cert=keys["server"][0],
        tls_key=keys["server"][1],
        tls_client_ca=keys["client"][0],
    ).start()
    yield server
    server.kill()


@pytest.fixture
def tls(keys):
    return Tls(keys["server"][0], cert=keys["client"][0], key=keys["client"][1])


@pytest.mark.slow
def test_upload_prepare_and_fetch_carry_the_credentials(locked, tls, recipe, tmp_path):
    client = Client(locked.address, auth_token="reader", tls=tls)
    dataset = client.prepare(recipe(write_words(tmp_path / "a.jsonl", word_rows(2, 3))))
    assert served_rows(dataset) == word_rows(2, 3)
    with pytest.raises(Unauthorized):
        client.remove(dataset.id)
    assert Client(locked.address, auth_token="admin", tls=tls).remove(dataset.id) == dataset.id


def test_every_credential_has_a_variable(locked, tls, monkeypatch):
    monkeypatch.setenv("CALIBFEED_SERVER", locked.address)
    monkeypatch.setenv("CALIBFEED_AUTH_TOKEN", "reader\n")
    monkeypatch.setenv("CALIBFEED_TLS_CA", tls.ca)
    monkeypatch.setenv("CALIBFEED_TLS_CLIENT_CERT", tls.cert)
    monkeypatch.setenv("CALIBFEED_TLS_CLIENT_KEY", tls.key)
    assert Client().presets()
    assert "reader" not in repr(Client().connection)


@pytest.mark.parametrize("token", [None, "wrong"])
def test_a_wrong_token_is_not_retried(locked, tls, token):
    with pytest.raises(Unauthorized, match="token"):
        Client(locked.address, auth_token=token, tls=tls, timeout=500).presets()


def test_an_untrusted_server_fails_the_handshake_at_once(locked, keys):
    with pytest.raises(Unauthorized, match=r"TLS handshake.*CA"):
        Client(locked.address, tls=keys["stranger"][0], timeout=500).presets()


def test_a_certificate_for_another_name_fails_the_handshake(locked, tls, dns):
    dns.append("127.0.0.1")
    address = locked.address.replace("127.0.0.1", "replicas.test")
    with pytest.raises(Unauthorized, match=r"TLS handshake.*name"):
        Client(address, auth_token="reader", tls=tls, timeout=500).presets()


def test_a_missing_client_certificate_is_named(locked, keys):
    with pytest.raises((Unauthorized, Unavailable), match=r"TLS handshake.*client certificate"):
        Client(locked.address, tls=keys["server"][0], timeout=0).presets()


def test_tls_on_one_side_only_is_named(locked, server, keys):
    with pytest.raises(Unavailable, match="if it uses TLS"):
        Client(locked.address, timeout=0).presets()
    with pytest.raises((Unauthorized, Unavailable), match="TLS handshake"):
        Client(server.address, tls=keys["server"][0], timeout=0).presets()


@pytest.mark.parametrize("before", [None, "stranger"])
def test_a_server_that_comes_back_with_other_tls_settings_is_named(start_server, keys, before):
    def flags(name):
        return {"tls_cert": keys[name][0], "tls_key": keys[name][1]} if name else {}

    first = start_server(**flags(before))
    client = Client(first.address, tls=before and keys[before][0], timeout=1)
    assert client.presets()
    first.kill()
    start_server(listen=first.address, **flags("server"))
    with pytest.raises(Unavailable, match=r"Lost .* If its TLS settings have changed"):
        client.presets()


def test_wrong_tls_files_are_refused_before_connecting(keys, tmp_path):
    with pytest.raises(NotFound, match=r"gone\.pem"):
        Client("calib:1", tls=tmp_path / "gone.pem")
    with pytest.raises(InvalidRequest, match="PEM"):
        Client("calib:1", tls=keys["server"][1])
    with pytest.raises(InvalidRequest, match="both"):
        Tls(cert=keys["client"][0])
