"""Logistic regression on scikit-learn's digits. A model is a list of NumPy arrays."""

from functools import cache

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split


@cache
def digits(test: bool, part: int = 0, parts: int = 1) -> list[np.ndarray]:
    """Return the images and labels of one node."""
    split = train_test_split(*load_digits(return_X_y=True), test_size=397, random_state=0)
    x, y = split[test::2]
    return [x[part::parts] / 16, y[part::parts]]


def classifier(weights: list[np.ndarray]) -> SGDClassifier:
    model = SGDClassifier("log_loss", learning_rate="constant", eta0=0.05, random_state=0)
    model.coef_, model.intercept_ = weights
    model.classes_ = np.arange(10)
    return model
