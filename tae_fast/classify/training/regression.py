"""Bayesian logistic regression, by which training judges whether something more helps on the validation documents."""

import numpy as np

PRIOR_PRECISION = 1.0  # This is the strength of the Gaussian prior on every weight.


def logistic_regression(
    inputs: np.ndarray, hits: np.ndarray, prior: np.ndarray, importance: np.ndarray | float = 1.0
) -> tuple[np.ndarray, float]:
    """Logistic regression by Newton's method, with a Gaussian prior around `prior`.

    Also returns the log of the marginal likelihood by Laplace's approximation, which charges a model for each weight
    that the examples had to settle.
    """

    def loss_of(weights: np.ndarray) -> float:
        odds = inputs @ weights
        likelihood = (importance * (np.maximum(odds, 0) + np.log1p(np.exp(-abs(odds))) - hits * odds)).sum()
        return float(likelihood + PRIOR_PRECISION / 2 * np.square(weights - prior).sum())

    weights, loss = prior, loss_of(prior)
    for _ in range(50):
        probabilities = 0.5 + 0.5 * np.tanh(0.5 * (inputs @ weights))
        gradient = (importance * (probabilities - hits)) @ inputs + PRIOR_PRECISION * (weights - prior)
        hessian = (inputs.T * (importance * probabilities * (1 - probabilities))) @ inputs
        hessian += PRIOR_PRECISION * np.eye(len(prior))
        step = np.linalg.solve(hessian, gradient)
        if step @ gradient < 0.01:  # The loss can fall by only about half of this.
            break
        while (lower := loss_of(weights - step)) > loss:
            step /= 2
        weights, loss = weights - step, lower
    return weights.copy(), -loss - np.linalg.slogdet(hessian / PRIOR_PRECISION)[1] / 2
