from agent.state.store_writer import StoreWriter
from sdk.base.files import replacing


def test_an_engine_that_was_left_half_written_is_deleted(tmp_path):
    store = StoreWriter(tmp_path)
    (folder := store.cache / ("0" * 64)).mkdir(parents=True)
    (finished := folder / "fp32.engine").write_bytes(b"whole")
    cut_short = replacing(folder / "fp16.engine")
    cut_short.__enter__()
    assert len(list(folder.iterdir())) == 2
    store.clear_temporary_files()
    assert list(folder.iterdir()) == [finished]
