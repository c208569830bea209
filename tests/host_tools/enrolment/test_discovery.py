import pytest
from msgspec.structs import replace

from host_tools.enrolment.clones.discovery import read_answer
from sdk.bundle.signing import SigningKey
from sdk.errors import TrustError
from sdk.protocol import wire
from sdk.protocol.records import JOIN, Application, DiscoveryCall, Grant, JoinRequest, joining_name

TOKEN, CLONE, OTHER = SigningKey(), SigningKey(), SigningKey()
GRANT = Grant("pi", JOIN, TOKEN.public, target="rpi")


def application(key=CLONE, image="pi", call="now"):
    return wire.sign(Application(call, "cam"), key, "fleet", joining_name(image, CLONE.public))


def read(signed, token=TOKEN):
    request = wire.encode(wire.sign(JoinRequest(signed), token, "fleet"))
    return read_answer(request, GRANT, "fleet", DiscoveryCall("now"))


def test_a_clone_is_named_after_the_key_that_it_holds():
    answer = read(application())
    assert (answer.key, answer.applicant.hostname) == (CLONE.public, "cam")
    assert answer.applicant.name == joining_name("pi", CLONE.public)
    assert read(application(call="earlier")) is None


def test_it_takes_both_the_token_and_the_key():
    for signed, token in (
        (application(), OTHER),
        (replace(application(OTHER), key=CLONE.public), TOKEN),
        (application(image="another"), TOKEN),
    ):
        with pytest.raises(TrustError):
            read(signed, token)
