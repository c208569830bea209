import pytest

from tests.system.bad_link import deploy_across


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_a_transfer_survives_delay_loss_and_two_cuts(tmp_path):
    crossing = deploy_across(tmp_path, size=12_000_000)
    print(crossing)
    assert crossing.state == "active"
    assert crossing.reconnections >= 2
    assert crossing.sent_again < 0.05
