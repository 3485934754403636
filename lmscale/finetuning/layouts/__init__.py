"""The layouts in which the field keeps tagged words, answers in passages and multiple choices."""
