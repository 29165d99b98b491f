import cv2
import numpy as np
import pytest

from impasto.models.canny import canny


@pytest.mark.parametrize("seed", range(60))
def test_canny_equals_opencv(seed):
    """Blurred noise has long weak edges; few grey levels give the ties in which implementations differ."""
    random = np.random.default_rng(seed)
    height, width = random.choice([1, 2, 3, 17, 64, 101], 2, p=[0.05, 0.05, 0.1, 0.2, 0.3, 0.3])
    noise = random.standard_normal((height, width, 3 if seed % 3 else 1))
    smooth = cv2.GaussianBlur(noise, (0, 0), random.choice([0.3, 1, 3]))
    step = random.choice([1, 1, 25, 255])
    picture = (np.round((128 + 70 * smooth / np.abs(smooth).mean()) / step) * step).clip(0, 255).astype(np.uint8)
    low, high = (100, 200) if seed % 2 else random.uniform(0, 600, 2)
    np.testing.assert_array_equal(canny(picture, low, high), cv2.Canny(picture, low, high))


def test_a_weak_edge_is_kept_as_far_as_it_runs_from_a_strong_one():
    picture = np.zeros((20, 300), np.uint8)
    picture[10:] = 30
    assert not canny(picture).any()
    picture[10:, :3] = 90
    assert canny(picture)[9, 10:].all()
