import numpy as np
from sklearn.calibration import calibration_curve

from tputrain.reports.answers import Answer
from tputrain.reports.confidence import Confidence


def test_the_reliability_diagram_is_scikit_learns():
    random = np.random.default_rng(0)
    stated = random.uniform(0.3, 1, 500)
    right = random.random(500) < stated**2
    answers = [Answer("", [1], int(hit), p, None) for hit, p in zip(right, stated, strict=True)]
    accuracy, probability = calibration_curve(right, stated, n_bins=15)
    expected = np.column_stack([probability, accuracy])
    np.testing.assert_allclose(Confidence(answers).reliability(), expected, atol=1e-6)


def test_a_point_of_the_diagram_stands_for_ten_images_or_more():
    given = [(0.3, 1), *[(0.5, 0)] * 9, *[(0.7, 1)] * 10, *[(0.9, 0)] * 10, *[(1.0, 1)] * 2]
    confidence = Confidence([Answer("", [1], hit, p, None) for p, hit in given]).reliability()
    np.testing.assert_allclose(confidence, [(0.48, 0.1), (0.7, 1), (11 / 12, 2 / 12)], atol=1e-6)


def test_an_image_without_an_answer_is_never_covered():
    given = [(0, 0.97), (1, 0.92), (0, 0.6), (None, np.nan)]
    confidence = Confidence([Answer("", [0], predicted, p, None) for predicted, p in given])
    assert [confidence.coverage(threshold)[1:] for threshold in (0, 0.9, 0.95, 0.99)] == [
        (0.75, 2 / 3),
        (0.5, 0.5),
        (0.25, 1),
        (0, None),
    ]
    assert confidence.charts()[-1].lines["this model"][-1] == (31.25, 0)  # Of an axis up to 80%.
    assert not Confidence([Answer("", [0], None, np.nan, None)]).charts()
