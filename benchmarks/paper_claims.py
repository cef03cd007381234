"""Measures the claims that docs/paper.md lists: python benchmarks/paper_claims.py [CLAIM ...]"""

import argparse

import paper_equations
import paper_learning
import paper_theorems

CLAIMS = {
    "fixed-points": paper_equations.fixed_points,
    "double-robustness": paper_equations.double_robustness,
    "reward-error": paper_equations.reward_error,
    "variance": paper_theorems.variance,
    "gradient-bias": paper_theorems.gradient_bias,
    "rate": paper_theorems.rate,
    "injected-error": paper_theorems.injected_error,
    "evaluation-error": paper_learning.evaluation_error,
    "variance-reduction": paper_learning.variance_reduction,
    "minibatches": paper_learning.minibatches,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("claims", nargs="*", metavar="CLAIM", help=f"any of {', '.join(CLAIMS)}; all if none")
    claims = parser.parse_args().claims or list(CLAIMS)
    if unknown := set(claims) - set(CLAIMS):
        parser.error(f"unknown claim {unknown.pop()!r}; choose from {', '.join(CLAIMS)}")
    for claim in claims:
        print(f"\n## {claim}\n")
        CLAIMS[claim]()
