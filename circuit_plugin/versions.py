"""The version of each step whose results are stored and reused.

Raise a step's number whenever it would give another result for the same inputs. Audits then redo that step and those
after it, and unfinished runs start over. tests/audit/test_versions.py fails if a result changes and its number stays.
"""

VERSIONS = {
    "prompts": 2,
    "activations": 1,
    "ranking": 1,
    "circuit": 1,
    "evaluation": 2,
    "resampled": 1,
    "drift": 1,
    "study": 3,
    "report": 4,
    # What a gap and a faithfulness mean under each ablation. A checkpoint that is gone cannot be measured again, so
    # raising one of these also ends the service of every such baseline that was measured under that ablation.
    "corrupted ablation": 1,
    "mean ablation": 2,
    "position-mean ablation": 2,
    "zero ablation": 1,
    "feature-circuit": 3,
    "shift-review": 1,
    "shift": 1,
    "behaviours": 1,
    # The arrays that an unfinished run saves.
    "progress": 2,
}

ABLATION_STEPS = tuple(step for step in VERSIONS if step.endswith(" ablation"))


def versions(*steps: str) -> dict[str, int]:
    return {step: VERSIONS[step] for step in steps}
