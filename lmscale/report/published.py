"""GPT-3's accuracies in percent: Brown et al. 2020, "Language Models are Few-Shot Learners", Table H.1.

None marks a cell that could not be confirmed against a second transcription.
"""

CITATION = "Brown et al. 2020, Table H.1"
PARAMS = (125e6, 356e6, 760e6, 1.32e9, 2.65e9, 6.66e9, 12.9e9, 175e9)

# By task, then by number of demonstrations.
ACCURACY: dict[str, dict[int, tuple[float | None, ...]]] = {
    "lambada": {
        0: (42.7, 54.3, 60.4, 63.6, 67.1, 70.3, 72.5, 76.2),
        1: (22.0, 47.1, None, 58.3, None, 65.4, 69.0, 72.5),
        15: (22.0, 40.4, 63.2, 57.0, 78.1, None, None, 86.4),
    },
    "hellaswag": {
        0: (33.7, 43.6, 51.0, 54.7, 62.8, 67.4, 70.9, 78.9),
        1: (33.0, 42.9, 50.5, 53.5, 61.9, 66.5, 70.0, 78.1),
        20: (33.5, 43.1, 51.3, 54.9, 62.9, None, None, 79.3),
    },
    "piqa": {
        0: (64.6, 70.2, 72.9, 75.1, 75.6, 78.0, 78.5, 81.0),
        1: (64.3, 69.3, 71.8, 74.4, 74.3, 76.3, 77.8, 80.5),
        50: (64.3, 69.4, 72.0, 74.3, 75.4, None, None, 82.3),
    },
    "arc_easy": {
        0: (43.6, 46.5, 53.0, 53.8, 58.2, 60.2, None, 68.8),
        1: (42.7, 48.2, 54.6, 55.9, 60.3, 62.6, 66.8, 71.2),
        50: (42.7, 51.0, 58.1, 59.1, 62.1, None, None, 70.1),
    },
    "triviaqa": {
        0: (4.15, 7.61, 14.0, 19.7, 31.3, 38.7, 41.8, 64.3),
        1: (4.19, 12.9, 20.5, 26.5, 35.9, 44.4, 51.3, 68.0),
        64: (6.96, 16.3, 26.5, 32.1, 42.3, None, None, 71.2),
    },
}
