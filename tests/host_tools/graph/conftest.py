from tests.host_tools.conftest import shared_worker, warm_worker

__all__ = ["shared_worker", "warm_worker"]
