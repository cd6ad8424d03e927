"""scikit-learn's `GridSearchCV`, with each fit as a call on the cluster. It needs scikit-learn."""

import joblib
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import cohortq.joblib  # noqa: F401

flowers, species = load_iris(return_X_y=True)
search = GridSearchCV(SVC(), {"C": [0.01, 1, 100], "kernel": ["linear", "rbf"]}, cv=3)

with joblib.parallel_config(backend="cohortq"):
    search.fit(flowers, species)

print(
    f"The best of {len(search.cv_results_['params'])} is {search.best_params_}, which scores {search.best_score_:.2f}."
)
