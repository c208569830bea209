import numpy as np

import sdk
from sdk.processing.images import prepare_image
from tests.image_bundles import LETTERBOX, install_image_scaler


def test_a_shared_model_takes_frames_too(store, open_desk):
    install_image_scaler(store.root, 3)
    open_desk()
    model = sdk.load("scaler", shared=True)
    frame = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    assert model.shared
    answer = model.infer_image(frame, channels="rgb")
    np.testing.assert_allclose(answer, 3 * prepare_image(frame, LETTERBOX))
