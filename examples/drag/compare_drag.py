"""Compares the predicted drag of the bodies that training never saw with the closed form."""

import pandas

exact = pandas.read_csv("cases.csv", index_col="case").exact_drag
for file in ("runs/drag/case_scores.csv", "forces.csv"):
    predicted = pandas.read_csv(file, index_col="case").predicted_drag
    errors = (predicted / exact[predicted.index] - 1).abs()
    print(f"{file}: {len(errors)} bodies, off by {errors.mean():.1%} on average and {errors.max():.1%} at worst")
    assert errors.max() < 0.05
